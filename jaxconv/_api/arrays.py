"""Checks a user's arrays, and brings them to the primitives' layout and types."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxconv._api import arguments
from jaxconv._core import sharding
from jaxconv._core.epilogue import ACTIVATIONS, Epilogue
from jaxconv._core.problem import Shape, accumulator, is_known, known, permuted


def as_array(name: str, value: Any) -> Any:
    """A NumPy array stays one, since converting it would run a program of its own."""
    if type(value) is np.ndarray and value.dtype.kind in "biufc" and value.dtype.isnative:
        return value
    if isinstance(value, Array):
        return sharding.settled(value)
    try:
        if value is None:
            raise TypeError
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers, got {value!r:.80}") from error


def as_optional(name: str, value: Any) -> Any:
    return None if value is None else as_array(name, value)


def as_shape(name: str, value: Any) -> Shape:
    if not arguments.is_sequence(value):
        raise TypeError(f"{name} must be a sequence of integers, got {value!r}")
    return tuple(arguments.size(name, each) for each in value)


def check_shape(name: str, array: Array, shape: Shape, meaning: str) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, {meaning}; got {array.shape}")


def check_addressable(shape: Shape) -> None:
    if math.prod(filter(None, known(shape))) >= 2**60:
        raise ValueError(f"an array must have fewer than 2**60 elements, got one of shape {shape}")


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where a user's arrays keep their axes."""

    channels_first: bool
    rank: int

    @classmethod
    def named(cls, layout: str, w_shape: Shape) -> "Layout":
        arguments.one_of("layout", layout, arguments.LAYOUTS)
        if len(w_shape) < 2:
            raise ValueError(f"w must have two channel axes and its kernel's, got shape {w_shape}")
        return cls(layout == "channels_first", len(w_shape) - 2)

    def image_order(self, name: str, shape: Shape) -> tuple[int, ...]:
        """The axes of x or y, with the channels last."""
        batch = len(shape) - self.rank - 1
        if batch < 0:
            raise ValueError(
                f"{name} must have a channel axis and, like w, {self.rank} spatial axes; "
                f"got shape {shape}"
            )
        axes = tuple(range(len(shape)))
        return (*axes[:batch], *axes[batch + 1 :], batch) if self.channels_first else axes

    @property
    def filter_order(self) -> tuple[int, ...]:
        axes = tuple(range(self.rank + 2))
        return (*axes[2:], 1, 0) if self.channels_first else axes

    def spatial(self, shape: Shape) -> Shape:
        """Of a shape that has its channels last."""
        return shape[len(shape) - self.rank - 1 : -1]

    def check_channels(self, name: str, shape: Shape, w: Shape, groups: int, outputs: bool) -> None:
        """Checks x, or y if `outputs`, against w. Both shapes are as the user gave them."""
        *_, group_inputs, w_outputs = permuted(w, self.filter_order)
        channels = shape[self.image_order(name, shape)[-1]]
        if not is_known((group_inputs, w_outputs, channels)):
            raise ValueError(f"channels cannot be symbolic, got {name} {shape} and w {w}")
        if channels == (expected := w_outputs if outputs else group_inputs * groups):
            if w_outputs % groups == 0:
                return
            problem = f"groups must divide the {w_outputs} channels that w {w} shares among them"
            problem += f", got {groups}"
        else:
            problem = f"{name} must have {expected} channels to match w {w} with groups={groups}"
            problem += f", got {channels} in shape {shape}"
        other = dataclasses.replace(self, channels_first=not self.channels_first)
        *_, group_inputs, w_outputs = permuted(w, other.filter_order)
        channels = shape[other.image_order(name, shape)[-1]]
        if w_outputs % groups == 0 and channels == (
            w_outputs if outputs else group_inputs * groups
        ):
            problem += (
                f'. These shapes would fit layout="{arguments.LAYOUTS[other.channels_first]}"'
            )
        raise ValueError(problem)


@dataclasses.dataclass(frozen=True)
class Types:
    operand: np.dtype
    result: np.dtype

    @classmethod
    def of(cls, a: Array, b: Array, out_dtype: DTypeLike | None) -> "Types":
        operand = np.dtype(jnp.result_type(a, b))
        if out_dtype is None:
            return cls(operand, Epilogue.plain(operand).dtype)
        try:
            result = np.dtype(jax.dtypes.canonicalize_dtype(jnp.dtype(out_dtype)))
        except TypeError:
            raise TypeError(f"out_dtype must be None or a dtype, got {out_dtype!r}") from None
        if kind(result) < kind(operand):
            raise TypeError(f"out_dtype must be able to hold sums of {operand}, got {result}")
        # A result that the accumulator cannot hold needs wider operands. int32 converts to floats.
        wider = result.itemsize > accumulator(operand).itemsize or kind(result) > kind(operand)
        if wider and not (operand == np.int8 and kind(result) == kind(np.dtype(float))):
            operand = accumulator(result) if operand.itemsize > 1 else result
        return cls(operand, result)

    @property
    def accumulator(self) -> np.dtype:
        return accumulator(self.operand)

    @property
    def stored(self) -> np.dtype:
        """What the kernel writes: the result's type if it can, and else the unrounded sums."""
        is_float = jnp.issubdtype(self.operand, jnp.floating)
        return self.result if is_float and self.result == self.operand else self.accumulator

    def check_addend(self, name: str, value: Array) -> None:
        if kind(value.dtype) > kind(self.accumulator):
            raise TypeError(
                f"{name} must convert to {self.accumulator}, in which {self.operand} operands are "
                f"summed; got {value.dtype}"
            )

    def scale(self, name: str, value: Any) -> float:
        scale = arguments.number(name, value)
        if not jnp.issubdtype(self.operand, jnp.inexact) and not (
            scale.is_integer() and abs(scale) <= arguments.MAX_EXTENT
        ):
            raise ValueError(
                f"{name} must be a 32-bit integer for {self.operand} operands, got {value}"
            )
        return scale

    def activation(self, value: Any) -> str | None:
        name = arguments.one_of("activation", value, (None, *ACTIVATIONS))
        needed = jnp.floating if name != "relu" or kind(self.operand) > 1 else jnp.integer
        if name and not jnp.issubdtype(self.operand, needed):
            raise TypeError(f"activation={name!r} needs real float operands, got {self.operand}")
        return name


def kind(dtype: np.dtype) -> int:
    """0 for bool, then integer, float and complex."""
    kinds = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    for index, each in enumerate(kinds):
        if jnp.issubdtype(dtype, each):
            return index
    raise TypeError(f"expected a numeric type, got {dtype}")
