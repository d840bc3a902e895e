"""Finds the values that both XLA and a kernel of ours compute, where that can show.

Our kernels all give one value the same bits, but XLA has its own functions and joins other products
to additions. If the two copies meet again, as in `z - z.max()`, what should be zero is not.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxconv._compat import Var
from jaxconv._core.primitives import PRIMITIVES
from jaxconv._rewrite import equations
from jaxconv._rewrite.equations import Atom, Body
from jaxconv._rewrite.fused import as_written, call_of, written_for
from jaxconv._rewrite.groups import arithmetic

# These round too much for any result of theirs to be compared with an operand to the last bit.
_CONTRACTIONS = {
    "conv_general_dilated",
    "dot_general",
    *(each.name for each in PRIMITIVES.values()),
}
_COPIES = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "pad", "rev", "slice", "neg"}
_COPIES |= equations.IDENTITIES


class _Trace(NamedTuple):
    """The copies that a value depends on, with a bit for each value that is computed twice."""

    ours: int
    xlas: int


def meeting(body: Body) -> tuple[set[Var], set[Var]]:
    """The last of the values whose two copies meet, and then all of them."""
    by_xla = equations.producers_in(each for each in body.eqns if not call_of(each))
    calls = filter(None, map(call_of, body.eqns))
    shared = by_xla.keys() & {value for call in calls for value in _computed(call.original.eqns)}
    if not (unequal := _unequal([each for v, each in by_xla.items() if v in shared], by_xla)):
        return set(), set()
    bits = {value: 1 << place for place, value in enumerate(unequal)}
    met = 0
    for trace in _traces(body, bits):
        met |= trace.ours & trace.xlas
    found = {value for value, bit in bits.items() if met & bit}
    users = equations.users_in(as_written(body.eqns))
    last = {v for v in found if any(not shared.issuperset(each.outvars) for each in users[v])}
    return last, found


def _computed(eqns: Sequence[Any]) -> Iterator[Var]:
    """A product that is only summed is left out. XLA's own sum would round it as ours does."""
    users = equations.users_in(eqns)
    for value, eqn in equations.producers_in(eqns).items():
        is_product = eqn.primitive.name in ("mul", "square") and value.aval.dtype == np.float32
        if not is_product or unsummed_uses(value, users):
            yield value


def unsummed_uses(value: Var, users: Mapping[Var, Sequence[Any]]) -> int:
    """How often it is read, other than by a sum of it or of its negation."""

    def only_sums(user: Any) -> bool:
        later = users[user.outvars[0]] if user.primitive.name == "neg" else [user]
        return all(
            each.primitive.name == "reduce_sum" and not equations.only_moves(each) for each in later
        )

    return sum(not only_sums(each) for each in users[value])


def _unequal(shared: Sequence[Any], by_xla: Mapping[Var, Any]) -> list[Var]:
    """The results of those equations that may not have the same bits on both sides."""
    found: dict[Var, None] = {}
    for eqn in shared:
        inputs = equations.variables(eqn.invars)
        if any(each in found for each in inputs) or not _is_exact(eqn, by_xla):
            found[eqn.outvars[0]] = None
    return list(found)


def _is_exact(eqn: Any, by_xla: Mapping[Var, Any]) -> bool:
    """A sum is, unless XLA can join it to the arithmetic that gives an operand."""
    if eqn.primitive.name in ("add", "add_any", "sub"):
        is_wide = eqn.outvars[0].aval.dtype == np.float32
        return is_wide and all(_is_from_memory(each, by_xla) for each in eqn.invars)
    is_copy = eqn.primitive.name in _COPIES or equations.only_moves(eqn)
    return is_copy or arithmetic.is_exact(eqn)


def _is_from_memory(atom: Atom, by_xla: Mapping[Var, Any]) -> bool:
    while (eqn := equations.producer(atom, by_xla)) is not None:
        is_cast = eqn.primitive.name == "convert_element_type" and arithmetic.is_exact(eqn)
        if eqn.primitive.name not in _COPIES and not is_cast:
            return False
        atom = eqn.invars[0]
    return True


def _traces(body: Body, bits: Mapping[Var, int]) -> Iterator[_Trace]:
    """One for each equation that runs, on either side, and one for the results together."""
    traces: dict[Var, _Trace] = {}
    for eqn in body.eqns:
        call, own = call_of(eqn), traces
        if call:
            pairs = zip(call.original.inputs, eqn.invars, strict=True)
            own = {a: _joined([b], traces) for a, b in pairs if equations.variables([a])}
        for each in written_for(eqn):
            if each.primitive.name not in _CONTRACTIONS:
                yield _joined(each.invars, own)
            ours, xlas = _joined(_handed_on(each), own)
            for value in each.outvars:
                bit = bits.get(value, 0)
                own[value] = _Trace(ours | bit, xlas) if call else _Trace(ours, xlas | bit)
        traces.update({each: own[each] for each in eqn.outvars})
    yield _joined(body.outputs, traces)


def _handed_on(eqn: Any) -> Sequence[Atom]:
    """The operands whose last bits are in its result. One that only chooses has none there."""
    if eqn.primitive.name in _CONTRACTIONS:
        return ()
    parts = {"select_n": slice(1, None), "select_and_scatter_add": slice(1)}
    return list(eqn.invars[parts.get(eqn.primitive.name, slice(None))])


def _joined(atoms: Sequence[Atom], traces: Mapping[Var, _Trace]) -> _Trace:
    ours = xlas = 0
    for trace in filter(None, map(traces.get, equations.variables(atoms))):
        ours, xlas = ours | trace.ours, xlas | trace.xlas
    return _Trace(ours, xlas)
