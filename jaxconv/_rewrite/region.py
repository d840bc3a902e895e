"""The arithmetic of one wave, from the arrays that it reads to those that it writes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxconv._compat import Literal, Var
from jaxconv._core.problem import Shape
from jaxconv._rewrite import arithmetic, equations
from jaxconv._rewrite.arithmetic import Builder, Value
from jaxconv._rewrite.equations import Atom
from jaxconv._rewrite.flow import Flow, Wave, only_moves, spreads, summed_role
from jaxconv._rewrite.view import Role, View

_FLOAT32 = np.dtype(np.float32)


class UnfusibleError(Exception):
    """The wave stays as it is."""


class Source(NamedTuple):
    """An array that the program reads."""

    array: Var
    aligned: Shape  # its shape as it broadcasts to the view
    view: View

    @property
    def own_view(self) -> View:
        return self.view.only(self.view.varying(self.aligned))


class End(NamedTuple):
    """A result of the program."""

    op: str
    value: Value
    dtype: np.dtype


class Region:
    def __init__(self, flow: Flow, stored: set[Var], wave: Wave, members: Sequence[Any]) -> None:
        """`members` are the equations of the wave's sums and stored values."""
        self.flow, self._stored, self.wave = flow, stored, wave
        self.build = Builder()
        self.sources: dict[Source, int] = {}
        self._values: dict[tuple[Var, View], Value] = {}
        self.ends: dict[Var, End] = {}
        for eqn in members:
            if end := self._end_of(eqn):
                self.ends[eqn.outvars[0]] = end

    def _end_of(self, eqn: Any) -> End | None:
        flow, build = self.flow, self.build
        if flow.is_sum(eqn):
            view = flow.views[eqn.invars[0]]
            by_pixel = summed_role(view, eqn.params["axes"]) is Role.channel
            value = self._value(eqn.invars[0], view)
            if eqn.primitive.name == "reduce_max":
                return End("max_pixels", value, _FLOAT32)
            return End("sum_channels" if by_pixel else "sum_pixels", value, _FLOAT32)
        (result,) = eqn.outvars
        value, dtype = self._value(result, flow.views[result]), result.aval.dtype
        if (source := build.code[value]).op in ("load", "constant"):
            return None  # XLA moves or widens it on the way to its use
        if source.op == f"to_{dtype}":  # a store rounds too
            value = source.operands[0]
        return End("store", build.uncut.get((value, dtype), value), dtype)

    def _value(self, atom: Atom, view: View) -> Value:
        if (number := equations.constant(atom, self.flow.producers)) is not None:
            return self.build.constant(number)
        if isinstance(atom, Literal):
            raise UnfusibleError
        if atom.aval.shape != view.shape:
            return self._load(atom, atom.aval.shape or (1,) * len(view.shape), view)
        if (atom, view) not in self._values:
            self._values[atom, view] = self._computed(atom, view)
        return self._values[atom, view]

    def _computed(self, value: Var, view: View) -> Value:
        flow, eqn = self.flow, self.flow.producers.get(value)
        is_others = value in self._stored and flow.waves.get(value) != self.wave
        if eqn is not None and spreads(eqn):
            sizes = dict(
                zip(eqn.params["broadcast_dimensions"], eqn.invars[0].aval.shape, strict=True)
            )
            return self._load(
                eqn.invars[0], tuple(sizes.get(i, 1) for i in range(len(view.shape))), view
            )
        if eqn is None or is_others or not flow.computes(eqn):
            return self._load(value, view.shape, view)
        if not only_moves(eqn):
            return arithmetic.translated(
                self.build, eqn, [self._value(v, view) for v in eqn.invars]
            )
        before = view.before(eqn)
        return self._value(eqn.invars[0], before) if before else self._load(value, view.shape, view)

    def _load(self, atom: Var, aligned: Shape, view: View) -> Value:
        source = Source(atom, aligned, view.plain())
        return self.build("load", immediate=self.sources.setdefault(source, len(self.sources)))
