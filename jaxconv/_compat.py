"""Every private or unstable name of JAX's that jaxconv uses, with its reason.

A new JAX that breaks jaxconv should break this file, and no other.
"""

import contextlib
import functools
import importlib
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax._src import config as _config
from jax._src import core as _core
from jax._src import dispatch as _dispatch
from jax._src import distributed as _distributed
from jax._src import sharding_impls as _shardings
from jax._src import xla_bridge as _bridge
from jax._src.interpreters import mlir as _mlir
from jax._src.lax import special as _special
from jax._src.lib import xla_client as _client

# A primitive and its rules have no stable interface.
from jax.core import ShapedArray, Tracer, max_dim
from jax.experimental import layout as _layout
from jax.extend import core as _extended
from jax.extend import source_info_util as _source_info
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive, jaxprs_in_params
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

__all__ = [
    "ClosedJaxpr",
    "Jaxpr",
    "Literal",
    "Primitive",
    "ShapedArray",
    "Tracer",
    "Var",
    "ad",
    "batching",
    "ir",
    "jaxprs_in_params",
    "max_dim",
    "mlir",
]

if TYPE_CHECKING:
    Var = Any  # JAX's annotations deny that an abstract value has a shape
else:
    Var = _extended.Var

# Before that, XLA gave cuDNN only the bias and the ReLU of a forward pass.
XLA_FUSES_DGRAD = jax.__version_info__ >= (0, 12, 2)


def evaluate_eagerly(primitive: Primitive, *operands: Any, **params: Any) -> Any:
    """As lax does: by a cached program, which also works under `jax.disable_jit`."""
    return _dispatch.apply_primitive(primitive, *operands, **params)


# A rewrite of jaxprs has no public way to do the next things, down to `lowering_rule`.


def wrap_module_lowering(wrapper: Callable[..., Any]) -> None:
    """`wrapper(stock, name, jaxpr, **options)` then lowers every whole program."""
    stock = _mlir.lower_jaxpr_to_module
    inspect.signature(stock).bind_partial(
        "name", None, platforms=(), axis_context=None, lowering_parameters=None
    )
    _mlir.lower_jaxpr_to_module = functools.wraps(stock)(functools.partial(wrapper, stock))


def with_metadata(key: str, value: str) -> Any:
    """A context whose entry the equations that are traced in it keep."""
    from jax.experimental.xla_metadata import set_xla_metadata

    return set_xla_metadata(**{key: value})


def metadata() -> dict[str, str]:
    return getattr(_config.xla_metadata_context_manager.value, "val", {})


@contextlib.contextmanager
def without_metadata(key: str) -> Iterator[None]:
    """Empty metadata is not the same as none, which JAX's caches would show."""
    state = _config.xla_metadata_context_manager
    others = {name: value for name, value in metadata().items() if name != key}
    before = state.swap_local(type(state.value)(others) if others else None)
    try:
        yield
    finally:
        state.set_local(before)


@contextlib.contextmanager
def context_of(eqn: Any) -> Iterator[None]:
    """For tracing its replacement, which gets its name only when it is put in place."""
    names = _source_info.new_name_stack()
    with _source_info.user_context(eqn.source_info.traceback, name_stack=names), eqn.ctx.manager:
        yield


def named_within(eqn: Any, outer: Any) -> Any:
    """Its source information, in the jaxpr of the equation that calls it."""
    return eqn.source_info.replace(
        name_stack=outer.source_info.name_stack + eqn.source_info.name_stack
    )


def plain_body(eqn: Any) -> Any:
    """The jaxpr of a call that means no more than that does, once nothing will differentiate it."""
    name, params = eqn.primitive.name, eqn.params
    if name not in ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call") or eqn.effects:
        return None
    shardings = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
    layouts = (*params.get("in_layouts", ()), *params.get("out_layouts", ()))
    is_constrained = any(layouts) or not all(
        isinstance(s, _shardings.UnspecifiedValue) for s in shardings
    )
    body = params["jaxpr" if name == "jit" else "call_jaxpr"]
    return None if is_constrained or is_placed(eqn) or body.consts else body


