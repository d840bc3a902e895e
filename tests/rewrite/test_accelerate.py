"""`accelerate` finds lax's convolutions wherever they are, and changes nothing else."""

import equinox
import jax
import jax.numpy as jnp
import jax.scipy.signal
import numpy as np
import pytest
from checks import assert_trees_close, assert_trees_exact, calls_in, integers, lowered, spoil
from flax import linen
from jax import lax

import jaxconv
from jaxconv import accelerate

X, W = map(jnp.asarray, integers(0, (2, 3, 6), (3, 3, 2)))


def conv(x, w):
    return lax.conv_general_dilated(x, w, (1,), "SAME")


def gradient(f):
    return jax.grad(lambda x, w: jnp.abs(f(x, w)).sum(), (0, 1))


NESTINGS = {
    "plain": conv,
    "jit": jax.jit(lambda x, w: jax.jit(conv)(x, w) + 1),
    "scan": lambda x, w: lax.scan(lambda x, _: (conv(x, w), None), x, length=2)[0],
    "cond": lambda x, w: lax.cond(x.sum() > 99, conv, lambda x, w: -conv(x, w), x, w),
    "remat": jax.checkpoint(conv),
    "vmap": lambda x, w: jax.vmap(conv, (None, 0))(x, jnp.stack([w, -w])),
    "closure": lambda x, w: jax.jit(lambda x: conv(conv(x, W), w))(x),
    "twice": accelerate(conv),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", NESTINGS)
def test_nested_and_composed_on_either_side(name):
    f = NESTINGS[name]

    def over_filters(f):
        return lambda x, w: jax.vmap(f, (None, 0))(x, jnp.stack([w, 2 * w]))

    for transform in (lambda f: f, jax.jit, gradient, over_filters):
        expected = transform(f)(X, W)
        for ours in (transform(accelerate(f)), accelerate(transform(f))):
            assert_trees_exact(ours(X, W), expected)
            assert calls_in(lowered(ours, X, W))


def test_while():
    def f(x, w):
        return lax.while_loop(lambda x: jnp.abs(conv(x, w)).max() < 99, lambda x: conv(x, w), x)

    assert_trees_exact(accelerate(f)(X, W), f(X, W))
    assert calls_in(lowered(accelerate(f), X, W)) == {"fprop": 2}


def test_a_gradient_taken_inside_reaches_the_wgrad_kernel():
    assert calls_in(lowered(accelerate(gradient(conv)), X, W))["wgrad"] == 1


def test_arguments_and_results_may_be_anything():
    def f(tree, times, *, name, act):
        y = tree["x"]
        for _ in range(times):
            y = act(conv(y, tree["w"][0]))
        return {"y": y, "name": name.upper(), "times": times, "nothing": None}

    arguments, keywords = ({"x": X, "w": [np.asarray(W)]}, 2), {"name": "a", "act": jnp.abs}
    result = accelerate(f)(*arguments, **keywords)
    assert_trees_exact(result.pop("y"), f(*arguments, **keywords)["y"])
    assert result == {"name": "A", "times": 2, "nothing": None}


def test_a_jitted_function_compiles_once(caplog):
    f = accelerate(jax.jit(lambda x, w: conv(x, w) * 5))
    with jax.log_compiles():
        f(X, W)
        first = len(caplog.records)
        f(X, W)
    compiles = [i for i, record in enumerate(caplog.records) if "Compiling" in record.message]
    assert compiles
    assert max(compiles) < first


def test_custom_derivatives_are_reached_from_outside_the_gradient():
    f = jax.custom_vjp(conv)
    f.defvjp(lambda x, w: (conv(x, w), w), lambda w, dy: (3 * conv(dy, w), jnp.zeros_like(w)))
    assert calls_in(lowered(accelerate(f), X, W))
    assert calls_in(lowered(gradient(accelerate(f)), X, W)).total() == 2
    assert_trees_exact(gradient(accelerate(f))(X, W), gradient(f)(X, W))


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_scipy_signal(mode):
    def f(image, kernel):
        return jax.scipy.signal.convolve(image, kernel, mode, method="direct")

    arrays = integers(0, (9, 8), (3, 4))
    assert_trees_exact(accelerate(f)(*arrays), f(*arrays))
    assert calls_in(lowered(accelerate(f), *arrays))


def check_model(apply, params, x):
    step = jax.value_and_grad(lambda params, x: jnp.square(apply(params, x)).mean())
    expected = jax.jit(step)(params, x)
    inner = jax.value_and_grad(lambda params, x: jnp.square(accelerate(apply)(params, x)).mean())
    for ours in (inner, accelerate(step)):
        assert_trees_close(jax.jit(ours)(params, x), expected)
        assert calls_in(lowered(ours, params, x))


def test_a_linen_model():
    model = linen.Sequential(
        [
            linen.Conv(8, (3, 3), 2),
            linen.relu,
            linen.Conv(8, (3, 3), feature_group_count=8),
            linen.ConvTranspose(3, (4, 4), (2, 2)),
        ]
    )
    (x,) = integers(0, (2, 8, 8, 3))
    check_model(model.apply, model.init(jax.random.key(0), x), x)


def test_an_equinox_model():
    keys = jax.random.split(jax.random.key(0))
    model = equinox.nn.Sequential(
        [
            equinox.nn.Conv2d(4, 8, 3, 2, 1, groups=2, key=keys[0]),
            equinox.nn.Lambda(jax.nn.gelu),
            equinox.nn.ConvTranspose2d(8, 2, 3, 2, 1, 1, groups=2, key=keys[1]),
        ]
    )
    (x,) = integers(0, (3, 4, 8, 8))
    params, static = equinox.partition(model, equinox.is_array)
    check_model(lambda params, x: jax.vmap(equinox.combine(params, static))(x), params, x)
    assert_trees_close(accelerate(model)(x[0]), model(x[0]))


@pytest.mark.parametrize("name", NESTINGS)
def test_an_eager_call_runs_our_kernels_and_leaves_lax_as_it_was(name, monkeypatch):
    f = NESTINGS[name]
    expected = f(X, W)
    spoil(monkeypatch, "auto")
    assert (accelerate(f)(X, W) != expected).any()
    if name != "twice":
        assert_trees_exact(f(X, W), expected)
    jax.clear_caches()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_an_eager_backward_pass_runs_our_kernels_too(wrap, monkeypatch):
    y, pullback = jax.vjp(accelerate(wrap(conv)), X, W)
    expected = jax.vjp(conv, X, W)[1](y)
    spoil(monkeypatch, "auto")
    assert all((a != b).sum() == 1 for a, b in zip(pullback(y), expected, strict=True))
    jax.clear_caches()


def test_an_eager_call_may_branch_on_its_values():
    def f(x, w):
        return conv(x, w) if conv(x, w).sum() > 0 else -conv(x, w)

    assert_trees_exact(accelerate(f)(X, W), f(X, W))


@pytest.mark.uses_lax
def test_what_goes_to_xla_in_an_eager_call_is_not_rerouted_again(monkeypatch):
    whole = X.astype(np.int32), W.astype(np.int32)
    assert_trees_exact(accelerate(conv)(*whole), conv(*whole))
    expected = jaxconv.conv(X, W, layout="channels_first")
    spoil(monkeypatch, "auto")
    y = accelerate(jaxconv.conv)(X, W, layout="channels_first", algorithm="xla")
    assert_trees_exact(y, expected)
    jax.clear_caches()
