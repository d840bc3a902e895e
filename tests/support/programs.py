"""Compares a function under the rewrite with the same in stock JAX."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
from checks import lowered
from jax import lax

from jaxconv import accelerate
from jaxconv._rewrite import hook


def normal(seed, *shapes):
    rng = np.random.default_rng(seed)
    return [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]


def step_of(layer):
    def step(*arrays):
        y, pullback = jax.vjp(layer, *arrays)
        return y, *pullback(y % 3)

    return step


def conv(x, w, padding="SAME"):
    axes = "DHW"[5 - x.ndim :]
    numbers = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
    return lax.conv_general_dilated(x, w, (1,) * len(axes), padding, dimension_numbers=numbers)


def kernels_in(function, *args):
    return collections.Counter(re.findall(r"@jaxconv_(\w+)_v", lowered(function, *args)))


def large_sums_in(function, *args, least=200):
    """The sums that are left to XLA over at least that many elements."""
    shapes = re.findall(
        r"stablehlo.reduce\(.*add.* \(tensor<([\dx]+)x\w+>", lowered(function, *args)
    )
    return [each for each in shapes if np.prod(list(map(int, each.split("x")))) >= least]


def assert_close(actual, expected, tolerance=2e-5):
    """Each array goes by its own largest value.

    A gradient that a normalisation cancels is only noise, which goes by the largest of all.
    """
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = list(zip(*map(jax.tree.leaves, jax.device_get((actual, expected))), strict=True))
    sizes = [np.abs(b.astype(float)).max() for _, b in pairs]
    noise = 2e-6 * max(sizes)
    for (a, b), size in zip(pairs, sizes, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        bound = max(tolerance * size, noise)
        np.testing.assert_allclose(a.astype(float), b.astype(float), 0, bound)


def enabled(function, algorithm="auto"):
    """Jitted, as `enable` would run it. Its equations are marked, so it can be traced anywhere."""
    return jax.jit(accelerate(function, algorithm=algorithm))


def assert_like_stock(function, *args, tolerance=2e-5):
    """Under `enable`, wherever stock JAX's results are finite. Returns ours."""
    expected = jax.device_get(jax.jit(function)(*args))
    with hook.rerouting("auto"):
        actual = jax.device_get(jax.jit(function)(*args))
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = (each[np.isfinite(b)].astype(float) for each in (a, b))
        np.testing.assert_allclose(a, b, 0, tolerance * np.abs(b).max(initial=0), equal_nan=False)
    return actual


def with_gradients(function):
    def run(*args):
        results, pullback = jax.vjp(function, *args)
        cotangents = jax.tree.map(
            lambda y: np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype), results
        )
        # Without the barrier, what follows from the cotangents alone would be folded.
        return results, pullback(lax.optimization_barrier(cotangents))

    return run


def check(function, *args, tolerance=2e-5):
    """Of its values and its gradients. Returns the kernels of the forward pass."""
    ours, theirs = (jax.jit(with_gradients(f))(*args) for f in (accelerate(function), function))
    for actual, expected in zip(ours, theirs, strict=True):
        assert_close(actual, expected, tolerance)
    return kernels_in(accelerate(function), *args)
