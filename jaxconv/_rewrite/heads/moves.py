"""Reads equations that move or repeat elements, and their transposes, as changes of strides."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxconv._compat import Var
from jaxconv._core.problem import Shape, inverse, permuted
from jaxconv._rewrite import constants, equations, known, steady
from jaxconv._rewrite.equations import Atom, Body
from jaxconv._rewrite.heads.folding import Neighbours
from jaxconv._rewrite.heads.strides import Strides

Step = Callable[[Strides], Strides | None]

_MAX_STEPS = 16


def can_follow(eqn: Any) -> bool:
    """Whether there is an equation, and enough is known of it to follow elements through it."""
    return (
        eqn is not None and not known.doubt(eqn, "dimensions") and equations.has_known_shapes(eqn)
    )


class Moves:
    def __init__(self, body: Body, near: Neighbours, given: constants.Values) -> None:
        self._body, self._near = body, near
        self.lists = {v: each for v, each in given.items() if _is_a_list(v.aval)}

    def sources(self, array: Atom) -> Iterator[tuple[Atom, Strides]]:
        """Each array from which that one is made by moves and repeats, the nearest first."""
        steps: list[Step] = []
        while len(steps) < _MAX_STEPS and (
            step := self._forward(eqn := self._near.producer(array))
        ):
            steps.append(step)
            array = eqn.invars[0]
            if strides := _applied(steps, array.aval.shape):
                yield array, strides

    def destinations(self, array: Var, strides: Strides) -> Iterator[tuple[Var, Strides]]:
        """Each array to which that one alone is moved, given its own strides."""
        while step := self._forward(eqn := self._near.sole_user(array)):
            is_move = eqn.invars[0] is array and eqn.outvars[0].aval.size == array.aval.size
            if not is_move or not (moved := step(strides)):
                return
            array, strides = eqn.outvars[0], moved
            yield array, strides

    def totals(self, array: Var) -> Iterator[tuple[Var, Strides]]:
        """Each array into which that one alone is summed, with the strides of that one in it."""
        steps: list[Step] = []
        while len(steps) < _MAX_STEPS and (found := self._backward(array)):
            step, array = found
            steps.append(step)
            if strides := _applied(steps, array.aval.shape):
                yield array, strides

    def _forward(self, eqn: Any) -> Step | None:
        if not can_follow(eqn):
            return None
        name, params = eqn.primitive.name, eqn.params
        if not eqn.invars or not equations.variables(eqn.invars[:1]):
            return None
        old, new = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
        if name == "transpose":
            return lambda strides: strides.transposed(params["permutation"])
        if name == "reshape" and params["dimensions"]:
            return lambda strides: strides.transposed(params["dimensions"]).reshaped(new)
        if equations.only_moves(eqn):
            return lambda strides: strides.reshaped(new)
        if equations.spreads(eqn):
            return _repeat(equations.aligned_operand(eqn), new)
        if name == "stack" and all(each is eqn.invars[0] for each in eqn.invars):
            return _repeat((*old[: params["axis"]], 1, *old[params["axis"] :]), new)
        is_tiled = name == "tile" or (name == "concatenate" and len(set(map(id, eqn.invars))) == 1)
        if is_tiled and all(a in (1, b) for a, b in zip(old, new, strict=True)):
            return _repeat(old, new)
        return _repeat(old, new) if name == "gather" and self._repeats(eqn, old, new) else None

    def _backward(self, array: Var) -> tuple[Step, Var] | None:
        """The step that leads from its user's result back to it, and that result."""
        eqn = self._near.sole_user(array)
        if not can_follow(eqn):
            return None
        if len(eqn.outvars) != 1:
            return None
        name, params, (result,) = eqn.primitive.name, eqn.params, eqn.outvars
        old, new = array.aval.shape, result.aval.shape
        if name == "transpose" or (name == "reshape" and params["dimensions"]):
            order = tuple(params.get("permutation") or params["dimensions"])
            return functools.partial(_untransposed, permuted(old, order), order), result
        if equations.only_moves(eqn):
            return lambda strides: strides.reshaped(old), result
        if name == "reduce_sum":
            kept = tuple(1 if axis in params["axes"] else size for axis, size in enumerate(old))
            return (step, result) if (step := _repeat(kept, old)) else None
        is_sum = name == "scatter-add" and array is eqn.invars[2]
        if is_sum and equations.constant(eqn.invars[0], self._near.producers) == 0:
            step = _repeat(new, old) if self._repeats(eqn, new, old) else None
            return (step, result) if step else None
        return None

    def _repeats(self, eqn: Any, small: Shape, large: Shape) -> bool:
        """Whether a gather or a scatter takes each place along one axis equally often, in order."""
        window, (*collapsed,), (*mapped,), *batched = eqn.params["dimension_numbers"]
        if len(mapped) != 1 or collapsed != mapped or any(batched) or len(small) != len(large):
            return False
        (axis,) = mapped
        others = tuple(each for each in range(len(large)) if each != axis)
        if tuple(window) != others or permuted(small, others) != permuted(large, others):
            return False
        if not 0 < small[axis] < large[axis] or large[axis] % small[axis]:
            return False
        indices = self._indices.get(eqn.invars[1]) if equations.variables(eqn.invars[1:2]) else None
        expected = np.arange(small[axis]).repeat(large[axis] // small[axis])
        return indices is not None and np.array_equal(indices.ravel(), expected)

    @functools.cached_property
    def _indices(self) -> dict[Var, np.ndarray]:
        """Those lists that follow from constants. XLA computes them, so that they round its way."""
        eqns, same = self._body.eqns, steady.values(self._body.eqns, self.lists)
        lists = (e.invars[1] for e in eqns if e.primitive in (lax.gather_p, lax.scatter_add_p))
        wanted = [v for v in dict.fromkeys(equations.variables(lists)) if v in same]
        wanted = [each for each in wanted if each.aval.shape[1:] == (1,)]
        part = Body(
            list(self.lists), equations.live([e for e in eqns if not e.effects], wanted), wanted
        )
        if not wanted or not constants.may_compute(part):
            return {}
        return dict(zip(wanted, constants.computed(part, self.lists), strict=True))


def _is_a_list(aval: Any) -> bool:
    """Whether a constant may hold indices along one axis."""
    return getattr(aval.dtype, "kind", "") in ("b", "i", "u") and aval.shape[1:] in ((), (1,))


def _applied(steps: Sequence[Step], shape: Shape) -> Strides | None:
    strides = Strides.of(shape) if all(shape) else None
    for step in reversed(steps):
        strides = strides and step(strides)
    return strides


def _repeat(small: Shape, large: Shape) -> Step | None:
    """To the `small` shape, and from there by repeating each element."""
    if not all(large):
        return None
    counts = [a // b for a, b in zip(large, small, strict=True)]
    return lambda strides: (aligned := strides.reshaped(small)) and aligned.repeated(counts)


def _untransposed(shape: Shape, order: tuple[int, ...], strides: Strides) -> Strides | None:
    return (moved := strides.reshaped(shape)) and moved.transposed(inverse(order))
