"""Flax's NNX models keep their state under the rewrite."""

import jax.numpy as jnp
import optax
import pytest
from checks import assert_trees_close, assert_trees_exact, calls_in, integers
from flax import nnx
from programs import assert_close, normal

from jaxconv import accelerate

X = jnp.asarray(*integers(0, (2, 6, 6, 3)))


def nnx_model():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Conv(3, 8, (3, 3), 2, use_bias=False, rngs=rngs),
        nnx.BatchNorm(8, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
        nnx.ConvTranspose(8, 3, (2, 2), 2, rngs=rngs),
    )


def nnx_loss(model, x):
    return jnp.square(model(x) - x).mean()


def nnx_step(model, optimizer, x, loss=nnx_loss):
    optimizer.update(model, nnx.grad(loss)(model, x))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "step",
    [
        accelerate(nnx_step),
        nnx.jit(accelerate(nnx_step)),
        accelerate(nnx.jit(nnx_step)),
        nnx.jit(lambda *args: nnx_step(*args, accelerate(nnx_loss))),
        nnx.jit(
            lambda *args: nnx_step(*args, lambda m, x: jnp.square(accelerate(m)(x) - x).mean())
        ),
    ],
    ids=["eager", "jit_outside", "jit_inside", "loss", "model"],
)
def test_an_nnx_model_trains_and_keeps_its_state(step):
    x = jnp.asarray(*integers(0, (2, 8, 8, 3)))

    def trained(step):
        model = nnx_model()
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        for _ in range(2):
            step(model, optimizer, x)
        return nnx.state(model, nnx.Not(nnx.RngKey))

    assert_trees_close(trained(step), trained(nnx.jit(nnx_step)))
    model = nnx_model()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    assert calls_in(nnx.jit(step).lower(model, optimizer, x).as_text())


def test_nnx_keeps_its_running_statistics():
    def trained(wrap):
        rngs = nnx.Rngs(0)
        layers = (
            nnx.Conv(4, 8, (3,), rngs=rngs),
            nnx.BatchNorm(8, momentum=0.5, rngs=rngs),
            nnx.relu,
        )
        model = nnx.Sequential(*layers)
        step = nnx.jit(nnx.grad(wrap(lambda model, x: model(x).sum())))
        return step(model, *normal(0, (2, 9, 4))), nnx.state(model, nnx.BatchStat)

    for actual, expected in zip(trained(accelerate), trained(lambda f: f), strict=True):
        assert_close(actual, expected)


def test_nnx_keeps_its_methods_and_shares_its_state():
    def new_model():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.Conv(3, 4, (3, 3), use_bias=False, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        )

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: (model(X) ** 3).mean())(model))

    stock, original = new_model(), new_model()
    fast = accelerate(original)
    for model in (stock, fast):
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        step(model, optimizer)
        model.eval()
    assert "jaxconv_wgrad" in step.lower(fast, optimizer).as_text()
    assert_trees_close(nnx.state(original), nnx.state(stock))
    assert_trees_close((fast(X), original(X)), (stock(X), stock(X)))


def test_nnx_may_add_a_variable_and_change_one_that_it_closes_over():
    def step(model, wrap):
        wrap(lambda x: setattr(model, "seen", nnx.Intermediate(model(x))))(X)

    models = [nnx.BatchNorm(3, rngs=nnx.Rngs(0)) for _ in range(2)]
    for model, wrap in zip(models, (accelerate, lambda f: f), strict=True):
        nnx.jit(step, static_argnums=1)(model, wrap)
    assert_trees_exact(*map(nnx.state, models))
