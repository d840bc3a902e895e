"""Packed terms take the pixels under a row of taps as one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_exact, check_exact, integers
from jax import lax
from programs import kernels_in

import jaxconv
from jaxconv import accelerate


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [np.int8, jnp.bfloat16])
@pytest.mark.parametrize(
    "text",
    [
        "2x12x16x3 k4 s4 o40",
        "1x14x21x3 k7 s7 o24",
        "2x9x15x1 k3x5 s2x5 p1,0 o17",
        "1x4x6x8x5 k2 s2 o16",
        "2x30x3 k3 s3 o32",
        "2x12x18x3 k4 s4 o40",
        "2x12x16x3 k4 s4 o40 flip",
        "3x9x28x1 k3 o32 p1",
        "1x15x37x3 k7 s2 o64 p3",
        "1x5x2x3 k3x7 o64 p1,6:9",
        "2x9x30x2 k3x5 o48 p1,-2:1",
        "2x900x1 k81 s5 o32 p40",
        "1x3000x1 k1500 s700 o64",
        "1x300x3 k3 s70 o16 p100",
        "1x4x9x9x5 k3 o64 p1 circular,reflect,zeros",
    ],
)
def test_rows_of_taps_fill_words(isa, text, dtype):
    check_exact(text, dtype)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_nan_reaches_only_its_own_windows(isa, stride):
    x, w = np.ones((1, 6, 40, 3), jnp.bfloat16), np.ones((3, 3, 3, 64), jnp.bfloat16)
    x[0, 2, 20] = x[0, 4, 0] = np.nan
    options = {"stride": stride, "padding": 1}
    expected = jaxconv.conv(x, w, **options, algorithm="direct")
    assert_exact(jaxconv.conv(x, w, **options, algorithm="implicit_gemm"), expected)


@pytest.mark.parametrize("order", ["HWIO", "OIHW"])
@pytest.mark.parametrize("is_constant", [False, True])
def test_in_either_order_of_a_filter_that_may_be_prepared(isa, order, is_constant):
    shape = (4, 4, 3, 96) if order == "HWIO" else (96, 3, 4, 4)
    x, w = integers(0, (1, 64, 64, 3), shape, dtype=jnp.bfloat16)

    def layer(x, given):
        numbers = "NHWC", order, "NHWC"
        return lax.conv_general_dilated(
            x, w if is_constant else given, (4, 4), "VALID", dimension_numbers=numbers
        )

    assert_exact(jax.jit(accelerate(layer))(x, w), layer(x, w), jnp.bfloat16)


def test_with_cached_frames(isa):
    shapes = (2, 2, 32, 32, 3), (2, 4, 32, 32, 3), (3, 4, 4, 3, 64)
    arrays = integers(0, *shapes, dtype=jnp.bfloat16)

    def layer(cache, clip, w):
        x, numbers = jnp.concatenate([cache, clip], 1), ("NDHWC", "DHWIO", "NDHWC")
        return lax.conv_general_dilated(x, w, (1, 4, 4), "VALID", dimension_numbers=numbers)

    assert "cached_fprop" in kernels_in(accelerate(layer), *arrays)
    assert_exact(jax.jit(accelerate(layer))(*arrays), layer(*arrays), jnp.bfloat16)
