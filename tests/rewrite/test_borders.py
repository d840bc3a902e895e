"""Paddings become the convolution's own border, and cached frames are read where they lie."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_trees_exact, integers, lowered
from flax import linen
from jax import lax
from programs import conv, kernels_in, normal, step_of

import jaxconv

native = functools.partial(jaxconv.accelerate, algorithm="native")
MODES = ["wrap", "reflect", "symmetric", "edge"]


def is_made(shape, function, *arrays):
    return f"tensor<{'x'.join(map(str, shape))}xf32>" in lowered(function, *arrays)


def check(layer, padded_shape, *shapes, is_folded=True):
    step, arrays = step_of(layer), integers(0, *shapes)
    assert_trees_exact(jax.jit(native(step))(*arrays), jax.jit(step)(*arrays))
    assert is_made(padded_shape, step, *arrays)
    assert is_made(padded_shape, native(step), *arrays) != is_folded


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("widths", [((1, 1), (1, 1)), ((2, 0), (1, 3)), ((0, 0), (4, 4))])
def test_the_padded_image_is_never_made(mode, widths):
    def layer(x, w):
        return conv(jnp.pad(x, ((0, 0), *widths, (0, 0)), mode), w, "VALID")

    padded = (2, 6 + sum(widths[0]), 7 + sum(widths[1]), 4)
    check(layer, padded, (2, 6, 7, 4), (3, 3, 4, 5))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("stride", "dilation", "groups"), [(2, 1, 1), (3, 2, 2), (1, 2, 4)])
def test_any_geometry_with_the_channels_first(mode, stride, dilation, groups):
    def layer(x, w):
        x = jnp.pad(x, ((0, 0), (0, 0), (2, 3)), mode)
        return lax.conv_general_dilated(x, w, (stride,), "VALID", None, (dilation,), None, groups)

    check(layer, (2, 4, 19), (2, 4, 14), (8, 4 // groups, 3))


@pytest.mark.parametrize("padding", ["CIRCULAR", "REFLECT"])
def test_flaxs_paddings(padding):
    model = linen.Conv(5, (3, 5), padding=padding, use_bias=False)

    def layer(x, w):
        return model.apply({"params": {"kernel": w}}, x)

    check(layer, (2, 8, 11, 4), (2, 6, 7, 4), (3, 5, 4, 5))


def with_repeated_frames(clip, w):
    x = jnp.concatenate([clip[:, :1].repeat(2, 1), clip], 1)
    return conv(jnp.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)]), w, "VALID")


@pytest.mark.parametrize("frames", [1, 4])
def test_frames_that_are_repeated_in_front_of_a_clip(frames):
    # The gradient of a single frame's rim has no order, so it comes from a padded array.
    shapes = (1, frames, 6, 7, 4), (3, 3, 3, 4, 5)
    check(with_repeated_frames, (1, frames + 2, 6, 7, 4), *shapes, is_folded=frames > 1)


@pytest.mark.uses_lax
def test_a_clip_with_repeated_frames_stays_causal_to_the_bit():
    clip, w = normal(0, (1, 6, 24, 24, 32), (3, 3, 3, 32, 32))
    layer = jax.jit(jaxconv.accelerate(with_repeated_frames))
    changed = jnp.asarray(clip).at[:, 3:].multiply(1000)
    np.testing.assert_array_equal(layer(clip, w)[:, :3], layer(changed, w)[:, :3])


def test_each_axis_has_a_mode_of_its_own():
    def layer(x, w):
        x = jnp.concatenate([x[:, :, -1:], x, x[:, :, :1]], 2)
        return conv(jnp.pad(x, ((0, 0), (1, 1), (0, 0), (0, 0)), "edge"), w, "VALID")

    check(layer, (2, 8, 9, 4), (2, 6, 7, 4), (3, 3, 4, 5))


NEAR_MISSES = {
    "other pixels": lambda x: jnp.concatenate([x[:, 2:3], x, x[:, 2:3]], 1),
    "another array": lambda x: jnp.concatenate([2 * x[:, :1], x, x[:, -1:]], 1),
    "a mirror image": lambda x: jnp.concatenate([x[:, :1, ::-1], x, x[:, -1:]], 1),
    "another mode at each end": lambda x: jnp.concatenate([x[:, :1], x, x[:, :1]], 1),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_any_other_padding_is_made(name):
    def layer(x, w):
        return conv(NEAR_MISSES[name](x), w, "VALID")

    check(layer, (2, 8, 7, 4), (2, 6, 7, 4), (3, 3, 4, 5), is_folded=False)


def test_dgrad_leaves_out_the_part_that_nothing_reads():
    def layer(x, w):
        return conv(jnp.concatenate([jnp.ones((2, 2, 4)), x], 1), w, "VALID")

    gradient, arrays = (
        jax.grad(lambda x, w: (layer(x, w) ** 2).sum()),
        integers(0, (2, 9, 4), (3, 4, 5)),
    )
    assert_trees_exact(jax.jit(native(gradient))(*arrays), gradient(*arrays))
    assert "2x9x4 k3 o5 p2:0" in jaxconv.report(native(gradient), *arrays).rows[-1].shapes


def test_zeros_beyond_a_border_keep_it_apart():
    def layer(x, w):
        return conv(jnp.pad(x, ((0, 0), (1, 1), (0, 0), (0, 0)), "wrap"), w, "SAME")

    check(layer, (2, 8, 7, 4), (2, 6, 7, 4), (3, 3, 4, 5), is_folded=False)


@pytest.mark.parametrize("mode", MODES)
def test_a_padding_may_be_wider_than_the_image(mode):
    step = step_of(lambda x, w: conv(jnp.pad(x, ((0, 0), (7, 5), (0, 0)), mode), w, "VALID"))
    arrays = integers(0, (2, 3, 4), (5, 4, 6))
    assert_trees_exact(jax.jit(native(step))(*arrays), jax.jit(step)(*arrays))


def test_a_profile_names_the_rims():
    step = step_of(lambda x, w: conv(jnp.pad(x, ((0, 0), (1, 1), (0, 0)), "edge"), w, "VALID"))
    table = jaxconv.profile(jax.jit(native(step)), *normal(0, (2, 64, 16), (3, 16, 16)))
    assert str(table).count("dgrad of a rim") == 2


def with_cached_frames(cache, clip, w, padding=((0, 0), (1, 1), (1, 1))):
    return jax.nn.relu(conv(jnp.concatenate([cache, clip], 1), w, padding))


@pytest.mark.parametrize(
    ("cached", "frames", "channels", "outputs"), [(2, 4, 32, 32), (1, 3, 5, 48), (5, 1, 64, 3)]
)
@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_cached_frames_are_read_where_they_lie(isa, dtype, cached, frames, channels, outputs):
    shapes = [(2, count, 9, 14, channels) for count in (cached, frames)]
    arrays = integers(0, *shapes, (3, 3, 3, channels, outputs), dtype=dtype)
    step = step_of(lambda *a: with_cached_frames(*a).astype(np.float32).clip(0, 2))
    exact = jax.jit(step)(*(each.astype(np.float32) for each in arrays))
    found = jax.jit(native(step))(*arrays)
    assert_trees_exact(
        found[0::3], tuple(a.astype(b.dtype) for a, b in zip(exact[0::3], found[0::3], strict=True))
    )
    assert "stablehlo.concatenate" not in lowered(native(step), *arrays)


@pytest.mark.uses_lax
@pytest.mark.parametrize("outlier", [1, 1e6])
def test_winograd_reads_cached_frames_as_it_reads_joined_ones(isa, outlier):
    cache, clip, w = normal(0, (2, 2, 24, 24, 64), (2, 3, 24, 24, 64), (3, 3, 3, 64, 64))
    cache, clip = (jnp.asarray(each).at[:, 1, 5, 7].multiply(outlier) for each in (cache, clip))
    apart = jaxconv.accelerate(step_of(with_cached_frames))
    joined = jaxconv.accelerate(step_of(lambda x, w: with_cached_frames(x[:, :0], x, w)))
    assert str(jaxconv.report(apart, cache, clip, w)).count("winograd") == 3
    assert kernels_in(apart, cache, clip, w).keys() >= {"cached_fprop", "cached_wgrad"}
    y, *_, dw = jax.jit(joined)(jnp.concatenate([cache, clip], 1), w)
    assert_trees_exact(jax.jit(apart)(cache, clip, w)[0::3], (y, dw))


def test_frames_are_joined_if_something_else_reads_them_so():
    def layer(cache, clip, w):
        return with_cached_frames(cache, clip, w), jnp.concatenate([cache, clip], 1)

    arrays = integers(0, (1, 2, 6, 7, 8), (1, 3, 6, 7, 8), (3, 3, 3, 8, 16))
    assert kernels_in(native(layer), *arrays) == {"fused_fprop": 1}
