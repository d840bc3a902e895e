"""`residual=` through the functions and the layers. The kernels' own tests have every algorithm."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_trees_close, assert_trees_exact, integers, lowered, with_gradients
from flax import linen, nnx

import jaxconv
import jaxconv.linen
import jaxconv.nnx


@pytest.mark.parametrize("function", [jaxconv.conv, jaxconv.conv_transpose])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation": "relu", "stride": 2, "layout": "channels_first"},
        {"activation": "gelu", "padding_mode": "reflect", "precision": "highest"},
        pytest.param({"activation": "relu", "algorithm": "xla"}, marks=pytest.mark.uses_lax),
    ],
    ids=str,
)
def test_it_comes_after_the_bias_and_before_the_activation(backend, function, options):
    x, w, bias = integers(0, (2, 3, 3, 3), (3, 3, 3, 3), 3)
    linear = functools.partial(function, **options | {"activation": None})
    activate = getattr(jax.nn, options.get("activation", "identity"))
    residual, dy = integers(1, *[jax.eval_shape(linear, x, w).shape] * 2)

    def fused(x, w, bias, residual):
        return function(x, w, bias, residual=residual, **options)

    def apart(x, w, bias, residual):
        return activate(linear(x, w, bias) + residual)

    results = (
        jax.jit(functools.partial(with_gradients, each))(dy, x, w, bias, residual)
        for each in (fused, apart)
    )
    assert_trees_close(*results)


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
def test_its_gradient_has_its_type(activation, dtype):
    x, w = integers(0, (1, 8, 4), (3, 4, 4), dtype=jnp.bfloat16)
    conv = functools.partial(jaxconv.conv, x, w, activation=activation)
    y, gradient = with_gradients(lambda r: conv(residual=r), x, x.astype(dtype))
    assert (y.dtype, gradient.dtype) == (jnp.bfloat16, dtype)
    assert activation or (gradient == x).all()


def test_it_is_added_inside_the_kernel_and_never_copied():
    x, w = integers(0, (2, 400, 16), (3, 16, 16))
    block = jax.jit(lambda x, w: jaxconv.conv(x, w, residual=x, activation="relu"))
    assert "stablehlo.add" not in lowered(block, x, w)
    assert " copy(" not in block.lower(x, w).compile().as_text()


def negated(*args, **kwargs):
    return -jax.lax.conv_general_dilated(*args, **kwargs)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Conv", {"strides": 2}),
        ("Conv", {"input_dilation": 2, "padding": 1}),
        ("Conv", {"input_dilation": 3, "padding": 1, "strides": 2}),
        ("Conv", {"conv_general_dilated": negated}),
        ("ConvTranspose", {"strides": 2}),
    ],
    ids=lambda each: each if isinstance(each, str) else "-".join(each),
)
def test_the_layers_take_it(kind, options):
    (x,) = integers(0, (2, 6, 4))
    options |= {"kernel_init": linen.initializers.ones}
    y = getattr(nnx, kind)(4, 5, (3,), rngs=nnx.Rngs(0), **options)(x)
    (residual,) = integers(1, y.shape)
    options = options | {"activation": "relu", "algorithm": {"wgrad": "direct"}}
    layer = getattr(jaxconv.nnx, kind)(4, 5, (3,), rngs=nnx.Rngs(0), **options)
    module = getattr(jaxconv.linen, kind)(5, (3,), **options)
    for result in (
        nnx.jit(lambda layer: layer(x, residual=residual))(layer),
        module.init_with_output(jax.random.key(0), x, residual=residual)[0],
    ):
        assert_trees_exact(result, jax.nn.relu(y + residual))
    with pytest.raises(ValueError, match="residual must have shape"):
        layer(x, residual=residual[:, 1:])
