"""The rules of a primitive that means the same as a function, derived from that function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from jaxconv._compat import Primitive, ad, evaluate_eagerly, mlir


def without_zeros(tangents: Sequence[Any]) -> list[Array | None]:
    return [None if type(each) is ad.Zero else each for each in tangents]


def _of_some(function: Callable[..., Any], operands: Sequence[Any], free: list[int]) -> Any:
    def partial(*values: Array) -> Any:
        given = dict(zip(free, values, strict=True))
        return function(*(given.get(index, each) for index, each in enumerate(operands)))

    return partial


def jvp(function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """As `jax.jvp`, but a tangent may be None."""
    free = [index for index, each in enumerate(tangents) if each is not None]
    at, along = ([each[index] for index in free] for each in (primals, tangents))
    return jax.jvp(_of_some(function, primals, free), at, along)


def transpose(function: Callable[..., Any], cotangents: Any, operands: Sequence[Any]) -> list[Any]:
    """As a primitive's rule, for a function that is linear in the undefined operands."""
    free = [index for index, each in enumerate(operands) if ad.is_undefined_primal(each)]
    linear = _of_some(function, operands, free)
    found = jax.linear_transpose(linear, *(operands[index].aval for index in free))(cotangents)
    return [found[free.index(i)] if i in free else None for i in range(len(operands))]


def define(primitive: Primitive, function: Callable[..., Any]) -> None:
    """Evaluation, differentiation, transposition and lowering. Any of them may be replaced."""

    def differentiate(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        return jvp(functools.partial(function, **params), primals, without_zeros(tangents))

    def pull_back(cotangents: Any, *operands: Any, **params: Any) -> list[Array | None]:
        if primitive.multiple_results:
            cotangents = list(map(ad.instantiate_zeros, cotangents))
        else:
            cotangents = ad.instantiate_zeros(cotangents)
        return transpose(functools.partial(function, **params), cotangents, operands)

    primitive.def_impl(functools.partial(evaluate_eagerly, primitive))
    ad.primitive_jvps[primitive] = differentiate
    ad.primitive_transposes[primitive] = pull_back
    mlir.register_lowering(primitive, mlir.lower_fun(function, primitive.multiple_results))
