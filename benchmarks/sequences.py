"""Times streams, long filters, complex numbers and periodic borders beside hand-written JAX."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.signal
import numpy as np
from jax import Array, lax

import jaxconv
from jaxconv._runtime.clock import median_seconds

Function = Callable[..., Array]


def normal(*shape: int, dtype: Any = np.float32) -> Array:
    return jax.random.normal(jax.random.key(len(shape)), shape, dtype)


def compare(title: str, contenders: dict[str, Function], *arrays: Array) -> None:
    calls = [functools.partial(jax.jit(each), *arrays) for each in contenders.values()]
    times = zip(contenders, median_seconds(*calls, rounds=7, repeat=3), strict=True)
    print(f"{title}: " + "; ".join(f"{name} {1e3 * each:.2f} ms" for name, each in times))


def with_gradients(contenders: dict[str, Function]) -> dict[str, Function]:
    """Each takes the cotangent first, and gives the value and all the gradients."""

    def run(function: Function, dy: Array, *arrays: Array) -> Any:
        y, pullback = jax.vjp(function, *arrays)
        return y, pullback(dy)

    return {name: functools.partial(run, each) for name, each in contenders.items()}


def packed_streams(channels_first: bool) -> None:
    ids = jnp.cumsum(jax.random.uniform(jax.random.key(0), (2, 2048)) < 0.01, 1)
    x, w, bias = normal(2, 2048, 1536), normal(4, 1, 1536), normal(1536)
    options: dict[str, Any] = {"groups": 1536, "activation": "silu"}
    if channels_first:
        x, w, options["layout"] = x.mT, w.T, "channels_first"

    def ours(x: Array, w: Array, bias: Array, ids: Array | None = None) -> Array:
        return jaxconv.causal_conv(x, w, bias, segment_ids=ids, **options)[0]

    def shifts(x: Array, w: Array, bias: Array) -> Array:
        x, w, z = (x.mT, w.T, bias) if channels_first else (x, w, bias)
        stream, earlier = jnp.pad(x, ((0, 0), (3, 0), (0, 0))), jnp.pad(ids, ((0, 0), (3, 0)))
        for tap in range(4):
            counts = (earlier[:, tap : tap + 2048] == ids)[..., None]
            z += w[tap] * jnp.where(counts, stream[:, tap : tap + 2048], 0)
        return jax.nn.silu(z.mT if channels_first else z)

    contenders: dict[str, Function] = {
        "with ids": functools.partial(ours, ids=ids),
        "without": ours,
        "masked shifts": shifts,
    }
    title = "causal_conv, channels " + ("first" if channels_first else "last")
    compare(title, contenders, x, w, bias)
    compare(f"{title}, with gradients", with_gradients(contenders), -x, x, w, bias)


def long_filters() -> None:
    def by_hand(x: Array, w: Array) -> Array:
        size = 2 * x.shape[1]
        spectra = jnp.fft.rfft(x, size, 1) * jnp.fft.rfft(w[::-1, 0], size, 0)
        return jnp.fft.irfft(spectra, size, 1)[:, : x.shape[1]]

    for taps in (1024, 1536, 4096, 16384):
        ours = functools.partial(jaxconv.conv, padding="CAUSAL", groups=64)
        contenders: dict[str, Function] = {"fft": functools.partial(ours, algorithm="fft")}
        contenders |= {"rfft": by_hand} | ({"auto": ours} if taps < 10000 else {})
        compare(f"{taps} taps", contenders, normal(2, taps, 64), normal(taps, 1, 64))

    signal: Any = jax.scipy.signal
    direct = functools.partial(signal.convolve, mode="same", method="direct")
    contenders = {
        "fastest": jaxconv.accelerate(direct, algorithm="fastest"),
        "fftconvolve": functools.partial(signal.fftconvolve, mode="same"),
        "auto": jaxconv.accelerate(direct),
    }
    compare("A 101x101 filter", contenders, normal(512, 512), normal(101, 101))


def complex_numbers() -> None:
    def stock(x: Array, w: Array) -> Array:
        numbers = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=numbers)

    x, w = normal(8, 32, 32, 32, dtype=np.complex64), normal(3, 3, 32, 32, dtype=np.complex64)
    contenders: dict[str, Function] = {"jaxconv": jaxconv.conv, "lax": stock}
    compare("complex64", contenders, x, w)
    compare("complex64, with gradients", with_gradients(contenders), -x, x, w)


def periodic_layers() -> None:
    for name, channels, groups in (("dense", 64, 1), ("depthwise", 128, 128)):
        contenders: dict[str, Function] = {
            mode: functools.partial(jaxconv.conv, groups=groups, padding_mode=mode)
            for mode in ("circular", "reflect", "zeros")
        }
        x, w = normal(8, 56, 56, channels), normal(3, 3, channels // groups, channels)
        compare(f"A {name} 3x3 layer, with gradients", with_gradients(contenders), -x, x, w)


def periodic_stencil() -> None:
    def rolled(u: Array) -> Array:
        return sum((jnp.roll(u, step, axis) for axis in range(3) for step in (-1, 1)), -6 * u)

    def ours(u: Array) -> Array:
        w = np.zeros((3, 3, 3, 1, 1))
        w[1, 1, :] = w[1, :, 1] = w[:, 1, 1] = 1
        w[1, 1, 1] = -6
        return jaxconv.conv(u[..., None], w, padding_mode="circular")[..., 0]

    with jax.enable_x64():
        u = normal(128, 128, 128, dtype=np.float64)
        compare("A periodic 7-point stencil", {"jaxconv": ours, "jnp.roll": rolled}, u)


if __name__ == "__main__":
    jaxconv.keep_memory()
    warnings.filterwarnings("ignore", "a convolution has so long a filter")
    packed_streams(channels_first=False)
    packed_streams(channels_first=True)
    long_filters()
    complex_numbers()
    periodic_layers()
    periodic_stencil()
