"""Reroutes lax's own primitive, in the programs that are lowered while a switch is on."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxconv import _compat
from jaxconv._compat import mlir
from jaxconv._reroute import convolution

# It is a part of the key of every cache of JAX's, so no program is reused across a change.
_rerouting = jax.make_user_context(False)


def rerouting() -> Any:
    """A context, for this thread."""
    _register()
    return _rerouting(True)


def _lower(stock: Callable[..., Any], ctx: Any, *operands: Any, **params: Any) -> Any:
    if not _rerouting.value or convolution.refusal(ctx.avals_in[0], ctx.avals_out[0]):
        return stock(ctx, *operands, **params)
    with _rerouting(False):  # for what our own route leaves to XLA
        return mlir.lower_fun(convolution.convolve, False)(ctx, *operands, **params)


@functools.cache
def _register() -> None:
    """Importing jaxconv changes nothing in JAX, so this waits for the first use."""
    primitive = lax.conv_general_dilated_p
    for platform in ("cpu", "cuda"):
        rule = functools.partial(_lower, _compat.lowering_rule(primitive, platform))
        mlir.register_lowering(primitive, rule, platform=platform, cacheable=False)
