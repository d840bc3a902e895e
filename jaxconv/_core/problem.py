"""What the three passes of a convolution share.

Below the public functions, arrays have their channels last:

    x  [*replicas, *batch, *input, C]
    w  [*replicas, *kernel, C / groups, K]
    y  [*replicas, *batch, *output, K]

Replicas are independent problems of one shape. They come from `vmap` over filters.
"""

import dataclasses
import enum
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

Shape = tuple[Any, ...]  # in an export, batch and spatial axes may be symbolic
Pads = tuple[tuple[Any, Any], ...]  # and so may the padding

EXACT_BYTE_TERMS = 2**24 // 128  # of int8, whose sum float32 holds exactly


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
    padding_mode: str  # or those of the axes, joined by commas
    groups: int
    flip: bool
    precision: lax.Precision
    algorithms: Algorithms
    rerouted: bool = False  # whether the user wrote a call of lax
    channels_first: bool = False  # in the user's x and y, which are transposed on their way here
    transposed_filter: bool = False  # the user's w has its outputs before its inputs, likewise
    replica_axes: int = 0
    extension: Pads = ()  # padding that is done apart from the pass: by a mode, a halo or the user

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def modes(self) -> list[str]:
        modes = self.padding_mode.split(",")
        return modes * self.rank if len(modes) == 1 else modes

    @property
    def has_zeros(self) -> bool:
        """Whether all of its padding is zeros."""
        return self.padding_mode == "zeros"

    @property
    def widths(self) -> Pads:
        """The padding that is not zeros."""
        return tuple(
            (0, 0) if mode == "zeros" else (max(low, 0), max(high, 0))
            for mode, (low, high) in zip(self.modes, self.pads, strict=True)
        )

    @property
    def reach(self) -> Pads:
        """The padding of x that ends exactly where the last window does."""
        windows = map(window, self.kernel, self.dilation)
        axes = zip(self.input, self.output, windows, self.stride, self.pads, strict=True)
        return tuple(
            (low, (count - 1) * step + extent - size - low)
            for size, count, extent, step, (low, _) in axes
        )

    def with_zero_padding(self) -> "Problem":
        """What is left for the kernels once x has been extended in its padding mode."""
        if self.has_zeros:
            return self
        widths = self.widths
        return dataclasses.replace(
            self,
            input=tuple(size + sum(pair) for size, pair in zip(self.input, widths, strict=True)),
            pads=tuple(map(_added, self.pads, ((-low, -high) for low, high in widths))),
            padding_mode="zeros",
            extension=tuple(map(_added, widths, self.extension or ((0, 0),) * self.rank)),
        )


def _added(a: tuple[int, int], b: tuple[int, int]) -> tuple[int, int]:
    return a[0] + b[0], a[1] + b[1]


def accumulator(dtype: np.dtype) -> np.dtype:
    """Sums have at least 32 bits."""
    if dtype.itemsize >= 4:
        return dtype
    if jnp.issubdtype(dtype, jnp.integer):  # one product of uint16 can overflow int32
        return np.dtype(np.uint32 if dtype == np.uint16 else np.int32)
    return np.dtype(np.float32) if jnp.issubdtype(dtype, jnp.floating) else dtype


def known(sizes: Iterable[Any]) -> list[int]:
    """Those that are not symbolic."""
    return [size for size in sizes if isinstance(size, int)]


def is_known(sizes: Iterable[Any]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def window(kernel: int, dilation: int) -> int:
    return (kernel - 1) * dilation + 1


def permuted(shape: Shape, order: Iterable[int]) -> Shape:
    return tuple(shape[axis] for axis in order)


def inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(order.index(axis) for axis in range(len(order)))