# From JAX 0.12, this is the derivative of erf. In float32 it works on the bits of its operand.
gaussian: Any = getattr(_special, "exp_neg_sq", None)


def is_gaussian(eqn: Any) -> bool:
    """Whether it is a call of that in float32, and of no other function of its name."""
    if gaussian is None or eqn.primitive.name != "custom_jvp_call":
        return False
    origin, own = eqn.params["call_jaxpr"].debug_info, gaussian.fun.__code__
    is_own = (origin.func_filename, origin.func_lineno) == (own.co_filename, own.co_firstlineno)
    return bool(is_own and eqn.outvars[0].aval.dtype == np.float32)


def is_placed(eqn: Any) -> bool:
    """Whether `compute_on` has said where it runs."""
    return _is_placed(eqn.ctx)


@functools.lru_cache(maxsize=64)
def _is_placed(context: Any) -> bool:
    with context.manager:
        return bool(_config.compute_on_context_manager.value)


def is_in_device_memory(aval: Any) -> bool:
    """Whether it is a plain array there, and not a reference, a token or a random key."""
    if type(aval) is not ShapedArray or not isinstance(aval.dtype, np.dtype):
        return False
    return aval.memory_space == _core.MemorySpace.Device


def hoisted_constants(jaxpr: Any) -> list[int]:
    """The identities of those that the program takes as arguments."""
    return [id(value) for value, _ in _core.jaxpr_const_args(open_form(jaxpr))]


def newly_manual_axes(shard_map: Any) -> frozenset[Any]:
    return frozenset(shard_map.params["newly_manual_axes"])


def open_form(jaxpr: Any) -> Any:
    return jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr  # in newer JAX, closed ones are too


def with_equations(jaxpr: Any, eqns: list[Any], outputs: Sequence[Any]) -> Any:
    inner = open_form(jaxpr).replace(eqns=eqns, outvars=list(outputs))
    return inner if isinstance(jaxpr, Jaxpr) else jaxpr.replace(jaxpr=inner)


def jaxpr_of(inputs: Sequence[Any], eqns: Sequence[Any], outputs: Sequence[Any]) -> Any:
    names = _core.DebugInfo("jaxconv", "<unknown>", None, None)
    return Jaxpr([], inputs, outputs, eqns, debug_info=names)


def evaluate(jaxpr: Any, values: Iterable[Any]) -> list[Any]:
    return list(_core.eval_jaxpr(jaxpr, [], *values))


