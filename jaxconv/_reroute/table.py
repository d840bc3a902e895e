"""The primitives of lax that we reroute."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import Array, lax

from jaxconv._compat import Primitive
from jaxconv._reroute import convolution, pooling


class Replacement(NamedTuple):
    name: str
    function: Callable[..., Array]  # takes the primitive's operands and parameters, and `algorithm`
    # From the abstract operands, the abstract result and the parameters: why it stays in lax.
    refusal: Callable[[Sequence[Any], Any, dict[str, Any]], str | None]
    platforms: tuple[str, ...] = ("cpu",)


REPLACEMENTS: dict[Primitive, Replacement] = {
    lax.conv_general_dilated_p: Replacement(
        "conv", convolution.convolve, convolution.refusal, ("cpu", "cuda")
    ),
    lax.reduce_window_max_p: Replacement("max_pool", pooling.max_pool, pooling.refusal),
    lax.reduce_window_sum_p: Replacement("sum_pool", pooling.sum_pool, pooling.refusal),
    lax.select_and_scatter_add_p: Replacement(
        "max_pool_gradient", pooling.max_pool_gradient, pooling.refusal
    ),
}


def refusal(eqn: Any) -> str | None:
    operands = [each.aval for each in eqn.invars]
    return REPLACEMENTS[eqn.primitive].refusal(operands, eqn.outvars[0].aval, eqn.params)
