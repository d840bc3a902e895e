"""A pass reads a quantised image where it lies, and accounts for its zero point."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import (
    anything,
    assert_exact,
    assert_trees_exact,
    eligible_by_pass,
    in_one_program,
    lowered,
)
from jax import lax
from programs import kernels_in

import jaxconv
from jaxconv import accelerate
from jaxconv._tools import reference
from jaxconv._tools.case import Case

PROBLEMS = {
    "depthwise, in two lines": "3x11x19x24 k3 g24 p1",
    "depthwise, strided": "1x13x20x40 k5 g40 s2 p2",
    "depthwise, in a volume": "1x4x5x9x16 k3 g16 p1",
    "depthwise, along a line": "2x50x20 k9 g20 d2 p16:0",
    "small groups": "1x7x9x32 k3 g8 p1",
    "whole words": "2x6x7x24 k3 o20 p1",
    "ragged words": "2x5x9x11x7 k3x1x3 o4 p0:2,0,1:0",
    "joined taps": "2x9x35x3 k5 o40 s2 p2",
    "one channel": "1x20x50x1 k5 p2",
    "pointwise": "1x9x9x16 o24",
    "a padding and a crop": "1x12x20x16 k3 p1:-1",
    "taps that meet only padding": "1x2x1x32 k5 g32 p2",
    "windows that meet only padding": "1x3x17x2 k3 o16 d2 p9",
    "a border that reflects": "1x9x20x16 k3 g16 p1 reflect",
    "channels in slices": "1x4x4x1301 k3 o16 p1",
}


def expected(case, x, w, zero):
    return reference.fprop(x.astype(int) - zero, w, case.geometry)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("name", PROBLEMS)
def test_every_kernel(isa, name, dtype):
    case = Case.parse(PROBLEMS[name])
    x, w = anything(0, case.x, dtype), anything(1, case.w, np.int8)

    def layer(algorithm, x, w, zero):
        options = case.options | {"algorithm": algorithm}
        return jaxconv.quantized_conv(x, w, 1, x_zero_point=zero, **options)

    algorithms = eligible_by_pass(case, np.int8)["fprop"]
    for algorithm, found in in_one_program(layer, algorithms, x, w, 101):
        assert_exact(found, np.float32(expected(case, x, w, 101)), np.float32, algorithm)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("text", ["1x20x21x48 k3 g48 p1", "1x20x21x48 k3 o70 p1"])
def test_a_layer_is_one_call(text, is_constant, dtype):
    case = Case.parse(text)
    x, w = anything(0, case.x, dtype), anything(1, case.w, np.int8)
    bias = np.arange(case.w[-1], dtype=np.int32)

    def layer(x, given, zero):
        own, zero = (w, 3) if is_constant else (given, zero)
        return jaxconv.quantized_conv(x, own, 1, bias, x_zero_point=zero, **case.options)

    assert kernels_in(layer, x, w, 3) == {"filled_fprop" if is_constant else "centred_fprop": 1}
    assert not {"stablehlo.pad", "stablehlo.xor"} & set(lowered(layer, x, w, 3).split())
    for zero in (3,) if is_constant else (3, 0, np.iinfo(dtype).min, np.iinfo(dtype).max):
        assert_exact(jax.jit(layer)(x, w, zero), expected(case, x, w, zero) + bias, np.float32)


@pytest.mark.parametrize("text", ["2x9x40x3 k3 g3 p1", "2x9x9x20 k3 o8 p1"])
def test_with_the_channels_first(isa, text):
    case = Case.parse(text)
    x, w = anything(0, case.x, np.uint8), anything(1, case.w, np.int8)
    options = case.options | {"layout": "channels_first", "x_zero_point": 7}
    found = jaxconv.quantized_conv(np.moveaxis(x, 3, 1), w.transpose(3, 2, 0, 1), 1, **options)
    assert_exact(found, np.moveaxis(expected(case, x, w, 7), 3, 1), np.float32)


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)])
def test_under_vmap(axes):
    case = Case.parse("1x9x9x16 k3 o8 p1")
    stacks = (
        anything(0, (3, *case.x), np.uint8),
        anything(1, (3, *case.w), np.int8),
        np.int32([0, 7, 255]),
    )
    arrays = [each[0] if axis is None else each for each, axis in zip(stacks, axes, strict=True)]

    def layer(x, w, zero):
        return jaxconv.quantized_conv(x, w, 1, x_zero_point=zero, **case.options)

    for n, found in enumerate(jax.jit(jax.vmap(layer, axes))(*arrays)):
        own = [each[0 if axis is None else n] for each, axis in zip(stacks, axes, strict=True)]
        assert_exact(found, expected(case, *own), np.float32)


def padded(x, gap=0, channels=0):
    return lax.pad(x, np.int8(7), [(0, 0, 0), (1, 1, gap), (2, 0, 0), (channels, -channels, 0)])


def signed(x):
    return (x ^ 128).view(np.int8)


def check(layer, calls):
    arrays = anything(0, (1, 40, 40, 16), np.uint8), anything(0, (3, 3, 16, 16), np.int8)
    assert set(kernels_in(accelerate(layer), *arrays)) & {"filled_fprop", "centred_fprop"} == calls
    stock = jax.jit(lambda x, w: layer(x, w, "xla"))
    assert_trees_exact(jax.jit(accelerate(layer))(*arrays), stock(*arrays))


@pytest.mark.uses_lax
@pytest.mark.parametrize(
    ("prepare", "padding", "is_ours"),
    [
        (lambda x: padded((x ^ 129).view(np.int8)), "VALID", True),
        (lambda x: padded(signed(x // 2)), ((0, -2), (-1, 0)), True),
        (signed, "SAME", True),
        (lambda x: padded(signed(x)), "SAME", False),
        (lambda x: padded(signed(x), gap=1), "VALID", False),
        (lambda x: padded(signed(x), channels=1), "VALID", False),
        (lambda x: (x ^ jnp.arange(16, dtype=np.uint8)).view(np.int8), "SAME", False),
    ],
    ids=["another mask", "a crop", "zeros", "two paddings", "gaps", "channels", "many masks"],
)
def test_images_as_others_prepare_them(prepare, padding, is_ours):
    def layer(x, w, algorithm="auto"):
        return jaxconv.conv(prepare(x), w, padding=padding, algorithm=algorithm)

    check(layer, {"filled_fprop"} if is_ours else set())


@pytest.mark.uses_lax
@pytest.mark.parametrize(
    ("excess", "is_ours"),
    [
        (lambda w: 7 * w.sum((0, 1, 2), np.int32), True),
        (lambda w: 6 * w.sum((0, 1, 2), np.int32), False),
        (lambda w: 7 * w.sum((0, 1, 3), np.int32), False),
        (lambda w: 7 * (w // 2).sum((0, 1, 2), np.int32), False),
        (lambda w: 7 * lax.reduce_sum(w.astype(np.int8), (0, 1, 2)).astype(np.int32), False),
    ],
    ids=["the zero point's", "another number", "other axes", "other weights", "sums that wrap"],
)
def test_biases_as_others_prepare_them(excess, is_ours):
    def layer(x, w, algorithm="auto"):
        bias = np.arange(16, dtype=np.int32) - excess(w)
        return jaxconv.conv(padded(signed(x)), w, bias, padding="VALID", algorithm=algorithm)

    check(layer, {"centred_fprop" if is_ours else "filled_fprop"})


@pytest.mark.uses_lax
def test_a_zero_point_of_zero_beside_a_padding_of_zeros():
    def layer(x, w, algorithm="auto"):
        bias = np.arange(16, dtype=np.int32) - 0 * w.sum((0, 1, 2), np.int32)
        return jaxconv.conv(x.view(np.int8), w, bias, algorithm=algorithm)

    check(layer, set())
