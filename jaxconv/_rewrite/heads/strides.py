"""Where the elements of an array that was only moved or repeated lie in its source."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax import Array

from jaxconv._core.problem import Shape, inverse, permuted


class Digit(NamedTuple):
    """One factor of an axis. Along a stride of zero, an element is repeated."""

    size: int
    stride: int


@dataclasses.dataclass(frozen=True)
class Strides:
    axes: tuple[tuple[Digit, ...], ...]  # the major digit first, and none of size 1

    @classmethod
    def of(cls, shape: Shape) -> "Strides":
        """Of the source itself."""
        return cls.made([Digit(n, math.prod(shape[i + 1 :]))] for i, n in enumerate(shape))

    @classmethod
    def made(cls, axes: Iterable[Iterable[Digit]]) -> "Strides":
        return cls(tuple(tuple(_joined(each)) for each in axes))

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(each.size for each in digits) for digits in self.axes)

    @property
    def digits(self) -> list[Digit]:
        return list(itertools.chain(*self.axes))

    def transposed(self, order: Sequence[int]) -> "Strides":
        return Strides(permuted(self.axes, order))

    def reshaped(self, shape: Shape) -> "Strides | None":
        """None if an axis would end in the middle of a digit."""
        waiting, axes = _joined(self.digits)[::-1], []
        for size in shape:
            axes.append(digits := list[Digit]())
            while size > 1:
                digit = waiting.pop()
                if digit.size > size:
                    rest = digit.size // size
                    waiting.append(Digit(rest, digit.stride))
                    if digit.size % size:
                        return None
                    digit = Digit(size, digit.stride * rest)
                elif size % digit.size:
                    return None
                digits.append(digit)
                size //= digit.size
        return self.made(axes)

    def repeated(self, counts: Sequence[int]) -> "Strides":
        """With each element that many times in a row, along each axis."""
        return self.made((*each, Digit(n, 0)) for each, n in zip(self.axes, counts, strict=True))

    def without_repeats(self) -> tuple["Strides", tuple[int, ...]] | None:
        """What `repeated` made it from, and the counts. None if it repeats in another way."""
        counts = tuple(each[-1].size if each and not each[-1].stride else 1 for each in self.axes)
        rest = Strides(
            tuple(a[:-1] if n > 1 else a for a, n in zip(self.axes, counts, strict=True))
        )
        return (rest, counts) if all(each.stride for each in rest.digits) else None

    def read(self, source: Array) -> Array:
        """The array itself, if it repeats nothing."""
        sizes, order = self._as_they_lie()
        return source.reshape(sizes).transpose(inverse(order)).reshape(self.shape)

    def written(self, array: Array, shape: Shape) -> Array:
        """The source, which has that shape. This undoes `read`."""
        digits = array.reshape([each.size for each in self.digits])
        return digits.transpose(self._as_they_lie()[1]).reshape(shape)

    def _as_they_lie(self) -> tuple[list[int], tuple[int, ...]]:
        """The sizes of its digits in the source's order, and that order."""
        digits = self.digits
        order = tuple(sorted(range(len(digits)), key=lambda i: -digits[i].stride))
        return [digits[i].size for i in order], order


def _joined(digits: Iterable[Digit]) -> list[Digit]:
    """Neighbours that count as one are made one."""
    found: list[Digit] = []
    for digit in (each for each in digits if each.size > 1):
        if found and found[-1].stride == digit.size * digit.stride:
            digit = Digit(found.pop().size * digit.size, digit.stride)
        found.append(digit)
    return found
