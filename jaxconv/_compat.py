"""Every private or unstable name of JAX's that jaxconv uses, with its reason.

A new JAX that breaks jaxconv should break this file, and no other.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import core as _core
from jax._src import dispatch as _dispatch
from jax._src import distributed as _distributed
from jax._src import sharding_impls as _shardings
from jax._src import xla_bridge as _bridge

# A primitive and its rules have no stable interface.
from jax.core import ShapedArray, Tracer
from jax.extend import source_info_util as _source_info
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive, jaxpr_as_fun, jaxprs_in_params
from jax.interpreters import ad, batching, mlir

__all__ = [
    "ClosedJaxpr",
    "Jaxpr",
    "Literal",
    "Primitive",
    "ShapedArray",
    "Tracer",
    "ad",
    "batching",
    "jaxpr_as_fun",
    "jaxprs_in_params",
    "mlir",
]


def is_tracing() -> bool:
    """Arguments do not show it: a function may close over tracers, or make its own arrays."""
    return not _core.trace_state_clean()


def backends_have_started() -> bool:
    """Asking any public function would start them."""
    return bool(_bridge.backends_are_initialized())


def evaluate_eagerly(primitive: Primitive, *operands: Any, **params: Any) -> Any:
    """As lax does: by a cached program, which also works under `jax.disable_jit`."""
    return _dispatch.apply_primitive(primitive, *operands, **params)


# An interpreter of jaxprs has no public way to do the next five things.


def bind(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


Scope = Callable[[], contextlib.AbstractContextManager[None]]


def scope_of(eqn: Any) -> Scope:
    """Gives what is traced in it the equation's name and context, wherever it is entered later."""
    names = _source_info.current_name_stack() + eqn.source_info.name_stack

    @contextlib.contextmanager
    def scope() -> Iterator[None]:
        with (
            _source_info.user_context(eqn.source_info.traceback, name_stack=names),
            eqn.ctx.manager,
        ):
            yield

    return scope


def named_within(eqn: Any, outer: Any) -> Any:
    if outer is None:
        return eqn
    names = outer.source_info.name_stack + eqn.source_info.name_stack
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=names))


def is_plain_jit(eqn: Any) -> bool:
    """Whether it means no more than its jaxpr does."""
    if eqn.primitive.name != "jit" or eqn.effects:
        return False
    shardings = *eqn.params["in_shardings"], *eqn.params["out_shardings"]
    return all(isinstance(each, _shardings.UnspecifiedValue) for each in shardings)


def traced_like(jaxpr: Any, evaluate: Callable[..., Any]) -> Any:
    """The jaxpr of `evaluate(closed jaxpr, *operands)`, or None if it cannot take its place."""
    is_open = not hasattr(jaxpr, "consts")
    if is_open and jaxpr.constvars:
        return None
    closed = ClosedJaxpr(jaxpr, ()) if is_open else jaxpr
    specs = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in closed.in_avals]
    traced = jax.make_jaxpr(lambda *operands: evaluate(closed, *operands))(*specs)
    if len(traced.consts) > len(closed.consts) or traced.out_avals != closed.out_avals:
        return None
    return traced.jaxpr if is_open else traced


def with_equations(jaxpr: Any, eqns: list[Any]) -> Any:
    if isinstance(jaxpr, Jaxpr):  # in newer JAX, closed ones are too
        return jaxpr.replace(eqns=eqns)
    return jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(eqns=eqns))


def lowering_rule(primitive: Primitive, platform: str) -> Callable[..., Any]:
    """JAX can replace a rule, but has no public way to get the one that is replaced."""
    from jax._src.interpreters import mlir as tables

    entry = tables._platform_specific_lowerings[platform].get(primitive)
    return (entry or tables._lowerings[primitive]).rule


def coordination_client() -> Any:
    """The key-value store that the processes of a distributed job share."""
    return _distributed.global_state.client


def cuda_profiler() -> Any:
    """The only way to a kernel's own time. Importing it is slow."""
    from jax.experimental.mosaic.gpu import profiler

    return profiler.Cupti(finalize=False)
