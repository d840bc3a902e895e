"""Reverse mode through `conv` and `conv_transpose`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import REPRESENTATIVE
from checks import (
    assert_exact,
    calls_in,
    integers,
    lowered,
    own_algorithms,
    relative_error,
    with_gradients,
)

import jaxconv
from jaxconv._tools import reference
from jaxconv._tools.case import Case


def vjp(function, cotangent, *primals):
    return jax.jit(lambda *primals: jax.vjp(function, *primals)[1](cotangent))(*primals)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("forward_mode", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("text", [*REPRESENTATIVE, "2x6x5x3 k3 p4 reflect", "0x5x2 k3", "1x2x6 k3"])
def test_conv_with_bias_and_relu(backend, text, dtype, forward_mode):
    case = Case.parse(text)
    x, w, dy = case.integers(dtype)
    (bias,) = integers(0, case.y[-1], dtype=dtype)
    dz = dy.astype(float) * (reference.fprop(x, w, case.geometry) + bias.astype(float) > 0)
    expected = [*case.expected(x, w, dz)[1:], dz.sum(tuple(range(dz.ndim - 1)))]
    options = case.options | {"activation": "relu", "forward_mode": forward_mode}
    gradients = vjp(functools.partial(jaxconv.conv, **options), dy, x, w, bias)
    for gradient, wanted in zip(gradients, expected, strict=True):
        assert_exact(gradient, wanted, dtype)


@pytest.mark.parametrize("forward_mode", [False, True])
def test_conv_transpose_whose_input_size_cannot_be_derived(backend, forward_mode):
    case = Case.parse("2x22x22x4 k4x5 o2 g2 s3x2 p1,2 d4")
    x, w, bias, dy = integers(0, (2, 4, 4, 2), case.w, 4, case.x)
    options = case.options | {"output_padding": (2, 3), "forward_mode": forward_mode}
    for algorithm in own_algorithms(case):
        layer = functools.partial(jaxconv.conv_transpose, algorithm=algorithm, **options)
        dx, dw, dbias = vjp(layer, dy, x, w, bias)
        assert_exact(dx, reference.fprop(dy, w, case.geometry, outputs=(4, 4)), note=algorithm)
        assert_exact(dw, reference.wgrad(dy, x, case.w, case.geometry), note=algorithm)
        assert_exact(dbias, dy.sum((0, 1, 2)))


@pytest.mark.parametrize("forward_mode", [False, True])
@pytest.mark.parametrize(
    "activation", ["silu", "gelu", "relu6", "leaky_relu", "hard_swish", "gelu_exact"]
)
def test_other_activations(backend, activation, forward_mode):
    case = Case.parse("2x9x3 k3 o5 p1")
    x, w, dy = case.floats()
    z = reference.fprop(x, w, case.geometry)
    slope = (
        reference.activate(activation, z + 1e-6) - reference.activate(activation, z - 1e-6)
    ) / 2e-6
    options = {"activation": activation, "forward_mode": forward_mode, "precision": "highest"}
    gradients = vjp(functools.partial(jaxconv.conv, **case.options, **options), dy, x, w)
    for gradient, wanted in zip(gradients, case.expected(x, w, dy * slope)[1:], strict=True):
        assert relative_error(gradient, wanted) < 1e-5


def test_each_gradient_has_its_operands_type(backend):
    x, w, bias = integers(0, (1, 8, 4), (3, 4, 8), 8)
    for types, out_dtype in [
        ("bfloat16 bfloat16 float16", "float32"),
        ("float16 float32 bfloat16", None),
    ]:
        arrays = [jnp.asarray(a, t) for a, t in zip((x, w, bias), types.split(), strict=True)]
        conv = functools.partial(jaxconv.conv, out_dtype=out_dtype)
        gradients = vjp(conv, jnp.ones((1, 8, 8)), *arrays)
        assert [each.dtype.name for each in gradients] == types.split()
        assert_exact(gradients[1], jaxconv.wgrad(x, jnp.ones((1, 8, 8)), w.shape))


@pytest.mark.parametrize(
    ("argnums", "expected"),
    [(0, {"dgrad"}), (1, {"wgrad"}), (2, set()), ((0, 1), {"dgrad", "wgrad"})],
)
def test_only_wanted_gradients_are_computed(argnums, expected):
    arrays = integers(0, (1, 8, 4), (3, 4, 8), 8)
    gradient = jax.grad(lambda *arrays: jaxconv.conv(*arrays).sum(), argnums)
    traced = str(jax.make_jaxpr(gradient)(*arrays))  # before any dead code is removed
    assert {name for name in ("dgrad", "wgrad") if f"jaxconv_{name}" in traced} == expected


def test_training_keeps_bias_and_relu_fused():
    loss = jax.value_and_grad(lambda *a: jaxconv.conv(*a, activation="relu").sum(), (0, 1, 2))
    text = lowered(loss, *integers(0, (1, 8, 4), (3, 4, 8), 8))
    assert calls_in(text) == {"fprop": 1, "dgrad": 1, "wgrad": 1}
    assert 'activation = "relu"' in text


@pytest.mark.parametrize("forward_mode", [False, True])
@pytest.mark.parametrize("activation", ["relu", "silu", "gelu"])
def test_the_activation_and_the_bias_take_one_pass_backwards(activation, forward_mode):
    conv = functools.partial(jaxconv.conv, activation=activation, forward_mode=forward_mode)
    x, w, bias, dy = integers(0, (1, 8, 4), (3, 4, 8), 8, (1, 8, 8))
    text = lowered(functools.partial(with_gradients, conv), dy, x, w, bias)
    assert text.count("@jaxconv_program") + text.count("@jaxconv_fused_fprop") in (1, 2)
    assert not any(f"stablehlo.{op}" in text for op in ("select", "tanh", "exponential"))


@pytest.mark.parametrize("function", [jaxconv.conv, jaxconv.conv_transpose])
def test_the_custom_vjp_forbids_forward_mode(function):
    x, w = integers(0, (1, 8, 4), (3, 4, 4))
    assert "custom_vjp" in str(jax.make_jaxpr(function)(x, w))
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jvp(function, (x, w), (x, w))


@pytest.mark.parametrize(
    "conv", [jaxconv.conv, jaxconv.accelerate(lambda x, w: jnp.convolve(x[:, 0], w[:, 0, 0]))]
)
def test_convs_saveable_saves_them(conv):
    def passes(policy):
        loss = jax.checkpoint(lambda x, w: jnp.sin(conv(x, w)).sum(), policy=policy)
        return calls_in(lowered(jax.value_and_grad(loss, 1), *integers(0, (8, 1), (3, 1, 1))))

    assert (passes(jaxconv.convs_saveable)["fprop"], passes(None)["fprop"]) == (1, 2)
