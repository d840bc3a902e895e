"""An accelerated module is still that module."""

import equinox
import jax
import jax.numpy as jnp
import pytest
from checks import assert_trees_close, assert_trees_exact, calls_in, integers, lowered
from flax import linen

from jaxconv import accelerate

X = jnp.asarray(*integers(0, (2, 6, 6, 3)))
KEY = jax.random.key(0)


def test_equinox_gets_its_gradients_and_updates():
    model = equinox.nn.Conv2d(2, 4, 3, key=KEY)
    gradient = equinox.filter_jit(equinox.filter_grad(lambda m, x: jnp.square(m(x)).sum()))
    fast = accelerate(model)
    assert isinstance(fast, equinox.nn.Conv2d)
    gradients = gradient(fast, X[..., 0])
    assert_trees_close(jax.tree.leaves(gradients), jax.tree.leaves(gradient(model, X[..., 0])))
    updated = equinox.apply_updates(fast, gradients)
    assert jax.tree.structure(updated) == jax.tree.structure(accelerate(model))
    assert calls_in(gradient.lower(updated, X[..., 0]).as_text()) == {"fprop": 1, "wgrad": 1}


class Block(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Conv(4, (3, 3))(x)
        self.sow("intermediates", "features", x)
        return linen.relu(x)


class Outer(linen.Module):
    wrap: object

    @linen.compact
    def __call__(self, x):
        return self.wrap(Block())(x)


def test_linen_keeps_init_and_apply():
    fast = accelerate(Block())
    variables = jax.jit(fast.init)(KEY, X)
    assert_trees_exact(variables, jax.jit(Block().init)(KEY, X))

    def applied(model):
        return lambda variables: model.apply(variables, X, mutable="intermediates")

    assert_trees_close(jax.jit(applied(fast))(variables), applied(Block())(variables))
    assert calls_in(lowered(applied(fast), variables)) == {"fprop": 1}


@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        (Outer(accelerate), Outer(lambda module: module)),
        (linen.Sequential([accelerate(Block())]), linen.Sequential([Block()])),
    ],
    ids=["inline", "attribute"],
)
def test_a_linen_submodule_keeps_its_names_and_its_collections(ours, stock):
    variables = jax.jit(ours.init)(KEY, X)
    assert_trees_exact(variables, jax.jit(stock.init)(KEY, X))
    assert calls_in(lowered(ours.apply, variables, X)) == {"fprop": 1}
    sown = jax.jit(lambda: ours.apply(variables, X, mutable="intermediates"))()
    assert_trees_close(sown, stock.apply(variables, X, mutable="intermediates"))


def test_a_function_may_branch_on_an_array_and_leak_one():
    assert jax.grad(accelerate(lambda x: x if x > 0 else -x))(-1.0) == -1
    kept = []
    assert jax.jit(lambda x: accelerate(lambda: kept.append(2 * x))() or kept[0] + 1)(1.0) == 3


@pytest.mark.parametrize("policy", ["dots_saveable", "nothing_saveable"])
def test_a_checkpoint_saves_what_it_would_in_lax(policy):
    def layer(x, w):
        numbers = ("NHWC", "HWIO", "NHWC")
        for _ in range(2):
            x = jnp.tanh(jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, numbers))
        return x, None

    def gradient(layer):
        body = jax.checkpoint(layer, policy=getattr(jax.checkpoint_policies, policy))
        return jax.grad(lambda filters: jax.lax.scan(body, X, filters)[0].sum())

    filters = jax.random.normal(KEY, (2, 3, 3, 3, 3)) / 9
    in_lax = lowered(gradient(layer), filters).count("stablehlo.convolution")
    assert in_lax == (6 if policy == "dots_saveable" else 8)
    assert calls_in(lowered(gradient(accelerate(layer)), filters)).total() == in_lax
    assert_trees_close(jax.jit(gradient(accelerate(layer)))(filters), gradient(layer)(filters))
