"""Every private or unstable name of JAX's that jaxconv uses, with its reason.

A new JAX that breaks jaxconv should break this file, and no other.
"""

from collections.abc import Callable
from typing import Any

from jax._src import core as _core
from jax._src import distributed as _distributed

# A primitive and its rules have no stable interface.
from jax.core import ShapedArray, Tracer
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

__all__ = [
    "ClosedJaxpr",
    "Jaxpr",
    "Primitive",
    "ShapedArray",
    "Tracer",
    "ad",
    "batching",
    "jaxpr_as_fun",
    "mlir",
]


def is_tracing() -> bool:
    """Arguments do not show it: a function may close over tracers, or make its own arrays."""
    return not _core.trace_state_clean()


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
