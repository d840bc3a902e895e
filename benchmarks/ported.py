"""Times inference at batch 1 in PyTorch's layout and in Flax's, with the weights as arguments."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

import jaxconv
from jaxconv._runtime.clock import median_seconds
from jaxconv._tools.bench.models.networks import NETWORKS

LAYOUTS = ("NCHW", "OIHW", "NCHW"), ("NHWC", "HWIO", "NHWC")


class Layers:
    """In plain lax. `weights(shape)` gives the next array."""

    def __init__(self, numbers: tuple[str, str, str], weights: Callable[..., Any]) -> None:
        self.numbers, self.weights = numbers, weights

    def image_axes(self, pixels: Any, channels: Any, batch: Any = 1) -> tuple[Any, ...]:
        return tuple({"N": batch, "C": channels}.get(axis, pixels) for axis in self.numbers[0])

    def channels(self, x: Array) -> int:
        return x.shape[self.numbers[0].index("C")]

    def conv(self, x: Array, width: int, size: int, stride: int = 1, groups: int = 1) -> Array:
        sizes = {"O": width, "I": self.channels(x) // groups}
        w = self.weights(tuple(sizes.get(axis, size) for axis in self.numbers[1]))
        pads, steps = [(size // 2,) * 2] * 2, (stride,) * 2
        return lax.conv_general_dilated(x, w, steps, pads, None, None, self.numbers, groups)

    def batch_norm(self, x: Array) -> Array:
        scale, shift = (self.weights(self.image_axes(1, self.channels(x))) for _ in range(2))
        return x * (1 + scale) + shift

    def activate(self, name: str, x: Array) -> Array:
        return getattr(jax.nn, name)(x)

    def max_pool(self, x: Array, size: int) -> Array:
        window, stride = self.image_axes(size, 1), self.image_axes(2, 1)
        return lax.reduce_window(x, -np.inf, lax.max, window, stride, "SAME")

    def mean(self, x: Array) -> Array:
        return x.mean([self.numbers[0].index(axis) for axis in "HW"])

    def dense(self, x: Array, width: int) -> Array:
        return x @ self.weights((x.shape[-1], width))


def call_of(name: str, numbers: tuple[str, str, str]) -> Callable[[], Any]:
    rng, weights = np.random.default_rng(0), []
    apply: Any = NETWORKS[name].apply

    def draw(shape: tuple[int, ...]) -> np.ndarray:
        weights.append(rng.standard_normal(shape, np.float32) / 30)
        return weights[-1]

    def forward(weights: list[Array], x: Array) -> Array:
        remaining = iter(weights)
        return apply(Layers(numbers, lambda _: next(remaining)), x)

    layers = Layers(numbers, draw)
    x = rng.standard_normal(layers.image_axes(224, 3), np.float32)
    jax.eval_shape(functools.partial(apply, layers), x)
    return functools.partial(jax.jit(forward), *jax.device_put((weights, x)))


if __name__ == "__main__":
    jaxconv.enable()
    for name in ("resnet18", "resnet50", "mobilenet_v2"):
        first, last = median_seconds(
            *(call_of(name, each) for each in LAYOUTS), rounds=15, repeat=3
        )
        print(f"{name}: {1e3 * first:.1f} ms channels first, {1e3 * last:.1f} ms channels last")
