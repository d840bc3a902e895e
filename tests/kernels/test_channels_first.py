"""Layers with narrow groups, which the CPU runs with the channels first."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import (
    FLOAT_TYPES,
    PASSES,
    assert_exact,
    assert_trees_close,
    assert_trees_exact,
    channels_first,
    integers,
    lowered,
    one_pass,
    task_of,
    three_passes,
    with_gradients,
)
from jax import lax

import jaxconv
from jaxconv._runtime import backends
from jaxconv._tools import reference
from jaxconv._tools.case import Case

FIRST = {"layout": "channels_first"}
PLANAR = [
    "2x19x21x20 k3 g20 p1",
    "3x70x150x5 k5 g5 p2 flip",
    "2x9x37x18 k3 o54 g18 s2 p1",
    "2x5x50x6 k2x4 o10 g2 s2x3 d2x1 p1,3:0",
    "2x4000x19 k4 g19 pCAUSAL",
    "1x900x3 k500 g3 d2 p400",
    "2x3x4x32x32 k3 o24 g2 p1",
    "1x40x33x3 o3",
    "1x6x40x2 k2 o7 s5x1 d1x20 p0,-2:5",
    "2x6x32x4 k3 g4 s2 p1 circular",
    "1x7x18x3 k3 o2 p2 reflect",
]


def planar_arrays(case, dtype=np.float32):
    return list(map(channels_first, "xwy", case.integers(dtype)))


def rows_of(case):
    return "depthwise/rows" if case.w[-2] == 1 else "implicit_gemm/rows"


def planar_calls(function, *args):
    """Whether each pass of the program has the channels first."""
    return [
        each == "true" for each in re.findall(r"channels_first = (\w+)", lowered(function, *args))
    ]


def transposed_images(function, *args):
    """The transposes and copies that XLA's program still has, of arrays larger than a filter."""
    text = jax.jit(function).lower(*args).compile().as_text()
    shapes = re.findall(r"\[([\d,]+)\]\S* (?:transpose|copy)\(", text)
    return [each for each in shapes if np.prod(list(map(int, each.split(",")))) > 1000]


def check(text, dtype):
    case = Case.parse(text)
    run = functools.partial(three_passes, case, algorithm=rows_of(case), **FIRST)
    arrays = planar_arrays(case, dtype)
    assert planar_calls(run, *arrays) == [True] * 3
    expected = map(channels_first, "yxw", case.expected(*case.integers(dtype)))
    for name, result, wanted in zip(PASSES, jax.jit(run)(*arrays), expected, strict=True):
        assert_exact(result, wanted, np.int32 if dtype == np.int8 else dtype, name)


@pytest.mark.parametrize("text", PLANAR)
def test_small_integers_are_exact(isa, text):
    check(text, np.float32)


@pytest.mark.sampled(9)
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", [*FLOAT_TYPES[1:], np.int8])
@pytest.mark.parametrize("text", PLANAR)
def test_every_type_is_exact(isa, text, dtype):
    check(text, dtype)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("text", PLANAR[:5])
def test_the_epilogue(isa, text, transposed):
    case = Case.parse(text)
    x, w, y = case.integers()
    source, residual = (y, x) if transposed else (x, y)
    (bias,) = integers(0, residual.shape[-1])
    sums = case.expected(x, w, y)[transposed]
    options = case.options | FIRST | {"algorithm": rows_of(case), "activation": "relu6"}
    function = jaxconv.conv
    if transposed:
        spans = zip(y.shape[1:], w.shape[:-2], options["stride"], options["dilation"], strict=False)
        sizes = [(size - 1) * step + (taps - 1) * gap + 1 for size, taps, step, gap in spans]
        ends = zip(case.geometry.pads, sizes, x.shape[1:], strict=False)
        options["padding"] = [(low, size - low - wanted) for (low, _), size, wanted in ends]
        function = jaxconv.conv_transpose
    arrays = map(channels_first, "xwy", (source, w, residual))
    result = jax.jit(lambda x, w, r: function(x, w, bias, residual=r, **options))(*arrays)
    assert_exact(result, channels_first("y", reference.activate("relu6", sums + bias + residual)))


def test_a_pixel_outside_all_windows_is_not_read():
    case = Case.parse("2x7x53x4 k2 g4 s3")
    x, w, dy = case.integers()
    expected = map(channels_first, "yxw", case.expected(x, w, dy))
    x[:, 2::3] = x[:, :, 2::3] = np.nan
    arrays = map(channels_first, "xwy", (x, w, dy))
    results = three_passes(case, *arrays, algorithm="depthwise/rows", **FIRST)
    for result, wanted in zip(results, expected, strict=True):
        assert_exact(result, wanted)


def depthwise(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=len(w))


