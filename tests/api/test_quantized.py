"""`quantized_conv`, and the CPU's dot products of bytes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import anything, assert_exact, calls_in, lowered, one_pass

import jaxconv
from jaxconv import quantized_conv
from jaxconv._core.epilogue import ACTIVATIONS
from jaxconv._tools import reference
from jaxconv._tools.case import Case


@pytest.mark.sampled(1, emulator=3)
@pytest.mark.parametrize(
    ("x_type", "zero", "out_dtype", "out_zero"),
    [(np.int8, 0, np.float32, 0), (np.uint8, 3, np.int8, -7), (np.int8, -128, np.uint8, 200)],
)
@pytest.mark.parametrize(
    "text", ["2x7x6x8 k3 o20 s2x1 p2:-1,1", "1x9x5x6 k3 g6 d2 p2 flip reflect,zeros", "3x12 o5"]
)
def test_it_follows_its_formula(backend, text, x_type, zero, out_dtype, out_zero):
    case = Case.parse(text)
    x, w = anything(0, case.x, x_type), anything(1, case.w, np.int8)
    bias = anything(2, case.w[-1], np.int16).astype(np.int32)
    scale = 2.0 ** -(np.arange(case.w[-1]) % 3 * 3 + 3)  # exact, with ties and with saturation
    expected = (reference.fprop(x.astype(int) - zero, w, case.geometry) + bias) * scale
    if out_dtype != np.float32:
        expected = np.clip(
            np.rint(expected) + out_zero, np.iinfo(out_dtype).min, np.iinfo(out_dtype).max
        )

    def run(x_zero_point):
        options = case.options | {"out_zero_point": out_zero, "out_dtype": out_dtype}
        return quantized_conv(x, w, scale, bias, x_zero_point=x_zero_point, **options)

    for result in (run(zero), jax.jit(run)(zero)):
        assert_exact(result, expected, out_dtype)
    assert calls_in(lowered(run, zero)) == {"fprop": 1}


@pytest.mark.parametrize("terms", [2**17, 140_001])
def test_a_zero_point_cancels_in_a_long_sum(terms):
    x, w = np.ones((1, terms), np.int8), np.full((1, terms, 2), [127, -128], np.int8)
    assert quantized_conv(x, w, 1, x_zero_point=1).tolist() == [[0, 0]]


def test_ties_go_to_even():
    x, w = np.int8([[1], [3], [5], [-1], [-3]]), np.int8([[[1]]])
    y = quantized_conv(x, w, 0.5, out_zero_point=1, out_dtype=np.int8)
    assert y.ravel().tolist() == [1, 3, 3, 1, -1]


def test_channels_first_with_an_activation_and_under_vmap():
    x, w = anything(0, (2, 3, 4, 9), np.uint8), anything(1, (5, 4, 3), np.int8)
    options = {"layout": "channels_first", "activation": "relu"}
    y = jax.vmap(lambda x: quantized_conv(x, w, 0.25, x_zero_point=100, **options))(x)
    assert_exact(y, jaxconv.conv(jnp.float32(x) - 100, jnp.float32(w), **options) / 4)


@pytest.mark.parametrize("name", ["fprop", "dgrad"])
@pytest.mark.parametrize(
    "text", ["2x9x8x24 k3 o72 s2 p1 g2", "1x3x3x1100 k3 o80 p1", "1x500x4 k400"]
)
def test_no_partial_sum_saturates(isa, text, name):
    case = Case.parse(text)
    for arrays in (
        [anything(seed, shape, np.int8) for seed, shape in enumerate((case.x, case.w, case.y))],
        [np.full(shape, v, np.int8) for v, shape in ((127, case.x), (-128, case.w), (127, case.y))],
    ):
        expected = case.expected(*arrays)[name == "dgrad"]
        assert_exact(one_pass(name, case, *arrays, alpha=3), 3 * expected, np.int32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones((4, 2), np.float32)}, TypeError, "x must be int8 or uint8"),
        ({"w": np.ones((3, 2, 3), np.uint8)}, TypeError, "w int8"),
        ({"w": np.ones((3, 5, 3), np.int8)}, ValueError, "x must have 5 channels"),
        ({"scale": np.ones(2)}, ValueError, r"scale must have shape \(3,\)"),
        ({"bias": np.ones(3, np.float32)}, TypeError, "bias must be int32"),
        ({"bias": np.ones(1, np.int32)}, ValueError, r"bias must have shape \(3,\)"),
        ({"x_zero_point": -1}, ValueError, "x_zero_point must be from 0 to 255"),
        ({"x_zero_point": 0.5}, TypeError, "x_zero_point must be one integer"),
        ({"out_zero_point": 1}, ValueError, "out_zero_point must be from 0 to 0 for float32"),
        ({"out_scale": 2}, ValueError, "out_scale is only for a result in int8 or uint8"),
        ({"out_scale": 0, "out_dtype": np.int8}, ValueError, "out_scale must be positive"),
        ({"out_scale": [1, 2], "out_dtype": np.int8}, ValueError, r"out_scale must have shape"),
        ({"out_dtype": np.int32}, TypeError, "out_dtype must be a float type, int8 or uint8"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"x": np.ones((4, 2), np.uint8), "w": np.ones((3, 2, 3), np.int8), "scale": 1.0}
    with pytest.raises(error, match=message):
        quantized_conv(**arguments | changes)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_acts_on_the_real_value(activation):
    x, w = np.arange(256).astype(np.uint8)[:, None], np.int8([[[1, -1]]])
    options = {"x_zero_point": 100, "activation": activation, "out_dtype": np.int8}
    steps = np.float32([6 / 127, 0.25])
    real = np.asarray(ACTIVATIONS[activation](0.1 * (x - 100.0) * w[0]))
    y = jax.jit(lambda steps: quantized_conv(x, w, 0.1, out_scale=steps, **options))(steps)
    assert np.abs(y - np.clip(real / steps, -128, 127)).max() < 0.501
    if activation not in ("relu", "leaky_relu"):
        with pytest.raises(ValueError, match=f"'{activation}' needs out_scale"):
            quantized_conv(x, w, 0.1, **options)


def test_the_rescaling_is_part_of_the_pass_without_enable():
    x, w = np.ones((2, 40, 16), np.int8), np.ones((3, 16, 16), np.int8)
    text = lowered(lambda x, w: quantized_conv(x, w, 0.1, activation="relu"), x, w)
    assert ("@jaxconv_fused_fprop" in text, "stablehlo.multiply" in text) == (True, False)


def test_relu6_to_bytes():
    options = {"activation": "relu6", "out_scale": 6 / 255, "out_dtype": np.uint8}
    y = quantized_conv(np.uint8([[10], [30], [90]]), np.int8([[[1]]]), 0.1, **options)
    np.testing.assert_allclose(y.ravel(), [42.5, 127.5, 255], rtol=0, atol=0.5)
