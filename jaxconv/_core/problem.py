"""What the three passes of a convolution share.

Below the public functions, arrays have their channels last:

    x  [*replicas, *batch, *input, C]
    w  [*replicas, *kernel, C / groups, K]
    y  [*replicas, *batch, *output, K]

Replicas are independent problems of one shape. They come from `vmap` over filters.
"""

import dataclasses
import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

Shape = tuple[Any, ...]  # batch axes may be symbolic
Pads = tuple[tuple[int, int], ...]


class Pass(enum.Enum):
    """The arrays that each pass takes, and the one it gives."""

    fprop = ("x", "w"), "y"
    dgrad = ("y", "w"), "x"
    wgrad = ("x", "y"), "w"

    def __init__(self, operands: tuple[str, str], result: str) -> None:
        self.operands = operands
        self.result = result

    @classmethod
    def giving(cls, array: str) -> "Pass":
        return next(each for each in cls if each.result == array)


class Algorithms(NamedTuple):
    """What the user asked for, by pass."""

    fprop: str = "auto"
    dgrad: str = "auto"
    wgrad: str = "auto"


@dataclasses.dataclass(frozen=True)
class Problem:
    input: tuple[int, ...]
    output: tuple[int, ...]  # not always derivable from `input`, given output padding
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    pads: Pads
    padding_mode: str
    groups: int
    flip: bool
    precision: lax.Precision
    algorithms: Algorithms
    rerouted: bool = False  # whether the user wrote a call of lax
    replica_axes: int = 0
    extension: Pads = ()  # what a padding mode has added to `input` already

    @property
    def rank(self) -> int:
        return len(self.kernel)

    def with_zero_padding(self) -> "Problem":
        """What is left for the kernels once x has been extended in its padding mode."""
        if self.padding_mode == "zeros":
            return self
        widths = tuple((max(low, 0), max(high, 0)) for low, high in self.pads)
        return dataclasses.replace(
            self,
            input=tuple(size + sum(pair) for size, pair in zip(self.input, widths, strict=True)),
            pads=tuple((min(low, 0), min(high, 0)) for low, high in self.pads),
            padding_mode="zeros",
            extension=widths,
        )


def accumulator(dtype: np.dtype) -> np.dtype:
    """Sums have at least 32 bits."""
    if dtype.itemsize >= 4:
        return dtype
    if jnp.issubdtype(dtype, jnp.integer):  # one product of uint16 can overflow int32
        return np.dtype(np.uint32 if dtype == np.uint16 else np.int32)
    return np.dtype(np.float32) if jnp.issubdtype(dtype, jnp.floating) else dtype


def window(kernel: int, dilation: int) -> int:
    return (kernel - 1) * dilation + 1
