"""Overlap-save on `jax.numpy.fft`.

Every pass becomes a correlation at stride 1 with no padding. Here images are [batch, group,
channel, *spatial] and filters [group, input, output, *spatial], as XLA transforms the last axes.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._core.problem import Pads, Pass, Shape, accumulator
from jaxconv._core.task import Task
from jaxconv._lowering import xla
from jaxconv._lowering.fft import plan
from jaxconv._lowering.fft.plan import Blocks

# With one term to a sum, a plain product is several times as fast.
_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def run(task: Task, *operands: Array) -> Array:
    return xla.by_replica(_sums, task, *operands)


def _sums(task: Task, a: Array, b: Array) -> Array:
    problem, dtype = task.problem, accumulator(task.dtype)
    if task.is_empty:
        return jnp.zeros(task.result.shape, dtype)
    cut, rank, groups = plan.blocks(task), problem.rank, problem.groups
    spatial, ones = tuple(range(-rank, 0)), (1,) * rank

    def image(array: Array) -> Array:
        array = array.reshape(-1, *array.shape[-rank - 1 : -1], groups, array.shape[-1] // groups)
        return jnp.moveaxis(array.astype(dtype), (-2, -1), (1, 2))

    if task.pass_ is Pass.wgrad:
        dy = _spread(image(b), problem.stride)
        dw = _kept(
            _filter_gradient(_spread(image(a), ones, problem.reach), dy, cut), problem.dilation
        )
        dw = jnp.flip(dw, spatial) if problem.flip else dw
        return jnp.moveaxis(dw, (0, 1, 2), (-2, -3, -1)).reshape(task.w)

    w = jnp.moveaxis(b.astype(dtype).reshape(*task.w[:-1], groups, -1), (-2, -3, -1), (0, 1, 2))
    if problem.flip == (task.pass_ is Pass.dgrad):  # a product of spectra is a true convolution
        w = jnp.flip(w, spatial)
    w = _spread(w, problem.dilation)
    if task.pass_ is Pass.fprop:
        result = _kept(_convolve(_spread(image(a), ones, problem.reach), w, cut), problem.stride)
    else:
        pairs = zip(cut.windows, problem.reach, strict=True)
        pads = tuple((extent - 1 - low, extent - 1 - high) for extent, (low, high) in pairs)
        result = _convolve(_spread(image(a), problem.stride, pads), w.swapaxes(1, 2), cut)
    return jnp.moveaxis(result, (1, 2), (-2, -1)).reshape(task.result.shape)


def _spread(array: Array, steps: Shape, pads: Pads = ()) -> Array:
    """Puts zeros between its pixels, and around them."""
    ends = pads or ((0, 0),) * len(steps)
    config = [(*pair, step - 1) for pair, step in zip(ends, steps, strict=True)]
    return lax.pad(array, array.dtype.type(0), [(0, 0, 0)] * 3 + config)


def _kept(array: Array, steps: Shape) -> Array:
    return lax.slice(array, (0,) * array.ndim, array.shape, (1, 1, 1, *steps))


def _resized(array: Array, sizes: Shape) -> Array:
    pads = tuple((0, new - old) for new, old in zip(sizes, array.shape[3:], strict=True))
    return _spread(array, (1,) * len(sizes), pads)


def _transforms(cut: Blocks, dtype: Any) -> tuple[Callable[..., Array], Callable[..., Array]]:
    if not cut.axes:
        return jnp.asarray, jnp.asarray
    is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
    forward, back = (jnp.fft.fftn, jnp.fft.ifftn) if is_complex else (jnp.fft.rfftn, jnp.fft.irfftn)
    options: dict[str, Any] = {"s": [cut.sizes[axis] for axis in cut.axes], "axes": cut.axes}
    return functools.partial(forward, **options), functools.partial(back, **options)


def _over_blocks(cut: Blocks, turn: Callable[[list[Any], Array], Array], start: Array) -> Array:
    """`turn` takes the origin of a block, and what the turn before it gave."""
    if math.prod(cut.counts) == 1:
        return turn([0] * (3 + len(cut.counts)), start)

    def body(index: Array, carried: Array) -> Array:
        places = jnp.unravel_index(index, cut.counts)
        origin = [place * step for place, step in zip(places, cut.steps, strict=True)]
        return turn([jnp.zeros_like(origin[0])] * 3 + origin, carried)

    return lax.fori_loop(0, math.prod(cut.counts), body, start)


def _in_whole_blocks(x: Array, cut: Blocks) -> Array:
    lengths = np.multiply(np.subtract(cut.counts, 1), cut.steps) + cut.sizes
    return _resized(x, tuple(map(int, lengths)))


def _covered(cut: Blocks) -> Shape:
    return tuple(count * step for count, step in zip(cut.counts, cut.steps, strict=True))


def _convolve(x: Array, w: Array, cut: Blocks) -> Array:
    """The part of a true convolution for which w lies wholly inside x."""
    forward, back = _transforms(cut, x.dtype)
    x, filters = _in_whole_blocks(x, cut), forward(w)

    def turn(origin: list[Any], y: Array) -> Array:
        spectra = forward(lax.dynamic_slice(x, origin, (*x.shape[:3], *cut.sizes)))
        if w.shape[1] == 1:
            products = spectra * filters[None, :, 0]
        else:
            products = _einsum("bgc...,gck...->bgk...", spectra, filters)
        unwrapped = back(products)[..., *(slice(extent - 1, None) for extent in cut.windows)]
        return lax.dynamic_update_slice(y, unwrapped, origin)

    y = jnp.zeros((*x.shape[:2], w.shape[2], *_covered(cut)), x.dtype)
    return _resized(_over_blocks(cut, turn, y), cut.results)


def _filter_gradient(x: Array, dy: Array, cut: Blocks) -> Array:
    """The blocks' products are added up as spectra, so one inverse transform serves them all."""
    forward, back = _transforms(cut, x.dtype)
    x, dy = _in_whole_blocks(x, cut), _resized(dy, _covered(cut))
    plain = tuple(axis for axis in range(-len(cut.sizes), 0) if axis not in cut.axes)

    def products(origin: list[Any]) -> Array:
        spectra = forward(lax.dynamic_slice(x, origin, (*x.shape[:3], *cut.sizes)))
        # These conjugates reverse dy, and cancel in its values.
        others = forward(lax.dynamic_slice(dy, origin, (*dy.shape[:3], *cut.steps)).conj()).conj()
        if 1 in (x.shape[2], dy.shape[2]):
            total = (spectra[:, :, :, None] * others[:, :, None]).sum(0)
        else:
            total = _einsum("bgc...,bgk...->gck...", spectra, others)
        return total.sum(plain, keepdims=True)

    zeros = jnp.zeros_like(jax.eval_shape(products, [0] * x.ndim))
    total = _over_blocks(cut, lambda origin, so_far: so_far + products(origin), zeros)
    return _resized(back(total), cut.windows)
