"""The primitives fprop, dgrad and wgrad, with their rules for every transformation.

Each is bilinear before its epilogue, and is transposed by the other two. So a derivative of any
order stays in our kernels.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxconv import _epilogue, _lowering, _sharding
from jaxconv._arguments import ACTIVATIONS
from jaxconv._problem import Epilogue, Pass, Problem, accumulator

PRIMITIVES = {pass_: Primitive(f"jaxconv_{pass_.name}") for pass_ in Pass}


def bind(pass_: Pass, problem: Problem, epilogue: Epilogue, *operands: Array) -> Array:
    return PRIMITIVES[pass_].bind(*operands, problem=problem, epilogue=epilogue)


def bind_and_save(
    pass_: Pass, problem: Problem, epilogue: Epilogue, *operands: Array
) -> tuple[Array, Array | None]:
    """The result, and what `through_activation` needs. ReLU stays fused: its result is enough."""
    if epilogue.activation in (None, "relu"):
        result = bind(pass_, problem, epilogue, *operands)
        return result, result if epilogue.activation else None
    linear = dataclasses.replace(epilogue, activation=None, dtype=accumulator(epilogue.dtype))
    z = bind(pass_, problem, linear, *operands)
    return ACTIVATIONS[epilogue.activation](z).astype(epilogue.dtype), z


def through_activation(activation: str | None, saved: Array | None, tangent: Array) -> Array:
    """Multiplies a tangent or a cotangent by the activation's derivative."""
    if activation is None or saved is None:
        return tangent
    if activation == "relu":
        return jnp.where(saved > 0, tangent, 0)
    return jax.jvp(ACTIVATIONS[activation], (saved,), (tangent.astype(saved.dtype),))[1]


def operand_cotangent(
    pass_: Pass, problem: Problem, alpha: float, index: int, cotangent: Array, other: Array
) -> Array:
    """The cotangent of operand `index`, from the result's cotangent and the other operand."""
    known = {pass_.result: cotangent.astype(other.dtype), pass_.operands[1 - index]: other}
    transposed = Pass.giving(pass_.operands[index])
    operands = (known[name] for name in transposed.operands)
    return bind(transposed, problem, Epilogue(other.dtype, alpha), *operands)


def bias_cotangent(problem: Problem, cotangent: Array) -> Array:
    axes = tuple(range(problem.replica_axes, cotangent.ndim - 1))
    return cotangent.sum(axes, dtype=accumulator(cotangent.dtype))


def _abstract_eval(
    pass_: Pass, a: Any, b: Any, *_: Any, problem: Problem, epilogue: Epilogue
) -> Any:
    shape = problem.shapes(pass_, a.shape, b.shape)[pass_.result]
    return _sharding.result_aval(pass_, problem, a, shape, epilogue.dtype)


_compiled = jax.jit(bind, static_argnums=(0, 1, 2))


def _impl(pass_: Pass, *operands: Array, problem: Problem, epilogue: Epilogue) -> Array:
    # Under any of these, jit would evaluate the primitive eagerly, and so call this again.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        result = _compiled(pass_, problem, epilogue, *operands)
    for kind, wanted, test in (
        ("nan", jax.debug_nans, jnp.isnan),
        ("inf", jax.debug_infs, jnp.isinf),
    ):
        if wanted.value and test(result).any():
            raise FloatingPointError(
                f"invalid value ({kind}) encountered in jaxconv's {pass_.name}"
            )
    return result


def _jvp(
    pass_: Pass,
    primals: Sequence[Array],
    tangents: Sequence[Any],
    *,
    problem: Problem,
    epilogue: Epilogue,
) -> tuple[Array, Any]:
    result, saved = bind_and_save(pass_, problem, epilogue, *primals)
    a, b, *_ = primals
    da, db, *rest = (None if type(each) is ad.Zero else each for each in tangents)
    dbias, dc = epilogue.addends(rest)
    product = Epilogue(accumulator(a.dtype), epilogue.alpha)

    terms = []
    if da is not None:
        terms.append(bind(pass_, problem, product, da, b))
    if db is not None:
        terms.append(bind(pass_, problem, product, a, db))
    if dbias is not None:
        spread = _epilogue.along_channels(dbias, result.ndim)
        terms.append(jax.lax.broadcast_like(spread, result))
    if dc is not None:
        terms.append(_epilogue.scaled(dc.astype(product.dtype), epilogue.beta))
    if not terms or not jnp.issubdtype(result.dtype, jnp.inexact):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    tangent = through_activation(epilogue.activation, saved, functools.reduce(jnp.add, terms))
    return result, tangent.astype(result.dtype)


def _transpose(
    pass_: Pass, cotangent: Any, *operands: Any, problem: Problem, epilogue: Epilogue
) -> list[Array | None]:
    wanted = [ad.is_undefined_primal(operand) for operand in operands]
    if epilogue.activation or all(wanted[:2]):
        raise ValueError(
            "a convolution can be transposed in one of its two operands, and without an activation"
        )
    if type(cotangent) is ad.Zero:
        return [None] * len(operands)

    def cotangent_of(index: int) -> Array:
        if index < 2:
            other = operands[1 - index]
            return operand_cotangent(pass_, problem, epilogue.alpha, index, cotangent, other)
        if index == 2 and epilogue.has_bias:
            return bias_cotangent(problem, cotangent)
        wide = cotangent.astype(accumulator(cotangent.dtype))
        return _epilogue.scaled(wide, epilogue.beta).astype(cotangent.dtype)

    return [cotangent_of(index) if want else None for index, want in enumerate(wanted)]


def _batch(
    pass_: Pass,
    axis: Any,
    operands: Sequence[Array],
    dims: Sequence[int | None],
    *,
    problem: Problem,
    epilogue: Epilogue,
) -> tuple[Array, int | None]:
    if all(dim is None for dim in dims):
        return bind(pass_, problem, epilogue, *operands), None

    def mapped(index: int, position: int) -> Array:
        front = batching.bdim_at_front(
            operands[index], dims[index], axis.size, axis.explicit_mesh_axis
        )
        return jnp.moveaxis(front, 0, position)

    # With one filter for all, the mapped axis is one more batch axis. Otherwise it holds replicas.
    shared = range(1, 2 + epilogue.has_bias)
    if pass_ is not Pass.wgrad and all(dims[index] is None for index in shared):
        position = problem.replica_axes
    else:
        shared, position = range(0), 0
        problem = dataclasses.replace(problem, replica_axes=problem.replica_axes + 1)
    moved = [each if i in shared else mapped(i, position) for i, each in enumerate(operands)]
    return bind(pass_, problem, epilogue, *moved), position


for _pass, _primitive in PRIMITIVES.items():
    _primitive.def_abstract_eval(functools.partial(_abstract_eval, _pass))
    _primitive.def_impl(functools.partial(_impl, _pass))
    ad.primitive_jvps[_primitive] = functools.partial(_jvp, _pass)
    ad.primitive_transposes[_primitive] = functools.partial(_transpose, _pass)
    batching.fancy_primitive_batchers[_primitive] = functools.partial(_batch, _pass)
    for _platform in ("cpu", "cuda", None):
        _rule = functools.partial(_lowering.lower, _platform or "this platform", _pass)
        mlir.register_lowering(_primitive, _rule, platform=_platform)
