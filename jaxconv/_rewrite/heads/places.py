"""Follows elements through the slices, reversals and concatenations of which padding consists.

Such equations treat each axis by itself. So a list for each axis says which element of a small
array stands at each place of a large one, or in a gradient, to which element that place is added.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxconv._compat import Var
from jaxconv._core.problem import Shape
from jaxconv._rewrite import equations, known
from jaxconv._rewrite.equations import Atom
from jaxconv._rewrite.heads.folding import Neighbours
from jaxconv._rewrite.heads.moves import Moves, can_follow
from jaxconv._rewrite.heads.strides import Strides

Places = Sequence[np.ndarray]
NOWHERE = -1  # for a place that is cut off

_MAX_STEPS = 256


def sources(array: Atom, near: Neighbours, moves: Moves) -> Iterator[tuple[Atom, Places]]:
    """Each part of that concatenation from which all of it is made, the smallest first."""
    parts = list(dict.fromkeys(equations.variables(_parts(array, near))))
    for source in sorted(parts, key=lambda each: each.aval.size):
        if places := _Gather(source, near, moves).places(array):
            yield source, places


def _parts(array: Atom, near: Neighbours) -> Iterator[Atom]:
    """Only the longest part is taken apart further, as a padding has its image there."""
    while can_follow(eqn := near.producer(array)) and eqn.primitive is lax.concatenate_p:
        yield from (each for each in eqn.invars if each.aval.size)
        array = max(eqn.invars, key=lambda each: each.aval.size)


class _Gather:
    def __init__(self, source: Var, near: Neighbours, moves: Moves) -> None:
        self._near, self._moves = near, moves
        self._known: dict[int, Places | None] = {id(source): _own(source.aval.shape)}

    def places(self, array: Atom) -> Places | None:
        if id(array) not in self._known and len(self._known) < _MAX_STEPS:
            self._known[id(array)] = None
            self._known[id(array)] = self._through(array, self._near.producer(array))
        return self._known.get(id(array))

    def _through(self, array: Atom, eqn: Any) -> Places | None:
        if not can_follow(eqn):
            return None
        if eqn.primitive is lax.concatenate_p and (joined := self._joined(eqn)):
            return joined
        if eqn.primitive in (lax.slice_p, lax.rev_p):
            places = self.places(eqn.invars[0])
            return places and [a[part] for a, part in zip(places, _slices(eqn), strict=True)]
        for source, counts in _repeats(self._moves.sources(array)):
            if places := self.places(source):
                return list(map(np.repeat, places, counts))
        return None

    def _joined(self, eqn: Any) -> Places | None:
        axis, parts = eqn.params["dimension"], [self.places(v) for v in eqn.invars if v.aval.size]
        found = [each for each in parts if each]
        if not found or len(found) < len(parts):
            return None
        if any(set(_differing(found[0], each)) - {axis} for each in found):
            return None
        return _replaced(found[0], axis, np.concatenate([each[axis] for each in found]))


def totals(array: Var, near: Neighbours, moves: Moves) -> Iterator[tuple[Var, Places]]:
    """Each array into which that one is split and added up, if nothing else reads a part of it."""
    if not known.is_a(near.sole_user(array), lax.split_p):
        return
    # The places of an empty part, and of the zeros that follow from one, are None.
    parts: dict[Var, Places | None] = {array: _own(array.aval.shape)}
    for _ in range(_MAX_STEPS):
        steps = (_step(each, parts, near, moves) for each in parts)
        if not (step := next(filter(None, steps), None)):
            return
        used, made = step
        parts = {v: each for v, each in parts.items() if v not in used}
        parts |= {v: each if v.aval.size else None for v, each in made.items() if near.is_read(v)}
        if len(parts) == 1:
            yield from ((v, each) for v, each in parts.items() if each)


def _step(
    part: Var, parts: dict[Var, Places | None], near: Neighbours, moves: Moves
) -> tuple[Sequence[Var], dict[Var, Places | None]] | None:
    """The parts that its user reads, and those that it makes of them."""
    eqn, places = near.sole_user(part), parts[part]
    if not can_follow(eqn) or not eqn.outvars:
        return None
    result = eqn.outvars[0]
    if eqn.primitive.name in ("add", "add_any"):
        terms = [v for v in equations.variables(eqn.invars) if v in parts and near.sole_user(v)]
        if len(terms) < 2 or any(v.aval.shape != result.aval.shape for v in terms):
            return None
        a, b = (parts[v] for v in terms)
        total = _added(a, b) if a and b else a or b
        return (terms, {result: total}) if total or not (a or b) else None
    if part is not eqn.invars[0]:
        return None
    if (changes := near.changes(eqn)) is not None and not changes[:, 2].any():
        return [part], {result: places and _shifted(places, changes[:, 0], result.aval.shape)}
    if places is None:
        keeps_zeros = eqn.primitive in (lax.reshape_p, lax.reduce_sum_p, lax.broadcast_in_dim_p)
        return ([part], {result: None}) if keeps_zeros else None
    if eqn.primitive is lax.split_p:
        ends = np.cumsum([0, *eqn.params["sizes"]])[:-1]
        shifts = -np.outer(ends, np.arange(len(places)) == eqn.params["axis"])
        pairs = zip(eqn.outvars, shifts, strict=True)
        return [part], {v: _shifted(places, shift, v.aval.shape) for v, shift in pairs}
    if eqn.primitive is lax.rev_p:
        new = (own[each] for own, each in zip(_own(part.aval.shape), _slices(eqn), strict=True))
        return [part], {result: list(map(_moved, places, new))}
    for total, counts in _repeats(moves.totals(part)):
        repeated = map(np.repeat, _own(total.aval.shape), counts)
        return [part], {total: list(map(_moved, places, repeated))}
    return None


def _added(a: Places, b: Places) -> Places | None:
    """They must hold other places of one axis, and agree on all others."""
    axes = _differing(a, b)
    if len(axes) != 1 or (np.minimum(a[axes[0]], b[axes[0]]) != NOWHERE).any():
        return None
    return _replaced(a, axes[0], np.maximum(a[axes[0]], b[axes[0]]))


def _shifted(places: Places, shifts: Iterable[int], shape: Shape) -> Places:
    return [
        np.where((own != NOWHERE) & (own + shift >= 0) & (own + shift < size), own + shift, NOWHERE)
        for own, shift, size in zip(places, shifts, shape, strict=True)
    ]


def _moved(places: np.ndarray, new: np.ndarray) -> np.ndarray:
    return np.where(places == NOWHERE, NOWHERE, new[places])


def _repeats(candidates: Iterable[tuple[Any, Strides]]) -> list[tuple[Any, tuple[int, ...]]]:
    """Those whose elements are only repeated in a row, with the counts. The farthest is first."""
    pairs = ((array, strides.without_repeats()) for array, strides in candidates)
    return [(a, r[1]) for a, r in pairs if r and r[0] == Strides.of(a.aval.shape)][::-1]


def _slices(eqn: Any) -> list[slice]:
    """Of a slice or a reversal."""
    params, rank = eqn.params, eqn.invars[0].aval.ndim
    if eqn.primitive is lax.rev_p:
        return [slice(None, None, -1 if i in params["dimensions"] else 1) for i in range(rank)]
    strides = params["strides"] or [1] * rank
    return list(map(slice, params["start_indices"], params["limit_indices"], strides))


def _own(shape: Shape) -> Places:
    return list(map(np.arange, shape))


def _differing(a: Places, b: Places) -> list[int]:
    return [axis for axis, pair in enumerate(zip(a, b, strict=True)) if not np.array_equal(*pair)]


def _replaced(places: Places, axis: int, new: np.ndarray) -> Places:
    return [*places[:axis], new, *places[axis + 1 :]]
