"""Faults of other libraries, in all three passes, on every back end, algorithm and variant."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import (
    assert_exact,
    assert_right,
    check_exact,
    eligible_by_pass,
    one_pass,
    own_algorithms,
    python,
    with_gradients,
)
from flax import nnx
from hard_cases import FAULTS, GRID_LIMITS, IN_ONE_TYPE, TRANSPOSED
from jax.sharding import NamedSharding, PartitionSpec

import jaxconv
import jaxconv.nnx
from jaxconv._tools import reference
from jaxconv._tools.case import Case


@pytest.mark.sampled(1, emulator=3)
@pytest.mark.parametrize("fault", FAULTS)
def test_geometries(target, fault):
    for text in FAULTS[fault]:
        check_exact(text, np.float32)


@pytest.mark.parametrize("fault", IN_ONE_TYPE)
def test_geometries_in_one_type(target, fault):
    text, dtype = IN_ONE_TYPE[fault]
    check_exact(text, jnp.dtype(dtype))


@pytest.mark.parametrize("text", GRID_LIMITS)
def test_grid_limits(backend, text):
    # The emulator would take minutes over the rest, so they are in the long run.
    check_exact(text, np.float32, ["direct", "auto"] if backend.backend == "emulator" else None)


@pytest.mark.long
@pytest.mark.on_emulator
@pytest.mark.parametrize("text", GRID_LIMITS[:2])
def test_grid_limits_on_every_tile(text):
    check_exact(text, np.float32)


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("1x15x6x17 p-15:1,0", (1, 1, 6, 17)),
        ("1x8x1 k3 d2 pVALID", (1, 4, 1)),
        ("1x20x1 k5 s10 pSAME", (1, 2, 1)),
        ("1x2x2x6 k3 o4 g2 pVALID", (1, 0, 0, 4)),
        ("1x20x10x6 k3 o1 p0,1 circular", (1, 18, 10, 1)),
    ],
)
def test_sizes(text, shape):
    case = Case.parse(text)
    assert jaxconv.conv(*case.integers()[:2], **case.options).shape == shape


def test_same_pads_two_and_two_under_dilation():
    x, w, _ = Case.parse("1x22x1 k3 d2 pSAME").integers()
    assert_exact(jaxconv.conv(x, w, dilation=2), jaxconv.conv(x, w, dilation=2, padding=[(2, 2)]))


@pytest.mark.parametrize("fault", TRANSPOSED)
def test_transposed(backend, fault):
    text, output_padding = TRANSPOSED[fault]
    case = Case.parse(text)
    x, w, y = case.integers()
    forward, adjoint, dw = case.expected(x, w, y)
    for algorithm in own_algorithms(case):
        options = case.options | {"output_padding": output_padding, "algorithm": algorithm}
        results = with_gradients(functools.partial(jaxconv.conv_transpose, **options), x, y, w)
        for result, expected in zip(results, (adjoint, forward, dw), strict=True):
            assert_exact(result, expected, note=algorithm)
        assert np.vdot(y, forward) == np.vdot(results[0], x)


def test_output_padding_that_is_not_below_the_stride(backend):
    case = Case.parse("2x22x22x4 k4x5 o2 g2 s3x2 p1,2 d4")
    assert case.y == (2, 4, 5, 2)
    x, w, y = case.integers()
    y, geometry = y[:, :, :4], case.geometry
    expected = (
        reference.dgrad(y, w, x.shape, geometry),
        reference.fprop(x, w, geometry, (4, 4)),
        reference.wgrad(x, y, w.shape, geometry),
    )
    for algorithm in own_algorithms(case):
        options = case.options | {"output_padding": (2, 3), "algorithm": algorithm}
        results = with_gradients(functools.partial(jaxconv.conv_transpose, **options), x, y, w)
        for result, wanted in zip(results, expected, strict=True):
            assert_exact(result, wanted, note=algorithm)


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "layer_size", "function_size"),
    [(4, 2, 1, 6, 8), (2, 3, "VALID", 12, 11)],
)
def test_layers_follow_flax_and_functions_pytorch(
    kernel, stride, padding, layer_size, function_size
):
    x = np.ones((1, 4, 2), np.float32)
    layer = jaxconv.nnx.ConvTranspose(2, 2, (kernel,), stride, padding=padding, rngs=nnx.Rngs(0))
    assert layer(x).shape[1] == layer_size
    y = jaxconv.conv_transpose(x, np.ones((kernel, 2, 2)), stride=stride, padding=padding)
    assert y.shape[1] == function_size


def test_no_batch_axis(backend):
    case = Case.parse("1x5x5x2 k3 pSAME")
    (x, w, dy), bias = case.integers(), np.array([3, -5], np.float32)
    y, dx, dw = case.expected(x, w, dy)
    for algorithm in own_algorithms(case):
        conv = functools.partial(jaxconv.conv, algorithm=algorithm)
        results = with_gradients(conv, dy[0], x[0], w, bias)
        for result, expected in zip(
            results, (y[0] + bias, dx[0], dw, dy.sum((0, 1, 2))), strict=True
        ):
            assert_exact(result, expected, note=algorithm)


@pytest.mark.parametrize("function", [jaxconv.conv, jaxconv.conv_transpose, jaxconv.fprop])
def test_a_kernel_of_extent_zero(function):
    with pytest.raises(ValueError, match="at least 1"):
        function(np.ones((1, 5, 5, 2)), np.ones((3, 0, 2, 2)))


@pytest.mark.parametrize(
    ("text", "dtype", "taps"),
    [
        *(
            (f"1x6x6x{c} k3 s2 p1 g{c}", np.float32, [[4, 6, 6], [6, 9, 9], [6, 9, 9]])
            for c in (23, 24, 25)
        ),
        ("1024x1x1x8", jnp.bfloat16, [[1024]]),
    ],
)
def test_wgrad_of_ones_counts_the_pixels(backend, text, dtype, taps):
    case = Case.parse(text)
    x, dy = jnp.ones(case.x, dtype), jnp.ones(case.y, dtype)
    for algorithm in eligible_by_pass(case, dtype)["wgrad"]:
        dw = jaxconv.wgrad(x, dy, case.w, algorithm=algorithm, **case.options)
        assert_exact(dw, np.broadcast_to(np.array(taps)[..., None, None], case.w), dtype, algorithm)


def test_the_bias_gradient_is_not_summed_in_16_bits(backend):
    case = Case.parse("1x80x80x1 k3 o2 s2 p1")
    x, w, dy, bias = (jnp.ones(shape, jnp.bfloat16) for shape in (case.x, case.w, case.y, 2))
    for algorithm in own_algorithms(case, jnp.bfloat16):
        conv = functools.partial(jaxconv.conv, algorithm=algorithm, **case.options)
        _, _, dw, dbias = with_gradients(conv, dy, x, w, bias)
        assert_exact(dbias, [1600, 1600], jnp.bfloat16, algorithm)
        assert_exact(dw[1, 1, 0], [1600, 1600], jnp.bfloat16, algorithm)


def test_a_wider_output_leaves_the_gradients_narrow(backend):
    case = Case.parse("1x8x4 k3 o8")
    x, w, dy = case.integers(jnp.bfloat16)
    for algorithm in own_algorithms(case, jnp.bfloat16):
        options = case.options | {"out_dtype": np.float32, "algorithm": algorithm}
        results = with_gradients(
            functools.partial(jaxconv.conv, **options), dy.astype(np.float32), x, w
        )
        types = (np.float32, jnp.bfloat16, jnp.bfloat16)
        for result, expected, dtype in zip(results, case.expected(x, w, dy), types, strict=True):
            assert_exact(result, expected, dtype, algorithm)


@pytest.mark.parametrize("text", ["1x4x4x1 k3 pSAME", "1x3x17x1 k3 pSAME", "1x4x4x17 k3 g17 pSAME"])
def test_nan_in_the_memory_on_either_side_stays_there(target, text):
    case = Case.parse(text)
    arrays = case.integers()
    surrounded = [np.stack([each * np.nan, each, each * np.nan]) for each in arrays]
    for (name, able), expected in zip(
        eligible_by_pass(case).items(), case.expected(*arrays), strict=True
    ):
        for algorithm in able:
            results = jax.vmap(functools.partial(one_pass, name, case, algorithm=algorithm))(
                *surrounded
            )
            assert_right(algorithm, results[1], expected, np.float32, name)


def test_relu_keeps_one_nan(target):
    case = Case.parse("1x5x20x16 k3 pSAME")
    x, w, _ = case.integers()
    x[0, 2, 9, 5] = np.nan
    for algorithm in eligible_by_pass(case)["fprop"]:
        y = jaxconv.conv(x, w, activation="relu", algorithm=algorithm)
        assert np.isnan(y[0, 1:4, 8:11]).all(), algorithm


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_filter_that_is_a_view(backend, wrap):
    case = Case.parse("2x6x5x4 k3 o6 p1")
    x, w, dy = case.integers()
    expected = case.expected(x, w, dy)
    views = [
        (np.ascontiguousarray(w.T), lambda a: a.T),
        (np.repeat(w, 2, -1), lambda a: a[..., ::2]),
    ]
    for (stored, view), algorithm in itertools.product(views, own_algorithms(case)):

        def run(stored, view=view, algorithm=algorithm):
            return with_gradients(
                functools.partial(jaxconv.conv, algorithm=algorithm), dy, x, view(stored)
            )

        for result, wanted in zip(wrap(run)(stored), expected, strict=True):
            assert_exact(result, wanted, note=algorithm)


@pytest.mark.parametrize("groups", [1, 2])
def test_sharded_batch_and_output_channels(groups):
    case = Case.parse(f"8x8x8x16 k3 s2 p1 g{groups}")
    arrays = case.integers()
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("batch", "channels"))
    specs = [("batch",), (None, None, None, "channels"), ("batch", None, None, "channels")]
    x, w, dy = jax.device_put(arrays, [NamedSharding(mesh, PartitionSpec(*each)) for each in specs])
    for algorithm in own_algorithms(case):
        conv = functools.partial(jaxconv.conv, algorithm=algorithm, **case.options)
        results = jax.jit(functools.partial(with_gradients, conv))(dy, x, w)
        for result, expected in zip(results, case.expected(*arrays), strict=True):
            assert_exact(result, expected, note=algorithm)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("threads", [1, 2, 4])
def test_narrow_wgrad_on_pools_of_several_sizes(threads):
    # XLA's pool has a thread per core or per device, whichever are more.
    code = f"""
import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax; jax.config.update("jax_num_cpu_devices", {threads})
import sys; sys.path.append("tests/support")
import checks
for text in ("32x32x4 o8 s2", "3200x32x4 o8 s2"): checks.check_exact(text, "float32")
"""
    run = python("-c", code)
    assert run.returncode == 0, run.stderr
