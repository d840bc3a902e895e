"""The one description of a convolution that flows from a user's call down to the kernels.

Below the public functions, arrays have their channels last:

    x  [*replicas, *batch, *input, C]
    w  [*replicas, *kernel, C / groups, K]
    y  [*replicas, *batch, *output, K]

Replicas are independent problems of one shape. They come from `vmap` over filters.
"""

import dataclasses
import enum
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv import _arguments
from jaxconv._arguments import MAX_EXTENT, Padding, Pads, PerAxis

Shape = tuple[Any, ...]  # batch axes may be symbolic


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


@dataclasses.dataclass(frozen=True)
class Problem:
    """What the three passes of a convolution share."""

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
    algorithm: str
    rerouted: bool = False  # whether the user wrote a call of lax
    replica_axes: int = 0

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def widths(self) -> Pads:
        """The padding that is not a crop."""
        return tuple((max(low, 0), max(high, 0)) for low, high in self.pads)

    def with_zero_padding(self) -> "Problem":
        """What is left for the kernels once x has been extended in its padding mode."""
        if self.padding_mode == "zeros":
            return self
        return dataclasses.replace(
            self,
            input=tuple(
                size + sum(pair) for size, pair in zip(self.input, self.widths, strict=True)
            ),
            pads=tuple((min(low, 0), min(high, 0)) for low, high in self.pads),
            padding_mode="zeros",
        )

    def shapes(self, pass_: Pass, a: Shape, b: Shape) -> dict[str, Shape]:
        """The shapes of x, w and y, from those of a pass's two operands."""
        leading = a[: len(a) - self.rank - 1]
        inputs = b[-2] * self.groups if pass_ is Pass.dgrad else a[-1]
        return {
            "x": (*leading, *self.input, inputs),
            "w": (*leading[: self.replica_axes], *self.kernel, inputs // self.groups, b[-1]),
            "y": (*leading, *self.output, b[-1]),
        }


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """activation(alpha * sum + bias + beta * c), in the accumulator's type, rounded to `dtype`.

    After a pass's two operands come the bias, if there is one, and c, if beta is not zero.
    """

    dtype: np.dtype  # the operands' or the accumulator's
    alpha: float = 1.0
    beta: float = 0.0
    has_bias: bool = False
    activation: str | None = None

    @classmethod
    def plain(cls, operands: np.dtype) -> "Epilogue":
        return cls(accumulator(operands) if operands == np.int8 else operands)

    def addends(self, rest: Any) -> tuple[Any, Any]:
        """Splits what follows the two operands into (bias, c)."""
        return rest[0] if self.has_bias else None, rest[-1] if self.beta else None


def accumulator(dtype: np.dtype) -> np.dtype:
    if dtype == np.int8:
        return np.dtype(np.int32)
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        return np.dtype(np.float32)
    return dtype


def window(kernel: int, dilation: int) -> int:
    return (kernel - 1) * dilation + 1


def _named_pads(name: str, size: int, extent: int, stride: int) -> tuple[int, int]:
    if name == "CAUSAL":
        return extent - 1, 0
    total = max((-(-size // stride) - 1) * stride + extent - size, 0)
    less, more = total // 2, total - total // 2
    return (less, more) if name == "SAME" else (more, less)


def describe(
    sizes: Shape,
    kernel: Shape,
    *,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    padding_mode: str,
    flip: bool,
    precision: Any,
    algorithm: str,
    transposed: bool = False,
    output_padding: PerAxis = 0,
) -> Problem:
    """Checks a user's geometry. `sizes` are x's spatial extents, or y's if `transposed`."""
    rank = len(kernel)
    if not all(isinstance(extent, int) for extent in (*sizes, *kernel)):
        raise ValueError(
            f"only batch axes may be symbolic, got spatial axes {sizes} and a kernel of {kernel}"
        )
    if 0 in kernel:
        raise ValueError(f"w's kernel extents must be at least 1, got {kernel}")
    strides = _arguments.per_axis("stride", stride, rank)
    dilations = _arguments.per_axis("dilation", dilation, rank)
    windows = tuple(map(window, kernel, dilations))
    pads = _arguments.padding(padding, rank)
    mode = _arguments.one_of("padding_mode", padding_mode, _arguments.PADDING_MODES)

    if pads == "VALID":
        pads = ((0, 0),) * rank
    inputs = sizes
    if transposed:
        extra = _output_padding(output_padding, pads, mode, strides, dilations)
        inputs = _transposed_sizes(sizes, windows, strides, pads, extra)
    if isinstance(pads, str):
        pads = tuple(map(_named_pads, [pads] * rank, inputs, windows, strides))
    outputs = sizes if transposed else _output_sizes(inputs, windows, strides, pads)

    padded = [
        size + max(low, 0) + max(high, 0) for size, (low, high) in zip(inputs, pads, strict=True)
    ]
    if max((*padded, *outputs, *windows), default=0) > MAX_EXTENT:
        raise ValueError(
            f"extents must be at most {MAX_EXTENT}; padding, stride and dilation give a padded "
            f"input of {tuple(padded)}, an output of {outputs} and a dilated kernel of {windows}"
        )
    if mode != "zeros" and any(
        size == 0 < total for size, total in zip(inputs, padded, strict=True)
    ):
        raise ValueError(f"padding_mode={mode!r} cannot extend an empty axis, got extents {inputs}")

    return Problem(
        input=inputs,
        output=outputs,
        kernel=kernel,
        stride=strides,
        dilation=dilations,
        pads=pads,
        padding_mode=mode,
        groups=_arguments.integer("groups", groups, 1),
        flip=_arguments.flag("flip", flip),
        precision=_arguments.precision(precision),
        algorithm=_arguments.algorithm(algorithm),
        rerouted=algorithm is _arguments.REROUTED,
    )


def _output_sizes(sizes: Shape, windows: Shape, strides: Shape, pads: Pads) -> tuple[int, ...]:
    padded = [size + low + high for size, (low, high) in zip(sizes, pads, strict=True)]
    if min(padded, default=0) < 0:
        raise ValueError(f"padding may crop at most the input's extents {sizes}, got {pads}")
    return tuple(
        max((size - extent) // stride + 1, 0)
        for size, extent, stride in zip(padded, windows, strides, strict=True)
    )


def _output_padding(
    value: PerAxis, pads: str | Pads, mode: str, strides: Shape, dilations: Shape
) -> tuple[int, ...]:
    extra = _arguments.output_padding(value, strides, dilations)
    if any(extra) and (isinstance(pads, str) or mode != "zeros"):
        raise ValueError(
            f"output_padding={extra} needs numeric or 'VALID' padding with zeros, got "
            f"padding={pads!r} and padding_mode={mode!r}"
        )
    return extra


def _transposed_sizes(
    sizes: Shape, windows: Shape, strides: Shape, pads: str | Pads, extra: Shape
) -> tuple[int, ...]:
    if isinstance(pads, str):
        return tuple(size * stride for size, stride in zip(sizes, strides, strict=True))
    results = tuple(
        (size - 1) * stride + extent - sum(pair) + more
        for size, extent, stride, pair, more in zip(
            sizes, windows, strides, pads, extra, strict=True
        )
    )
    if min(results, default=0) < 0:
        raise ValueError(
            f"padding must not exceed the transposed output, got {pads}, which leaves {results}"
        )
    return results
