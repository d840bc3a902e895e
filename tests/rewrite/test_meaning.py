"""The rewrite does no algebra, and changes nothing but rounding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_trees_exact, integers, lowered
from jax import lax
from jax.experimental import io_callback
from programs import conv, kernels_in, normal

from jaxconv import accelerate
from jaxconv._rewrite import hook

X = np.float32([-1, 2, 3, -4]).reshape(1, 2, 1, 2)
IDENTITY = np.eye(2, dtype=np.float32)[None, None]


def test_a_dictionary_keeps_its_order():
    def layers(x):
        return {"layer1": x, "layer2": conv(x, IDENTITY), "layer10": 10 * x}

    last = jax.jit(lambda x: list(accelerate(layers)(x).values())[-1])
    assert_trees_exact(last(X), 10 * X)


def test_a_derivative_rule_around_relu_is_the_users():
    through = jax.custom_jvp(jax.nn.relu)
    through.defjvps(lambda tangent, _y, _x: tangent)
    gradient = jax.jit(jax.grad(accelerate(lambda x: through(conv(x, IDENTITY)).sum())))(X)
    assert gradient.ravel().tolist() == [1] * 4


def test_an_infinite_term_leaves_a_sums_gradient_alone():
    mask = np.where(X == 2, -np.inf, 0).astype(np.float32)
    total = accelerate(lambda x: (conv(x, IDENTITY) + mask).sum((1, 2)).sum())
    assert jax.jit(jax.grad(total))(X).ravel().tolist() == [1] * 4


def test_a_difference_is_taken_before_its_sum():
    x = 1e4 + np.asarray(*normal(0, (1, 64, 64, 2))) / 100
    function = accelerate(lambda x, c: (conv(x, IDENTITY), (x - c).sum((1, 2))))
    arrays = x, np.float32([1e4, 1e4])
    assert kernels_in(function, *arrays)["program"] == 1
    np.testing.assert_allclose(jax.jit(function)(*arrays)[1], (x.astype(float) - 1e4).sum((1, 2)))


def test_a_division_by_zero_is_one():
    function = accelerate(lambda x, b, s: jnp.clip((conv(x, IDENTITY) + b) / s, -1, 1))
    assert jax.jit(function)(X, *np.zeros((2, 2), np.float32)).ravel().tolist() == [-1, 1, 1, -1]


def test_a_layer_that_is_padded_by_hand_is_causal_to_the_bit():
    x, w = map(np.array, normal(0, (1, 32, 32, 64), (3, 3, 64, 64)))
    layer = jax.jit(
        accelerate(lambda x: conv(jnp.pad(x, [(0, 0), (2, 0), (1, 1), (0, 0)]), w, "VALID"))
    )
    y, pullback = jax.vjp(layer, x)
    later = np.where(np.arange(32)[:, None, None] < 6, x, 1e4)
    assert_trees_exact(layer(later)[:, :6], y[:, :6])
    assert not pullback(y.at[:, 6:].set(0))[0][:, 6:].any()


@pytest.mark.parametrize("mode", ["forwards", "gradients"])
def test_a_pad_and_a_crop_become_padding(mode):
    def layer(x, w):
        y = lax.conv(jnp.pad(x, [(0, 0), (0, 0), (3, 1), (0, 2)]), w, (2, 1), "VALID")
        return y[:, :, 1:, 2:-1]

    function = layer if mode == "forwards" else jax.grad(lambda *a: (layer(*a) ** 2).sum(), (0, 1))
    arrays = integers(0, (2, 20, 9, 8), (6, 20, 3, 3))
    assert_trees_exact(jax.jit(accelerate(function))(*arrays), function(*arrays))
    text = lowered(accelerate(function), *arrays)
    assert not any(f"stablehlo.{each}" in text for each in ("slice", "reverse"))
    assert mode == "gradients" or "stablehlo.pad" not in text


def test_a_pad_of_another_value_stays():
    def layer(x, w):
        return conv(jnp.pad(x, [(0, 0), (1, 1), (0, 0)], constant_values=2), w, "VALID")

    arrays = integers(0, (2, 9, 4), (3, 4, 4))
    assert_trees_exact(jax.jit(accelerate(layer))(*arrays), layer(*arrays))


straight_through = jax.custom_jvp(lambda x: jnp.maximum(x, 0))
straight_through.defjvps(lambda tangent, _y, _x: tangent)

ARITHMETIC = {
    "maximum": lambda y, a, b: jnp.maximum(y + b, 0) + jnp.minimum(a, y) + jnp.clip(y, -2, 4),
    "own_derivative": lambda y, a, b: straight_through(y + b),
    "other_leak": lambda y, a, b: jax.nn.leaky_relu(y + b, 0.25),
    "other_gate": lambda y, a, b: (y + b) * (jax.nn.sigmoid(y + a) > 0.4),
    "used_elsewhere": lambda y, a, b: (y, z := y + b, r := jax.nn.relu(z), r * a, z * z),
    "stopped": lambda y, a, b: jax.nn.relu(y * a - lax.stop_gradient(y.sum((0, 1, 2)))),
    "subtracted": lambda y, a, b: jax.nn.relu(b - y) - (y + a) - y[::-1],
    "added_to_itself": lambda y, a, b: (z := y + b) + z + y,
    "scaled_after": lambda y, a, b: jax.nn.relu(jax.nn.relu(y + b) * a + y) * b + a,
    "other_axes": lambda y, a, b: ((y + b).sum(1), (y * a).sum((0, 3)), jnp.square(y).sum(2)),
    "along_the_width": lambda y, a, b: jax.nn.relu(y * a[:, None] + b[:, None] + a),
    "mixed_axes": lambda y, a, b: jax.nn.relu((y + b).reshape(2, 5, 4, 9) + 1).sum(-1),
    "swapped_pixels": lambda y, a, b: ((y * a).swapaxes(1, 2) + b).reshape(2, 30, 6) * a,
    "own_transpose": lambda y, a, b: (z := y * a) + z.swapaxes(2, 3),
    "views": lambda y, a, b: (jax.nn.relu((z := y + b).reshape(2, 30, 6)), z.transpose(0, 3, 1, 2)),
    "rounded": lambda y, a, b: (y * 257 + b).astype(jnp.bfloat16).astype(np.float32),
    "cubes": lambda y, a, b: ((y + b) ** 3).sum((1, 2)),
    "largest": lambda y, a, b: (z := y * a + b) * (z == z.max((1, 2), keepdims=True)),
    "clipped bytes": lambda y, a, b: (
        jnp.clip(y * 50, -128, 127).astype(np.int8) * y
        + jnp.clip(y * 50, -1, 127).astype(np.uint8)
        + jnp.clip(y * 50, -100, 128).astype(np.int8)
        + jnp.maximum(jnp.minimum(y, 5), 200).astype(np.int8)
    ),
    "bytes": lambda y, a, b: (y * 20.25).astype(np.int8) + y * (y * 30.5).astype(np.uint8),
    "whole": lambda y, a, b: (
        jnp.floor(y / 4) + 3 * jnp.ceil(y / 8) + jnp.sign(y) * jnp.round(y / 2)
    ),
    "logic": lambda y, a, b: jnp.where(
        ~(y > a) ^ ((y <= b) | (y != 2) & jnp.isfinite(1 / y)), y, a
    ),
}


def total(function, *args):
    return sum(each.sum() for each in jax.tree.leaves(function(*args)))


@pytest.mark.parametrize("name", ARITHMETIC)
def test_on_small_integers_which_are_often_exactly_at_a_kink(name):
    def function(x, w, a, b):
        return ARITHMETIC[name](conv(x, w), a, b)

    arrays = integers(0, (2, 5, 6, 4), (3, 3, 4, 6), 6, 6)
    for transform in (lambda f: f, lambda f: jax.grad(functools.partial(total, f), (0, 1, 2, 3))):
        ours, theirs = (jax.jit(transform(f))(*arrays) for f in (accelerate(function), function))
        assert_trees_exact(ours, theirs)
    assert kernels_in(accelerate(function), *arrays).keys() & {"fprop", "fused_fprop"}


def test_a_value_equals_itself_wherever_it_is_computed():
    def picked(x, w, a, b):
        z = jnp.tanh(conv(x, w)) * a + b
        return z.max((1, 2)).sum()

    arrays = normal(0, (4, 9, 9, 8), (3, 3, 8, 32), 32, 32)
    assert (jax.jit(jax.grad(accelerate(picked), 3))(*arrays) == 4).all()


def test_each_operation_in_sixteen_bits_rounds():
    x = np.linspace(0, 3, 64).reshape(1, 32, 1, 2).astype(jnp.bfloat16)
    function = jax.jit(lambda x, c: (conv(x, IDENTITY.astype(x.dtype)) + c) - c)
    arrays = x, np.full(2, 256, x.dtype)
    assert_trees_exact(accelerate(function)(*arrays), function(*arrays))


def test_effects_keep_their_order():
    seen = []

    def function(x, w):
        y = conv(x, w)
        io_callback(lambda _: seen.append("first"), None, y, ordered=True)
        shift = io_callback(
            lambda: seen.append("second") or np.ones(2, np.float32), IDENTITY[0, 0, 0], ordered=True
        )
        return jax.nn.relu(y + shift)

    assert jax.jit(accelerate(function))(X, IDENTITY).ravel().tolist() == [0, 3, 4, 0]
    jax.effects_barrier()
    assert seen == ["first", "second"]


def test_a_mutable_array_is_read_when_it_was():
    def function(x, w):
        shift = jax.new_ref(jnp.ones(2))
        y = conv(x, w) + shift[...]
        shift[...] = y.sum((0, 1, 2))
        return y * shift[...]

    assert_trees_exact(jax.jit(accelerate(function))(X, IDENTITY), function(X, IDENTITY))


@pytest.mark.parametrize("way", ["enable", "accelerate"])
def test_a_program_with_nothing_of_ours_keeps_its_text(way):
    def step(x):
        y = lax.scan(lambda c, row: (c + jax.nn.gelu(row), c), x[0], jax.nn.softmax(x))[1]
        return conv(x.astype(int), IDENTITY.astype(int)), jax.grad(jnp.var)(y)

    before = lowered(step, X)
    with hook.rerouting("auto" if way == "enable" else None):
        assert lowered(step if way == "enable" else accelerate(step), X) == before