@contextlib.contextmanager
def keeping_types(avals: Iterable[Any]) -> Iterator[None]:
    """For our own code on such values, whatever the user has set since their types were settled."""
    types = (each.dtype for each in avals if hasattr(each, "dtype"))
    is_wide = any(str(each) in ("float64", "int64", "uint64", "complex128") for each in types)
    with (
        jax.enable_x64(is_wide or jax.enable_x64.value),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def is_in_eager_shard_map() -> bool:
    """One that no `jit` surrounds. It refuses a `custom_vjp` with symbolic zeros."""
    trace = _core.trace_ctx.trace
    while trace is not None and type(trace).__name__ != "ShardMapTrace":
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def is_readable(constant: Any) -> bool:
    """Whether this process can have its values on the host."""
    if isinstance(constant, jax.Array):
        return not isinstance(constant, Tracer) and constant.is_fully_addressable
    return isinstance(constant, np.ndarray | np.generic) or hasattr(constant, "__array__")


def evaluate_now(jaxpr: Any, values: Sequence[Any], device: Any) -> list[Any]:
    """As NumPy arrays, whatever is being traced or lowered, and whatever the user is debugging."""
    sharding = jax.sharding.make_single_device_sharding(device)
    variables = (*jaxpr.invars, *(each for eqn in jaxpr.eqns for each in eqn.outvars))
    with (
        _core.eval_context(),
        keeping_types(each.aval for each in variables),
        jax.default_device(device),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.disable_jit(False),
        jax.no_tracing(False),
        jax.transfer_guard("allow"),
    ):
        arrays = [jax.device_put(np.asarray(each), sharding) for each in values]
        return list(jax.device_get(jax.jit(functools.partial(evaluate, jaxpr))(arrays)))


def loop_body(eqn: Any) -> tuple[Any, list[Any]] | None:
    """With the operands that are the same in every turn, which are the body's first."""
    params = eqn.params
    if eqn.primitive.name == "while":
        return params["body_jaxpr"], eqn.invars[params["cond_nconsts"] :][: params["body_nconsts"]]
    if eqn.primitive.name != "scan":
        return None
    count = params["num_consts"] if "num_consts" in params else len(params["ft_in"].unpack()[0])
    return params["jaxpr"], eqn.invars[:count]


def with_loop_constants(
    eqn: Any, operands: list[Any], inputs: list[Any], eqns: list[Any], outputs: list[Any]
) -> Any:
    """Its body gets those equations and outputs, and more such operands as its `inputs`."""
    params, count = dict(eqn.params), len(operands)
    name = "body_jaxpr" if eqn.primitive.name == "while" else "jaxpr"
    body = open_form(params[name])
    names = body.debug_info.with_unknown_names()
    body = body.replace(
        invars=[*inputs, *body.invars], eqns=eqns, outvars=outputs, debug_info=names
    )
    params[name] = body if isinstance(params[name], Jaxpr) else params[name].replace(jaxpr=body)
    if "ft_in" in params:
        flattree = importlib.import_module("jax._src.flattree")
        constants, *others = params["ft_in"].unpack()
        params["ft_in"] = flattree.pack((flattree.nones(count + len(constants)), *others))
    else:
        params["body_nconsts" if name == "body_jaxpr" else "num_consts"] += count
    if "linear" in params:
        params["linear"] = (False,) * count + params["linear"]
    first = params.get("cond_nconsts", 0)
    return eqn.replace(invars=[*eqn.invars[:first], *operands, *eqn.invars[first:]], params=params)


def lowering_rule(primitive: Primitive, platform: str) -> Callable[..., Any]:
    """JAX can replace a rule, but has no public way to get the one that is replaced."""
    entry = _mlir._platform_specific_lowerings[platform].get(primitive)
    return (entry or _mlir._lowerings[primitive]).rule


def register_by_platform(
    primitive: Primitive, rule: Callable[..., Any], platforms: Sequence[str]
) -> None:
    """`rule(platform, ctx, ...)` then lowers each use anew, and gets None for any other platform.

    JAX's own choice among rules that are not cached fails in an export for several platforms.
    """
    rules = {each: functools.partial(rule, each) for each in platforms}

    def lower(ctx: Any, *operands: Any, **params: Any) -> Any:
        ctx = ctx.replace(avals_out=list(ctx.avals_out))
        other = functools.partial(rule, None)
        return _mlir.lower_per_platform(
            ctx, primitive.name, dict(rules), other, _core.no_effects, *operands, **params
        )

    mlir.register_lowering(primitive, lower, cacheable=False)


def constrained(ctx: Any, results: Sequence[Any]) -> list[Any]:
    """Gives a lowering's results the shardings of their types, as lax's own rules do."""
    return list(
        map(functools.partial(_mlir.lower_with_sharding_in_types, ctx), results, ctx.avals_out)
    )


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


def coordination_client() -> Any:
    """The key-value store that the processes of a distributed job share."""
    return _distributed.global_state.client


def any_layout(sharding: Any) -> Any:
    """Lets XLA choose the layout of an argument or a result."""
    return _layout.Format(_layout.Layout.AUTO, sharding)


def described_devices(name: str, description: str, count: int) -> list[Any]:
    """Cards for which programs can be compiled, but on which none can run."""
    from jax.experimental import topologies

    options = {"target_config": description, "topology": f"1x1x{count}"}
    return list(topologies.get_topology_desc(name, "cuda", **options).devices)


def names_in_cache_keys() -> Any:
    return _config.compilation_cache_include_metadata_in_key(True)


def live_modules(device: Any) -> list[Any]:
    """The HLO of every compiled program that still exists."""
    return [module for each in device.client.live_executables() for module in each.hlo_modules()]


def cuda_profiler() -> Any:
    """The only way to a kernel's own time. Importing it is slow."""
    from jax.experimental.mosaic.gpu import profiler

    return profiler.Cupti(finalize=False)
