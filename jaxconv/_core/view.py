"""How an array of any shape holds [samples, pixels, channels], which is its canonical shape."""

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

from jax import Array, lax

from jaxconv._core.problem import Shape, inverse, permuted


class Role(enum.IntEnum):
    sample = 0
    pixel = 1
    channel = 2


@dataclasses.dataclass(frozen=True)
class View:
    """The axes of one role count it in row-major order. The role of an axis of 1 means nothing."""

    shape: Shape
    roles: tuple[Role, ...]

    @classmethod
    def of_image(cls, shape: Shape, rank: int, channels_first: bool = False) -> "View":
        rest = [Role.pixel] * rank
        rest.insert(0 if channels_first else rank, Role.channel)
        return cls(shape, (*[Role.sample] * (len(shape) - rank - 1), *rest))

    def axes(self, role: Role) -> list[int]:
        return [i for i, size in enumerate(self.shape) if self.roles[i] is role and size > 1]

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        """The numbers of samples, pixels and channels."""
        return tuple(math.prod(self.shape[axis] for axis in self.axes(role)) for role in Role)

    def varying(self, shape: Shape) -> set[Role]:
        """Along which roles an operand that broadcasts to this one varies."""
        return {role for role, size in zip(self.roles, shape, strict=False) if size > 1}

    @property
    def is_transposed(self) -> bool:
        roles = [role for role, size in zip(self.roles, self.shape, strict=True) if size > 1]
        return roles != sorted(roles)

    @property
    def _order(self) -> tuple[int, ...]:
        axes = range(len(self.shape))
        return tuple(sorted(axes, key=self.roles.__getitem__) if self.is_transposed else axes)

    def in_order(self) -> "View":
        """With the axes of each role together, as a kernel has them."""
        return View(permuted(self.shape, self._order), permuted(self.roles, self._order))

    def canonical(self, array: Array, shape: Shape) -> Array:
        return array.transpose(self._order).reshape(shape)

    def restored(self, canonical: Array) -> Array:
        return canonical.reshape(permuted(self.shape, self._order)).transpose(inverse(self._order))

    def summed(self, canonical: Array, axes: Sequence[int], reduce: Any = lax.reduce_sum) -> Array:
        """Over those of its axes that are still there."""
        left = tuple(axis for axis in axes if self.shape[axis] > 1)
        return reduce(self.restored(canonical), left) if left else self.restored(canonical)

    def plain(self) -> "View":
        """Equal to any other that means the same."""
        pairs = zip(self.roles, self.shape, strict=True)
        return View(self.shape, tuple(role if n > 1 else Role.sample for role, n in pairs))

    def only(self, roles: Collection[Role]) -> "View":
        """With axes of 1 for the other roles."""
        pairs = zip(self.shape, self.roles, strict=True)
        return View(tuple(size if role in roles else 1 for size, role in pairs), self.roles)

    def reshaped(self, shape: Shape) -> "View | None":
        """None if an axis would mix two roles."""
        if shape == self.shape:
            return self
        axes = [pair for pair in zip(self.roles, self.shape, strict=True) if pair[1] > 1]
        runs = iter(
            (role, math.prod(size for _, size in run))
            for role, run in itertools.groupby(axes, lambda pair: pair[0])
        )
        role, left, roles = Role.sample, 1, []
        for size in shape:
            if left == 1 < size:
                role, left = next(runs)
            if left % size:
                return None
            left //= size
            roles.append(role)
        return View(shape, tuple(roles))

    def transposed(self, order: Sequence[int]) -> "View | None":
        """None if the axes of a role would change places."""
        moved = View(*(permuted(each, tuple(order)) for each in (self.shape, self.roles)))
        keeps_order = all([order[i] for i in moved.axes(role)] == self.axes(role) for role in Role)
        return moved if keeps_order else None
