"""The rows that the windows of one part of an axis need from the other parts.

Most rows stay where they are, and are copied as one slice. The others go by small tables, which
serve any stride, padding mode and uneven cut, and a halo that is wider than a neighbour.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._lowering.padding_modes import NUMPY_MODES
from jaxconv._lowering.partitioning.grid import DEVICES, Grid


class _Rows(NamedTuple):
    part: np.ndarray
    row: np.ndarray

    def where(self, chosen: np.ndarray) -> "_Rows":
        return _Rows(self.part[chosen], self.row[chosen])


@dataclasses.dataclass(frozen=True)
class Halo:
    grid: Grid
    index: int  # of the spatial axis
    size: int
    outputs: int
    extent: int  # of a window
    stride: int
    pads: tuple[int, int]
    mode: str = "zeros"

    @property
    def factor(self) -> str:
        return f"pixel{self.index}"

    @property
    def length(self) -> int:
        """Of a part with its halo."""
        return (self.grid.cuts[self.factor].tile(self.outputs) - 1) * self.stride + self.extent

    def extend(self, x: Array, axis: int, padding: float = 0) -> Array:
        extended, stored, offsets = self._links
        return self._move(x, axis, stored, extended, offsets, self.length, padding)

    def fold(self, dx: Array, axis: int) -> Array:
        """The transpose of `extend`."""
        extended, stored, offsets = self._links
        tile = self.grid.cuts[self.factor].tile(self.size)
        return self._move(dx, axis, extended, stored, -offsets, tile, 0)

    @functools.cached_property
    def _links(self) -> tuple[_Rows, _Rows, np.ndarray]:
        """Extended rows, where each is stored, and by how much a part's own rows are shifted."""
        cut, (low, high) = self.grid.cuts[self.factor], self.pads
        tile, parts = cut.tile(self.size), np.arange(cut.parts)
        starts = parts * cut.tile(self.outputs) * self.stride
        widths = max(low, 0), max(high, 0)
        if self.mode == "zeros":
            padded = np.pad(np.arange(self.size), widths, constant_values=-1)
        else:
            padded = np.pad(np.arange(self.size), widths, NUMPY_MODES[self.mode])
        reached = padded[max(-low, 0) :][: (self.outputs - 1) * self.stride + self.extent]
        positions = np.minimum(starts[:, None] + np.arange(self.length), len(reached))
        sources = np.append(reached, -1)[positions]
        stored = _Rows(*np.divmod(sources[sources >= 0], tile))
        return _Rows(*np.nonzero(sources >= 0)), stored, starts - low - parts * tile

    def _move(
        self,
        array: Array,
        axis: int,
        source: _Rows,
        target: _Rows,
        offsets: np.ndarray,
        length: int,
        padding: float,
    ) -> Array:
        """Each row of the result is the sum of the rows that are linked to it, or else padding."""
        cut = self.grid.cuts[self.factor]
        stays = (source.part == target.part) & (source.row - target.row == offsets[target.part])
        counts = (np.bincount(rows, minlength=length) for rows in (target.row, target.row[stays]))
        start, end = _longest_run(np.logical_and(*(each == cut.parts for each in counts)))
        body = lax.dynamic_slice_in_dim(
            array, cut.own(offsets + start), end - start, axis, allow_negative_indices=False
        )
        if end - start == length:
            return body
        at_edge = (target.row < start) | (target.row >= end)
        source, target = source.where(at_edge), target.where(at_edge)
        pool, places = self._exchange(array, axis, source, target.part, padding)

        rows = np.where(target.row < start, target.row, target.row - (end - start))
        turns = _repeats(target.part * length + rows)
        tables = np.zeros((turns.max(initial=0) + 1, cut.parts, length - (end - start)), int)
        tables[turns, target.part, rows] = places
        # Gathers and not a scatter, whose order of summation is not fixed.
        edges = functools.reduce(jnp.add, (_take(pool, cut.own(each), axis) for each in tables))
        before, after = jnp.split(edges, [start], axis)
        return jnp.concatenate([before, body, after], axis)

    def _exchange(
        self, array: Array, axis: int, source: _Rows, receivers: np.ndarray, padding: float
    ) -> tuple[Array, np.ndarray]:
        """A row of padding and then the rows that a part asks for, and the place of each there."""
        cut = self.grid.cuts[self.factor]
        pool = [jnp.full_like(lax.slice_in_dim(array, 0, 1, axis=axis), padding)]
        places, shifts = np.zeros_like(receivers), (receivers - source.part) % cut.parts
        for shift in np.unique(shifts).tolist():
            sent = source.where(shifts == shift)
            slots = _repeats(sent.part)
            places[shifts == shift] = sum(each.shape[axis] for each in pool) + slots
            table = np.zeros((cut.parts, slots.max() + 1), int)
            table[sent.part, slots] = sent.row
            rows = _take(array, cut.own(table), axis)
            if shift:
                senders, pairs = set(sent.part.tolist()), self.grid.shifted(self.factor, shift)
                rows = lax.ppermute(rows, DEVICES, [p for p in pairs if cut.held[p[0]] in senders])
            pool.append(rows)
        return jnp.concatenate(pool, axis), places


def _take(array: Array, rows: Array, axis: int) -> Array:
    return array.at[*[slice(None)] * axis, rows].get(mode="promise_in_bounds")


def _repeats(keys: np.ndarray) -> np.ndarray:
    """For each key, how many equal ones come before it."""
    order = np.argsort(keys, kind="stable")
    repeats = np.empty_like(order)
    repeats[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return repeats


def _longest_run(flags: Any) -> tuple[int, int]:
    bounds = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()
    start, end = max(bounds, key=lambda run: run[1] - run[0], default=(0, 0))
    return start, end
