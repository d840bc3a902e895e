"""Draws plausible layers of every kind, rank, layout and type."""

import itertools
import math
import random
from collections.abc import Iterator

from jaxconv._tools.bench.layers import Layer
from jaxconv._tools.case import Case

# Large enough to outweigh a call, and small enough for lax, which takes seconds on some of these.
_FLOPS = range(10**6, 2 * 10**9)
_MAX_ELEMENTS = 6 * 10**6

_TYPES = ["float32"] * 4 + ["bfloat16", "bfloat16", "float16", "float64", "int8"]
_BATCHES = [1, 1, 1, 2, 4, 8, 16, 32, 64]
_WIDTHS = [8, 16, 24, 32, 40, 48, 64, 96, 100, 128, 192, 256, 384, 512, 768, 1000, 1024, 2048]
_FEW_CHANNELS = [1, 2, 3, 4]
# By rank.
_SIZES = {
    1: [16, 50, 128, 500, 1024, 3000, 16000],
    2: [1, 2, 4, 7, 8, 14, 16, 19, 28, 32, 56, 64, 112, 128, 224, 512],
    3: [2, 4, 8, 12, 16, 32, 64],
}
_KERNELS = {1: [1, 2, 3, 3, 4, 5, 7, 9, 15, 31], 2: [1, 1, 2, 3, 3, 3, 4, 5, 7], 3: [1, 2, 3, 3, 5]}


def _channels(rng: random.Random) -> tuple[str, int, int, int]:
    """The family, the inputs, the outputs and the groups."""
    wide, other, few = rng.choice(_WIDTHS), rng.choice(_WIDTHS), rng.choice(_FEW_CHANNELS)
    groups = math.gcd(wide, rng.choice([2, 4, 8, 32]))
    return rng.choice(
        [
            ("dense", wide, wide, 1),
            ("dense", wide, other, 1),
            ("dense", wide, other, 1),
            ("depthwise", wide, wide * rng.choice([1, 1, 1, 2]), wide),
            ("grouped", wide, wide, groups),
            ("few_channels", *rng.choice([(few, wide), (wide, few), (few, few)]), 1),
        ]
    )


def _layer(rng: random.Random) -> Layer:
    rank = rng.choice([1, 2, 2, 2, 3])
    family, inputs, outputs, groups = _channels(rng)
    size, kernel = rng.choice(_SIZES[rank]), rng.choice(_KERNELS[rank])
    stride = rng.choice([1, 1, 1, 1, 2, 2, kernel])
    dilation = rng.choice([1] * 5 + [2, 4]) if stride == 1 < kernel else 1
    padding = rng.choice([1, 1, 1, 0]) * dilation * ((kernel - 1) // 2)
    shape = "x".join(map(str, (rng.choice(_BATCHES), *[size] * rank, inputs)))
    text = f"{shape} k{kernel} o{outputs} s{stride} d{dilation} p{padding} g{groups}"
    return Layer(text, family, Case.parse(text), channels_first=rng.random() < 0.25)


def drawn(count: int, seed: int) -> Iterator[tuple[Layer, str]]:
    """Each with its type."""
    rng = random.Random(seed)
    layers = (_layer(rng) for _ in itertools.count())
    fitting = (each for each in layers if each.flops in _FLOPS and each.elements <= _MAX_ELEMENTS)
    return ((layer, rng.choice(_TYPES)) for layer in itertools.islice(fitting, count))
