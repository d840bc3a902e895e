"""The three passes in lax, for `algorithm="xla"` and for what our kernels do not cover.

lax.conv_general_dilated gives wrong values for some negative paddings, so crops are done apart.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import conv_general_dilated  # a user may put ours in its place

from jaxconv._core import marks
from jaxconv._core.epilogue import Epilogue
from jaxconv._core.problem import Pass, Problem, accumulator, window
from jaxconv._core.task import Task
from jaxconv._lowering.padding_modes import resized

# The algorithm to which lax's own primitives are lowered, or None. JAX's caches hold it in their
# keys, so no program is reused across a change. What we leave to lax is lowered with it off.
rerouting = jax.make_user_context(None)


@contextlib.contextmanager
def unrerouted() -> Iterator[None]:
    with rerouting(None), marks.unmarked():
        yield


def run(task: Task, *operands: Array) -> Array:
    return by_replica(_sums, task, *operands)


def in_the_operands_type(run: Callable[..., Array], task: Task, *operands: Array) -> Array:
    """Rounds the sums to 16 bits before the epilogue, as a program in stock JAX does.

    For float32 sums XLA converts both operands, and has cuDNN convolve in float32.
    """
    a, b, *addends = operands
    epilogue = task.epilogue
    is_wanted = epilogue.dtype == a.dtype or epilogue.is_widened
    is_scaled = epilogue.alpha != 1
    may_overflow = a.dtype == jnp.float16 and is_scaled
    if a.dtype not in (jnp.bfloat16, jnp.float16) or not is_wanted or may_overflow:
        return run(task, *operands)
    sums = run(task.plain(task.pass_), a, b)
    # XLA gives cuDNN only a bias and a ReLU that have the convolution's type.
    return epilogue.apply(sums.astype(jnp.float32) if is_scaled else sums, addends)


def by_replica(sums: Callable[..., Array], task: Task, *operands: Array) -> Array:
    """A whole task, from `sums(task, a, b)` of one replica."""
    a, b, *addends = operands
    sums = functools.partial(sums, task.with_leading_axes((), task.batch_axes))
    for _ in task.replicas:
        sums = jax.vmap(sums)
    return task.epilogue.apply(sums(a, b), addends)


def _sums(task: Task, a: Array, b: Array) -> Array:
    pass_, problem = task.pass_, task.problem
    dtype = a.dtype if task.epilogue == Epilogue(a.dtype) else accumulator(a.dtype)
    if task.is_empty:
        return jnp.zeros(task.result.shape, dtype)
    if not jnp.issubdtype(dtype, jnp.inexact):  # cuDNN's int8 has rules of its own
        a, b = a.astype(dtype), b.astype(dtype)

    def one_batch_axis(image: Array) -> Array:
        return image.reshape(-1, *image.shape[-problem.rank - 1 :])

    convolve = functools.partial(
        conv_general_dilated, precision=problem.precision, preferred_element_type=dtype
    )
    b = one_batch_axis(b) if pass_ is Pass.wgrad else b
    result = _PASSES[pass_](convolve, problem, one_batch_axis(a), b)
    return result.reshape(task.result.shape)


def _specs(rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """lax's dimension numbers of an image and a filter that have their channels last."""
    return (0, rank + 1, *range(1, rank + 1)), (rank + 1, rank, *range(rank))


def _exchanged(spec: tuple[int, ...]) -> tuple[int, ...]:
    return spec[1], spec[0], *spec[2:]


def _reversed(w: Array, flip: bool) -> Array:
    return jnp.flip(w, tuple(range(w.ndim - 2))) if flip else w


def _needs_a_crop(problem: Problem) -> bool:
    """A rest that is shorter than the stride starts no window, and JAX leaves it in too."""
    axes = zip(problem.reach, problem.stride, strict=True)
    return any(low < 0 or high <= -step for (low, high), step in axes)


def _evenly(pads: tuple[int, int], stride: int) -> tuple[int, int]:
    """cuDNN pads both ends alike, and for any other padding XLA makes a copy."""
    low, high = pads
    return low, low if high <= low < high + stride else max(high, 0)


def _fprop(convolve: Callable[..., Array], problem: Problem, x: Array, w: Array) -> Array:
    pads = problem.reach
    if _needs_a_crop(problem):
        x, pads = resized(x, pads), ((0, 0),) * problem.rank
    image, kernel = _specs(problem.rank)
    return convolve(
        x,
        _reversed(w, problem.flip),
        problem.stride,
        list(map(_evenly, pads, problem.stride)),
        rhs_dilation=problem.dilation,
        dimension_numbers=lax.ConvDimensionNumbers(image, kernel, image),
        feature_group_count=problem.groups,
    )


def _dgrad(convolve: Callable[..., Array], problem: Problem, dy: Array, w: Array) -> Array:
    windows = map(window, problem.kernel, problem.dilation)
    pads = [(n - 1 - lo, n - 1 - hi) for n, (lo, hi) in zip(windows, problem.reach, strict=True)]
    image, kernel = _specs(problem.rank)
    # This is the form that JAX derives, which XLA hands to cuDNN with no copy of its own.
    *taps, inputs, outputs = w.shape
    w = w.reshape(*taps, inputs, problem.groups, outputs // problem.groups).swapaxes(-2, -3)
    dx = convolve(
        dy,
        _reversed(w.reshape(*taps, problem.groups * inputs, -1), not problem.flip),
        (1,) * problem.rank,
        [(max(low, 0), max(high, 0)) for low, high in pads],
        lhs_dilation=problem.stride,
        rhs_dilation=problem.dilation,
        dimension_numbers=lax.ConvDimensionNumbers(image, _exchanged(kernel), image),
        feature_group_count=problem.groups,
    )
    return resized(dx, [(min(low, 0), min(high, 0)) for low, high in pads])


def _wgrad(convolve: Callable[..., Array], problem: Problem, x: Array, dy: Array) -> Array:
    pads = problem.reach
    if _needs_a_crop(problem):
        x, pads = resized(x, pads), ((0, 0),) * problem.rank
    image, kernel = map(_exchanged, _specs(problem.rank))
    dw = convolve(
        x,
        dy,
        problem.dilation,
        pads,
        rhs_dilation=problem.stride,
        dimension_numbers=lax.ConvDimensionNumbers(image, image, kernel),
        batch_group_count=problem.groups,
    )
    return _reversed(dw, problem.flip)


_PASSES: dict[Pass, Callable[..., Array]] = {
    Pass.fprop: _fprop,
    Pass.dgrad: _dgrad,
    Pass.wgrad: _wgrad,
}
