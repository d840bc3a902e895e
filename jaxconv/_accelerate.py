"""`accelerate`: reroutes the lax convolutions in a function's jaxpr.

The rewrite only swaps one primitive for another of the same type, so it needs to know nothing of
the primitives that hold jaxprs, and traces nothing again.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxconv._lax import conv_general_dilated
from jaxconv._nnx_state import carrying_state

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def accelerate(fn: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Returns `fn` with its lax convolutions running on jaxconv's kernels.

    `fn` is traced, so it cannot branch on values that it computes. Its arguments and results may
    be anything. It composes with `jit`, `grad` and `vmap` on either side.

    Example:
        >>> accelerate(jnp.convolve)(jnp.ones(3), jnp.ones(2)).tolist()
        [1.0, 2.0, 2.0, 1.0]
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {fn!r:.80}")

    # `updated=()`: copying a module's attributes onto the wrapper would only confuse.
    @functools.wraps(fn, updated=())
    def accelerated(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        return carrying_state(_run_rerouted, fn, args, kwargs)

    return accelerated


def _run_rerouted(thunk: Callable[[], Any]) -> Any:
    traced = object()  # stands for a tracer, which must not outlive its trace
    skeletons = []

    def traced_leaves() -> list[Array]:
        leaves, tree = jax.tree.flatten(thunk())
        skeletons.append((tree, [traced if isinstance(x, jax.core.Tracer) else x for x in leaves]))
        return [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]

    values = iter(jaxpr_as_fun(_rerouted(jax.make_jaxpr(traced_leaves)()))())
    ((tree, leaves),) = skeletons
    return jax.tree.unflatten(tree, [next(values) if leaf is traced else leaf for leaf in leaves])


# JAX's caches go by a jaxpr's identity, so each is rewritten once. None stands for no change.
_rewritten: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _rerouted(value: Any) -> Any:
    """Takes any parameter of an equation, and returns the same object if it has no convolution."""
    if type(value) in (tuple, list):
        items = [_rerouted(item) for item in value]
        return type(value)(items) if _any_new(items, value) else value
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value
    if value not in _rewritten:
        eqns = [_rerouted_equation(each) for each in value.eqns]
        _rewritten[value] = _with_equations(value, eqns) if _any_new(eqns, value.eqns) else None
    return _rewritten[value] or value


def _with_equations(jaxpr: Any, eqns: list[Any]) -> Any:
    if isinstance(jaxpr, Jaxpr):  # in newer JAX, closed ones are too
        return jaxpr.replace(eqns=eqns)
    return jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(eqns=eqns))


def _rerouted_equation(eqn: Any) -> Any:
    if eqn.primitive is lax.conv_general_dilated_p:
        return eqn.replace(primitive=_general_p)
    params = {name: _rerouted(value) for name, value in eqn.params.items()}
    changed = _any_new(list(params.values()), list(eqn.params.values()))
    return eqn.replace(params=params) if changed else eqn


def _any_new(new: Sequence[Any], old: Sequence[Any]) -> bool:
    return any(a is not b for a, b in zip(new, old, strict=True))


def _transpose(index: int, cotangent: Array, *operands: Any, **params: Any) -> Array:
    def linear(unknown: Array) -> Array:
        lhs, rhs = (unknown if i == index else each for i, each in enumerate(operands))
        return conv_general_dilated(lhs, rhs, **params)

    return jax.linear_transpose(linear, operands[index].aval)(cotangent)[0]


def _batch(operands: Sequence[Array], dims: Sequence[int | None], **params: Any) -> Any:
    return jax.vmap(functools.partial(conv_general_dilated, **params), tuple(dims))(*operands), 0


# lax's primitive has the function's keywords as its parameters, so each rule can call ours.
_general_p = Primitive("jaxconv_conv_general_dilated")
_general_p.def_effectful_abstract_eval(lax.conv_general_dilated_p.abstract_eval)
_general_p.def_impl(conv_general_dilated)
ad.defbilinear(_general_p, functools.partial(_transpose, 0), functools.partial(_transpose, 1))
batching.primitive_batchers[_general_p] = _batch
mlir.register_lowering(_general_p, mlir.lower_fun(conv_general_dilated, multiple_results=False))
