"""Times single convolutions, poolings and gradients of odd sizes under `enable`, beside stock JAX.

They are drawn at random: few channels, long filters, either layout, and some inside a loop.
"""

import argparse
import dataclasses
import itertools
import math
import random
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from small_programs import Function

from jaxconv._tools.bench import race

Shapes = tuple[tuple[int, ...], ...]

_LARGEST_SIDE = {1: 100_000, 2: 400, 3: 40}  # by rank
_LOOP_STEPS = 8


@dataclasses.dataclass(frozen=True)
class Odd:
    kind: str  # "conv", "max" or "sum"
    gradient: str  # the argument, if any
    batch: int
    image: tuple[int, ...]
    channels: int
    outputs: int
    groups: int
    side: int  # of the window
    stride: int
    padding: str
    is_planar: bool
    is_in_loop: bool

    def laid_out(self, first: int, channels: int, pixels: tuple[int, ...]) -> tuple[int, ...]:
        return (first, channels, *pixels) if self.is_planar else (first, *pixels, channels)

    def forward(self) -> tuple[Function, Shapes]:
        rank = len(self.image)
        x = self.laid_out(self.batch, self.channels, self.image)
        window, strides = (self.side,) * rank, (self.stride,) * rank
        if self.kind != "conv":
            start, combine = {"max": (-np.inf, lax.max), "sum": (0.0, lax.add)}[self.kind]
            geometry = self.laid_out(1, 1, window), self.laid_out(1, 1, strides), self.padding
            return lambda x: lax.reduce_window(x, start, combine, *geometry), (x,)
        axes, inputs = "DHW"[-rank:], self.channels // self.groups
        numbers = None if self.is_planar else (f"N{axes}C", f"{axes}IO", f"N{axes}C")
        w = (self.outputs, inputs, *window) if self.is_planar else (*window, inputs, self.outputs)
        options = strides, self.padding, None, None, numbers, self.groups
        return lambda x, w: lax.conv_general_dilated(x, w, *options), (x, w)

    def result(self) -> tuple[int, ...]:
        function, shapes = self.forward()
        specs = (jax.ShapeDtypeStruct(each, np.float32) for each in shapes)
        return tuple(jax.eval_shape(function, *specs).shape)

    def program(self) -> tuple[Function, Shapes]:
        forward, shapes = self.forward()

        def backward(dy: Array, *arrays: Array) -> Any:
            return jax.vjp(forward, *arrays)[1](dy)["xw".index(self.gradient)]

        step: Callable[..., Any] = backward if self.gradient else forward
        first, *others = (self.result(), *shapes) if self.gradient else shapes
        if not self.is_in_loop:
            return step, (first, *others)
        return (
            lambda each, *rest: lax.map(lambda one: step(one, *rest), each),
            ((_LOOP_STEPS, *first), *others),
        )

    def is_quick(self) -> bool:
        """Even in XLA, whose gradients may visit every tap at every pixel."""
        if self.side > self.image[0]:
            return False
        terms = self.side ** len(self.image) * self.channels // self.groups
        pixels = self.batch * math.prod(self.image)
        is_small = pixels * max(self.channels, self.outputs) < 2e6
        products = math.prod(self.result()) * terms
        return is_small and 500 < products < 1e7 and pixels * self.outputs * terms < 2e8


def drawn(rng: random.Random) -> Odd:
    def up_to(most: int) -> int:
        return round(most ** rng.random())

    kind, rank = rng.choice(["conv", "conv", "conv", "max", "sum"]), rng.choice([1, 1, 2, 2, 2, 3])
    size = 1 + up_to(_LARGEST_SIDE[rank])
    channels, outputs = (rng.choice([1, 1, 2, 3, 4, 8, 16, up_to(256)]) for _ in range(2))
    is_dense = kind == "conv" and rng.random() < 0.8
    is_long = kind == "conv" and rng.random() < 0.25
    side = max(size + 1 - up_to(40), 1) if is_long else rng.choice([1, 2, 3, 3, 5, 7, up_to(64)])
    return Odd(
        kind=kind,
        gradient=rng.choice(["", "x", "w" if kind == "conv" else ""]),
        batch=rng.choice([1, 1, 1, 2, 8, 32, up_to(300)]),
        image=(size,) * rank,
        channels=channels,
        outputs=outputs if is_dense else channels,
        groups=1 if is_dense else channels,
        side=side,
        stride=rng.choice([1, 1, 2, 1 if is_long else side]),
        padding="VALID" if is_long else rng.choice(["SAME", "VALID"]),
        is_planar=rng.random() < 0.5,
        is_in_loop=rng.random() < 0.3,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, values, table = random.Random(arguments.seed), np.random.default_rng(0), race.Table()
    quick = (each for each in iter(lambda: drawn(rng), None) if each.is_quick())
    for number, odd in enumerate(itertools.islice(quick, arguments.count)):
        function, shapes = odd.program()
        found = race.run(function, [values.standard_normal(s, np.float32) / 2 for s in shapes])
        table.add(f"{number}: {odd}", found, is_shown=bool(found and found.faults))
    table.close()


if __name__ == "__main__":
    main()
