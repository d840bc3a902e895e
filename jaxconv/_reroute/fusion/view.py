"""How an array of any shape holds [samples, *pixels, channels], which is its canonical shape."""

import dataclasses
import enum
import itertools
import math
from collections.abc import Collection, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._api.arrays import inverse, permuted
from jaxconv._core.problem import Shape


class Role(enum.IntEnum):
    sample = 0
    pixel = 1
    channel = 2


@dataclasses.dataclass(frozen=True)
class View:
    """The axes of one role count it in row-major order. The role of an axis of 1 means nothing."""

    shape: Shape
    roles: tuple[Role, ...]
    pixels: Shape  # they are not merged, which would gather an image that is sharded on its width

    @classmethod
    def of_image(cls, shape: Shape, batch_axes: Collection[int], channel_axis: int) -> "View":
        roles = dict.fromkeys(batch_axes, Role.sample) | {channel_axis: Role.channel}
        pixels = tuple(size for axis, size in enumerate(shape) if axis not in roles)
        return cls(shape, tuple(roles.get(axis, Role.pixel) for axis in range(len(shape))), pixels)

    def axes(self, role: Role) -> list[int]:
        return [i for i, size in enumerate(self.shape) if self.roles[i] is role and size > 1]

    def extent(self, role: Role) -> int:
        return math.prod(self.shape[axis] for axis in self.axes(role))

    def varying(self, shape: Shape) -> set[Role]:
        """Along which roles an operand that broadcasts to this one varies."""
        return {role for role, size in zip(self.roles, shape, strict=False) if size > 1}

    @property
    def _order(self) -> tuple[int, ...]:
        return tuple(sorted(range(len(self.shape)), key=self.roles.__getitem__))

    def canonical(self, array: Array) -> Array:
        shape = self.extent(Role.sample), *self.pixels, self.extent(Role.channel)
        return array.transpose(self._order).reshape(shape)

    def restored(self, canonical: Array) -> Array:
        return canonical.reshape(permuted(self.shape, self._order)).transpose(inverse(self._order))

    def only(self, roles: Collection[Role]) -> "View":
        """With axes of 1 for the other roles."""
        pairs = zip(self.shape, self.roles, strict=True)
        pixels = self.pixels if Role.pixel in roles else (1,) * len(self.pixels)
        return View(tuple(size if role in roles else 1 for size, role in pairs), self.roles, pixels)

    def coefficient(self, operand: Array) -> Array:
        """In float32 and canonical, with an axis of 1 for each role along which it is constant."""
        own = self.only(self.varying(np.shape(operand)))
        return own.canonical(jnp.broadcast_to(jnp.asarray(operand, np.float32), own.shape))

    def reshaped(self, shape: Shape) -> "View | None":
        """None if an axis would mix two roles."""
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
        return View(shape, tuple(roles), self.pixels)

    def transposed(self, order: Sequence[int]) -> "View | None":
        """None if the axes of a role would change places."""
        shape, roles = (permuted(each, tuple(order)) for each in (self.shape, self.roles))
        moved = View(shape, roles, self.pixels)
        keeps_order = all([order[i] for i in moved.axes(role)] == self.axes(role) for role in Role)
        return moved if keeps_order else None
