"""The kinds of pass that an H200 ran at least three times as fast in our kernels as in cuDNN's.

On that generation they are checked against our direct kernel, and never wait for cuDNN's tuning.
The times are in benchmarks/gpu-check.json, and a test holds these kinds to them.
"""

import math

from jaxconv._core.problem import Pass
from jaxconv._core.task import Task

_HOPPER = 90
_LEAST_GROUPS = 8
_LARGE_FILTER = 13 * 13
_MOST_GROUP_CHANNELS = 32
_MOST_COLOURS, _LEAST_PATCH = 4, 16


def holds(task: Task, capability: int | str) -> bool:
    problem, is_wgrad = task.problem, task.pass_ is Pass.wgrad
    if capability != _HOPPER or task.dtype.itemsize not in (2, 4):
        return False
    inputs, outputs = task.w[-2], task.w[-1] // problem.groups
    taps, is_strided = math.prod(problem.kernel), max(problem.stride, default=1) > 1
    if problem.groups >= _LEAST_GROUPS and inputs == outputs == 1:
        by_rank = {1: taps > 1, 2: taps >= _LARGE_FILTER, 3: taps > 1 and not is_wgrad}
        return by_rank.get(problem.rank, False)
    if problem.groups >= _LEAST_GROUPS:
        return is_strided and problem.rank == 2 and 8 < inputs == outputs <= _MOST_GROUP_CHANNELS
    if problem.groups > 1 or problem.rank > 2:
        return False
    if is_wgrad:
        axes = zip(problem.kernel, problem.dilation, strict=True)
        return any(size > 1 and step > 1 for size, step in axes) and min(inputs, outputs) >= 64
    is_patches = problem.kernel == problem.stride and min(problem.kernel, default=0) >= _LEAST_PATCH
    return is_patches and inputs <= _MOST_COLOURS