@pytest.mark.parametrize(
    "text", ["4x56x56x24 k3 g24 p1", "2x2048x64 k4 g64 pCAUSAL", "1x128x128x3"]
)
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_auto_transposes_no_image_in_either_direction(text, activation):
    case = Case.parse(text)
    x, w, dy = planar_arrays(case)
    layer = functools.partial(jaxconv.conv, activation=activation, **case.options)
    arrays = dy, x, w, np.ones(len(w), np.float32)
    own, other = (
        functools.partial(with_gradients, functools.partial(layer, algorithm=name, **FIRST))
        for name in ("auto", "direct")
    )
    assert not transposed_images(own, *arrays)
    assert transposed_images(other, *arrays)
    assert_trees_close(jax.jit(own)(*arrays), jax.jit(other)(*arrays))
    assert "channels first" in jaxconv.explain(x, w, **case.options, **FIRST).wgrad.plan


@pytest.mark.parametrize("inside", [False, True])
def test_rerouted_calls_keep_their_layout(inside):
    x, w, dy = planar_arrays(Case.parse("4x56x56x24 k3 g24 p1"))
    stock = functools.partial(with_gradients, depthwise)
    ours = functools.partial(with_gradients, jaxconv.accelerate(depthwise))
    ours = ours if inside else jaxconv.accelerate(stock)
    assert planar_calls(ours, dy, x, w) == [True] * 3
    assert not transposed_images(ours, dy, x, w)
    assert_trees_exact(jax.jit(ours)(dy, x, w), jax.jit(stock)(dy, x, w))


def test_beside_a_dense_layer_the_transposes_cancel_instead():
    def block(x, w, dense):
        return lax.conv(
            jax.nn.relu(depthwise(lax.conv(x, dense, (1, 1), "SAME"), w)), dense, (1, 1), "SAME"
        )

    arrays = integers(0, (2, 24, 56, 56), (24, 1, 3, 3), (24, 24, 1, 1))
    assert planar_calls(jaxconv.accelerate(block), *arrays) == [False] * 3
    assert len(transposed_images(jaxconv.accelerate(block), *arrays)) <= 4  # on the way in and out
    assert planar_calls(jaxconv.accelerate(depthwise), *arrays[:2]) == [True]  # another program


def test_the_planar_kernel_by_name_keeps_its_layout_anywhere():
    def block(x, w, dense):
        x = jaxconv.conv(x, dense, **FIRST)
        return jaxconv.conv(x, w, groups=24, algorithm="depthwise/rows", **FIRST)

    arrays = integers(0, (2, 24, 20, 20), (24, 1, 3, 3), (24, 24, 1, 1))
    assert planar_calls(block, *arrays) == [False, True]


def test_mapped_filters_and_batches():
    x, w = integers(0, (3, 2, 2, 6, 40, 40), (3, 6, 1, 3, 3))
    layer = functools.partial(jaxconv.conv, groups=6, algorithm="depthwise/rows", **FIRST)
    expected = jax.vmap(jax.vmap(depthwise, (0, None)))(x, w)
    assert_exact(jax.vmap(layer)(x, w), expected)


@pytest.mark.parametrize("spec", [("a",), (None, "a"), (None, None, "a"), (None, None, None, "a")])
def test_sharded_arrays(spec):
    x, w, dy = planar_arrays(Case.parse("4x40x40x8 k3 g8 p1"))
    mesh = jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Auto,))
    sharded = jax.device_put((dy, x), jax.NamedSharding(mesh, jax.P(*spec)))
    layer = functools.partial(jaxconv.conv, groups=8, **FIRST)
    actual = jax.jit(functools.partial(with_gradients, layer))(*sharded, w)
    assert_trees_exact(actual, with_gradients(depthwise, dy, x, w))


def test_a_pointwise_layer_of_complex_numbers_is_not_planar():
    x, w = (each.astype(np.complex64) for each in integers(0, (1, 2, 64, 64), (2, 2, 1, 1)))
    layer = functools.partial(jaxconv.conv, **FIRST)
    assert planar_calls(layer, x, w) == [False]
    np.testing.assert_array_equal(layer(x, w), jnp.einsum("nchw,kc->nkhw", x, w[..., 0, 0]))


@pytest.mark.parametrize("name", PASSES)
def test_a_call_borrows_no_more_scratch_than_its_plan_says(name):
    case = Case.parse("2x90x101x12 k3 o9 g3 s2 p1")
    request = task_of(name, case.text).request | {"channels_first": True}
    (plan,) = backends.CPU.candidates(request, backends.CPU.hardware(jax.devices("cpu")[0]))
    backends.CPU.module.take_peak_scratch_bytes()
    np.asarray(one_pass(name, case, *planar_arrays(case), algorithm=plan.full_name, **FIRST))
    assert 0 < backends.CPU.module.take_peak_scratch_bytes() <= plan.scratch_bytes
