"""Every private or unstable name of JAX's or Flax's that jaxconv uses, with its reason.

A new JAX that breaks jaxconv should break this file, and no other.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import checkify as _checkify
from jax._src import core as _core
from jax._src import dispatch as _dispatch
from jax._src import distributed as _distributed
from jax._src import sharding_impls as _shardings
from jax._src import xla_bridge as _bridge
from jax._src.interpreters import mlir as _mlir
from jax._src.interpreters import partial_eval as _partial
from jax._src.lib import xla_client as _client

# A primitive and its rules have no stable interface.
from jax.core import ShapedArray, Tracer, max_dim
from jax.experimental import layout as _layout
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
    "max_dim",
    "mlir",
]


def is_tracing() -> bool:
    """Arguments do not show it: a function may close over tracers, or make its own arrays."""
    return not _core.trace_state_clean()


def evaluate_eagerly(primitive: Primitive, *operands: Any, **params: Any) -> Any:
    """As lax does: by a cached program, which also works under `jax.disable_jit`."""
    return _dispatch.apply_primitive(primitive, *operands, **params)


# An interpreter of jaxprs has no public way to do the next five things.


def bind(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


Scope = Callable[[], contextlib.AbstractContextManager[None]]


def scope_of(eqn: Any, has_full_name: bool = False) -> Scope:
    """Gives what is traced in it the equation's name and context, wherever it is entered later."""
    names = eqn.source_info.name_stack
    names = names if has_full_name else _source_info.current_name_stack() + names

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
    entry = _mlir._platform_specific_lowerings[platform].get(primitive)
    return (entry or _mlir._lowerings[primitive]).rule


def constrained(ctx: Any, results: Sequence[Any]) -> list[Any]:
    """Gives a lowering's results the shardings of their types, as lax's own rules do."""
    return list(
        map(functools.partial(_mlir.lower_with_sharding_in_types, ctx), results, ctx.avals_out)
    )


def check_for_nans(primitive: Primitive) -> None:
    """`checkify` passes over a primitive that it has no rule for."""
    _checkify.error_checks[primitive] = functools.partial(_checkify.nan_error_check, primitive)


def checkpoint_as(primitive: Primitive, equivalent: Callable[[Any], Any]) -> None:
    """Shows a checkpoint's policy `equivalent(eqn)` too, and saves if it wants either."""

    def rule(policy: Any, unknown: Sequence[bool], at_hand: Sequence[bool], eqn: Any) -> Any:
        def saves(each: Any) -> bool:
            verdict = policy(each.primitive, *(v.aval for v in each.invars), **each.params)
            return not isinstance(_partial.ensure_enum(verdict), _partial.RecomputeType)

        pairs = zip(eqn.invars, at_hand, strict=True)
        needed = [each for each, has in pairs if not has and not isinstance(each, Literal)]
        yes, no = ([answer] * len(eqn.outvars) for answer in (True, False))
        if any(unknown):
            return None, eqn, yes, yes, needed
        if saves(eqn) or saves(equivalent(eqn)):
            return eqn, None, no, no, []
        return eqn, eqn, no, yes, needed

    _partial.partial_eval_jaxpr_custom_rules[primitive] = rule


# `custom_partitioning` is made of the next four, none of which is public.


def register_partitioner(target: str, partition: Any, infer: Any) -> None:
    register = functools.partial(
        _client.register_custom_call_partitioner,
        name=target,
        prop_user_sharding=lambda sharding, *_: sharding,
        partition=partition,
        infer_sharding_from_operands=infer,
    )
    register()
    _bridge.register_plugin_callbacks(register)


def placeholder_call(
    ctx: Any, target: str, operands: Sequence[Any], key: str, attributes: dict[str, Any]
) -> Any:
    types = [_mlir.aval_to_ir_type(ctx.module_context, each) for each in ctx.avals_out]
    return _mlir.custom_call(
        target,
        result_types=types,
        operands=operands,
        backend_config=key,
        extra_attributes=attributes,
    ).results


def tiled_sharding(counts: Sequence[int], devices: Sequence[int]) -> Any:
    """Devices that hold the same tile follow each other."""
    copies = len(devices) // math.prod(counts)
    if copies == len(devices):
        return _client.HloSharding.replicate()
    proto = _client.OpSharding()
    proto.type = _client.OpSharding.Type.OTHER
    proto.tile_assignment_dimensions = [*counts, copies] if copies > 1 else counts
    proto.tile_assignment_devices = devices
    proto.replicate_on_last_tile_dim = copies > 1
    return _client.HloSharding.from_proto(proto)


def device_program(
    function: Any, operands: Sequence[Any], axes: dict[str, int], platforms: Sequence[str]
) -> bytes:
    mesh: Any = jax.sharding.AbstractMesh(tuple(axes.values()), tuple(axes))
    no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
    with _core.eval_context(), no_mesh, _core.extend_axis_env_nd(axes.items()):
        module = _mlir.build_mlir_module_helper(
            jax.make_jaxpr(function)(*operands),
            name="jaxconv_device_program",
            platforms=platforms,
            backend=None,
            axis_context=_shardings.SPMDAxisContext(mesh, frozenset(axes)),
        )
    return _mlir.module_to_bytecode(module)


def running_linen_modules() -> list[Any]:
    """Linen lets a trace write to their variables unchecked, and has no public list of them."""
    return list(sys.modules["flax.linen.module"]._context.module_stack)


def linen_collections(scope: Any) -> dict[str, Any]:
    """The public accessors may return a frozen copy."""
    return dict(scope._variables)


def coordination_client() -> Any:
    """The key-value store that the processes of a distributed job share."""
    return _distributed.global_state.client


def any_layout(sharding: Any) -> Any:
    """Lets XLA choose the layout of an argument or a result."""
    return _layout.Format(_layout.Layout.AUTO, sharding)


def described_device(name: str, description: str) -> Any:
    """A card for which programs can be compiled, but on which none can run."""
    from jax.experimental import topologies

    found = topologies.get_topology_desc(name, "cuda", target_config=description, topology="1x1x1")
    return found.devices[0]


def cuda_profiler() -> Any:
    """The only way to a kernel's own time. Importing it is slow."""
    from jax.experimental.mosaic.gpu import profiler

    return profiler.Cupti(finalize=False)
