"""Makes the pass that ends a computation give the moments of its result too."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxconv import _compat
from jaxconv._core import tallied
from jaxconv._core.primitives import PRIMITIVES
from jaxconv._core.problem import Pass

_FPROP = PRIMITIVES[Pass.fprop]


def with_moments(function: Callable[[], Array]) -> tuple[Array, Array | None]:
    """`function` gives a canonical image. Its moments are None unless they come from its pass."""
    traced = jax.make_jaxpr(function)()
    jaxpr = traced.jaxpr
    values = dict(zip(jaxpr.constvars, traced.consts, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, _compat.Literal) else values[atom]

    # Transposes may follow the pass, but they only undo each other or reorder the pixels.
    last = next(each for each in reversed(jaxpr.eqns) if each.primitive.name != "transpose")
    moments = None
    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        with _compat.scope_of(eqn, has_full_name=True)():
            if eqn is last and eqn.primitive is _FPROP and tallied.can_tally(eqn.params["task"]):
                *results, moments = tallied.bind(eqn.params["task"], *operands)
            else:
                results = _compat.bind(eqn, operands)
        values.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars[0]), moments
