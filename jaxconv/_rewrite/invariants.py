"""The rules of a program that is being rewritten. In strict mode they are checked at each stage."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from jax import lax

from jaxconv import _compat
from jaxconv._rewrite import equations, known
from jaxconv._rewrite.constants import CONSTANT
from jaxconv._rewrite.equations import Atom, Body
from jaxconv._rewrite.fused import call_of, written_for


class BrokenInvariantError(AssertionError):
    pass


class Invariants:
    """They compare a program with the one that the user wrote, whose calls have been opened."""

    def __init__(self, written: Body) -> None:
        self._eqns = list(
            _with_nested(written.eqns)
        )  # They are kept so that their ids stay theirs.
        self._written = set(map(_as_written, self._eqns))
        self._effects = [id(each.params) for each in written.eqns if each.effects]
        self._types = _types(written.outputs)

    def check(self, stage: str, body: Body, is_emitted: bool = False) -> None:
        """Once kernels are emitted, the transposes around them are equations of our own."""
        try:
            _check_order(body)
            _require(_types(body.outputs) == self._types, "the results have other types")
            if not is_emitted:
                self._check_equations(body)
        except BrokenInvariantError as error:
            raise BrokenInvariantError(f"after {stage}, {error}:\n{body}") from None

    def _check_equations(self, body: Body) -> None:
        effects = [id(each.params) for each in body.eqns if each.effects]
        _require(effects == self._effects, "the effects differ")
        convolved: collections.Counter[Any] = collections.Counter()
        for eqn in body.eqns:
            for each in written_for(eqn):
                # A loop gains operands when work leaves it, and has its own check.
                is_exempt = each.primitive is CONSTANT or equations.loop_body(each)
                is_same = _as_written(each) in self._written
                _require(bool(is_exempt) or is_same, f"a {each.primitive} was edited")
                if each.primitive is lax.conv_general_dilated_p:
                    convolved.update(each.outvars)
            if call := call_of(eqn):
                inputs, taken, outputs = call.original
                _check_order(Body(inputs, taken, outputs))
                _require(_types(eqn.invars) == _types(inputs), "a call has other operands")
                _require(eqn.outvars == list(outputs), "a call has other results")
                doubts = (known.doubt(each, "dimensions") for each in taken)  # as of a reshape
                _require(not any(doubts), "a call took an unknown equation")
        _require(set(convolved.values()) <= {1}, "a convolution runs twice")


def _with_nested(eqns: Sequence[Any]) -> Iterator[Any]:
    for eqn in eqns:
        yield eqn
        for inner in _compat.jaxprs_in_params(eqn.params):
            yield from _with_nested(inner.eqns)


def _check_order(body: Body) -> None:
    defined = set(equations.variables(body.inputs))
    for eqn in body.eqns:
        is_ready = defined.issuperset(equations.variables(eqn.invars))
        _require(is_ready, f"a {eqn.primitive} reads what is not defined")
        _require(defined.isdisjoint(eqn.outvars), f"a {eqn.primitive} defines a value again")
        defined.update(eqn.outvars)
    _require(defined.issuperset(equations.variables(body.outputs)), "a result is not defined")


def _as_written(eqn: Any) -> tuple[Any, ...]:
    """Only the names of an equation's operands may change, so it keeps its very parameters."""
    return eqn.primitive, id(eqn.params), _types(eqn.invars), _types(eqn.outvars)


def _types(atoms: Sequence[Atom]) -> tuple[Any, ...]:
    return tuple((getattr(a.aval, "shape", ()), getattr(a.aval, "dtype", None)) for a in atoms)


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise BrokenInvariantError(otherwise)
