"""Times small and odd programs under `enable`, beside stock JAX. None may be much slower."""

import argparse
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.signal
import jax.scipy.sparse.linalg
import numpy as np
from jax import Array, lax

from jaxconv._tools.bench import race

LAPLACIAN = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]], np.float32)

Function = Callable[..., Array]
PROGRAMS: dict[str, tuple[Function, tuple[tuple[int, ...], ...]]] = {}


def add(name: str, function: Function, *shapes: tuple[int, ...]) -> None:
    """Its value, and its gradient in all arguments."""

    def gradient(*arrays: Array) -> Any:
        total = lambda *each: jnp.square(function(*each)).sum()  # noqa: E731
        return jax.grad(total, tuple(range(len(arrays))))(*arrays)

    PROGRAMS[name] = function, shapes
    PROGRAMS[f"{name}, gradient"] = gradient, shapes


def repeated(step: Function, steps: int) -> Function:
    return lambda u, *rest: lax.scan(lambda u, _: (step(u, *rest), None), u, length=steps)[0]


def filtered(image: Array, kernel: Any) -> Array:
    return jax.scipy.signal.convolve(image, kernel, "same", method="direct")


def layer(x: Any, w: Any, stride: int = 1, groups: int = 1) -> Array:
    axes = "DHW"[5 - x.ndim :]
    numbers = f"N{axes}C", f"{axes}IO", f"N{axes}C"
    strides = (stride,) * len(axes)
    return lax.conv_general_dilated(x, w, strides, "SAME", None, None, numbers, groups)


def pool(kind: str, window: tuple[int, ...], stride: tuple[int, ...] | None = None) -> Function:
    start, combine = {"max": (-np.inf, lax.max), "sum": (0.0, lax.add)}[kind]
    padding = "SAME" if stride else "VALID"
    return lambda x: lax.reduce_window(x, start, combine, window, stride or window, padding)


def heat(u: Array) -> Array:
    return u + 0.1 * filtered(u, LAPLACIAN)


def rod(u: Array) -> Array:
    return u + 0.1 * jnp.convolve(u, np.array([1, -2, 1], np.float32), "same")


def periodic(u: Array) -> Array:
    around = jax.scipy.signal.convolve2d(jnp.pad(u, 1, "wrap"), jnp.array(LAPLACIAN), "valid")
    return u + 0.1 * around + 0.01 * (u - u**3)


def poisson(f: Array) -> Array:
    return jax.scipy.sparse.linalg.cg(lambda u: u - filtered(u, LAPLACIAN), f, maxiter=30)[0]


def sampler(spins: Array) -> Array:
    def sweep(spins: Array, key: Array) -> tuple[Array, None]:
        noise = jax.random.normal(key, spins.shape)
        return jnp.tanh(0.2 * filtered(spins, np.abs(LAPLACIAN)) + noise), None

    return lax.scan(sweep, spins, jax.random.split(jax.random.key(0), 50))[0]


def automaton(x: Array, sensing: Array, update: Array) -> Array:
    return x + 0.01 * layer(jnp.tanh(layer(x, sensing, groups=x.shape[-1])), update)


def tiny_network(x: Array, first: Array, second: Array) -> Array:
    hidden = jax.nn.relu(layer(x, first))
    return layer(pool("max", (1, 2, 2, 1))(hidden), second).mean((1, 2))


def normalised(x: Array, w: Array) -> Array:
    return jax.nn.silu(jax.nn.standardize(layer(x, w), (1, 2)))


def scores(x: Array, w: Array) -> Array:
    return jax.nn.log_softmax(layer(x, w))


