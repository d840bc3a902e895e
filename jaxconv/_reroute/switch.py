"""Reroutes lax's own primitives, in the programs that are lowered while a switch is on."""

import functools
from collections.abc import Callable
from typing import Any

from jaxconv import _compat
from jaxconv._api import arguments
from jaxconv._api.arguments import RerouteAlgorithm
from jaxconv._compat import mlir
from jaxconv._lowering import xla
from jaxconv._reroute.table import REPLACEMENTS, Replacement
from jaxconv._runtime import memory


def enable(*, keep_memory: bool = True, algorithm: RerouteAlgorithm = "auto") -> None:
    """Reroutes every lax convolution and pooling of this process, with no other change to it.

    It calls `keep_memory` unless told not to. It acts
    when a program is compiled, after differentiation, and so fuses nothing: `accelerate` does.
    `algorithm` is as in `accelerate`.

    Examples:
        >>> enable(keep_memory=False)
        >>> jnp.convolve(jnp.ones(3), jnp.ones(2)).tolist()
        [1.0, 2.0, 2.0, 1.0]
        >>> disable()
    """
    checked = arguments.reroute_algorithm(algorithm)
    if arguments.flag("keep_memory", keep_memory):
        memory.keep_memory()
    _register()
    xla.rerouting.set_global(checked)


def disable() -> None:
    """Undoes the rerouting of `enable`. Memory that is kept stays so."""
    xla.rerouting.set_global(None)


def rerouting(algorithm: str) -> Any:
    """The same as a context, for this thread."""
    _register()
    return xla.rerouting(algorithm)


def _lower(
    replacement: Replacement, stock: Callable[..., Any], ctx: Any, *operands: Any, **params: Any
) -> Any:
    algorithm = xla.rerouting.value
    # An export would be refused for our custom calls, which its author knows nothing of.
    is_off = algorithm is None or ctx.module_context.lowering_parameters.for_export
    if is_off or replacement.refusal(ctx.avals_in, ctx.avals_out[0], params):
        return stock(ctx, *operands, **params)
    rule = mlir.lower_fun(replacement.function, False)
    return rule(ctx, *operands, algorithm=algorithm, **params)


@functools.cache
def _register() -> None:
    """Importing jaxconv changes nothing in JAX, so this waits for the first use."""
    for primitive, replacement in REPLACEMENTS.items():
        for platform in replacement.platforms:
            rule = functools.partial(
                _lower, replacement, _compat.lowering_rule(primitive, platform)
            )
            mlir.register_lowering(primitive, rule, platform=platform, cacheable=False)
