"""Lowers the primitives: to our custom calls where we have kernels, and to XLA's own elsewhere."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from jaxconv import _compat
from jaxconv._compat import ShapedArray, mlir
from jaxconv._core import sharding
from jaxconv._core.operation import OPERATION, Operation
from jaxconv._core.primitives import PRIMITIVES
from jaxconv._core.task import Task
from jaxconv._lowering import custom_call, execution, labels, xla
from jaxconv._lowering.decision import Purpose
from jaxconv._lowering.generated.work import Work
from jaxconv._lowering.kernel import KERNEL, PREPARE, Kernel
from jaxconv._lowering.layout import ProgramLayout
from jaxconv._lowering.partitioning import partitioner
from jaxconv._lowering.partitioning.fused import SharedProgram
from jaxconv._lowering.partitioning.operations import SharedOperation
from jaxconv._lowering.partitioning.passes import SharedPass
from jaxconv._lowering.routing import route, route_operation
from jaxconv._runtime import backends

PLATFORMS = ("cpu", "cuda")
# By the MLIR context, of which each program gets its own.
_layouts: weakref.WeakKeyDictionary[Any, ProgramLayout] = weakref.WeakKeyDictionary()


def own_platforms() -> list[str]:
    return [platform for platform in PLATFORMS if backends.for_platform(platform)]


def routed(platform: str | None, ctx: mlir.LoweringRuleContext, task: Task) -> Kernel:
    """For a pass whose route the rewrite has not settled."""
    platform = platform or "this platform"
    task = _layout(ctx).settle(task, platform)
    return Kernel(task, None, route(task, platform, _purpose(ctx), _partitioned_devices(ctx)))


def _lower(platform: str | None, ctx: mlir.LoweringRuleContext, *operands: Any, task: Task) -> Any:
    return _lower_kernel(ctx, *operands, kernel=routed(platform, ctx, task))


def _lower_kernel(ctx: Any, *operands: Any, kernel: Kernel, **_: Any) -> Any:
    task, program, decided = kernel.head, kernel.program, kernel.route
    _layout(ctx).note(kernel)
    if partitioner.serves(ctx) and (shared := _shared(kernel, ctx.avals_in)):
        with _compat.keeping_types(ctx.avals_in):
            return partitioner.lower(ctx, operands, shared)
    if program and decided.backend and kernel.is_generated:
        work = Work.of(task, program, ctx.avals_in)
        function = functools.partial(work.call, decided.backend, decided.algorithm)
        with labels.describing(ctx, task or program, program if task else None, decided.algorithm):
            return _inline(function, ctx, operands)
    if isinstance(task, Operation):
        assert program is not None
        function = functools.partial(custom_call.fused_operation, task, program)
        with labels.describing(ctx, task, program):
            return _inline(function, ctx, operands)
    if task is None:
        assert program is not None
        with labels.describing(ctx, program):
            alone = functools.partial(custom_call.program, program, overwrites=kernel.overwrites)
            return _inline(alone, ctx, operands)
    if not kernel.is_plain:
        function = functools.partial(custom_call.fused, decided, task, program, extra=kernel.extra)
        with labels.describing(ctx, task, program):
            return _inline(function, ctx, operands)
    run = execution.function(task, decided, _partitioned_devices(ctx))
    with labels.describing(ctx, task):
        return _inline(lambda *arrays: [run(*arrays)], ctx, operands)


def _shared(kernel: Kernel, avals: Sequence[Any]) -> partitioner.Work | None:
    """The kernel as work for several devices. XLA shares out its own convolutions."""
    task, program, decided = kernel.head, kernel.program, kernel.route.bare()
    if isinstance(task, Operation) and program:
        specs = tuple(ShapedArray(each.shape, each.dtype) for each in avals[:2])
        backend = decided.backend if decided.is_ours_on_cpu else None
        alone = SharedOperation(backend, task, decided.algorithm if backend else "xla", specs)
        return SharedProgram(alone, program, decided)
    head = SharedPass(task, decided) if isinstance(task, Task) else None
    if program:
        return SharedProgram(head, program, decided)
    return head if head and decided.algorithm != "xla" and not head.task.is_empty else None


def _lower_preparation(ctx: Any, w: Any, *, task: Task, algorithm: str, size: int) -> Any:
    return _inline(functools.partial(custom_call.prepare, task, algorithm, size), ctx, [w])


def _lower_operation(platform: str | None, ctx: Any, *operands: Any, operation: Operation) -> Any:
    if platform is None:
        return _inline(operation.reference, ctx, operands)
    devices = _partitioned_devices(ctx)
    decided = route_operation(operation, ctx.avals_in, platform, _purpose(ctx), devices)
    if (backend := decided.backend) is None or decided.algorithm == "xla":
        return _inline(operation.reference, ctx, operands)
    _layout(ctx).note_operation()
    if partitioner.serves(ctx):
        specs = tuple(ShapedArray(each.shape, each.dtype) for each in ctx.avals_in)
        shared = SharedOperation(backend, operation, decided.algorithm, specs)
        return partitioner.lower(ctx, operands, shared)
    function = functools.partial(
        custom_call.operation, backend, operation, decided.algorithm, devices
    )
    with labels.describing(ctx, operation):
        return _inline(function, ctx, operands)


def _purpose(ctx: mlir.LoweringRuleContext) -> Purpose:
    return Purpose.export if ctx.module_context.lowering_parameters.for_export else Purpose.compile


def _layout(ctx: mlir.LoweringRuleContext) -> ProgramLayout:
    return _layouts.setdefault(ctx.module_context.context, ProgramLayout())


def _inline(function: Callable[..., Any], ctx: Any, operands: Any) -> Any:
    # The types were checked while tracing. From here on, sharding is the partitioner's business.
    types = _compat.keeping_types((*ctx.avals_in, *ctx.avals_out))
    with sharding.automatic(), xla.unrerouted(), types:
        plain = [ShapedArray(each.shape, each.dtype) for each in ctx.avals_in]
        return list(mlir.lower_fun(function, True)(ctx.replace(avals_in=plain), *operands))


def _partitioned_devices(ctx: mlir.LoweringRuleContext) -> int:
    axes = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        sizes = axes.mesh.shape
        return math.prod(size for name, size in sizes.items() if name not in axes.manual_axes)
    return getattr(axes, "num_devices", 1)


# Equal layers do not share a lowering, since each call is named after its own.
for _primitive in PRIMITIVES.values():
    _compat.register_by_platform(_primitive, _lower, PLATFORMS)
_compat.register_by_platform(OPERATION, _lower_operation, PLATFORMS)
mlir.register_lowering(KERNEL, _lower_kernel, cacheable=False)
mlir.register_lowering(PREPARE, _lower_preparation, platform="cpu")
