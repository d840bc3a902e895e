"""Shows each call of ours to an auditor as the program runs, beside the user's own equations."""

from collections.abc import Callable
from typing import Any

import jax

from jaxconv import _compat
from jaxconv._compat import Primitive, Var, mlir
from jaxconv._core.primitives import PRIMITIVES
from jaxconv._lowering import labels, xla
from jaxconv._rewrite import equations
from jaxconv._rewrite.equations import Names
from jaxconv._rewrite.fused import Fused, Original

# It is traced with a call's name, its original, its operands and its results. JAX's caches hold it
# in their keys.
Auditor = Callable[[str, Original, Any, Any], None]
auditor = jax.make_user_context(None)

# It takes a call's operands and then its results, and hands the results on.
_AUDIT = Primitive("jaxconv_audit")
_AUDIT.multiple_results = True
_AUDIT.def_abstract_eval(lambda *avals, call: avals[len(call.original.inputs) :])


def audited(eqn: Any, names: Names) -> tuple[Any, Names]:
    """The equation that audits that call, whose results have those names; and their new names."""
    results = [Var(each.aval) for each in eqn.outvars]
    inputs = [*eqn.invars, *equations.renamed(eqn.outvars, names)]
    audit = eqn.replace(primitive=_AUDIT, invars=inputs, outvars=results)
    return audit, dict(zip(eqn.outvars, results, strict=True))


def _in_lax(eqn: Any) -> Any:
    """A pass that the user has called is its own original, so lax stands in for it."""
    if eqn.primitive not in PRIMITIVES.values():
        return eqn
    return eqn.replace(params={"task": eqn.params["task"].with_algorithm("xla")})


def _lower(ctx: Any, *operands: Any, call: Fused) -> Any:
    name, count = labels.layer(str(ctx.name_stack), ctx.traceback), len(call.original.inputs)
    original = call.original._replace(eqns=list(map(_in_lax, call.original.eqns)))

    def audit(*arrays: Any) -> Any:
        auditor.value(f"{name} ({call.description})", original, arrays[:count], arrays[count:])
        return arrays[count:]

    with xla.unrerouted(), _compat.keeping_types(ctx.avals_in):
        return mlir.lower_fun(audit, True)(ctx, *operands)


mlir.register_lowering(_AUDIT, _lower, cacheable=False)
