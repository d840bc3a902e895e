"""Programs whose values a rewrite can easily get wrong, under a plain `enable`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import in_one_program, lowered
from flax import linen
from jax import lax
from programs import assert_close, assert_like_stock, conv, enabled, kernels_in, normal

import jaxconv

pytestmark = pytest.mark.uses_lax  # The limits in choice.py hold, as they do for a user.

X, W, T = normal(0, (2, 16, 16, 8), (3, 3, 8, 8), (2, 16, 16, 8))
IDENTITY = np.eye(16, dtype=np.float32)[None, None]


def filled(*values):
    """Images that the identity layer hands on unchanged."""
    return [np.full((2, 16, 16, 16), each, np.float32) for each in values]


@pytest.mark.parametrize("length", [20, 21, 60, 400])
@pytest.mark.parametrize("features", [4, 16])
def test_the_gradient_of_two_causal_layers(length, features):
    model = linen.Sequential([linen.Conv(features, (3,), padding="CAUSAL") for _ in range(2)])
    (x,) = normal(0, (1, length, features))
    loss = jax.grad(lambda params, x: jnp.square(model.apply(params, x)).sum(), (0, 1))
    assert_like_stock(loss, model.init(jax.random.key(0), x), x)


@pytest.mark.parametrize("part", [-1, 0, slice(-2, None), slice(30, 31)], ids=str)
@pytest.mark.parametrize("padding", ["SAME", [(4, 0)], [(9, 9)]], ids=str)
def test_a_few_steps_of_a_layer(padding, part):
    x, w = normal(0, (2, 64, 8), (5, 8, 8))
    assert_like_stock(jax.value_and_grad(lambda *a: conv(*a, padding)[:, part].sum(), (0, 1)), x, w)


def test_a_dense_layer_with_one_input_keeps_the_sign_of_a_zero():
    def layers(x, w, weights):
        return 1 / jnp.dot(jax.nn.relu(conv(x, w)), weights)

    found = enabled(layers)(X, W[..., :1], -np.ones((1, 16), np.float32))
    assert np.isneginf(found).any()
    assert not np.isposinf(found).any()


MASKS = {
    "of the same shape": lambda t: ~jnp.isnan(t),
    "from another function": jax.jit(lambda t: (~jnp.isnan(t)).astype(np.float32)),
    "times one": lambda t: 1.0 * ~jnp.isnan(t),
    "reshaped and back": lambda t: (~jnp.isnan(t)).astype(np.float32).ravel().reshape(t.shape),
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_a_product_with_a_boolean_is_a_choice(backend, mask):
    def loss(x, w, t):
        return ((conv(x, w) - t) ** 2 * (weights := mask(t))).mean(), weights

    value, _ = assert_like_stock(loss, X, W, T.at[1, 2, 3, 4].set(np.nan), tolerance=2e-3)
    assert np.isfinite(value)


def test_a_masked_loss_is_still_one_kernel():
    loss = enabled(lambda x, w, t: ((conv(x, w) - t) ** 2 * ~jnp.isnan(t)).sum((1, 2)))
    (row,) = jaxconv.report(loss, X, W, T).rows
    assert "1 sum" in row.operation


# By name: a function of two images, and values at which its steps overflow or give NaN.
IDENTITIES = {
    "log of exp": (lambda a, b: jnp.log(jnp.exp(8 * a)), 30, 0),
    "log of a reshaped exp": (lambda a, b: jnp.log(jnp.exp(a).reshape(2, 8, 32, 16)), 200, 0),
    "log of exp2": (lambda a, b: jnp.log(jnp.exp2(a)), 200, 0),
    "log of a power": (lambda a, b: jnp.log(a**b), 30, 40),
    "log of a product": (lambda a, b: jnp.log(jnp.exp(a) * jnp.exp(b)), 200, 100),
    "log of a square": (lambda a, b: jnp.log(jnp.exp(a) ** 2), 200, 0),
    "log of a reciprocal": (lambda a, b: jnp.log(1 / jnp.exp(a)), 200, 0),
    "a product of exps": (lambda a, b: jnp.exp(a) * jnp.exp(b), 200, -200),
    "a quotient of exps": (lambda a, b: jnp.exp(a) / jnp.exp(b), 200, 200),
    "a quotient by exp": (lambda a, b: b / jnp.exp(a), -88, 1e-30),
    "a power of exp": (lambda a, b: jnp.exp(a) ** 0.5, 100, 0),
    "the root of a square": (lambda a, b: jnp.sqrt(a * a) + jnp.sqrt(jnp.square(a)), 1e30, 0),
    "the root of a reciprocal": (lambda a, b: lax.rsqrt(a**-2), 3e30, 0),
    "two divisions": (lambda a, b: a / b / a, 1e30, 1e-30),
    "a division by a quotient": (lambda a, b: b / (b / a), 1e30, 1e-30),
    "two constant factors": (lambda a, b: a * 1e30 * 1e-30, 1e30, 0),
    "a mask over its sum": (lambda a, b: (a > 1) / (a > 1).sum(dtype=np.float32), 0, 0),
    "what cannot be negative": (lambda a, b: jnp.where(abs(a * b) >= 0, 1, a * b), 0, np.inf),
}


@pytest.mark.parametrize("name", IDENTITIES)
def test_it_is_finite_where_xlas_algebra_makes_it_so(name):
    function, a, b = IDENTITIES[name]

    def program(a, b):
        result = function(conv(a, IDENTITY), b)
        return result, result.max((1, -2))

    assert kernels_in(enabled(program), *filled(a, b))
    assert_like_stock(program, *filled(a, b))


TWICE = {
    "tanh": lambda y, c: jnp.tanh(y),
    "a product": lambda y, c: y * c,
    "a scale and a shift": lambda y, c: y * c + c,
    "a centred value": lambda y, c: y - y.mean((1, 2), keepdims=True),
    "silu": lambda y, c: jax.nn.silu(y * c + c),
    "written twice": lambda y, c: jnp.exp(y / 9) * c + y,
}


@pytest.mark.parametrize("keeps_y", [False, True])
@pytest.mark.parametrize("name", TWICE)
def test_two_uses_of_a_value_see_the_same_bits(isa, name, keeps_y):
    def program(x, w, c):
        a, b = (TWICE[name](conv(x, w), c) for _ in range(2))
        below = (a if name != "written twice" else b).max((1, 2), keepdims=True) - a
        return below, *([conv(x, w)] * keeps_y)

    below, *_ = enabled(program)(*normal(0, (4, 16, 16, 32), (3, 3, 32, 32), 32))
    assert (below.min((1, 2)) == 0).all()


def test_no_share_of_a_softmax_is_over_one():
    def program(x, w, offsets):
        powers = jnp.exp((y := conv(x, w)) / 9 + offsets)
        return y, powers.sum(-1, keepdims=True) - powers

    x, w = normal(0, (4, 16, 16, 32), (3, 3, 32, 32))
    assert not enabled(program)(x, w, np.float32([0, *[-60] * 31]))[1][..., 0].any()


@pytest.mark.parametrize("batch", [1, 2])
def test_a_broadcast_may_transpose(backend, batch):
    def program(x, w, m):
        return conv(x, w) + lax.broadcast_in_dim(m, x.shape, (2, 1))

    assert_like_stock(program, X[:batch], W, T[0, :, :, 0], tolerance=2e-3)
    whole = lambda x, w, t: conv(x, w) + lax.broadcast_in_dim(t, x.shape, (0, 2, 1, 3))  # noqa: E731
    assert_like_stock(whole, X[:batch], W, T[:batch], tolerance=2e-3)


ZEROS = {
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "leaky": jax.nn.leaky_relu,
    "elu": jax.nn.elu,
    "a choice": lambda z: jnp.where(z < 0, 0, z),
    "max of both": lambda z: jnp.maximum(z, -z),
    "min of both": lambda z: jnp.minimum(z, -z),
    "min with zero": lambda z: jnp.minimum(0, z),
    "min with minus zero": lambda z: jnp.minimum(z, -0.0),
    "clamp": lambda z: lax.clamp(0.0, z, 6.0),
    "plus zero": lambda z: z + 0,
    "ceil": lambda z: jnp.ceil(z - 0.7),
    "floor": jnp.floor,
    "round": lambda z: jnp.round(z - 0.2),
    "bytes": lambda z: (z - 0.3).astype(np.int8).astype(np.float32),
    "expm1": jnp.expm1,
    "odd functions": lambda z: jnp.sin(jnp.tanh(jnp.log1p(lax.erf(jnp.sqrt(z))))),
    "a maximum": lambda z: z.max((1, 2)),
    "a pooling": lambda z: linen.max_pool(z, (2, 2)),
}


@pytest.mark.parametrize("name", ZEROS)
def test_zeros_have_stocks_signs(target, name):
    def program(x, w, zeros):
        return ZEROS[name](conv(x, w) * zeros)

    x, w = X[:, :8, :8].round(), W.round()
    for zeros in (np.zeros(8, np.float32), np.zeros(x.shape, np.float32)):
        found, expected = enabled(program, "native")(x, w, zeros), jax.jit(program)(x, w, zeros)
        assert not expected.any()
        assert np.asarray(found).tobytes() == np.asarray(expected).tobytes()


def test_a_closed_gate_stays_closed():
    gate = enabled(lambda x, w, mask: jnp.exp(-1 / jax.nn.relu(conv(x, w) * mask)))
    assert not gate(X, W, np.zeros(X.shape, np.float32)).any()


FUNCTIONS = [jnp.exp, jnp.expm1, jnp.log, jnp.log1p, jnp.tanh, lax.logistic, lax.erf, lax.erfc]
FUNCTIONS += [jnp.sqrt, lax.rsqrt, jnp.sin, jnp.cos, jnp.reciprocal]


def test_each_function_reaches_the_ends_of_its_range_no_sooner_than_xlas(isa):
    sizes = np.concatenate([np.geomspace(2e-38, 3.4e38, 4096), np.linspace(0, 128, 12288)])
    values = np.float32([sizes, -sizes]).reshape(2, 32, 32, 16)

    def applied(function, x):
        return function(conv(x, IDENTITY))

    ours = jaxconv.accelerate(applied, algorithm="native")
    assert kernels_in(lambda x: ours(jnp.exp, x), values) == {"fused_fprop": 1}
    for function, expected in in_one_program(applied, FUNCTIONS, values):
        found = np.asarray(jax.jit(ours, static_argnums=0)(function, values))
        # One rounding can take a result past the largest or the least normal number.
        is_inside = (abs(expected) > 1.2e-38) & (abs(expected) < 3.4e38)
        assert (np.isfinite(found) & (found != 0))[is_inside].all(), function
        if function in (jnp.tanh, lax.erf, lax.logistic):
            assert (abs(found) <= 1).all()
            assert (abs(found) < 1)[abs(expected) < 1 - 2e-7].all(), function


def test_the_last_octave_of_exp():
    program = enabled(lambda x, w, b: jnp.log(2 * jnp.exp(conv(x, w) + b)))
    np.testing.assert_allclose(program(0 * X, W, np.float32(-87.1)), -87.1 + np.log(2), 1e-6)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("slope", [5e-4, 1e-7])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
@pytest.mark.parametrize("gate", [jax.nn.silu, jax.nn.gelu, jax.nn.hard_swish, jax.nn.elu])
def test_a_small_slope_beside_an_activation_is_kept(cuda, gate, dtype, slope):
    def program(x, w):
        return gate(y := conv(x, w)) + slope * y

    arrays = [each.astype(dtype) for each in (*filled(-256), IDENTITY)]
    assert_close(enabled(program, "native")(*arrays), jax.jit(program)(*arrays), 1e-6)
    assert "jaxconv_generated_fprop" in lowered(enabled(program, "native"), *arrays)
