"""Where a kernel cannot read the borders itself, x is extended first and dx is folded back."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxconv._core.problem import Pads, Pass
from jaxconv._core.task import Task

NUMPY_MODES: dict[str, Any] = {
    "circular": "wrap",
    "reflect": "reflect",
    "replicate": "edge",
    "symmetric": "symmetric",
}


def is_gather(task: Task) -> bool:
    """Whether it has borders, and each result is a sum over one window of an operand with them."""
    problem = task.problem
    if problem.has_zeros or task.is_empty or not 1 <= problem.rank <= 3:
        return False
    axes = zip(problem.modes, problem.input, problem.output, problem.stride, strict=True)
    return task.pass_ is not Pass.dgrad or all(
        mode == "zeros" or (mode == "circular" and size == count * step)
        for mode, size, count, step in axes
    )


def run(run_with_zeros: Callable[..., Array], task: Task, *operands: Array) -> Array:
    a, b, *addends = operands
    problem, extended = task.problem, task.with_zero_padding()
    widths = problem.widths
    if task.pass_ is not Pass.dgrad:
        return run_with_zeros(extended, _extend(a, widths, problem.modes), b, *addends)

    sums = run_with_zeros(extended.unrounded(), a, b)
    crops = []
    for index, (mode, pair) in enumerate(zip(problem.modes, widths, strict=True)):
        axis, size = sums.ndim - 1 - problem.rank + index, problem.input[index]
        has_middle = any(pair) and size > 2 * (max(pair) + 1)
        if has_middle:
            sums = _fold_ends(_FOLDS[mode], sums, axis, pair, size)
        elif any(pair):
            sums = _FOLDS[mode](sums, axis, pair[0], size)
        crops.append((-pair[0], -pair[1]) if has_middle else (0, 0))
    return task.epilogue.apply(resized(sums, crops), addends)


def resized(image: Array, changes: Sequence[tuple[int, int]]) -> Array:
    """Pads its spatial axes with zeros, or crops them."""
    config = [*[(0, 0)] * (image.ndim - len(changes) - 1), *changes, (0, 0)]
    return lax.pad(image, image.dtype.type(0), [(*pair, 0) for pair in config])


def _extend(x: Array, widths: Pads, modes: Sequence[str]) -> Array:
    batch = [(0, 0)] * (x.ndim - len(widths) - 1)
    for name in sorted(set(modes) - {"zeros"}):
        own = (pair if mode == name else (0, 0) for pair, mode in zip(widths, modes, strict=True))
        x = jnp.pad(x, [*batch, *own, (0, 0)], NUMPY_MODES[name])
    return x


# Each fold is the transpose of `_extend` along one axis. None scatters, which is not deterministic.


def _fold_ends(
    fold: Callable[..., Array], x: Array, axis: int, widths: tuple[int, int], size: int
) -> Array:
    """Only the pixels near the ends change, so they are folded apart and written back in place."""
    low, near = widths[0], max(widths) + 1
    first, _, last = jnp.split(x, [low + near, low + size - near], axis)
    ends = lax.optimization_barrier(fold(jnp.concatenate([first, last], axis), axis, low, 2 * near))
    for end, start in zip(jnp.split(ends, 2, axis), (low, low + size - near), strict=True):
        x = lax.dynamic_update_slice_in_dim(x, end, start, axis)
    return lax.optimization_barrier(x)  # fused with the crop, an update would copy x twice


def _padded(x: Array, axis: int, low: int, high: int) -> Array:
    config = [(low, high, 0) if each == axis else (0, 0, 0) for each in range(x.ndim)]
    return lax.pad(x, x.dtype.type(0), config)


def _fold_circular(x: Array, axis: int, low: int, size: int) -> Array:
    before = -low % size
    x = _padded(x, axis, before, -(before + x.shape[axis]) % size)
    periods = x.reshape(*x.shape[:axis], x.shape[axis] // size, size, *x.shape[axis + 1 :])
    return periods.sum(axis, dtype=x.dtype)


def _fold_reflect(x: Array, axis: int, low: int, size: int) -> Array:
    if size <= 2:
        return _fold_circular(x, axis, low, size)
    forwards, backwards = jnp.split(_fold_circular(x, axis, low, 2 * size - 2), [size], axis)
    return forwards + _padded(jnp.flip(backwards, axis), axis, 1, 1)


def _fold_symmetric(x: Array, axis: int, low: int, size: int) -> Array:
    forwards, backwards = jnp.split(_fold_circular(x, axis, low, 2 * size), 2, axis)
    return forwards + jnp.flip(backwards, axis)


def _fold_replicate(x: Array, axis: int, low: int, size: int) -> Array:
    before, inside, after = jnp.split(x, [low, low + size], axis)
    first, last = (edge.sum(axis, dtype=x.dtype, keepdims=True) for edge in (before, after))
    return inside + _padded(first, axis, 0, size - 1) + _padded(last, axis, size - 1, 0)


_FOLDS = {
    "circular": _fold_circular,
    "reflect": _fold_reflect,
    "replicate": _fold_replicate,
    "symmetric": _fold_symmetric,
}
