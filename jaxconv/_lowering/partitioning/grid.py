"""Which part of each factor a device holds.

It works on XLA's tilings and not on a mesh, which a program need not have. An axis that does not
divide evenly has rubbish at the end of its last parts.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._core.problem import Shape
from jaxconv._core.sharding import Axes, Factor

DEVICES = "jaxconv_devices"  # the one named axis of a device's program


class Cut(NamedTuple):
    parts: int
    held: tuple[int, ...]  # the part of each device

    def tile(self, size: int) -> int:
        return -(-size // self.parts)

    def own(self, table: np.ndarray) -> Array:
        """This device's row of a table that has one for each part."""
        return jnp.asarray(table[list(self.held)], np.int32)[lax.axis_index(DEVICES)]


@dataclasses.dataclass(frozen=True)
class Grid:
    devices: int
    cuts: dict[str, Cut]

    def cut(self, names: Sequence[str]) -> Cut:
        """Along several factors at once, the major one first."""
        parts, held = 1, np.zeros(self.devices, int)
        for cut in filter(None, map(self.cuts.get, names)):
            parts, held = parts * cut.parts, held * cut.parts + cut.held
        return Cut(parts, tuple(held.tolist()))

    def tiling(self, axes: Axes) -> list[Cut]:
        return [self.cut([each.name for each in factors]) for factors in axes]

    def local(self, axes: Axes, shape: Shape) -> Shape:
        return tuple(map(Cut.tile, self.tiling(axes), shape))

    def lacking(self, axes: Axes) -> set[str]:
        """The factors that are cut, and over which a result of this layout is summed."""
        return set(self.cuts) - {each.name for factors in axes for each in factors}

    def real(self, axes: Axes, shape: Shape, names: Collection[str]) -> Array | None:
        """Where a part has no rubbish along those factors, if any part has some.

        `shape` is the whole array's, and the result broadcasts to a part of it.
        """
        masks = []
        for axis, (cut, size) in enumerate(zip(self.tiling(axes), shape, strict=True)):
            if size % cut.parts and any(each.name in names for each in axes[axis]):
                count = cut.own(size - np.arange(cut.parts) * cut.tile(size))
                line = tuple(cut.tile(size) if i == axis else 1 for i in range(len(shape)))
                masks.append(lax.broadcasted_iota(np.int32, line, axis) < count)
        return functools.reduce(jnp.logical_and, masks) if masks else None

    def without_rubbish(
        self, array: Array, axes: Axes, shape: Shape, names: Collection[str]
    ) -> Array:
        """Puts zeros in its place, along those factors."""
        is_real = self.real(axes, shape, names)
        return array if is_real is None else jnp.where(is_real, array, 0)

    def sum(self, array: Array, names: Collection[str]) -> Array:
        return lax.psum(array, DEVICES, axis_index_groups=self._peers(names)) if names else array

    def max(self, array: Array, names: Collection[str]) -> Array:
        if not names:
            return array
        # The maximum across devices may lose a NaN, so that travels by itself.
        both = jnp.stack([array, jnp.isnan(array).astype(array.dtype)])
        greatest, has_nan = lax.pmax(both, DEVICES, axis_index_groups=self._peers(names))
        return jnp.where(has_nan > 0, np.nan, greatest)

    def _peers(self, names: Collection[str]) -> list[list[int]]:
        """Groups that hold each part of those factors once, and one part of the others."""
        kept = [name for name in self.cuts if name not in names]
        groups = collections.defaultdict(list)
        for device, key in enumerate(zip(self.cut(kept).held, self._copies(), strict=True)):
            groups[key].append(device)
        return list(groups.values())

    def shifted(self, name: str, shift: int) -> Iterator[tuple[int, int]]:
        """Pairs each device with the one that differs from it only by `shift` parts of a factor."""
        cut, others = self.cuts[name], self.cut([each for each in self.cuts if each != name])
        places = list(zip(cut.held, others.held, self._copies(), strict=True))
        devices = {place: device for device, place in enumerate(places)}
        for device, (part, other, copy) in enumerate(places):
            yield device, devices[(part + shift) % cut.parts, other, copy]

    def _copies(self) -> list[int]:
        """Numbers the devices that hold the same part of everything."""
        seen: collections.Counter[int] = collections.Counter()
        copies = []
        for part in self.cut(list(self.cuts)).held:
            copies.append(seen[part])
            seen[part] += 1
        return copies

    @property
    def is_even(self) -> bool:
        """Whether every combination of parts has as many devices."""
        whole = self.cut(list(self.cuts))
        return bool(
            (np.bincount(whole.held, None, whole.parts) * whole.parts == self.devices).all()
        )


def _by_factor(cut: Cut, factors: Sequence[Factor]) -> tuple[tuple[str, Cut], ...]:
    """The same cut of an axis in terms of its factors, or nothing if there is no such one."""
    major, *minor = factors
    inner = math.prod(each.size for each in minor)
    if cut.tile(major.size * inner) == cut.tile(major.size) * inner:
        return ((major.name, cut),)
    within = cut.parts // major.size
    if cut.parts % major.size or inner % within:
        return ()
    outer_held, inner_held = (tuple(each.tolist()) for each in np.divmod(cut.held, within))
    return (major.name, Cut(major.size, outer_held)), (minor[0].name, Cut(within, inner_held))


def choose(
    devices: int,
    arrays: Sequence[tuple[Axes, Shape, Sequence[Cut]]],
    accepts: Callable[[Grid], bool],
) -> Grid:
    """Keeps as much as it can of how the arrays are tiled: first what most of them agree on."""
    votes: collections.Counter[Any] = collections.Counter()
    sizes: collections.Counter[Any] = collections.Counter()
    for axes, shape, tiling in arrays:
        for factors, cut in zip(axes, tiling, strict=True):
            if factors and cut.parts > 1:
                cuts = _by_factor(cut, factors)
                votes[cuts] += sum(map(bool, axes)) > 1  # A vector is cheap to move.
                sizes[cuts] += math.prod(shape)
    grid = Grid(devices, {})
    for cuts in sorted(sizes, key=lambda key: (-votes[key], -sizes[key])):
        finer = Grid(devices, grid.cuts | dict(cuts))
        if finer.cuts.items() > grid.cuts.items() and finer.is_even and accepts(finer):
            grid = finer
    return grid
