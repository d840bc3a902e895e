"""Rewrites a jaxpr, and those inside it.

Where nothing is fused, each of lax's primitives is only swapped for a stand-in of the same type.
That needs to know nothing of the primitives that hold jaxprs, and traces nothing again.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from jaxconv import _compat
from jaxconv._compat import ClosedJaxpr, Jaxpr, Primitive, batching
from jaxconv._core import derived_rules
from jaxconv._reroute.fusion import graph, interpreter
from jaxconv._reroute.table import REPLACEMENTS

# These only call their jaxprs, in the context in which they themselves were traced.
_FUSED_INSIDE = frozenset({"jit", "closed_call", "checkpoint", "remat2", "scan", "while", "cond"})


def run(jaxpr: Any, *operands: Any) -> list[Any]:
    """Evaluates a closed jaxpr that has been rewritten."""
    if interpreter.can_fuse(jaxpr):
        return interpreter.run(jaxpr, operands, _rerouted_equation)
    return list(_compat.jaxpr_as_fun(_rerouted(jaxpr, fuses=True))(*operands))


# JAX's caches go by a jaxpr's identity, so each is rewritten once. None stands for no change.
_rewritten: dict[bool, weakref.WeakKeyDictionary[Any, Any]] = {
    fuses: weakref.WeakKeyDictionary() for fuses in (False, True)
}


def _rerouted(value: Any, fuses: bool) -> Any:
    """Takes any parameter of an equation, and returns the same object if nothing changes."""
    if isinstance(value, tuple | list):
        items = [_rerouted(item, fuses) for item in value]
        return getattr(value, "_make", type(value))(items) if _any_new(items, value) else value
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value
    known = _rewritten[fuses]
    if value not in known:
        known[value] = (fuses and _fused(value)) or _swapped(value, fuses)
    return known[value] or value


def _fused(jaxpr: Any) -> Any:
    if jaxpr.effects or not interpreter.can_fuse(jaxpr):
        return None
    return _compat.traced_like(jaxpr, run)


def _swapped(jaxpr: Any, fuses: bool) -> Any:
    eqns = [_rerouted_equation(each, fuses) for each in jaxpr.eqns]
    return _compat.with_equations(jaxpr, eqns) if _any_new(eqns, jaxpr.eqns) else None


def _rerouted_equation(eqn: Any, fuses: bool = True) -> Any:
    if replacement := REPLACEMENTS.get(eqn.primitive):
        operands = [each.aval for each in eqn.invars]
        refused = replacement.refusal(operands, eqn.outvars[0].aval, eqn.params)
        return eqn if refused else eqn.replace(primitive=_STAND_INS[eqn.primitive])
    fuses = fuses and eqn.primitive.name in _FUSED_INSIDE and not graph.is_derivative(eqn)
    params = {name: _rerouted(value, fuses) for name, value in eqn.params.items()}
    changed = _any_new(list(params.values()), list(eqn.params.values()))
    return eqn.replace(params=params) if changed else eqn


def _any_new(new: Sequence[Any], old: Sequence[Any]) -> bool:
    return any(a is not b for a, b in zip(new, old, strict=True))


def _stand_in(stock: Primitive) -> Primitive:
    name, function, *_ = REPLACEMENTS[stock]

    def batch(operands: Sequence[Array], dims: Sequence[int | None], **params: Any) -> Any:
        return jax.vmap(functools.partial(function, **params), tuple(dims))(*operands), 0

    primitive = Primitive(f"jaxconv_rerouted_{name}")
    primitive.def_effectful_abstract_eval(stock.abstract_eval)
    derived_rules.define(primitive, function)
    batching.primitive_batchers[primitive] = batch
    return primitive


_STAND_INS = {stock: _stand_in(stock) for stock in REPLACEMENTS}
