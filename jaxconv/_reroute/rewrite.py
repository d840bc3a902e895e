"""Swaps lax's convolution primitive for one of ours, throughout a jaxpr.

The two have the same type, so this needs to know nothing of the primitives that hold jaxprs, and
traces nothing again.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax

from jaxconv._compat import ClosedJaxpr, Jaxpr, Primitive, ad, batching, mlir, with_equations
from jaxconv._reroute.convolution import convolve

# JAX's caches go by a jaxpr's identity, so each is rewritten once. None stands for no change.
_rewritten: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def rerouted(value: Any) -> Any:
    """Takes any parameter of an equation, and returns the same object if it has no convolution."""
    if type(value) in (tuple, list):
        items = [rerouted(item) for item in value]
        return type(value)(items) if _any_new(items, value) else value
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value
    if value not in _rewritten:
        eqns = [_rerouted_equation(each) for each in value.eqns]
        _rewritten[value] = with_equations(value, eqns) if _any_new(eqns, value.eqns) else None
    return _rewritten[value] or value


def _rerouted_equation(eqn: Any) -> Any:
    if eqn.primitive is lax.conv_general_dilated_p:
        return eqn.replace(primitive=_general_p)
    params = {name: rerouted(value) for name, value in eqn.params.items()}
    changed = _any_new(list(params.values()), list(eqn.params.values()))
    return eqn.replace(params=params) if changed else eqn


def _any_new(new: Sequence[Any], old: Sequence[Any]) -> bool:
    return any(a is not b for a, b in zip(new, old, strict=True))


def _transpose(index: int, cotangent: Array, *operands: Any, **params: Any) -> Array:
    def linear(unknown: Array) -> Array:
        lhs, rhs = (unknown if i == index else each for i, each in enumerate(operands))
        return convolve(lhs, rhs, **params)

    return jax.linear_transpose(linear, operands[index].aval)(cotangent)[0]


def _batch(operands: Sequence[Array], dims: Sequence[int | None], **params: Any) -> Any:
    return jax.vmap(functools.partial(convolve, **params), tuple(dims))(*operands), 0


_general_p = Primitive("jaxconv_conv_general_dilated")
_general_p.def_effectful_abstract_eval(lax.conv_general_dilated_p.abstract_eval)
_general_p.def_impl(convolve)
ad.defbilinear(_general_p, functools.partial(_transpose, 0), functools.partial(_transpose, 1))
batching.primitive_batchers[_general_p] = _batch
mlir.register_lowering(_general_p, mlir.lower_fun(convolve, multiple_results=False))
