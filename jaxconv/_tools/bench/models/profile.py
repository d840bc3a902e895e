"""Where a step's time goes, by kind of operation, from JAX's profiler."""

import collections
import re
import tempfile
from pathlib import Path

import jax

from jaxconv._tools.bench.models.step import Step

_STEPS = 3


def _kinds(program: str) -> dict[str, str]:
    """By each instruction's name: our target, or else what XLA calls it."""
    kinds = {}
    for name, rest in re.findall(r"^ +(?:ROOT )?%?(\S+) = (.*)", program, re.MULTILINE):
        ours = re.search(r'custom_call_target="jaxconv_(\w+)_v\d', rest)
        kinds[name] = ours[1] if ours else "XLA " + re.sub(r"(\.\d+|\.clone)+$", "", name)
    return kinds


def seconds_by_kind(step: Step) -> dict[str, float]:
    """The largest first. Operations that overlap each count in full."""
    kinds = _kinds(step.program or "")
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(_STEPS):
                step.run()
        (file,) = Path(folder).rglob("*.xplane.pb")
        data = jax.profiler.ProfileData.from_file(str(file))
    seconds: dict[str, float] = collections.defaultdict(float)
    for line in (line for plane in data.planes for line in plane.lines):
        for event in line.events:
            if event.name in kinds:
                seconds[kinds[event.name]] += event.duration_ns / 1e9 / _STEPS
    return dict(sorted(seconds.items(), key=lambda pair: -pair[1]))
