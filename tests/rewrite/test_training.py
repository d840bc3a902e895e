"""Unchanged Flax models train under `enable` with stock JAX's losses and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from programs import normal

from jaxconv._rewrite import hook

pytestmark = pytest.mark.uses_lax  # The limits in choice.py hold, as they do for a user.


class ResNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        def layer(x, width, size=3, stride=1):
            x = linen.Conv(width, (size, size), stride, use_bias=False)(x)
            return linen.BatchNorm(use_running_average=False)(x)

        x = linen.max_pool(linen.relu(layer(x, 16)), (3, 3), (2, 2), "SAME")
        x = linen.relu(x + layer(linen.relu(layer(x, 16)), 16))
        x = linen.relu(layer(x, 32, 1, 2) + layer(linen.relu(layer(x, 32, 3, 2)), 32))
        return linen.Dense(4)(x.mean((1, 2)))


class Causal(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Conv(16, (3,), padding="CAUSAL")(x)
        for dilation in (1, 2, 4):
            x += linen.gelu(linen.Conv(16, (3,), padding="CAUSAL", kernel_dilation=dilation)(x))
        x = linen.silu(linen.Conv(16, (4,), padding="CAUSAL", feature_group_count=16)(x))
        return linen.Conv(4, (2,), padding="CAUSAL")(x)[:, -1]


@pytest.mark.parametrize(
    ("model", "shape"), [(ResNet(), (4, 24, 24, 3)), (Causal(), (4, 200, 8))], ids=["2-D", "1-D"]
)
def test_a_model_trains_as_in_stock_jax(backend, model, shape):
    x, targets = normal(0, shape, (4, 4))
    start = jax.jit(model.init)(jax.random.key(0), x)

    def loss(params, x):
        y, _ = model.apply({**start, "params": params}, x, mutable="batch_stats")
        return jnp.square(y - targets).mean()

    def training():
        params, steps = start["params"], []
        # A GPU would otherwise round to TF32, which hides small mistakes.
        with jax.default_matmul_precision("highest"):
            step = jax.jit(jax.value_and_grad(loss)).lower(params, x).compile()
        for _ in range(4):
            steps.append(step(params, x))
            params = jax.tree.map(
                lambda p, g: np.asarray(p) - 0.01 * np.asarray(g), params, steps[-1][1]
            )
        return step.as_text(), steps

    _, stock = training()
    with hook.rerouting("auto" if backend.backend == "cpu" else "native"):
        program, ours = training()

    assert program.count('custom_call_target="jaxconv_') >= 8
    assert stock[-1][0] < stock[0][0]
    for found, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(stock), strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=2e-4 * np.abs(expected).max())
