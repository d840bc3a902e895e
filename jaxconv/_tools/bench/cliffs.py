"""`bench --random`: looks for passes that are slower than lax's."""

import json
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import jax
from tqdm import tqdm

from jaxconv._lowering.trials.trial import first_line
from jaxconv._tools.bench import random_layers
from jaxconv._tools.bench.measure import measure
from jaxconv._tools.bench.timers import Timer

_CLIFF = 1.3  # times lax's time
_LISTED = 15


class Row(NamedTuple):
    slowdown: float
    seconds: float
    pass_name: str
    dtype: str
    layout: str
    problem: str
    kernel: str

    def __str__(self) -> str:
        return (
            f"{self.slowdown:7.2f}x{1e3 * self.seconds:9.3f}  {self.pass_name}  {self.dtype:<9}"
            f"{self.layout:<7}{self.problem:<44}{self.kernel}"
        )


def run(count: int, seed: int, algorithm: str, rounds: int, output: Path | None) -> None:
    jax.config.update("jax_enable_x64", True)
    timer, rows, failures = Timer(), [], []
    for layer, dtype in tqdm(random_layers.drawn(count, seed), total=count, unit="layer"):
        layout = "first" if layer.channels_first else "last"
        try:
            result = measure(layer, dtype, ["jax"], algorithm, rounds, timer)
        except (RuntimeError, ValueError) as error:
            failures.append(
                f"error: {layer.name} in {dtype}, channels {layout}: {first_line(error)}"
            )
            continue
        for name, seconds in result.seconds["jaxconv"].items():
            slowdown = seconds / result.seconds["jax"][name]
            rows.append(
                Row(slowdown, seconds, name, dtype, layout, layer.name, result.choices[name])
            )
        if output:
            output.write_text(json.dumps([each._asdict() for each in rows], indent=1) + "\n")
    if rows:
        print(_summary(sorted(rows, reverse=True)))
    if failures:
        sys.exit("\n".join(failures))


def _summary(rows: list[Row]) -> str:
    cliffs = sum(each.slowdown > _CLIFF for each in rows)
    mean = 1 / statistics.geometric_mean(each.slowdown for each in rows)
    return "\n".join(
        [
            "The worst passes: their time over lax's and in ms, and where their channels are.",
            *map(str, rows[:_LISTED]),
            f"{cliffs} of {len(rows)} passes take over {_CLIFF}x lax's time. "
            f"The geometric mean of the speed-ups is {mean:.2f}x.",
        ]
    )
