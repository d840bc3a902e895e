"""A layer after a nearest-neighbour upsampling runs on the small image, in all three passes."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_trees_exact, integers, lowered
from jax import lax
from programs import assert_close, conv, normal, step_of

import jaxconv

native = functools.partial(jaxconv.accelerate, algorithm="native")


def broadcast(x, f):
    n, h, w, c = x.shape
    return jnp.broadcast_to(x[:, :, None, :, None], (n, h, f, w, f, c)).reshape(n, f * h, f * w, c)


def tiled(x, f):
    n, h, w, c = x.shape
    return jnp.tile(x[:, :, None, :, None], (1, 1, f, 1, f, 1)).reshape(n, f * h, f * w, c)


def resized(x, f):
    return jax.image.resize(x, np.multiply(x.shape, [1, f, f, 1]), "nearest")


def planar(x, f):
    return x.transpose(0, 3, 1, 2).repeat(f, 2).repeat(f, 3).transpose(0, 2, 3, 1)


SPELLINGS = {
    "resize": resized,
    "repeat": lambda x, f: x.repeat(f, 1).repeat(f, 2),
    "broadcast": broadcast,
    "tile": tiled,
    "planar": planar,
    "indices": lambda x, f: x[:, np.arange(f * x.shape[1]) // f][
        :, :, jnp.arange(f * x.shape[2]) // f
    ],
    "vmap": lambda x, f: jax.vmap(lambda image: resized(image[None], f)[0])(x),
}


def flops(function, *arrays):
    return jaxconv.report(function, *arrays).flops


def has_an_array_of(size, function, *arrays):
    shapes = re.findall(r"tensor<([\dx]+)x\w+>", lowered(function, *arrays))
    return size in [math.prod(map(int, each.split("x"))) for each in shapes]


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_large_image_is_never_made(backend, name):
    step = step_of(lambda x, w: conv(SPELLINGS[name](x, 2), w))
    x, w = integers(0, (2, 5, 7, 4), (3, 3, 4, 12))
    assert_trees_exact(jax.jit(native(step))(x, w), jax.jit(step)(x, w))
    assert not has_an_array_of(4 * x.size, native(step), x, w)
    assert flops(native(step), x, w) == 3 * 2 * x.size * 4 * 4 * 12


@pytest.mark.parametrize(
    ("shape", "factors", "taps", "padding"),
    [
        ((2, 9, 8), (4,), (7,), "SAME"),
        ((2, 9, 8), (3,), (2,), [(1, 0)]),
        ((1, 5, 6, 8), (3, 1), (5, 3), "VALID"),
        ((1, 5, 6, 8), (2, 2), (1, 3), [(0, 0), (2, 2)]),
        ((1, 5, 6, 8), (2, 2), (1, 1), [(1, 0), (0, 0)]),
        ((1, 3, 4, 4, 8), (1, 2, 2), (3, 3, 3), [(2, 0), (1, 1), (1, 1)]),
    ],
)
def test_any_factor_rank_and_filter(shape, factors, taps, padding):
    def layer(x, w):
        for axis, factor in enumerate(factors, 1):
            x = x.repeat(factor, axis)
        return conv(x, w, padding)

    step, arrays = step_of(layer), integers(0, shape, (*taps, 8, 3))
    assert_trees_exact(jax.jit(native(step))(*arrays), jax.jit(step)(*arrays))
    assert not has_an_array_of(arrays[0].size * math.prod(factors), native(step), *arrays)


def test_a_pointwise_layer_runs_before_the_upsampling():
    step = step_of(lambda x, w: conv(resized(x, 2), w))
    x, w = integers(0, (2, 5, 7, 8), (1, 1, 8, 12))
    assert_trees_exact(jax.jit(native(step))(x, w), jax.jit(step)(x, w))
    assert flops(native(step), x, w) == 3 * 2 * x.size * 12


def test_the_folded_layer_has_its_tails():
    def network(x, first, second, b):
        return jax.nn.silu(conv(resized(jax.nn.silu(conv(x, first)), 2), second) + b).sum()

    gradient, arrays = (
        jax.grad(network, 1),
        normal(0, (2, 6, 6, 4), (3, 3, 4, 64), (3, 3, 64, 64), 64),
    )
    assert_close(jax.jit(native(gradient))(*arrays), gradient(*arrays), 1e-4)
    rows = jaxconv.report(native(gradient), *arrays).rows
    assert [" + " in each.operation for each in rows] == [True, True, True, False]


def test_in_bfloat16_the_weights_are_added_in_float32():
    x, w = np.ones((1, 4, 1), jnp.bfloat16), np.array([256, 1, 1], jnp.bfloat16).reshape(3, 1, 1)
    y = jax.jit(native(lambda x, w: conv(x.repeat(3, 1), w)))(x, w)
    assert y[0, 4, 0] == 258


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w: conv(jnp.tile(x, (1, 2, 2, 1)), w),
        lambda x, w: conv(x.repeat(2, 0), w),
        lambda x, w: conv(x[:, np.array([0, 0, 1, 1, 2, 2, 3, 3, 4, 3])], w),
        lambda x, w: conv(jax.image.resize(x, (2, 12, 7, 4), "nearest"), w),
        jax.default_matmul_precision("highest")(lambda x, w: conv(resized(x, 2), w)),
    ],
    ids=["tiles", "samples", "other indices", "no whole factor", "highest"],
)
def test_nothing_else_is_folded(layer):
    step, arrays = step_of(layer), integers(0, (2, 5, 7, 4), (3, 3, 4, 12))
    assert_trees_exact(jax.jit(native(step))(*arrays), jax.jit(step)(*arrays))
    assert flops(native(step), *arrays) == flops(step, *arrays)


@pytest.mark.uses_lax
@pytest.mark.parametrize(("side", "is_folded"), [(17, False), (18, True)])
def test_a_tiny_image_is_upsampled_as_written(side, is_folded):
    layer, arrays = (
        lambda x, w: conv(resized(x, 2), w),
        normal(0, (1, side, side, 32), (3, 3, 32, 32)),
    )
    assert (flops(jaxconv.accelerate(layer), *arrays) < flops(layer, *arrays)) == is_folded


@pytest.mark.parametrize(("taps", "is_folded"), [(512, True), (513, False)])
def test_a_very_long_filter_is_not_folded(taps, is_folded):
    layer, arrays = (lambda x, w: conv(x.repeat(2, 1), w)), normal(0, (1, 600, 1), (taps, 1, 1))
    assert (flops(native(layer), *arrays) < flops(layer, *arrays)) == is_folded


def test_a_float32_result_of_bfloat16_operands_sees_no_rounded_weights():
    def layer(x, w):
        return lax.conv(x.repeat(2, 2), w, (1,), "SAME", preferred_element_type=np.float32)

    arrays = [each.astype(jnp.bfloat16) for each in normal(0, (2, 8, 40), (8, 8, 3))]
    assert_close(jax.jit(native(layer))(*arrays), layer(*arrays))


def test_a_nan_reaches_only_the_windows_that_hold_it():
    x, w = normal(0, (1, 16, 16, 32), (3, 3, 32, 32))
    x, layer = x.at[0, 5, 9, 0].set(np.nan), lambda x, w: conv(resized(x, 2), w)
    assert (np.isnan(jax.jit(native(layer))(x, w)) == np.isnan(layer(x, w))).all()


def filtered(x, w, axis, mode="valid"):
    lines = jnp.moveaxis(x, axis, -1)
    y = jax.vmap(lambda line: jnp.convolve(line, w, mode))(lines.reshape(-1, x.shape[axis]))
    return jnp.moveaxis(y.reshape(*lines.shape[:-1], -1), -1, axis)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("mode", ["valid", "same"])
def test_a_separable_filter_needs_no_transposes(axis, mode):
    def step(x, w):
        y, pullback = jax.vjp(lambda x: filtered(filtered(x, w, axis, mode), w, axis, mode), x)
        return y, *pullback(lax.rem(y, 3.0))

    arrays = integers(0, (12, 14, 16, 3), 5)
    assert_trees_exact(jax.jit(native(step))(*arrays), jax.jit(step)(*arrays))
    assert " transpose(" not in jax.jit(native(step)).lower(*arrays).compile().as_text()


@pytest.mark.parametrize("channels", [1, 3, 15, 16])
def test_a_blur_along_two_axes_leaves_nothing_in_lax(channels):
    def step(x, w):
        y, pullback = jax.vjp(lambda x: filtered(filtered(x, w, 2), w, 1), x)
        return y, *pullback(lax.rem(y, 3.0))

    arrays = integers(0, (3, 20, 24, channels), 5)
    assert_trees_exact(jax.jit(native(step))(*arrays), jax.jit(step)(*arrays))
    assert "stablehlo.convolution" not in lowered(native(step), *arrays)