def transformer(x: Array, w: Array, *weights: Array) -> Array:
    x = lax.conv(x, w, (1,), "SAME").swapaxes(1, 2)
    for d, c in zip(weights[::2], weights[1::2], strict=True):
        x = x + jnp.einsum("...a,ba->...b", x, d) + c
        x = (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
    return x


def driven(h: Array, x: Array, w: Array) -> Array:
    return repeated(lambda h: jnp.tanh(layer(x, w) + h / 2), 50)(h)


def until_small(h: Array, w: Array) -> Array:
    """It never turns."""
    return lax.while_loop(lambda h: h[0, 0, 0, 0] > 99, lambda h: jnp.tanh(layer(h, w)), h)


def written_again(x: Array, w: Array) -> Array:
    return functools.reduce(jnp.add, (jnp.maximum(layer(x, w), n / 16) for n in range(16)))


def against_a_target(x: Array) -> Array:
    rng = np.random.default_rng(0)
    target, w = (rng.standard_normal(shape, np.float32) for shape in (x.shape, (3, 3, 32, 32)))
    return x - jax.nn.relu(layer(target, w))


def distances(x: Array, w: Array) -> Array:
    y = layer(x, w)
    return jnp.stack([abs(y - n / 8).min((1, 2)) for n in range(64)])


def thresholds(x: Array, w: Array, head: Array) -> Array:
    y = layer(x, w)
    return functools.reduce(jnp.add, (layer(jnp.maximum(y, n / 8), head) for n in range(24)))


def deep(x: Array, *filters: Array) -> Array:
    for each in filters:
        x += jax.nn.silu(jax.nn.standardize(layer(x, each), (0, 1, 2))) / 8
    return x


def after_a_layer(function: Function) -> Function:
    return lambda x, w: function(layer(x, w))


# Solvers in loops.
for size in (16, 128, 512):
    add(f"heat, {size}x{size}", repeated(heat, 100 if size < 512 else 10), (size, size))
for size in (64, 1024, 65536):
    add(f"rod, {size}", repeated(rod, 100), (size,))
add("heat in a volume", repeated(lambda u, k: u + 1e-3 * filtered(u, k), 10), (24,) * 3, (3,) * 3)
add(
    "heat, channels last",
    repeated(lambda u, k: u + 0.01 * layer(u, k), 20),
    (1, 128, 128, 1),
    (3, 3, 1, 1),
)
add("periodic phases", repeated(periodic, 50), (64, 64))
add("conjugate gradients", poisson, (48, 48))
add("spin sampler", sampler, (32, 32))
add("cellular automaton", repeated(automaton, 20), (1, 24, 24, 8), (3, 3, 1, 24), (1, 1, 24, 8))
add("recurrent cell", repeated(lambda h, w: jnp.tanh(layer(h, w) / 4), 100), (1, 8, 4), (3, 4, 4))
add("pooling in a loop", repeated(lambda u: pool("max", (3, 1), (1, 1))(u) / 2, 100), (12, 4))
# Signals.
add("one stencil", heat, (256, 256))
add("short signal", jnp.convolve, (100,), (5,))
add("long signal", jnp.convolve, (100_000,), (64,))
add("autocorrelation", lambda x: jnp.correlate(x, x, "full"), (500,))
add("a few lags", lambda x, y: jnp.correlate(x, y, "valid"), (20_000,), (19_990,))
add("template", lambda x, y: jax.scipy.signal.correlate2d(x, y, "valid"), (64, 64), (60, 60))
add("differences", lambda x: jnp.convolve(x, np.array([1, -1], np.float32), "valid"), (3000,))
add("many short signals", jax.vmap(jnp.convolve), (256, 40), (256, 7))
add("separable blur", lambda x, k: filtered(filtered(x, k[None]), k[:, None]), (200, 300), (9,))
add("filter bank", functools.partial(layer, stride=128), (4, 16000, 1), (256, 1, 40))
# Poolings.
add("max pool, planar", pool("max", (1, 1, 2, 2)), (8, 3, 224, 224))
add("max pool, planar and deep", pool("max", (1, 1, 3, 3), (1, 1, 2, 2)), (4, 64, 56, 56))
add("mean pool, planar", pool("sum", (1, 1, 2, 2)), (8, 16, 64, 64))
add("max pool, 3 channels", pool("max", (1, 2, 2, 1)), (8, 64, 64, 3))
add("whole image, mean", pool("sum", (1, 28, 28, 1)), (4, 28, 28, 128))
add("whole image, max", pool("max", (1, 7, 7, 1)), (8, 7, 7, 512))
add("whole planes, mean", pool("sum", (1, 1, 14, 14)), (8, 256, 14, 14))
add("whole planes, max", pool("max", (1, 1, 14, 14)), (8, 256, 14, 14))
add("wide windows, mean", pool("sum", (1, 16, 16, 1)), (2, 64, 64, 32))
add("moving mean", pool("sum", (1, 25), (1, 1)), (16, 2000))
add("moving maximum", pool("max", (9, 1), (1, 1)), (4000, 8))
add("moving maximum, 12 channels", pool("max", (9, 1), (1, 1)), (4000, 12))
add("short moving maximum, 4 channels", pool("max", (3, 1), (1, 1)), (8000, 4))
add("sums over neighbouring channels", pool("sum", (1, 1, 1, 5), (1,) * 4), (4, 28, 28, 64))
add("max pool, small planes", pool("max", (1, 1, 2, 2)), (32, 128, 4, 4))
add("tiny pool", pool("max", (1, 2, 2, 1)), (1, 4, 4, 4))
# Tiny networks.
TINY = (2, 8, 8, 1), (3, 3, 1, 4), (3, 3, 4, 4)
add("tiny network", tiny_network, *TINY)
add("an ensemble of them", jax.vmap(tiny_network), *((32, *each) for each in TINY))
add("one for each sample", jax.vmap(tiny_network, (0, None, None)), (64, *TINY[0]), *TINY[1:])
add("tiny normalised layer", normalised, (1, 6, 6, 3), (3, 3, 3, 5))
add("scores of 21 classes", scores, (2, 32, 32, 8), (3, 3, 8, 21))
add("one pixel", layer, (1, 1, 1, 64), (3, 3, 64, 64))
add("pointwise on few channels", layer, (4, 64, 64, 3), (1, 1, 3, 3))
# Work that XLA merges, hoists, folds or slices when it can see it.
IMAGE, FILTER = (2, 64, 64, 32), (3, 3, 32, 32)
PROGRAMS["transformer"] = transformer, ((1, 256, 149), (256, 256, 3), *[(256, 256), (256,)] * 48)
PROGRAMS["steady layer in a loop"] = driven, (IMAGE, IMAGE, FILTER)
add("loop of one turn", repeated(layer, 1), (1, 4, 4, 512), (3, 3, 512, 512))
PROGRAMS["loop of no turn"] = until_small, ((1, 4, 4, 512), (3, 3, 512, 512))
PROGRAMS["layer written 16 times"] = written_again, ((4, 32, 32, 256), (1, 1, 256, 256))
add("constant target", against_a_target, (1, 64, 64, 32))
add("last step", after_a_layer(lambda y: jax.nn.gelu(y)[:, -1]), (8, 2048, 16), (1, 16, 64))
add("sums of tiny samples", after_a_layer(lambda y: y.sum(1)), (100_000, 3, 9), (1, 9, 9))
PROGRAMS["64 distances"] = distances, ((8, 64, 64, 32), FILTER)
PROGRAMS["24 thresholds"] = thresholds, ((8, 64, 64, 32), FILTER, (1, 1, 32, 1))
add(
    "wide dense layer",
    lambda x, a, b: jnp.tanh(layer(x, a)) @ b,
    (1, 8, 8),
    (3, 8, 512),
    (512, 2048),
)
add("pooling over the height", pool("max", (1, 2, 1, 1)), (8, 16, 100, 64))
add("mean over the height", pool("sum", (1, 2, 1, 1)), (8, 16, 100, 64))
add("200 layers", deep, (2, 16, 16, 16), *[(3, 3, 16, 16)] * 200)
for each in (
    jnp.negative,
    jnp.exp,
    jnp.expm1,
    jnp.tanh,
    jnp.sin,
    jnp.cos,
    lax.logistic,
    lax.erf,
    lax.erfc,
):
    add(f"function {each.__name__}", after_a_layer(each), (8, 2048, 16), (1, 16, 64))
for each in (jnp.log, jnp.log1p, jnp.sqrt, lax.rsqrt):
    positive = after_a_layer(lambda y, each=each: each(1 + y * y))
    add(f"function {each.__name__}", positive, (8, 2048, 16), (1, 16, 64))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the programs whose names hold one of these")
    words = parser.parse_args().words or [""]
    rng, table = np.random.default_rng(0), race.Table()
    for name in (each for each in PROGRAMS if any(word in each for word in words)):
        function, shapes = PROGRAMS[name]
        arrays = [rng.standard_normal(shape, np.float32) / 2 for shape in shapes]
        table.add(name, race.run(function, arrays))
    sys.exit(table.close() > 0)


if __name__ == "__main__":
    main()
