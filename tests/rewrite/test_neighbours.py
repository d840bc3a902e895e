"""Work beside the convolutions that is ours only because our threads are at hand."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_trees_close, assert_trees_exact, integers, lowered
from programs import conv, kernels_in, with_gradients

import jaxconv
from jaxconv import accelerate
from jaxconv._rewrite import hook


def branches(x, w, *filters, between=lambda parts: parts):
    parts = between([jax.nn.relu(conv(x, each)) for each in filters])
    return conv(jnp.concatenate(parts, -1), w)


def arrays_for(widths, pixels=(2, 15, 17), dtype=np.float32):
    shapes = (*pixels, 16), (1, 1, sum(widths), 24), *((1, 1, 16, each) for each in widths)
    return integers(0, *shapes, dtype=dtype)


@pytest.mark.parametrize(
    ("widths", "dtype"),
    [((8, 32), np.float32), ((17, 70, 23), np.float32), ((32, 46), jnp.bfloat16)],
)
def test_a_concatenation_between_kernels_is_ours(isa, widths, dtype):
    arrays = arrays_for(widths, dtype=dtype)
    assert "jaxconv_concatenate" in lowered(accelerate(branches), *arrays)
    assert_trees_exact(jax.jit(accelerate(branches))(*arrays), jax.jit(branches)(*arrays))


def test_its_gradients_and_its_row_in_a_report():
    arrays = arrays_for((16, 32))
    expected = jax.jit(with_gradients(branches))(*arrays)
    with hook.rerouting("auto"):
        assert "concatenate" in [row.operation for row in jaxconv.report(branches, *arrays).rows]
        actual = jax.jit(with_gradients(branches))(*arrays)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 0.1), actual, expected)


@pytest.mark.parametrize(
    "arrays",
    [
        arrays_for((16, 32), pixels=(1, 15, 17)),
        arrays_for((7, 41)),
        arrays_for((33, 45), dtype=jnp.bfloat16),
    ],
    ids=["small", "narrow", "half a word"],
)
def test_xla_keeps_the_other_concatenations(arrays):
    assert "stablehlo.concatenate" in lowered(accelerate(branches), *arrays)


@pytest.mark.uses_lax
def test_a_dense_block_stays_on_our_threads_once_it_is_large(isa):
    """Its first concatenation is too small for them."""

    def block(x, first, *layers):
        x = conv(x, first)
        for w in layers:
            y = conv(jax.nn.relu(x - np.arange(x.shape[-1], dtype=np.float32)), w)
            x = jnp.concatenate([x, jnp.clip(y, -3, 3)], -1)
        return x

    widths = 48, 60, 72, 84
    arrays = integers(0, (1, 16, 16, 16), (1, 1, 16, 48), *((1, 1, each, 12) for each in widths))
    found = kernels_in(accelerate(block), *arrays)
    assert (found["concatenate"], found["program"]) == (2, 2)
    assert_trees_exact(jax.jit(accelerate(block))(*arrays), jax.jit(block)(*arrays))


def test_xla_keeps_one_that_it_could_fuse_with_its_own_work():
    def flipped(*arrays):
        return branches(*arrays, between=lambda parts: [parts[0], parts[1][..., ::-1]])

    assert "stablehlo.concatenate" in lowered(accelerate(flipped), *arrays_for((16, 32)))


UPSAMPLINGS = {
    "resize": (lambda y: jax.image.resize(y, (2, 30, 51, 32), "nearest"), True),
    "rows": (lambda y: y.repeat(3, 1), True),
    "columns": (lambda y: y.repeat(5, 2), True),
    "samples": (lambda y: y.repeat(2, 0), False),
    "channels": (lambda y: y.repeat(2, 3), False),
    "tiles": (lambda y: jnp.tile(y, (1, 2, 1, 1)), False),
    "transposed": (lambda y: y.swapaxes(1, 2).repeat(2, 1), False),
}


@pytest.mark.parametrize("name", UPSAMPLINGS)
def test_it_upsamples_a_part_itself(isa, name):
    upsample, is_ours = UPSAMPLINGS[name]

    def top_down(x, w, fine, v):
        coarse = upsample(jax.nn.relu(conv(x, w)))
        joined = jnp.concatenate([coarse, conv(fine, w), coarse], -1)
        return conv(joined, v)

    *pixels, channels = jax.eval_shape(upsample, np.float32(np.ones((2, 15, 17, 32)))).shape
    shapes = (2, 15, 17, 16), (1, 1, 16, 32), (*pixels, 16), (1, 1, 2 * channels + 32, 24)
    arrays = integers(0, *shapes)
    assert ("jaxconv_concatenate" in lowered(accelerate(top_down), *arrays)) == is_ours
    assert_trees_exact(jax.jit(accelerate(top_down))(*arrays), jax.jit(top_down)(*arrays))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("keeps", [False, True], ids=["dead", "still needed"])
def test_a_gate_between_kernels_overwrites_only_an_image_that_is_dead(isa, dtype, keeps):
    def block(x, w, v):
        y = conv(x, w)
        return conv(y * y.max((1, 2), keepdims=True), v), y if keeps else None

    arrays = integers(0, (2, 15, 17, 2), (1, 1, 2, 35), (1, 1, 35, 24), dtype=dtype)
    (call,) = re.findall("jaxconv_program.*", lowered(accelerate(block), *arrays))[:1]
    assert ("output_operand_alias<" in call) != keeps
    assert_trees_exact(jax.jit(accelerate(block))(*arrays), jax.jit(block)(*arrays))


@pytest.mark.parametrize(("outputs", "waits"), [(29, True), (28, False)])
def test_a_large_filter_is_updated_without_a_copy(outputs, waits):
    def step(w, x, dy):
        dx, dw = jax.vjp(conv, x, w)[1](dy)
        return w - dw, dx

    arrays = integers(0, (3, 3, 64, outputs), (2, 8, 8, 64), (2, 8, 8, outputs))
    ours = jax.jit(accelerate(step), donate_argnums=0)
    compiled = ours.lower(*arrays).compile().as_text()
    assert ("jaxconv_fused_wgrad" in compiled) == waits
    assert not (waits and " copy(" in compiled)
    assert_trees_close(ours(*map(jnp.asarray, arrays)), jax.jit(step)(*arrays))


def test_no_wgrad_waits_for_a_dgrad_that_follows_from_one():
    def step(w, x, dy):
        gradients = jax.vjp(conv, x, w)[1]
        dx, dw = gradients(dy)
        return dx, gradients(dy * jnp.sign(dw.max()))

    arrays = integers(0, (1, 1, 128, 128), (2, 8, 8, 128), (2, 8, 8, 128))
    assert kernels_in(accelerate(step), *arrays) == {"dgrad": 2, "fused_wgrad": 1, "wgrad": 1}
    assert_trees_exact(jax.jit(accelerate(step))(*arrays), jax.jit(step)(*arrays))


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "is_ours"),
    [
        (1, 128, 1030, True),
        (2, 2048, 64, True),
        (3, 128, 1030, False),
        (1, 128, 1000, False),
        (1, 4096, 63, False),
    ],
)
def test_a_classifiers_last_layer(isa, rows, inputs, outputs, is_ours):
    def classify(x, w, matrix):
        return conv(x, w).max((1, 2)) @ matrix

    arrays = integers(0, (rows, 8, 8, 16), (1, 1, 16, inputs), (inputs, outputs))
    assert ("dot_general" not in lowered(accelerate(classify), *arrays)) == is_ours
    assert_trees_exact(jax.jit(accelerate(classify))(*arrays), jax.jit(classify)(*arrays))
    assert "dot_general" in lowered(accelerate(jnp.matmul), np.ones((rows, inputs)), arrays[2])


@pytest.mark.parametrize(
    ("rows", "outputs", "result", "is_ours"),
    [
        ((1,), 1030, np.int32, True),
        ((3,), 1030, np.int32, False),
        ((2, 8, 8), 24, np.int32, True),
        ((2, 8, 8), 24, np.int8, False),
    ],
)
def test_a_dense_layer_in_int8(isa, rows, outputs, result, is_ours):
    def layers(x, w, a, matrix):
        return conv(x, w), jnp.dot(a, matrix, preferred_element_type=result)

    rng = np.random.default_rng(0)
    bytes_ = (rng.integers(-128, 128, each, np.int8) for each in ((*rows, 130), (130, outputs)))
    arrays = *integers(0, (2, 8, 8, 16), (1, 1, 16, 16)), *bytes_
    assert ("dot_general" not in lowered(accelerate(layers), *arrays)) == is_ours
    assert_trees_exact(jax.jit(accelerate(layers))(*arrays), jax.jit(layers)(*arrays))


@pytest.mark.parametrize(("side", "is_ours"), [(32, True), (31, False)])
def test_a_narrow_image_is_quantised_between_kernels(side, is_ours):
    def layers(x, w):
        y = conv(x, w)
        y = jnp.round(y * (127 / jnp.abs(y).max())).astype(np.int8)
        return jaxconv.conv(y, w.astype(np.int8))

    arrays = integers(0, (1, side, side, 16), (1, 1, 16, 16))
    assert ("program" in kernels_in(accelerate(layers), *arrays)) == is_ours
    assert_trees_exact(jax.jit(accelerate(layers))(*arrays), jax.jit(layers)(*arrays))


@pytest.mark.parametrize(("channels", "is_ours"), [(8, True), (7, False)])
def test_a_gate_on_few_channels_runs_between_kernels(channels, is_ours):
    def layers(x, w):
        y = conv(x, w)
        return conv(y * y.max((1, 2), keepdims=True), w)

    arrays = integers(0, (1, 50, 50, channels), (3, 3, channels, channels))
    assert ("program" in kernels_in(accelerate(layers), *arrays)) == is_ours
    assert_trees_exact(jax.jit(accelerate(layers))(*arrays), jax.jit(layers)(*arrays))
