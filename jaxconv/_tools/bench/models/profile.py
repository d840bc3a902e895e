"""Where a step's time goes, by kind of operation, from JAX's profiler."""

import collections
import re
import tempfile
from pathlib import Path
from typing import Any

import jax

from jaxconv._tools.bench.models.step import Step
from jaxconv._tools.count import traffic

_STEPS = 3


def _kinds(program: str) -> dict[str, str]:
    """By each instruction's name: our target, or else what XLA calls it."""
    kinds = {}
    for name, rest in re.findall(r"^ +(?:ROOT )?%?(\S+) = (.*)", program, re.MULTILINE):
        ours = re.search(r'custom_call_target="jaxconv_(\w+)_v\d', rest)
        kinds[name] = ours[1] if ours else "XLA " + traffic.without_number(name)
    return kinds


def _kernel(name: str) -> str:
    """A CUDA kernel's name without its arguments or its number."""
    name = re.sub(r"^void |\(anonymous namespace\)::", "", name)
    return re.sub(r"[<(].*|(_\d+)+$", "", name)


def seconds_by_kind(step: Step) -> dict[str, float]:
    """The largest first. Operations that overlap each count in full. On a GPU they are kernels."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(_STEPS):
                step.run()
        (file,) = Path(folder).rglob("*.xplane.pb")
        return by_kind(jax.profiler.ProfileData.from_file(str(file)), step.program or "")


def by_kind(data: Any, program: str) -> dict[str, float]:
    lines = [(plane.name, line) for plane in data.planes for line in plane.lines]
    streams = [each for plane, each in lines if "GPU" in plane and each.name.startswith("Stream")]
    kind_of = _kernel if streams else _kinds(program).get
    seconds: dict[str, float] = collections.defaultdict(float)
    for line in streams or [each for _, each in lines]:
        for event in line.events:
            if kind := kind_of(event.name):
                seconds[kind] += event.duration_ns / 1e9 / _STEPS
    return dict(sorted(seconds.items(), key=lambda pair: -pair[1]))
