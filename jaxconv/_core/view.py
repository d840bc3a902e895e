"""How an array of any shape holds [samples, pixels, channels], which is its canonical shape."""

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from jax import Array, lax

from jaxconv._core.problem import Shape, inverse, permuted


class Role(enum.IntEnum):
    sample = 0
    pixel = 1
    channel = 2


@dataclasses.dataclass(frozen=True)
class View:
    """The role of an axis of 1 means nothing, and it has no place in the order."""

    shape: Shape
    roles: tuple[Role, ...]
    order: tuple[int, ...]  # of the axes in the canonical array

    @classmethod
    def of(cls, shape: Shape, roles: Iterable[Role], order: Iterable[int] | None = None) -> "View":
        """By default, the axes of one role count it in row-major order."""
        roles = tuple(roles)
        long = (axis for axis in (range(len(shape)) if order is None else order) if shape[axis] > 1)
        return cls(shape, roles, tuple(sorted(long, key=roles.__getitem__)))

    @classmethod
    def of_image(cls, shape: Shape, rank: int, channels_first: bool = False) -> "View":
        rest = [Role.pixel] * rank
        rest.insert(0 if channels_first else rank, Role.channel)
        return cls.of(shape, (*[Role.sample] * (len(shape) - rank - 1), *rest))

    def axes(self, role: Role) -> list[int]:
        return [axis for axis in self.order if self.roles[axis] is role]

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        """The numbers of samples, pixels and channels."""
        return tuple(math.prod(self.shape[axis] for axis in self.axes(role)) for role in Role)

    def varying(self, shape: Shape) -> set[Role]:
        """Along which roles an operand that broadcasts to this one varies."""
        return {role for role, size in zip(self.roles, shape, strict=False) if size > 1}

    @property
    def is_transposed(self) -> bool:
        return list(self.order) != sorted(self.order)

    @property
    def _permutation(self) -> tuple[int, ...]:
        axes = range(len(self.shape))
        if not self.is_transposed:
            return tuple(axes)
        return (*(axis for axis in axes if axis not in self.order), *self.order)

    def in_order(self) -> "View":
        """With its axes as a kernel has them."""
        return View.of(*(permuted(each, self._permutation) for each in (self.shape, self.roles)))

    def canonical(self, array: Array, shape: Shape) -> Array:
        return array.transpose(self._permutation).reshape(shape)

    def restored(self, canonical: Array) -> Array:
        shape = permuted(self.shape, self._permutation)
        return canonical.reshape(shape).transpose(inverse(self._permutation))

    def summed(self, canonical: Array, axes: Sequence[int], reduce: Any = lax.reduce_sum) -> Array:
        """Over those of its axes that are still there."""
        left = tuple(axis for axis in axes if self.shape[axis] > 1)
        return reduce(self.restored(canonical), left) if left else self.restored(canonical)

    def plain(self) -> "View":
        """Equal to any other that means the same."""
        pairs = zip(self.roles, self.shape, strict=True)
        return View(
            self.shape, tuple(role if n > 1 else Role.sample for role, n in pairs), self.order
        )

    def only(self, roles: Collection[Role]) -> "View":
        """With axes of 1 for the other roles."""
        pairs = zip(self.shape, self.roles, strict=True)
        return self.resized(tuple(size if role in roles else 1 for size, role in pairs))

    def resized(self, shape: Shape) -> "View":
        """With no axis longer than it was."""
        return View.of(shape, self.roles, self.order)

    def with_samples(self, count: int) -> "View | None":
        """Its first axes keep that many samples, and the others become pixels."""
        roles, found = list(self.roles), 1
        for axis in self.axes(Role.sample):
            if found == count:
                roles[axis] = Role.pixel
            else:
                found *= self.shape[axis]
        return View(self.shape, tuple(roles), self.order) if found == count else None

    def reshaped(self, shape: Shape) -> "View | None":
        """None if an axis would mix two roles, or two axes that are not neighbours in the order."""
        if shape == self.shape:
            return self

        def run_of(pair: tuple[int, int]) -> tuple[Role, int]:
            number, axis = pair
            return self.roles[axis], self.order.index(axis) - number

        runs = (
            [axis for _, axis in run]
            for _, run in itertools.groupby(enumerate(sorted(self.order)), run_of)
        )
        role, place, left, roles, places = Role.sample, 0, 1, [], []
        for size in shape:
            if left == 1 < size:
                run = next(runs)
                role, place = self.roles[run[0]], self.order.index(run[0])
                left = math.prod(permuted(self.shape, run))
            if left % size:
                return None
            left //= size
            roles.append(role)
            places.append(place)
        return View.of(shape, roles, sorted(range(len(shape)), key=places.__getitem__))

    def transposed(self, permutation: Sequence[int]) -> "View | None":
        """None if the axes of the pixels or of the channels would change places."""
        order = tuple(map(tuple(permutation).index, self.order))
        moved = View(permuted(self.shape, permutation), permuted(self.roles, permutation), order)
        inner = (moved.axes(role) for role in (Role.pixel, Role.channel))
        return moved if all(axes == sorted(axes) for axes in inner) else None
