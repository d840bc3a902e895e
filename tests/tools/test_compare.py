"""`compare` shows both sides, finds a call that is wrong, and leaves everything as it was."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import lowered, spoil
from flax import linen, nnx
from programs import conv, normal

import jaxconv
from jaxconv._lowering import custom_call, xla
from jaxconv._runtime import backends

pytestmark = pytest.mark.uses_lax


class Model(linen.Module):
    dtype: object = None

    @linen.compact
    def __call__(self, x):
        for name, taps in (("first", 3), ("second", 1), ("third", 3)):
            x = linen.Conv(16, (taps, taps), name=name, dtype=self.dtype)(x)
            x = linen.relu(linen.GroupNorm(16, dtype=self.dtype)(x))
        return x.astype(np.float32).mean()


(X,) = normal(0, (4, 16, 16, 16))
WIDE = normal(1, (1, 32, 32, 64), (3, 3, 64, 64))  # for Winograd, which rounds in its own way
VARIABLES = Model().init(jax.random.key(0), X)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_training_step(capsys, dtype):
    found = jaxconv.compare(jax.value_and_grad(Model(dtype).apply), VARIABLES, X)
    assert (found.agrees, found.culprit) == (True, None)
    assert len(found.rows) == 13
    errors = {each.name: each.error for each in found.rows}
    assert (
        0
        < errors["result[1]['params']['first']['kernel']"]
        < (1e-3 if dtype == np.float32 else 0.2)
    )
    for side in (found.stock, found.ours):
        assert 0 < side.seconds < side.first_seconds
        assert side.temporary_bytes >= X.nbytes
    assert found.speedup == found.stock.seconds / found.ours.seconds
    assert "Rounding explains every difference" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_it_names_the_first_call_that_is_wrong(monkeypatch, in_a_loop):
    call = custom_call._call

    def wrong_if_pointwise(route, devices, task, *rest):
        result, *others = call(route, devices, task, *rest)
        return [result.at[1, 2, 3].add(40) if task.w[0] == 1 else result, *others]

    def repeated(variables, x):
        return jax.lax.map(lambda x: Model().apply(variables, x), jnp.stack([x, -x]))

    monkeypatch.setattr(custom_call, "_call", wrong_if_pointwise)
    found = jaxconv.compare(repeated if in_a_loop else Model().apply, VARIABLES, X)
    assert not found.agrees
    assert found.culprit.startswith("Model/second (conv_general_dilated")
    assert "Model/second" in repr(found)


def test_a_pass_that_the_user_calls_is_checked_against_lax(monkeypatch):
    spoil(monkeypatch, "auto")
    (w,) = normal(1, (3, 3, 16, 16))
    found = jaxconv.compare(lambda x: conv(jaxconv.conv(x, w), w), X)
    assert "jaxconv_fprop" in found.culprit
    jax.clear_caches()


def test_it_says_if_no_call_is_wrong():
    def magnified(x, w):
        """The low bits of the sums, which a nudge of whole numbers would not move."""
        return jax.lax.bitcast_convert_type(conv(x.astype(np.float32), w), np.int32) % 64

    x, w = WIDE
    found = jaxconv.compare(lambda x: magnified(x, w), (9 * x).astype(np.int32))
    assert (found.agrees, found.culprit) == (False, None)
    assert "No call of jaxconv's disagrees" in " ".join(repr(found).split())


@pytest.mark.parametrize("algorithm", [None, "native"])
def test_it_leaves_enable_and_the_arguments_as_they_were(algorithm):
    step = jax.jit(lambda x, w: conv(x, w) + x, donate_argnums=0)
    x, w = normal(0, X.shape, (3, 3, 16, 16))
    was_keeping = backends.CPU.module.set_keeping(False)
    with xla.rerouting(algorithm):
        assert jaxconv.compare(step, x, w=w).agrees
        assert xla.rerouting.value == algorithm
        assert ("@jaxconv" in lowered(step, x, w)) == bool(algorithm)
    assert not backends.CPU.module.set_keeping(was_keeping)
    assert (x == X).all()


def test_stock_jax_is_not_accelerated():
    (row,) = jaxconv.compare(jaxconv.accelerate(conv), *WIDE).rows
    assert 0 < row.error < 1e-5


def test_a_gradient_that_cancels_exactly_is_no_disagreement():
    rngs = nnx.Rngs(0)
    layers = nnx.Conv(3, 16, (3, 3), rngs=rngs), nnx.BatchNorm(16, rngs=rngs), nnx.relu
    step = nnx.grad(lambda model, x: model(x).mean())
    found = jaxconv.compare(step, nnx.Sequential(*layers), jnp.ones((8, 32, 32, 3)))
    assert found.agrees
    assert max(each.error for each in found.rows) > 0.1


def test_a_module_that_changes_itself():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Conv(16, 16, (3, 3), rngs=rngs),
        nnx.BatchNorm(16, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
    )
    found = jaxconv.compare(model, X)
    assert found.agrees
    assert any("mean" in each.name for each in found.rows)
    assert not model.layers[1].mean[...].any()


def test_a_nan_of_ours_is_never_rounding(monkeypatch):
    call = custom_call._call
    monkeypatch.setattr(
        custom_call, "_call", lambda *args: [call(*args)[0].at[0, 0, 0, 0].set(np.nan)]
    )
    (w,) = normal(1, (3, 3, 16, 16))
    found = jaxconv.compare(lambda x: conv(x, w), X)
    assert (found.rows[0].error, found.agrees, bool(found.culprit)) == (np.inf, False, True)


def test_what_cannot_be_compared():
    with pytest.raises(TypeError, match="needs arrays"):
        jaxconv.compare(jnp.sin, jax.ShapeDtypeStruct((3,), np.float32))
    with pytest.raises(TypeError, match=r"needs the values.*with jaxconv.profile\(\)"):
        jaxconv.compare(lambda x: float(x.sum()), X)
