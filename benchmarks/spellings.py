"""Times layers as people write them, beside the best spelling of the same work, under `enable`.

Any arguments are the first words of the rows to time.
"""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from small_programs import Function, layer

import jaxconv
from jaxconv._runtime import backends
from jaxconv._tools.bench import race

Shapes = tuple[tuple[int, ...], ...]


def upsampled(x: Array, w: Array, factor: int = 2) -> Array:
    shape = (len(x), *(factor * size for size in x.shape[1:-1]), x.shape[-1])
    return layer(jax.image.resize(x, shape, "nearest"), w)


def transposed(x: Array, w: Array, factor: int = 2) -> Array:
    return lax.conv_transpose(x, w, (factor,) * (x.ndim - 2), "SAME")


def causal_in_time(x: Array, w: Array) -> Array:
    padding, numbers = [(2, 0), (1, 1), (1, 1)], ("NDHWC", "DHWIO", "NDHWC")
    return lax.conv_general_dilated(x, w, (1, 1, 1), padding, dimension_numbers=numbers)


def after_frames(x: Array, w: Array, cache: Array | None = None) -> Array:
    x = jnp.concatenate([x[:, :1].repeat(2, 1) if cache is None else cache, x], 1)
    padding, numbers = [(0, 0), (1, 1), (1, 1)], ("NDHWC", "DHWIO", "NDHWC")
    return lax.conv_general_dilated(x, w, (1, 1, 1), padding, dimension_numbers=numbers)


def blurred_by_lines(x: Array) -> Array:
    for axis in (1, 2):
        lines = jnp.moveaxis(x, axis, -1)
        y = jax.vmap(lambda line: jnp.convolve(line, TAPS, "same"))(
            lines.reshape(-1, x.shape[axis])
        )
        x = jnp.moveaxis(y.reshape(lines.shape), -1, axis)
    return x


def blurred_by_layers(x: Array) -> Array:
    w = np.repeat(TAPS[:, None, None, None], x.shape[-1], -1)
    return layer(layer(x, w, groups=x.shape[-1]), w.swapaxes(0, 1), groups=x.shape[-1])


def two_layers(x: Array, w: Array, mode: str) -> Array:
    groups = x.shape[-1] // w.shape[-2]
    widths = [(0, 0), *((n // 2, n // 2) for n in w.shape[:-2]), (0, 0)]
    numbers = lax.ConvDimensionNumbers(*[(0, x.ndim - 1, *range(1, x.ndim - 1))] * 3)
    numbers = numbers._replace(rhs_spec=(x.ndim - 1, x.ndim - 2, *range(x.ndim - 2)))
    for _ in range(2):
        padded, ones = jnp.pad(x, widths, mode), (1,) * (x.ndim - 2)
        x = jnp.tanh(
            lax.conv_general_dilated(padded, w, ones, "VALID", None, None, numbers, groups)
        )
    return x


def border(mode: str, image: tuple[int, ...], taps: int = 3, is_depthwise: bool = False) -> Any:
    w = (*[taps] * (len(image) - 2), 1 if is_depthwise else image[-1], image[-1])
    return [(functools.partial(two_layers, mode=each), (image, w)) for each in (mode, "constant")]


def upsampling(image: tuple[int, ...], taps: int, width: int, factor: int = 2) -> Any:
    filters = ((*[n] * (len(image) - 2), image[-1], width) for n in (taps, taps + factor - 1))
    functions = (functools.partial(each, factor=factor) for each in (upsampled, transposed))
    return [(function, (image, w)) for function, w in zip(functions, filters, strict=True)]


def video(causal: Function, image: tuple[int, ...], is_cached: bool = False) -> Any:
    shapes = image, (3, 3, 3, image[-1], image[-1])
    return [(causal, (*shapes, *[(image[0], 2, *image[2:])] * is_cached)), (layer, shapes)]


def blur(*image: int) -> Any:
    return [(each, (image,)) for each in (blurred_by_lines, blurred_by_layers)]


TAPS = np.hanning(13)[1:-1].astype(np.float32)
PAIRS: dict[str, list[tuple[Function, Shapes]]] = {
    "upsampling and 3x3, 2x64x64x128": upsampling((2, 64, 64, 128), 3, 128),
    "upsampling and 3x3, 1x24x24x512": upsampling((1, 24, 24, 512), 3, 512),
    "upsampling and 5x5, 16x16x16x48": upsampling((16, 16, 16, 48), 5, 32),
    "upsampling by 4 and 7, 2x2000x64": upsampling((2, 2000, 64), 7, 32, 4),
    "causal video, 1x5x32x32x96": video(causal_in_time, (1, 5, 32, 32, 96)),
    "causal video, 2x8x24x24x32": video(causal_in_time, (2, 8, 24, 24, 32)),
    "repeated frames, 1x5x32x32x96": video(after_frames, (1, 5, 32, 32, 96)),
    "cached frames, 1x4x48x48x64": video(after_frames, (1, 4, 48, 48, 64), is_cached=True),
    "wrap, 1x64x64x32": border("wrap", (1, 64, 64, 32)),
    "wrap, 2x24x24x24x16": border("wrap", (2, 24, 24, 24, 16)),
    "reflect, 1x64x64x32": border("reflect", (1, 64, 64, 32)),
    "reflect, 4x32x32x256": border("reflect", (4, 32, 32, 256)),
    "reflect and 7, 4x4000x64": border("reflect", (4, 4000, 64), 7),
    "symmetric and 5x5, 2x128x128x8": border("symmetric", (2, 128, 128, 8), 5),
    "edge and depthwise, 8x56x56x96": border("edge", (8, 56, 56, 96), is_depthwise=True),
    "blur by lines, 4x256x256x3": blur(4, 256, 256, 3),
    "blur by lines, 2x100x150x16": blur(2, 100, 150, 16),
}


def call(function: Function, shapes: Shapes, with_gradients: bool) -> Any:
    def gradients(*arrays: Array) -> Any:
        y, pullback = jax.vjp(function, *arrays)
        return pullback(y)

    rng = np.random.default_rng(0)
    arrays = jax.device_put([rng.standard_normal(shape, np.float32) for shape in shapes])
    return functools.partial(jax.jit(gradients if with_gradients else function), *arrays)


def main() -> None:
    jaxconv.enable()
    print(f"{backends.CPU.describe()}\n{'':<36}{'as written, ms':>16}{'with gradients, ms':>26}")
    for name, pair in PAIRS.items():
        if sys.argv[1:] and not name.startswith(tuple(sys.argv[1:])):
            continue
        times = (race.alternated([call(*each, both) for each in pair]) for both in (False, True))
        print(
            f"{name:<36}" + "".join(f"{1e3 * a:16.2f}{a / b:9.2f}x" for a, b in times), flush=True
        )


if __name__ == "__main__":
    main()
