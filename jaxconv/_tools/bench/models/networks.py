"""The six networks. Each is written once, against the layers that Flax and PyTorch both provide."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol


class Layers(Protocol):
    def channels(self, x: Any) -> int: ...
    def conv(
        self, x: Any, width: int, size: int, stride: int = 1, groups: int = 1, bias: bool = False
    ) -> Any:
        """An odd size is padded by half of itself, and an even one not at all."""

    def upsample(self, x: Any, width: int) -> Any: ...
    def dense(self, x: Any, width: int) -> Any: ...
    def batch_norm(self, x: Any) -> Any: ...
    def group_norm(self, x: Any, groups: int) -> Any: ...
    def layer_norm(self, x: Any) -> Any: ...
    def layer_scale(self, x: Any) -> Any: ...
    def activate(self, name: str, x: Any) -> Any: ...
    def max_pool(self, x: Any, size: int) -> Any:
        """At stride 2, padded as `conv` is."""

    def mean(self, x: Any) -> Any: ...
    def concatenate(self, a: Any, b: Any) -> Any: ...


def _normed(nn: Layers, x: Any, *conv: int, then: str | None = None) -> Any:
    x = nn.batch_norm(nn.conv(x, *conv))  # type: ignore[arg-type]
    return nn.activate(then, x) if then else x


def _resnet(nn: Layers, x: Any, depths: tuple[int, ...], branch: Callable[..., Any]) -> Any:
    x = nn.max_pool(_normed(nn, x, 64, 7, 2, then="relu"), 3)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            stride = 2 if stage and not block else 1
            y = branch(x, 64 << stage, stride)
            if nn.channels(y) != nn.channels(x):
                x = _normed(nn, x, nn.channels(y), 1, stride)
            x = nn.activate("relu", y + x)
    return nn.dense(nn.mean(x), 1000)


def resnet18(nn: Layers, x: Any) -> Any:
    def branch(x: Any, width: int, stride: int) -> Any:
        return _normed(nn, _normed(nn, x, width, 3, stride, then="relu"), width, 3)

    return _resnet(nn, x, (2, 2, 2, 2), branch)


def resnet50(nn: Layers, x: Any) -> Any:
    def branch(x: Any, width: int, stride: int) -> Any:
        x = _normed(nn, _normed(nn, x, width, 1, then="relu"), width, 3, stride, then="relu")
        return _normed(nn, x, 4 * width, 1)

    return _resnet(nn, x, (3, 4, 6, 3), branch)


def mobilenet_v2(nn: Layers, x: Any) -> Any:
    x = _normed(nn, x, 32, 3, 2, then="relu6")
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for width, blocks, first_stride in stages:
        for block in range(blocks):
            y = x if width == 16 else _normed(nn, x, 6 * nn.channels(x), 1, then="relu6")
            stride, wide = 1 if block else first_stride, nn.channels(y)
            y = _normed(nn, _normed(nn, y, wide, 3, stride, wide, then="relu6"), width, 1)
            x = x + y if block else y
    return nn.dense(nn.mean(_normed(nn, x, 1280, 1, then="relu6")), 1000)


def convnext(nn: Layers, x: Any) -> Any:
    x = nn.layer_norm(nn.conv(x, 48, 4, 4, bias=True))
    for stage, depth in enumerate((2, 2, 6, 2)):
        width = 48 << stage
        if stage:
            x = nn.conv(nn.layer_norm(x), width, 2, 2, bias=True)
        for _ in range(depth):
            y = nn.layer_norm(nn.conv(x, width, 7, groups=width, bias=True))
            x = x + nn.layer_scale(nn.dense(nn.activate("gelu", nn.dense(y, 4 * width)), width))
    return nn.dense(nn.layer_norm(nn.mean(x)), 1000)


def unet(nn: Layers, x: Any) -> Any:
    def layer(x: Any, width: int) -> Any:
        return nn.conv(nn.activate("silu", nn.group_norm(x, 8)), width, 3, bias=True)

    def block(x: Any, width: int) -> Any:
        y = layer(layer(x, width), width)
        return y + (x if nn.channels(x) == width else nn.conv(x, width, 1, bias=True))

    x, skips = nn.conv(x, 32, 3, bias=True), []
    for width in (32, 64):
        skips.append(x := block(x, width))
        x = nn.conv(x, width, 3, 2, bias=True)
    x = block(x, 128)
    for skip in reversed(skips):
        width = nn.channels(skip)
        x = block(nn.concatenate(nn.upsample(x, width), skip), width)
    return layer(x, 3)


def vgg(nn: Layers, x: Any) -> Any:
    for width in (32, 64, 128):
        for _ in range(2):
            x = nn.activate("relu", nn.conv(x, width, 3, bias=True))
        x = nn.max_pool(x, 2)
    return nn.dense(nn.mean(x), 10)


class Network(NamedTuple):
    apply: Callable[[Layers, Any], Any]
    batch: int  # in training
    size: int
    gpu_batch: int  # which fills a card


NETWORKS = {
    "resnet18": Network(resnet18, 8, 224, 128),
    "resnet50": Network(resnet50, 4, 224, 64),
    "mobilenet_v2": Network(mobilenet_v2, 8, 224, 128),
    "convnext": Network(convnext, 8, 224, 128),
    "unet": Network(unet, 8, 64, 128),
    "vgg": Network(vgg, 64, 32, 1024),
}
MODES = ("training", "inference")


def chosen(command: str, words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The networks and the modes that a command line names. Naming none stands for all."""
    if unknown := [word for word in words if word not in (*NETWORKS, *MODES)]:
        known = ", ".join((*NETWORKS, *MODES))
        raise ValueError(f"{command} takes any of {known}; got {unknown[0]!r}")
    names, modes = ([word for word in each if word in words] for each in (NETWORKS, MODES))
    return names or list(NETWORKS), modes or list(MODES)
