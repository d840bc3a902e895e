"""Scale, bias, residual, activations, alpha and beta."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import REPRESENTATIVE
from checks import (
    FLOAT_TYPES,
    PASSES,
    assert_exact,
    in_one_program,
    integers,
    lowered,
    one_pass,
    own_algorithms,
)

import jaxconv
from jaxconv._core.epilogue import ACTIVATIONS
from jaxconv._tools import reference
from jaxconv._tools.case import Case

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.sampled(5)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8])
@pytest.mark.parametrize("text", REPRESENTATIVE)
def test_bias_residual_and_relu(target, text, dtype):
    case = Case.parse(text)
    x, w, residual = case.integers(dtype)
    (bias,) = integers(0, case.y[-1], dtype=dtype)
    sums = reference.fprop(x, w, case.geometry) + bias.astype(float)
    conv = functools.partial(jaxconv.conv, activation="relu", **case.options)

    def run(algorithm, x, w, bias, residual):
        return [conv(x, w, bias, residual=each, algorithm=algorithm) for each in (None, residual)]

    for algorithm, results in in_one_program(
        run, own_algorithms(case, dtype), x, w, bias, residual
    ):
        for result, z in zip(results, (sums, sums + residual.astype(float)), strict=True):
            assert_exact(result, np.maximum(z, 0), note=algorithm)


@pytest.mark.sampled(7)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
@pytest.mark.parametrize(
    "text", [*REPRESENTATIVE, "2x6x5 k3 p2 reflect", "2x5x0 k3 o4", "0x5x2 k3"]
)
def test_alpha_and_beta(target, text, dtype):
    case = Case.parse(text)
    x, w, dy = case.integers(dtype)
    sums = case.expected(x, w, dy)

    def run(algorithm, x, w, dy):
        options = {"alpha": -2, "beta": 3, "algorithm": algorithm}
        pairs = zip(PASSES, (dy, x, w), strict=True)
        return [one_pass(name, case, x, w, dy, c=c, **options) for name, c in pairs]

    for algorithm, results in in_one_program(run, own_algorithms(case, dtype), x, w, dy):
        for result, total, c in zip(results, sums, (dy, x, w), strict=True):
            assert_exact(result, 3 * c.astype(float) - 2 * total, note=algorithm)


@pytest.mark.parametrize(("dtype", "bound"), [(np.float32, 2e-6), (np.float64, 1e-14)])
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_smooth_activations(target, activation, dtype, bound):
    z = np.concatenate([np.linspace(-12, 12, 955), [-1e15, -200, -88, 88, 200, 1e15, 0]])
    z = z.astype(dtype).reshape(1, -1, 37)
    w = np.ones((1, 1, 37), dtype)
    expected = reference.activate(activation, z.astype(float))
    np.testing.assert_allclose(getattr(jax.nn, activation)(z), expected, rtol=bound, atol=bound)
    for algorithm in own_algorithms(Case.parse("1x26x37 g37"), dtype, precision="highest"):
        y = jaxconv.conv(z, w, groups=37, activation=activation, algorithm=algorithm)
        np.testing.assert_allclose(y, expected, rtol=bound, atol=bound)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float64])
@pytest.mark.parametrize("activation", ["relu6", "leaky_relu", "hard_swish", "gelu_exact"])
def test_activations_that_follow_the_kernel_on_cuda(backend, activation, dtype):
    case = Case.parse("2x9x3 k3 o5 p1 reflect")
    x, w, residual = case.integers(dtype)
    z = reference.fprop(x, w, case.geometry) + residual.astype(float) + 1
    y = jaxconv.conv(x, w, np.ones(5), residual=residual, activation=activation, **case.options)
    bound = 4 * float(jnp.finfo(dtype).eps)
    assert y.dtype == dtype
    np.testing.assert_allclose(y.astype(float), reference.activate(activation, z), bound, bound)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("text", REPRESENTATIVE)
def test_relu6_in_every_cpu_kernel(isa, text):
    case = Case.parse(text)
    x, w, _ = case.integers()
    x[(0,) * x.ndim] = np.nan
    (bias,) = integers(0, case.y[-1])
    expected = np.clip(reference.fprop(x, w, case.geometry) + bias, 0, 6)
    conv = functools.partial(jaxconv.conv, activation="relu6", **case.options)
    for algorithm, result in in_one_program(
        lambda name, *arrays: conv(*arrays, algorithm=name), own_algorithms(case), x, w, bias
    ):
        assert_exact(result, expected, note=algorithm)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_epilogue_is_inside_the_custom_call(activation):
    x, w, bias = integers(0, (2, 8, 4), (3, 4, 5), 5)
    text = lowered(functools.partial(jaxconv.conv, activation=activation), x, w, bias)
    assert f'activation = "{activation}"' in text
    assert not any(f"stablehlo.{op}" in text for op in ("add", "maximum", "multiply"))


def test_an_empty_sum_still_gets_its_epilogue(backend):
    y = jaxconv.conv(np.ones((1, 2, 0)), np.ones((3, 0, 2)), [-1.0, 2.0], activation="relu")
    assert_exact(y, [[[0, 2], [0, 2]]])


def test_c_is_not_read_when_beta_is_zero(backend):
    x, w = integers(0, (1, 8, 4), (3, 4, 4))
    assert_exact(jaxconv.fprop(x, w, c=np.full(x.shape, np.nan)), jaxconv.fprop(x, w))


@pytest.mark.parametrize("dtype", FLOAT_TYPES[2:])
def test_wider_addends_are_not_rounded_first(backend, dtype):
    x, w = np.full((1, 1, 1), -4096, dtype), np.ones((1, 1, 1), dtype)
    addend = np.float32([4097])
    assert_exact(jaxconv.conv(x, w, addend), [[[1]]], dtype)
    assert_exact(jaxconv.conv(x, w, residual=addend.reshape(1, 1, 1)), [[[1]]], dtype)
    assert_exact(jaxconv.fprop(x, w, beta=1, c=addend.reshape(1, 1, 1)), [[[1]]], dtype)


def test_a_donated_c_is_updated_in_place(backend):
    x, w, c = map(jnp.array, integers(0, (2, 40, 16), (3, 16, 16), (2, 40, 16)))
    expected, address = jaxconv.fprop(x, w) + c, c.unsafe_buffer_pointer()
    update = jax.jit(lambda x, w, c: jaxconv.fprop(x, w, beta=1, c=c), donate_argnums=2)
    assert update.lower(x, w, c).compile().memory_analysis().temp_size_in_bytes < c.nbytes
    result = update(x, w, c)
    assert result.unsafe_buffer_pointer() == address
    assert_exact(result, expected)


@pytest.mark.parametrize("donate", [(), (0,)])
def test_c_may_be_x_itself(backend, donate):
    x, w = integers(0, (2, 1500, 16), (3, 16, 16))
    residual = jax.jit(lambda x: jaxconv.fprop(x, w, beta=1, c=x), donate_argnums=donate)
    assert_exact(residual(jnp.array(x)), jaxconv.fprop(x, w) + x)
