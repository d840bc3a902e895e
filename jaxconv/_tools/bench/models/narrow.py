"""Small networks with few channels, in which a layer at batch 1 takes 3 to 100 microseconds."""

from typing import Any

from jaxconv._tools.bench.models.layers import Layers, normed


def resnet20(nn: Layers, x: Any) -> Any:
    x = normed(nn, x, 16, 3, then="relu")
    for width in (16, 32, 64):
        for _ in range(3):
            stride = width // nn.channels(x)
            y = normed(nn, normed(nn, x, width, 3, stride, then="relu"), width, 3)
            x = nn.activate("relu", y + (x if stride == 1 else normed(nn, x, width, 1, stride)))
    return nn.dense(nn.mean(x), 10)


def mobilenet_v1(nn: Layers, x: Any) -> Any:
    """At a quarter of its width."""
    x = normed(nn, x, 8, 3, 2, then="relu6")
    for width, blocks in ((16, 1), (32, 2), (64, 2), (128, 6), (256, 2)):
        for block in range(blocks):
            stride, channels = 1 if block or width == 16 else 2, nn.channels(x)
            x = normed(nn, x, channels, 3, stride, channels, then="relu6")
            x = normed(nn, x, width, 1, then="relu6")
    return nn.dense(nn.mean(x), 1000)


def densenet(nn: Layers, x: Any) -> Any:
    """With bottlenecks, and 12 more channels after each."""

    def layer(x: Any, width: int, size: int) -> Any:
        return nn.conv(nn.activate("relu", nn.batch_norm(x)), width, size)

    x = nn.conv(x, 24, 3)
    for stage in range(3):
        if stage:
            x = nn.max_pool(layer(x, nn.channels(x) // 2, 1), 2)
        for _ in range(6):
            x = nn.concatenate(x, layer(layer(x, 48, 1), 12, 3))
    return nn.dense(nn.mean(x), 10)


def regnet(nn: Layers, x: Any) -> Any:
    """RegNetX-200MF, whose groups have 8 channels."""
    x = normed(nn, x, 32, 3, 2, then="relu")
    for width, blocks in ((24, 1), (56, 1), (152, 4), (368, 7)):
        for block in range(blocks):
            y = normed(nn, x, width, 1, then="relu")
            y = normed(nn, y, width, 3, 1 if block else 2, width // 8, then="relu")
            shortcut = x if block else normed(nn, x, width, 1, 2)
            x = nn.activate("relu", normed(nn, y, width, 1) + shortcut)
    return nn.dense(nn.mean(x), 1000)


def squeezenet(nn: Layers, x: Any) -> Any:
    def layer(x: Any, width: int, size: int, stride: int = 1) -> Any:
        return nn.activate("relu", nn.conv(x, width, size, stride, bias=True))

    x = layer(x, 64, 3, 2)
    for widths in ((16, 16), (32, 32), (48, 48, 64, 64)):
        x = nn.max_pool(x, 3)
        for width in widths:
            squeezed = layer(x, width, 1)
            x = nn.concatenate(layer(squeezed, 4 * width, 1), layer(squeezed, 4 * width, 3))
    return nn.mean(layer(x, 1000, 1))
