"""`benchmark`: times the convolutions of a user's own model."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxconv._core.notation import notation
from jaxconv._lowering.trials import winners
from jaxconv._rewrite import hook
from jaxconv._tools import tracing
from jaxconv._tools.bench import report
from jaxconv._tools.bench.layers import Layer
from jaxconv._tools.bench.measure import measure
from jaxconv._tools.bench.timers import Timer
from jaxconv._tools.case import Case

_PEERS = ["jax"]
_ROUNDS = 3


def benchmark(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Times the three passes of each convolution in `fn(*args, **kwargs)`, beside stock JAX.

    `fn` is only traced, and may use lax's convolutions or ours. Each distinct layer is timed once,
    on random data with its channels last. It prints the table of `python -m jaxconv bench`, and
    returns what that command's `--json` writes.
    """
    found = _layers(fn, args, kwargs)
    if not found:
        raise ValueError("fn has no convolution that jaxconv's kernels would run")
    timer, results = Timer(), []
    described = report.setup(", ".join(sorted({dtype for _, dtype in found})), _PEERS, timer)
    print(report.header(described, _PEERS), flush=True)
    for number, (text, dtype) in enumerate(found, 1):
        layer = Layer(f"layer {number}", dtype, Case.parse(text))
        results.append(measure(layer, dtype, _PEERS, "auto", _ROUNDS, timer))
        print(f"{report.row(results[-1], _PEERS)}  {text}", flush=True)
    print(f"\n{report.summary(report.means(results, _PEERS))}")
    return report.as_json(described, results, {}, _PEERS)


def _layers(fn: Any, args: Any, kwargs: Any) -> list[tuple[str, str]]:
    """Their problems and types. lax has no padding modes and no flip, so both do without."""
    call = tracing.Call("benchmark", fn, args, kwargs)
    with hook.rerouting("native"), winners.noting_tasks() as tasks:
        call.traced().lower()
    padded = (task.with_zero_padding() for task in tasks)
    plain = (
        dataclasses.replace(t, problem=dataclasses.replace(t.problem, flip=False)) for t in padded
    )
    return list(dict.fromkeys((notation(task), task.dtype.name) for task in plain))
