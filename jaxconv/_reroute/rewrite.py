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
from jaxconv._reroute import disguise
from jaxconv._reroute.fusion import graph, interpreter
from jaxconv._reroute.table import REPLACEMENTS, refusal

# These only call their jaxprs, in the context in which they themselves were traced.
_FUSED_INSIDE = frozenset({"jit", "closed_call", "checkpoint", "remat2", "scan", "while", "cond"})


class Rewriter:
    def __init__(self, algorithm: str) -> None:
        self._algorithm = algorithm
        # JAX's caches go by a jaxpr's identity, so each is rewritten once. None stands for itself.
        self._known: dict[bool, weakref.WeakKeyDictionary[Any, Any]] = {
            fuses: weakref.WeakKeyDictionary() for fuses in (False, True)
        }

    def run(self, closed: Any, *operands: Any) -> list[Any]:
        if interpreter.can_fuse(closed):
            return interpreter.run(closed, operands, self._algorithm, self._equation)
        return list(_compat.jaxpr_as_fun(self._parameter(closed, fuses=True))(*operands))

    def _parameter(self, value: Any, fuses: bool) -> Any:
        """Takes any parameter of an equation, and returns the same object if nothing changes."""
        if isinstance(value, tuple | list):
            items = [self._parameter(item, fuses) for item in value]
            return getattr(value, "_make", type(value))(items) if _any_new(items, value) else value
        if not isinstance(value, Jaxpr | ClosedJaxpr):
            return value
        known = self._known[fuses]
        if value not in known:
            known[value] = (fuses and self._fused(value)) or self._swapped(value, fuses)
        return known[value] or value

    def _fused(self, jaxpr: Any) -> Any:
        can_fuse = not jaxpr.effects and interpreter.can_fuse(jaxpr)
        return _compat.traced_like(jaxpr, self.run) if can_fuse else None

    def _swapped(self, jaxpr: Any, fuses: bool) -> Any:
        eqns = [self._equation(each, fuses) for each in jaxpr.eqns]
        return _compat.with_equations(jaxpr, eqns) if _any_new(eqns, jaxpr.eqns) else None

    def _equation(self, eqn: Any, fuses: bool = True) -> Any:
        if eqn.primitive in REPLACEMENTS:
            if refusal(eqn):
                return eqn
            params = eqn.params | {"algorithm": self._algorithm}
            return eqn.replace(primitive=STAND_INS[eqn.primitive], params=params)
        fuses = fuses and eqn.primitive.name in _FUSED_INSIDE and not graph.is_derivative(eqn)
        params = {name: self._parameter(value, fuses) for name, value in eqn.params.items()}
        changed = _any_new(list(params.values()), list(eqn.params.values()))
        return eqn.replace(params=params) if changed else eqn


rewriter = functools.cache(Rewriter)


def _any_new(new: Sequence[Any], old: Sequence[Any]) -> bool:
    return any(a is not b for a, b in zip(new, old, strict=True))


def _stand_in(stock: Primitive) -> Primitive:
    name, function, *_ = REPLACEMENTS[stock]

    def batch(operands: Sequence[Array], dims: Sequence[int | None], **params: Any) -> Any:
        return jax.vmap(functools.partial(function, **params), tuple(dims))(*operands), 0

    primitive = Primitive(f"jaxconv_rerouted_{name}")
    primitive.def_effectful_abstract_eval(
        lambda *avals, algorithm, **params: stock.abstract_eval(*avals, **params)
    )
    derived_rules.define(primitive, function)
    batching.primitive_batchers[primitive] = batch
    disguise.as_stock(primitive, stock)
    return primitive


STAND_INS = {stock: _stand_in(stock) for stock in REPLACEMENTS}
