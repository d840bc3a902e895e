"""The primitives of lax that we reroute."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import Array, lax

from jaxconv._compat import Primitive
from jaxconv._rewrite import choice, equations, known
from jaxconv._rewrite.heads import convolution, pooling
from jaxconv._rewrite.setting import Setting


class Replacement(NamedTuple):
    name: str
    function: Callable[..., Array]  # takes the primitive's operands and parameters, and `algorithm`
    # From the abstract operands, the abstract result and the parameters: why we cannot run it.
    refusal: Callable[[Sequence[Any], Any, dict[str, Any]], str | None]
    platforms: tuple[str, ...] = ("cpu",)


REPLACEMENTS: dict[Primitive, Replacement] = {
    lax.conv_general_dilated_p: Replacement(
        "conv", convolution.convolve, convolution.refusal, ("cpu", "cuda")
    ),
    lax.reduce_window_max_p: Replacement("max_pool", pooling.max_pool, pooling.refusal),
    lax.reduce_window_sum_p: Replacement(
        "sum_pool", pooling.sum_pool, functools.partial(pooling.refusal, is_sum=True)
    ),
    lax.select_and_scatter_add_p: Replacement(
        "max_pool_gradient", pooling.max_pool_gradient, pooling.refusal, ("cpu", "cuda")
    ),
}


def reason_to_stay(eqn: Any, setting: Setting) -> str | None:
    """Why an equation of one of those stays in lax."""
    replacement, algorithm = REPLACEMENTS[eqn.primitive], setting.algorithm_of(eqn)
    if algorithm is None:
        return "nothing reroutes it; use jaxconv.enable or jaxconv.accelerate"
    is_generated = eqn.primitive is lax.select_and_scatter_add_p and not setting.is_for_cpu
    if is_generated and not (setting.fuses and equations.has_known_shapes(eqn)):
        return "off the CPU it needs a generated kernel, which this program cannot hold"
    platforms = {"cuda"} if setting.is_for_cuda else set(setting.platforms)
    if others := platforms - set(replacement.platforms):
        return f"jaxconv has no kernel for it on {', '.join(sorted(others))}"
    if doubt := known.doubt(eqn):
        return doubt
    atoms = (*eqn.invars, *eqn.outvars)
    *operands, result = equations.plain_types(atoms) if setting.fuses else (a.aval for a in atoms)
    if refusal := replacement.refusal(operands, result, eqn.params):
        return refusal
    may_stay = setting.is_for_cpu and algorithm != "native"  # a GPU measures instead
    return choice.why_xla_is_faster(eqn, setting) if may_stay else None
