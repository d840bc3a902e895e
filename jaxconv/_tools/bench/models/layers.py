"""The layers that Flax and PyTorch both provide, against which each network is written once."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

Block = Callable[[Any, int], Any]

_BELL = np.exp(-0.5 * (np.arange(-5, 6) / 1.5) ** 2)
SSIM_WINDOW = (_BELL / _BELL.sum()).astype(np.float32)


class Layers(Protocol):
    def channels(self, x: Any) -> int: ...
    def conv(
        self,
        x: Any,
        width: int,
        size: int,
        stride: int = 1,
        groups: int = 1,
        bias: bool = False,
        dilation: int = 1,
    ) -> Any:
        """An odd size is padded by half of itself, and an even one not at all."""

    def upsample(self, x: Any, width: int) -> Any: ...
    def repeat(self, x: Any) -> Any:
        """Doubles an image by its nearest neighbours."""

    def resize(self, x: Any) -> Any:
        """The same, as diffusion models write it."""

    def dense(self, x: Any, width: int) -> Any: ...
    def batch_norm(self, x: Any) -> Any: ...
    def group_norm(self, x: Any, groups: int) -> Any: ...
    def layer_norm(self, x: Any) -> Any: ...
    def rms_norm(self, x: Any) -> Any: ...
    def layer_scale(self, x: Any) -> Any: ...
    def activate(self, name: str, x: Any) -> Any: ...
    def max_pool(self, x: Any, size: int) -> Any:
        """At stride 2, padded as `conv` is."""

    def mean(self, x: Any) -> Any: ...
    def gate(self, x: Any, factors: Any) -> Any:
        """They are [batch, channels]."""

    def concatenate(self, a: Any, b: Any) -> Any: ...
    def attend(self, query: Any, key: Any, value: Any) -> Any:
        """With one head, among the pixels of an image."""

    def ssim(self, a: Any, b: Any) -> Any:
        """One number for each pair of images, with a Gaussian window of 11 taps."""

    def by_chunks(self, decode: Callable[[Any], Any], clip: Any, frames: int) -> Any:
        """All chunks meet the same layers, and their results are joined in time."""

    def by_frames(self, layer: Callable[[Any], Any], clip: Any) -> Any: ...
    def causal_conv(self, clip: Any, width: int) -> Any:
        """A 3x3x3 layer. Before a chunk stand the last one's final frames, or its own first."""


def diffusion_blocks(nn: Layers, groups: int) -> tuple[Block, Block]:
    """A convolution after GroupNorm and SiLU, and the residual block made of two of them."""

    def layer(x: Any, width: int) -> Any:
        return nn.conv(nn.activate("silu", nn.group_norm(x, groups)), width, 3, bias=True)

    def block(x: Any, width: int) -> Any:
        y = layer(layer(x, width), width)
        return y + (x if nn.channels(x) == width else nn.conv(x, width, 1, bias=True))

    return layer, block


def similarity(blur: Callable[[Any], Any], a: Any, b: Any) -> Any:
    """SSIM at each pixel, for values from 0 to 1."""
    mean_a, mean_b = blur(a), blur(b)
    squares, product = mean_a**2 + mean_b**2, mean_a * mean_b
    variances, covariance = blur(a**2) + blur(b**2) - squares, blur(a * b) - product
    return (2 * product + 1e-4) * (2 * covariance + 9e-4) / ((squares + 1e-4) * (variances + 9e-4))


def normed(nn: Layers, x: Any, *conv: int, then: str | None = None) -> Any:
    x = nn.batch_norm(nn.conv(x, *conv))  # type: ignore[arg-type]
    return nn.activate(then, x) if then else x
