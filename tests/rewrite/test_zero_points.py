"""Our own threads pad a quantised image with its zero point, and move uint8 down into int8."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import anything, assert_exact, assert_trees_exact
from jax import lax
from programs import kernels_in

import jaxconv
from jaxconv import accelerate
from jaxconv._tools import reference
from jaxconv._tools.case import Case


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(
    ("text", "is_ours"),
    [
        ("3x37x41x24 k3 g24 p1", True),
        ("1x20001x3 k5 o8 p4:0", True),
        ("2x5x9x11x20 k3x1x3 o4 p0:2,0,1:0", True),
        ("2x40x9x30 k3x1 o4 p1,0", True),
        ("1x32x32x16 k3 p1", True),
        ("1x32x31x16 k3 p1", False),
        ("1x300x16x4 k3 p1", True),
        ("1x300x21x3 k3 p1", False),
        ("1x40x40x16 k3 p1:-1", False),
    ],
)
def test_a_layer(text, is_ours, dtype):
    case = Case.parse(text)
    x, w = anything(0, case.x, dtype), anything(0, case.w, np.int8)

    def layer(x, w, zero):
        return jaxconv.quantized_conv(x, w, 1, x_zero_point=zero, **case.options)

    assert ("pad" in kernels_in(layer, x, w, 3)) == is_ours
    for zero in (3, 100):
        expected = reference.fprop(x.astype(int) - zero, w, case.geometry)
        assert_exact(jax.jit(layer)(x, w, zero), expected, np.float32)


@pytest.mark.parametrize(("dtype", "copies"), [(np.int8, 0), (np.uint8, 2)])
def test_without_a_padding_only_uint8_is_copied(dtype, copies):
    def layers(x, w):
        for _ in range(2):
            options = {"x_zero_point": 3, "out_zero_point": 3, "out_dtype": dtype}
            x = jaxconv.quantized_conv(x, w, 1, **options)
        return x

    x, w = anything(0, (1, 40, 40, 16), dtype), np.eye(16, dtype=np.int8)[None, None]
    assert kernels_in(layers, x, w)["pad"] == copies
    assert_exact(jax.jit(layers)(x, w), x, dtype)


def padded(x, gap=0):
    return lax.pad(x, np.int8(7), [(0, 0, 0), (1, 1, gap), (2, 0, 0), (0, 0, 0)])


@pytest.mark.parametrize(
    "prepare",
    [
        lambda x: padded((x ^ 129).view(np.int8)),
        lambda x: padded(x.view(np.int8)),
        lambda x: padded((x // 2 ^ 128).view(np.int8)),
        lambda x: padded((x ^ 128).view(np.int8), gap=1),
        lambda x: (x ^ jnp.arange(16, dtype=np.uint8)).view(np.int8),
    ],
    ids=["another mask", "no mask", "a loop of XLA's", "gaps", "a mask for each channel"],
)
def test_xla_keeps_the_near_misses(prepare):
    def layer(x, w):
        return jaxconv.conv(prepare(x), w)

    arrays = anything(0, (1, 40, 40, 16), np.uint8), anything(0, (3, 3, 16, 8), np.int8)
    assert "pad" not in kernels_in(accelerate(layer), *arrays)
    assert_trees_exact(jax.jit(accelerate(layer))(*arrays), jax.jit(layer)(*arrays))
