"""Seeded random programs give stock JAX's values and gradients, on ordinary and on hard values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from programs import kernels_in

from jaxconv import accelerate

SMOOTH = [
    jax.nn.silu,
    jax.nn.gelu,
    jax.nn.mish,
    jax.nn.elu,
    jax.nn.softplus,
    jnp.tanh,
    lambda x: jnp.sin(jnp.clip(x, -9, 9)),
    jax.nn.sigmoid,
    lambda x: jax.nn.gelu(x, approximate=False),
    lambda x: x * lax.rsqrt(1 + x**2),
    lambda x: jnp.log(2 + jnp.abs(x)) - jnp.exp(-(x**2)),
]
# On whole numbers these are exact, so nothing excuses a difference.
EXACT = [
    jax.nn.relu,
    jax.nn.relu6,
    jnp.abs,
    jnp.negative,
    lambda x: jax.nn.leaky_relu(x, 2),
    lambda x: jnp.clip(x, -3, 5),
    lambda x: jnp.where(x < 1, 1 - x, 0),
    lambda x: x * (x != 2),
]
JOINS = [jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, lambda a, b: jnp.where(b > 0, a, b)]


class RandomProgram:
    """A chain of steps on one image. Its parameters are drawn as it is first traced."""

    def __init__(self, seed, is_hard, suits_tails=False):
        rng = np.random.default_rng(seed)
        self.seed, self.is_hard, self.params = seed, is_hard, []
        self.suits_tails = suits_tails  # depthwise, which has no TF32, and in quads of channels
        self.rank, self.channels_first = int(rng.integers(1, 4)), bool(rng.random() < 0.3)
        pixels = rng.integers(2, [40, 11, 6][self.rank - 1], self.rank).tolist()
        channels = int(rng.choice([4, 8] if suits_tails else [2, 6, 20, 64]))
        pixels.insert(0 if self.channels_first else self.rank, channels)
        self.x = self.values(rng, (int(rng.integers(1, 4)), *pixels))
        jax.eval_shape(self, None, self.x)

    def values(self, rng, shape, may_be_special=False):
        if not self.is_hard:
            return rng.standard_normal(shape, np.float32)
        values = rng.choice(np.float32([-1, 0, 1, 2]), shape)
        specials = rng.choice(np.float32([np.inf, -np.inf, np.nan]), shape)
        return np.where(may_be_special & (rng.random(shape) < 0.1), specials, values)

    def __call__(self, params, x):
        rng, given = np.random.default_rng([self.seed, 1]), iter(params or ())
        channel = 1 if self.channels_first else x.ndim - 1
        pixels = tuple(axis for axis in range(1, x.ndim) if axis != channel)

        def parameter(shape, may_be_special=False):
            drawn = self.values(rng, shape, may_be_special)
            self.params += [drawn] * (params is None)
            return next(given, drawn)

        def convolved(x):
            taps, width = int(rng.choice([1, 3])), x.shape[channel]
            groups = int(rng.choice([width] if self.suits_tails else [1, width]))
            w = parameter((width, width // groups, *[taps] * self.rank))
            w = w if self.is_hard else w / np.sqrt(w[0].size, dtype=np.float32)
            image = (0, channel, *pixels)
            numbers = lax.ConvDimensionNumbers(image, tuple(range(x.ndim)), image)
            return lax.conv_general_dilated(
                x, w, (1,) * self.rank, "SAME", None, None, numbers, groups, precision="highest"
            )

        def some_axes():
            choices = [pixels, (0, *pixels), (channel,), (channel, *pixels), pixels[:1], ()]
            return choices[rng.integers(len(choices))]

        def operand(may_be_special=False):
            constant = some_axes()
            shape = [1 if axis in constant else size for axis, size in enumerate(x.shape)]
            return parameter(shape, may_be_special)

        def normalised(x):
            shape, axes = x.shape, some_axes() or pixels
            if rng.random() < 0.3:  # in two groups
                x = x.reshape(*shape[:channel], 2, -1, *shape[channel + 1 :])
                axes = tuple(axis for axis in range(1, x.ndim) if axis != channel)
            if self.is_hard:
                return (x - jnp.sign(x.sum(axes, keepdims=True))).reshape(shape)
            return jax.nn.standardize(x, axes, epsilon=1.0).reshape(shape)

        def pick(choices):
            return choices[rng.integers(len(choices))]

        earlier, extras = [x], []
        steps = [
            convolved,
            normalised,
            lambda x: pick(EXACT if self.is_hard else SMOOTH)(x),
            lambda x: pick(JOINS[: None if self.is_hard else 3])(x, operand()),
            lambda x: pick(JOINS[: None if self.is_hard else 3])(pick(earlier), x),
            lambda x: extras.append((x * operand()).sum(some_axes())) or x,
        ]
        for step in [*rng.choice(steps[1:], 1), convolved, *rng.choice(steps, rng.integers(2, 6))]:
            earlier.append(x := step(x))
            x = jnp.clip(x, -4, 4) if self.is_hard and rng.random() < 0.7 else x
        if self.is_hard:  # where no convolution's padding, which XLA multiplies, will meet them
            special = pick([*JOINS, jnp.divide])(x, lax.stop_gradient(operand(True)))
            special = lax.stop_gradient(pick(EXACT)(special))
            extras += [special, jnp.round(special).sum(some_axes())]
        return x, extras


def with_gradients(program):
    def run(params, x):
        results, pullback = jax.vjp(program, params, x)
        weights = jax.tree.map(
            lambda y: np.float32(np.arange(y.size) % 3).reshape(y.shape), results
        )
        return jax.tree.leaves((results, pullback(weights)))

    return run


@pytest.mark.sampled(12)
@pytest.mark.parametrize("seed", range(240))
@pytest.mark.parametrize("is_hard", [False, True], ids=["ordinary", "hard"])
def test_a_random_program(seed, is_hard):
    check(RandomProgram(2 * seed + is_hard, is_hard))


@pytest.mark.sampled(20)
@pytest.mark.parametrize("seed", range(160))
@pytest.mark.parametrize("is_hard", [False, True], ids=["ordinary", "hard"])
def test_a_random_program_on_cuda(cuda, seed, is_hard):
    check(RandomProgram(2 * seed + is_hard, is_hard, suits_tails=True))


def check(program):
    is_hard = program.is_hard
    run, arguments = with_gradients(program), (program.params, program.x)
    ours = accelerate(run, algorithm="native")
    assert kernels_in(ours, *arguments)
    found, expected = jax.device_get([jax.jit(each)(*arguments) for each in (ours, run)])
    for index, (a, b) in enumerate(zip(found, expected, strict=True)):
        size = np.abs(b[np.isfinite(b)]).max(initial=0)
        # Whole numbers, and the halves that ties give, are exact until they outgrow float32.
        bound = 1e-6 * size * (size > 2**14) if is_hard else 1e-4 * max(size, 1)
        np.testing.assert_allclose(a, b, 0, bound, err_msg=f"result {index}", strict=True)
