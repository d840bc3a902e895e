"""The arithmetic of one fusion group, from the arrays that it reads to those that it writes."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxconv._compat import Var
from jaxconv._core.problem import Shape
from jaxconv._core.program import ROW_SUM
from jaxconv._core.view import Role, View
from jaxconv._rewrite import equations, known, log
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
    is_row: bool = False  # whether it stores one value for each pixel


class Pooled(NamedTuple):
    """The x of a pooling's gradient, where the program computes it from one other image."""

    value: Value
    stand_in: Var  # that image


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
        self.pooled: Pooled | None = None

    def value_of(self, image: Var) -> Value:
        return self._value(image, self.flow.views[image])

    def compute_pooled(self, x: Var, view: View) -> None:
        """If the program reads the one image that x follows from, nothing need store x."""
        trial = Region(self.flow, self._stored - {x}, self.group, ())
        trial._value(x, view)
        images = [each.array for each in trial.sources if each.array.aval.size == x.aval.size]
        is_read = len(images) == 1 and any(each.array is images[0] for each in self.sources)
        if is_read and images[0] is not x and images[0].aval == x.aval:
            log.note(log.Rule.pooled)
            self._stored = self._stored - {x}
            self.pooled = Pooled(self._value(x, view), images[0])

    def _end_of(self, eqn: Any) -> End | None:
        flow, build = self.flow, self.build
        if flow.is_sum(eqn):
            view = flow.views[eqn.invars[0]]
            by_pixel = summed_role(view, eqn.params["axes"]) is Role.channel
            value = self._value(eqn.invars[0], view)
            if eqn.primitive.name == "reduce_max":
                return End("max_pixels", value, flow.partial_type(eqn))
            return End("sum_channels" if by_pixel else "sum_pixels", value, flow.partial_type(eqn))
        if flow.spreads_a_row(eqn):
            return None
        (result,) = eqn.outvars
        value, dtype = self._value(result, flow.views[result]), result.aval.dtype
        if (source := build.code[value]).op in ("load", "constant"):
            return None  # XLA moves or widens it on the way to its use
        if source.op == f"to_{dtype}":  # a store rounds too
            value = source.operands[0]
        return End("store", build.uncut.get((value, dtype), value), dtype, result in flow.rows)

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
        if eqn is None or atom.aval.shape != view.shape:
            return []
        is_own = flow.groups.get(atom) == self.group
        if is_own and (flow.is_row_sum(eqn) or flow.spreads_a_row(eqn)):
            return [(eqn.invars[0], flow.views[eqn.invars[0]])]
        if not flow.computes(eqn) or (atom in flow.rows and not is_own):
            return []
        is_others = atom in self._stored and not is_own
        if is_others or equations.constant(atom, flow.producers) is not None:
            return []
        before = equations.view_before(eqn, view) if only_moves(eqn) else view
        return [(each, self._own_view(each, before)) for each in eqn.invars] if before else []

    def _own_view(self, atom: Atom, view: View) -> View:
        """A row value of this group is computed in its own shape, wherever it is used."""
        flow = self.flow
        is_row = (
            not flow.rows.isdisjoint(equations.variables([atom]))
            and flow.groups[atom] == self.group
        )
        return flow.views[atom] if is_row else view

    def _made(self, atom: Atom, view: View, operands: Sequence[Value]) -> Value:
        eqn = equations.producer(atom, self.flow.producers)
        if operands and self.flow.is_row_sum(eqn):
            return self.build.rounded(self.build(ROW_SUM, *operands), atom.aval.dtype)
        if operands:
            is_copy = only_moves(eqn) or self.flow.spreads_a_row(eqn)
            return operands[0] if is_copy else self._computed(eqn, operands)
        if (number := equations.constant(atom, self.flow.producers)) is not None:
            return self.build.constant(number)
        aligned = atom.aval.shape or (1,) * len(view.shape)
        atom, aligned = equations.unspread(atom, aligned, self.flow.producers)
        return self._load(self._unwidened(atom) or atom, aligned, view)

    def _unwidened(self, atom: Atom) -> Atom | None:
        """On CUDA, widening a vector of 16-bit parameters would take a launch of its own."""
        flow, shape = self.flow, atom.aval.shape
        if (
            flow.setting.is_for_cpu
            or atom.aval.dtype != _FLOAT32
            or max(shape, default=1) < atom.aval.size
        ):
            return None
        while eqn := equations.producer(atom, flow.producers):
            if not only_moves(eqn) and not known.is_a(eqn, lax.convert_element_type_p):
                return None
            if eqn.outvars[0].aval.dtype not in (_FLOAT32, eqn.invars[0].aval.dtype):
                return None
            (atom,) = eqn.invars
        return atom if arithmetic.type_name(atom.aval.dtype) in ("bfloat16", "float16") else None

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


def regions(flow: Flow, stored: set[Var]) -> list[tuple[Region, Any]]:
    """One for each group that stores or sums anything, with the first equation that does."""
    groups: dict[Group, list[Any]] = collections.defaultdict(list)
    for eqn in flow.eqns:
        if (group := flow.group_of(eqn)) and (flow.is_sum(eqn) or eqn.outvars[0] in stored):
            groups[group].append(eqn)
    found = []
    for group, members in groups.items():
        with log.attempt("build a fusion group", "XLA runs it", members[0]):
            found.append((Region(flow, stored, group, members), members[0]))
    return found


def _key(atom: Atom, view: View) -> tuple[int, View]:
    """A literal cannot be hashed."""
    return id(atom), view
