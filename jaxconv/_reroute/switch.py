"""Reroutes lax's own primitives, in the programs that are lowered while a switch is on."""

import functools
from collections.abc import Callable
from typing import Any

from jaxconv import _compat
from jaxconv._compat import mlir
from jaxconv._lowering import xla
from jaxconv._reroute.table import REPLACEMENTS, Replacement


def rerouting() -> Any:
    """A context, for this thread."""
    _register()
    return xla.rerouting(True)


def _lower(
    replacement: Replacement, stock: Callable[..., Any], ctx: Any, *operands: Any, **params: Any
) -> Any:
    if not xla.rerouting.value or replacement.refusal(ctx.avals_in, ctx.avals_out[0], params):
        return stock(ctx, *operands, **params)
    return mlir.lower_fun(replacement.function, False)(ctx, *operands, **params)


@functools.cache
def _register() -> None:
    """Importing jaxconv changes nothing in JAX, so this waits for the first use."""
    for primitive, replacement in REPLACEMENTS.items():
        for platform in replacement.platforms:
            rule = functools.partial(
                _lower, replacement, _compat.lowering_rule(primitive, platform)
            )
            mlir.register_lowering(primitive, rule, platform=platform, cacheable=False)
