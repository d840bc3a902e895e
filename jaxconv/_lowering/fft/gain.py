"""Whether an FFT would beat our kernels, and telling those who have not allowed one."""

import functools
import math
import warnings
from typing import Any

from jaxconv._core.task import Task
from jaxconv._lowering import coverage
from jaxconv._lowering.fft import plan
from jaxconv._runtime.backend import Backend

_FEWEST_TAPS = 16  # below them an FFT never wins, so nothing is estimated
_WORTH_A_REMARK = 3
_WORTH_A_WARNING = 10


def estimate(task: Task, backend: Backend, device: Any = None) -> float:
    """How many times as fast as the planner's choice."""
    if math.prod(task.problem.kernel) < _FEWEST_TAPS or plan.refusal(task) or task.is_empty:
        return 0
    rates = plan.cuda_rates(int(backend.hardware(device)[1])) if backend.is_cuda else plan.CPU_RATES
    extended = task.with_zero_padding()
    by_fft = plan.cycles(extended, plan.blocks(extended), rates)
    return coverage.planned(task, backend, device).cycles / by_fft


def remark(task: Task, backend: Backend, device: Any = None) -> str:
    gain = estimate(task, backend, device)
    text = f"algorithm='fastest' would take an FFT, which is estimated to be {gain:.0f}x as fast"
    return text if gain >= _WORTH_A_REMARK else ""


def warn_if_large(task: Task, backend: Backend) -> None:
    if estimate(task, backend) >= _WORTH_A_WARNING:
        _warn_once()


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        f"a convolution has so long a filter that an FFT would be over {_WORTH_A_WARNING} times as "
        "fast. algorithm='fastest' allows one, which rounds differently. "
        "jaxconv.report shows where",
        stacklevel=2,
    )
