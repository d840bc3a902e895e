"""Lowers the primitives: to our custom calls where we have kernels, and to XLA's own elsewhere."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType

from jaxconv._compat import ShapedArray, mlir
from jaxconv._core.operation import OPERATION, Operation
from jaxconv._core.primitives import PRIMITIVES
from jaxconv._core.program import FUSED, PREPARE, PROGRAM
from jaxconv._core.tail import TAILED, Tailed
from jaxconv._core.task import Task
from jaxconv._lowering import custom_call, execution, labels, tails, xla
from jaxconv._lowering.decision import Purpose, Route
from jaxconv._lowering.layout import ProgramLayout
from jaxconv._lowering.partitioning import partitioner
from jaxconv._lowering.partitioning.operations import SharedOperation
from jaxconv._lowering.partitioning.passes import SharedPass
from jaxconv._lowering.routing import route, route_operation
from jaxconv._runtime import backends

_PLATFORMS = ("cpu", "cuda")
# By the MLIR context, of which each program gets its own.
_layouts: weakref.WeakKeyDictionary[Any, ProgramLayout] = weakref.WeakKeyDictionary()


def own_platforms() -> list[str]:
    return [platform for platform in _PLATFORMS if backends.for_platform(platform)]


def _lower(platform: str, ctx: mlir.LoweringRuleContext, *operands: Any, task: Task) -> Any:
    task, devices = _layout(ctx).settle(task, platform), _partitioned_devices(ctx)
    decided = route(task, platform, _purpose(ctx), devices)
    if decided.algorithm != "xla" and not task.is_empty and partitioner.serves(ctx):
        return partitioner.lower(ctx, operands, SharedPass(task, decided.bare()))
    function = execution.function(task, decided, devices)
    with labels.describing(ctx, task):
        return _inline(lambda *arrays: [function(*arrays)], ctx, operands)


def _lower_program(ctx: Any, *operands: Any, program: Any, task: Task | None = None) -> Any:
    if program or (task and task.problem.channels_first):
        _layout(ctx).note_operation()
    if task is None:
        with labels.describing(ctx, program):
            return _inline(functools.partial(custom_call.program, program), ctx, operands)
    decided = route(task := task.not_planar(), "cpu", _purpose(ctx))
    with labels.describing(ctx, task, program):
        return _inline(functools.partial(custom_call.fused, decided, task, program), ctx, operands)


def _lower_tailed(ctx: Any, *operands: Any, work: Tailed, route: Route) -> Any:
    with labels.describing(ctx, work.head, work.tail, tails.algorithm(route, work)):
        return _inline(functools.partial(tails.call, route, work), ctx, operands)


def _lower_preparation(ctx: Any, w: Any, *, task: Task, algorithm: str, size: int) -> Any:
    return _inline(functools.partial(custom_call.prepare, task, algorithm, size), ctx, [w])


def _lower_operation(platform: str, ctx: Any, *operands: Any, operation: Operation) -> Any:
    devices = _partitioned_devices(ctx)
    decided = route_operation(operation, ctx.avals_in, platform, _purpose(ctx), devices)
    if (backend := decided.backend) is None or decided.algorithm == "xla":
        return _inline(operation.reference, ctx, operands)
    _layout(ctx).note_operation()
    if partitioner.serves(ctx):
        specs = tuple(ShapedArray(each.shape, each.dtype) for each in ctx.avals_in)
        return partitioner.lower(ctx, operands, SharedOperation(backend, operation, specs))
    function = functools.partial(custom_call.operation, backend, operation, devices)
    with labels.describing(ctx, operation):
        return _inline(function, ctx, operands)


def _purpose(ctx: mlir.LoweringRuleContext) -> Purpose:
    return Purpose.export if ctx.module_context.lowering_parameters.for_export else Purpose.compile


def _layout(ctx: mlir.LoweringRuleContext) -> ProgramLayout:
    return _layouts.setdefault(ctx.module_context.context, ProgramLayout())


def _inline(function: Callable[..., Any], ctx: Any, operands: Any) -> Any:
    # The types were checked while tracing. From here on, sharding is the partitioner's business.
    with _auto_sharding(), xla.unrerouted():
        plain = [ShapedArray(each.shape, each.dtype) for each in ctx.avals_in]
        return mlir.lower_fun(function, True)(ctx.replace(avals_in=plain), *operands)


def _partitioned_devices(ctx: mlir.LoweringRuleContext) -> int:
    axes = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        sizes = axes.mesh.shape
        return math.prod(size for name, size in sizes.items() if name not in axes.manual_axes)
    return getattr(axes, "num_devices", 1)


def _auto_sharding() -> contextlib.AbstractContextManager[Any]:
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.explicit_axes:
        return contextlib.nullcontext()
    types = dict.fromkeys(mesh.explicit_axes, AxisType.Auto)
    return jax.sharding.use_abstract_mesh(mesh.update_axis_types(types))


# Equal layers do not share a lowering, since each call is named after its own.
for _primitive in PRIMITIVES.values():
    for _platform in (*_PLATFORMS, None):
        _rule = functools.partial(_lower, _platform or "this platform")
        mlir.register_lowering(_primitive, _rule, platform=_platform, cacheable=False)
for _platform in _PLATFORMS:
    _rule = functools.partial(_lower_operation, _platform)
    mlir.register_lowering(OPERATION, _rule, platform=_platform, cacheable=False)
mlir.register_lowering(TAILED, _lower_tailed, cacheable=False)
mlir.register_lowering(PREPARE, _lower_preparation, platform="cpu")
for _primitive in (PROGRAM, FUSED):
    mlir.register_lowering(_primitive, _lower_program, platform="cpu", cacheable=False)
