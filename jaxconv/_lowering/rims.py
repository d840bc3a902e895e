"""dgrad with borders, on the CPU, without an extended image.

The image's own gradient is that of a layer that pads with zeros. The gradient of each rim of the
padding is a thin pass of its own, and is added in place to the pixels that the rim repeats.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._core.problem import Pass
from jaxconv._core.task import Task
from jaxconv._lowering import labels
from jaxconv._lowering.padding_modes import NUMPY_MODES

Span = tuple[int, int]  # the start and the end, counted from the image's first pixel


def serve(task: Task) -> bool:
    """A rim that is as wide as the image repeats its pixels in no simple order, and one across
    planar rows would need dy transposed.
    """
    problem = task.problem
    if task.pass_ is not Pass.dgrad or problem.has_zeros or task.is_empty or task.may_be_planar:
        return False
    return all(max(pair) < size for pair, size in zip(problem.widths, problem.input, strict=True))


def inside(task: Task) -> Task:
    return _part(task, [(0, size) for size in task.problem.input])


def run(
    run_inside: Callable[..., Array], run_rim: Callable[..., Array], task: Task, *operands: Array
) -> Array:
    dy, w, *addends = operands
    problem = task.problem
    image = [(0, size) for size in problem.input]
    whole = [
        (-low, size + high) for size, (low, high) in zip(problem.input, problem.widths, strict=True)
    ]
    sums = run_inside(inside(task).unrounded(), dy, w)
    for index in range(problem.rank):
        for span in _rims(task, index):
            # A corner belongs to the rim of the first axis along which it is outside.
            part = _part(task, [*image[:index], span, *whole[index + 1 :]])
            with jax.named_scope(labels.RIM):
                rim = run_rim(part.unrounded(), dy, w)
            for later in range(index + 1, problem.rank):
                rim = _folded(task, rim, later)
            terms, start = _terms(task, rim, index, span)
            axis = _axis(task, index)
            old = lax.slice_in_dim(sums, start, start + terms.shape[axis], axis=axis)
            # Without the barriers, XLA would copy the image for each update.
            new = lax.optimization_barrier(old + terms)
            sums = lax.optimization_barrier(lax.dynamic_update_slice_in_dim(sums, new, start, axis))
    return task.epilogue.apply(sums, addends)


def _part(task: Task, spans: Sequence[Span]) -> Task:
    """The gradient of that part of the extended image."""
    problem = task.problem
    axes = zip(problem.pads, problem.input, spans, strict=True)
    pads = tuple((low + start, high + size - end) for (low, high), size, (start, end) in axes)
    sizes = tuple(end - start for start, end in spans)
    problem = dataclasses.replace(problem, input=sizes, pads=pads, padding_mode="zeros")
    x = (*task.replicas, *task.batch_axes, *sizes, task.x[-1])
    return dataclasses.replace(task, problem=problem, x=x)


def _axis(task: Task, index: int) -> int:
    return len(task.x) - 1 - task.problem.rank + index


def _rims(task: Task, index: int) -> list[Span]:
    size, (low, high) = task.problem.input[index], task.problem.widths[index]
    return [(start, end) for start, end in ((-low, 0), (size, size + high)) if start < end]


def _terms(task: Task, rim: Array, index: int, span: Span) -> tuple[Array, int]:
    """In the order of the pixels to which they are added, and the first of those."""
    problem, axis = task.problem, _axis(task, index)
    widths, mode = problem.widths[index], NUMPY_MODES[problem.modes[index]]
    pixels = np.pad(np.arange(problem.input[index]), widths, mode)[slice(*np.add(span, widths[0]))]
    if pixels[0] == pixels[-1]:
        rim = rim.sum(axis, dtype=rim.dtype, keepdims=True)
    return jnp.flip(rim, axis) if pixels[0] > pixels[-1] else rim, int(pixels.min())


def _folded(task: Task, array: Array, index: int) -> Array:
    """With its rims along that axis added to its pixels."""
    size, (low, _), axis = task.problem.input[index], task.problem.widths[index], _axis(task, index)
    total = lax.slice_in_dim(array, low, low + size, axis=axis)
    for span in _rims(task, index):
        rim = lax.slice_in_dim(array, low + span[0], low + span[1], axis=axis)
        terms, start = _terms(task, rim, index, span)
        widths = [(0, 0)] * array.ndim
        widths[axis] = start, size - start - terms.shape[axis]
        total += jnp.pad(terms, widths)
    return total
