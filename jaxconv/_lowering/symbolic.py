"""Passes whose spatial axes are symbolic.

A handler reads the sizes from its buffers, but the low padding from an attribute. Where that is
symbolic too, as "SAME" is with a stride, x is padded first and dx is cropped afterwards.
"""

import dataclasses
from collections.abc import Callable

from jax import Array

from jaxconv._core.problem import Pass, window
from jaxconv._core.task import Task
from jaxconv._lowering.padding_modes import resized


def padded_first(run: Callable[..., Array], task: Task, *operands: Array) -> Array:
    a, b, *addends = operands
    problem, changes = task.problem, task.problem.reach
    inputs = tuple(size + sum(pair) for size, pair in zip(problem.input, changes, strict=True))
    # The padding may be off centre, so the planner is told that it is.
    one_sided = tuple((extent - 1, 0) for extent in map(window, problem.kernel, problem.dilation))
    unpadded = dataclasses.replace(
        task,
        problem=dataclasses.replace(
            problem, input=inputs, pads=((0, 0),) * problem.rank, extension=one_sided
        ),
        x=(*task.replicas, *task.batch_axes, *inputs, task.x[-1]),
    )
    if task.pass_ is not Pass.dgrad:
        return run(unpadded, resized(a, changes), b, *addends)
    sums = resized(run(unpadded.unrounded(), a, b), [(-low, -high) for low, high in changes])
    return task.epilogue.apply(sums, addends)
