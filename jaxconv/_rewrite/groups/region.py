"""The arithmetic of one fusion group, from the arrays that it reads to those that it writes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxconv._compat import Var
from jaxconv._core.problem import Shape
from jaxconv._core.view import Role, View
from jaxconv._rewrite import equations, log
from jaxconv._rewrite.equations import Atom, only_moves
from jaxconv._rewrite.groups import arithmetic, copies
from jaxconv._rewrite.groups.arithmetic import Builder, Value
from jaxconv._rewrite.groups.flow import Flow, Group, summed_role

_FLOAT32 = np.dtype(np.float32)


class Source(NamedTuple):
    """An array that the program reads."""

    array: Atom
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
    def __init__(self, flow: Flow, stored: set[Var], group: Group, members: Sequence[Any]) -> None:
        """`members` are the equations of the group's sums and stored values."""
        self.flow, self._stored, self.group = flow, stored, group
        self.build = Builder()
        self.sources: list[Source] = []
        self._numbers: dict[Any, int] = {}  # of the sources
        self._values: dict[tuple[int, View], Value] = {}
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
                return End("max_pixels", value, flow.partial_type(eqn))
            return End("sum_channels" if by_pixel else "sum_pixels", value, flow.partial_type(eqn))
        (result,) = eqn.outvars
        value, dtype = self._value(result, flow.views[result]), result.aval.dtype
        if (source := build.code[value]).op in ("load", "constant"):
            return None  # XLA moves or widens it on the way to its use
        if source.op == f"to_{dtype}":  # a store rounds too
            value = source.operands[0]
        return End("store", build.uncut.get((value, dtype), value), dtype)

    def _value(self, atom: Atom, view: View) -> Value:
        """The operands are visited depth first, with a stack of our own."""
        waiting = [(atom, view)]
        while waiting:
            key = _key(*waiting[-1])
            needs = [] if key in self._values else self._operands(*waiting[-1])
            if missing := [each for each in needs if _key(*each) not in self._values]:
                waiting.append(missing[0])
            elif key not in self._values:
                operands = [self._values[_key(*each)] for each in needs]
                self._values[key] = self._made(*waiting.pop(), operands)
            else:
                waiting.pop()
        return self._values[_key(atom, view)]

    def _operands(self, atom: Atom, view: View) -> list[tuple[Atom, View]]:
        """Those from which the program computes it. It has none if it is loaded, or a constant."""
        flow, eqn = self.flow, equations.producer(atom, self.flow.producers)
        if eqn is None or atom.aval.shape != view.shape or not flow.computes(eqn):
            return []
        is_others = atom in self._stored and flow.groups.get(atom) != self.group
        if is_others or equations.constant(atom, flow.producers) is not None:
            return []
        before = equations.view_before(eqn, view) if only_moves(eqn) else view
        return [(each, before) for each in eqn.invars] if before else []

    def _made(self, atom: Atom, view: View, operands: Sequence[Value]) -> Value:
        eqn = equations.producer(atom, self.flow.producers)
        if operands:
            return operands[0] if only_moves(eqn) else self._computed(eqn, operands)
        if (number := equations.constant(atom, self.flow.producers)) is not None:
            return self.build.constant(number)
        aligned = atom.aval.shape or (1,) * len(view.shape)
        return self._load(*equations.unspread(atom, aligned, self.flow.producers), view)

    def _computed(self, eqn: Any, operands: Sequence[Value]) -> Value:
        if eqn.primitive.name in ("add", "add_any") and eqn.outvars[0].aval.dtype == _FLOAT32:
            for place, term in enumerate(eqn.invars):
                if self._is_private_product(term):
                    log.note(log.Rule.multiply_add)
                    return arithmetic.joined_sum(self.build, operands, place)
        return arithmetic.translated(self.build, eqn, operands)

    def _is_private_product(self, atom: Atom) -> bool:
        """This goes by the whole program, so that every group which needs the sum has its bits."""
        eqn = equations.producer(atom, self.flow.producers)
        if eqn is None or eqn.primitive.name not in ("mul", "square", "integer_pow"):
            return False
        return copies.unsummed_uses(atom, self.flow.users) == 1 and atom not in self._stored

    def _load(self, atom: Atom, aligned: Shape, view: View) -> Value:
        number = self._numbers.setdefault((id(atom), aligned, view.plain()), len(self.sources))
        if number == len(self.sources):
            self.sources.append(Source(atom, aligned, view.plain()))
        return self.build("load", immediate=number)


def _key(atom: Atom, view: View) -> tuple[int, View]:
    """A literal cannot be hashed."""
    return id(atom), view
