"""The networks of the benchmark, with their sizes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jaxconv._tools.bench.models import decoders, narrow
from jaxconv._tools.bench.models.layers import Layers, diffusion_blocks, normed


def _resnet(nn: Layers, x: Any, depths: tuple[int, ...], branch: Callable[..., Any]) -> Any:
    x = nn.max_pool(normed(nn, x, 64, 7, 2, then="relu"), 3)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            stride = 2 if stage and not block else 1
            y = branch(x, 64 << stage, stride)
            if nn.channels(y) != nn.channels(x):
                x = normed(nn, x, nn.channels(y), 1, stride)
            x = nn.activate("relu", y + x)
    return nn.dense(nn.mean(x), 1000)


def resnet18(nn: Layers, x: Any) -> Any:
    def branch(x: Any, width: int, stride: int) -> Any:
        return normed(nn, normed(nn, x, width, 3, stride, then="relu"), width, 3)

    return _resnet(nn, x, (2, 2, 2, 2), branch)


def resnet50(nn: Layers, x: Any) -> Any:
    def branch(x: Any, width: int, stride: int) -> Any:
        x = normed(nn, normed(nn, x, width, 1, then="relu"), width, 3, stride, then="relu")
        return normed(nn, x, 4 * width, 1)

    return _resnet(nn, x, (3, 4, 6, 3), branch)


def mobilenet_v2(nn: Layers, x: Any) -> Any:
    x = normed(nn, x, 32, 3, 2, then="relu6")
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for width, blocks, first_stride in stages:
        for block in range(blocks):
            y = x if width == 16 else normed(nn, x, 6 * nn.channels(x), 1, then="relu6")
            stride, wide = 1 if block else first_stride, nn.channels(y)
            y = normed(nn, normed(nn, y, wide, 3, stride, wide, then="relu6"), width, 1)
            x = x + y if block else y
    return nn.dense(nn.mean(normed(nn, x, 1280, 1, then="relu6")), 1000)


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
    layer, block = diffusion_blocks(nn, groups=8)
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


def darknet(nn: Layers, x: Any) -> Any:
    """A detector's: leaky ReLU and mish, residuals after the activation, and a top-down path."""
    x, features = normed(nn, x, 32, 3, then="mish"), []
    for width in (64, 128, 256):
        x = normed(nn, x, width, 3, 2, then="mish")
        side, y = (normed(nn, x, width // 2, 1, then="leaky") for _ in range(2))
        y = y + normed(nn, normed(nn, y, width // 2, 1, then="leaky"), width // 2, 3, then="leaky")
        features.append(x := normed(nn, nn.concatenate(side, y), width, 1, then="leaky"))
    x = nn.concatenate(nn.repeat(normed(nn, x, 128, 1, then="leaky")), features[1])
    return nn.conv(normed(nn, x, 128, 3, then="leaky"), 27, 1, bias=True)


def squeeze_excite(nn: Layers, x: Any) -> Any:
    """Inverted blocks with 5x5 filters, SiLU, and a gate for each sample and channel."""
    x = normed(nn, x, 24, 3, 2, then="silu")
    for width, stride in ((24, 1), (40, 2), (40, 1), (80, 2), (80, 1), (112, 2), (112, 1)):
        wide = 4 * nn.channels(x)
        y = normed(nn, normed(nn, x, wide, 1, then="silu"), wide, 5, stride, wide, then="silu")
        squeezed = nn.activate("silu", nn.dense(nn.mean(y), wide // 16))
        y = normed(nn, nn.gate(y, nn.activate("sigmoid", nn.dense(squeezed, wide))), width, 1)
        x = x + y if stride == 1 else y
    return nn.dense(nn.mean(x), 100)


def wavenet(nn: Layers, x: Any) -> Any:
    """Along one axis: dilated filters, gated units, and a sum of skip connections."""
    x, skips = nn.conv(x, 96, 1, bias=True), []
    for dilation in (1, 2, 4, 8, 16, 32):
        value, gate = (nn.conv(x, 96, 3, bias=True, dilation=dilation) for _ in range(2))
        y = nn.activate("tanh", value) * nn.activate("sigmoid", gate)
        skips.append(nn.conv(y, 96, 1, bias=True))
        x = (x + nn.conv(y, 96, 1, bias=True)) * 0.7071
    return nn.conv(nn.activate("relu", sum(skips, x)), 32, 1, bias=True)


def vnet(nn: Layers, x: Any) -> Any:
    """Along three axes: instance normalisation and ELU."""

    def layer(x: Any, width: int, stride: int = 1) -> Any:
        return nn.activate("elu", nn.group_norm(nn.conv(x, width, 3, stride), width))

    x, skips = layer(x, 16), []
    for width in (32, 64):
        skips.append(x := x + layer(x, width // 2))
        x = layer(x, width, 2)
    x = x + layer(x, 64)
    for skip in reversed(skips):
        x = layer(nn.upsample(x, nn.channels(skip)) + skip, nn.channels(skip))
    return nn.conv(x, 4, 1, bias=True)


class Network(NamedTuple):
    apply: Callable[[Layers, Any], Any]
    batch: int  # in training
    size: int
    gpu_batch: int  # which fills a card
    rank: int = 2
    channels: int = 3

    def shape(self, batch: int, size: int | None = None) -> tuple[int, ...]:
        return batch, *[size or self.size] * self.rank, self.channels


NETWORKS = {
    "resnet18": Network(resnet18, 8, 224, 128),
    "resnet50": Network(resnet50, 4, 224, 64),
    "mobilenet_v2": Network(mobilenet_v2, 8, 224, 128),
    "convnext": Network(convnext, 8, 224, 128),
    "unet": Network(unet, 8, 64, 128),
    "vgg": Network(vgg, 64, 32, 1024),
    "darknet": Network(darknet, 4, 160, 64),
    "squeeze_excite": Network(squeeze_excite, 8, 128, 256),
    "wavenet": Network(wavenet, 4, 4096, 64, rank=1),
    "vnet": Network(vnet, 2, 32, 32, rank=3),
    "image_vae": Network(decoders.image_vae, 2, 16, 64, channels=4),
    "video_vae": Network(decoders.video_vae, 1, 12, 16, rank=3, channels=16),
    "world_model": Network(decoders.world_model, 16, 4, 512, channels=256),
    "ssim": Network(decoders.ssim, 4, 256, 64),
    "resnet20": Network(narrow.resnet20, 64, 32, 1024),
    "mobilenet_v1": Network(narrow.mobilenet_v1, 16, 224, 256),
    "densenet": Network(narrow.densenet, 32, 32, 512),
    "regnet": Network(narrow.regnet, 8, 224, 256),
    "squeezenet": Network(narrow.squeezenet, 8, 224, 256),
}
FAMILIES = {
    "classic": list(NETWORKS)[:6],
    "others": list(NETWORKS)[6:10],
    "decoders": list(NETWORKS)[10:13],
    "narrow": list(NETWORKS)[14:],
}
MODES = ("training", "inference")
CPU_MODES = (*MODES, "serving")  # which is inference with the weights as constants


def chosen(
    command: str,
    words: Sequence[str],
    default: Iterable[str] = NETWORKS,
    known_modes: Sequence[str] = MODES,
) -> tuple[list[str], list[str]]:
    """The networks and the modes that a command line names. Naming no mode stands for all."""
    if unknown := [word for word in words if word not in (*NETWORKS, *known_modes)]:
        known = ", ".join((*NETWORKS, *known_modes))
        raise ValueError(f"{command} takes any of {known}; got {unknown[0]!r}")
    names, modes = ([word for word in each if word in words] for each in (NETWORKS, known_modes))
    return names or list(default), modes or list(known_modes)
