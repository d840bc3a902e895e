"""lax cannot differentiate a strided convolution of a symbolic size. Under `accelerate`, we do."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax

from jaxconv._compat import ad
from jaxconv._core import derived_rules, marks
from jaxconv._core.problem import is_known
from jaxconv._rewrite.heads import convolution


def install() -> None:
    stock = ad.primitive_jvps[lax.conv_general_dilated_p]
    ad.primitive_jvps[lax.conv_general_dilated_p] = functools.partial(_jvp, stock)


def _jvp(stock: Callable[..., Any], primals: Sequence[Array], tangents: Any, **params: Any) -> Any:
    operands = list(map(jax.typeof, primals))
    if is_known(operands[0].shape) or not (algorithm := marks.current()):
        return stock(primals, tangents, **params)
    result, _ = lax.conv_general_dilated_p.abstract_eval(*operands, **params)
    if convolution.refusal(operands, result, params):
        return stock(primals, tangents, **params)
    ours = functools.partial(convolution.convolve, algorithm=algorithm, **params)
    return derived_rules.jvp(ours, primals, derived_rules.without_zeros(tangents))
