"""Lowers the primitives: to our custom calls where we have kernels, and to XLA's own elsewhere."""

import contextlib
import functools
from typing import Any

import jax
from jax.sharding import AxisType

from jaxconv._compat import ShapedArray, mlir
from jaxconv._core.operation import OPERATION, Operation
from jaxconv._core.primitives import PRIMITIVES
from jaxconv._core.task import Task
from jaxconv._lowering import execution, ffi, xla
from jaxconv._lowering.decision import Purpose
from jaxconv._lowering.routing import route
from jaxconv._runtime import backends

_PLATFORMS = ("cpu", "cuda")


def own_platforms() -> list[str]:
    return [platform for platform in _PLATFORMS if backends.for_platform(platform)]


def _lower(platform: str, ctx: mlir.LoweringRuleContext, *operands: Any, task: Task) -> Any:
    devices = ffi.partitioned_devices(ctx)
    exports = ctx.module_context.lowering_parameters.for_export
    decided = route(task, platform, Purpose.export if exports else Purpose.compile, devices)

    # The types were checked while tracing. From here on, sharding is the partitioner's business.
    with _auto_sharding(), xla.rerouting(None):
        plain = [ShapedArray(each.shape, each.dtype) for each in task.operands]
        rule = mlir.lower_fun(execution.function(task, decided, devices), False)
        return rule(ctx.replace(avals_in=plain), *operands)


def _lower_operation(ctx: Any, *operands: Any, operation: Operation) -> Any:
    leading = ctx.avals_in[0].ndim - operation.own_axes
    return ffi.call(
        ctx,
        backends.CPU.target(operation.target),
        operands,
        operation.attributes(),
        split_axes=leading if ffi.partitioned_devices(ctx) > 1 else 0,
    )


def _auto_sharding() -> contextlib.AbstractContextManager[Any]:
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.explicit_axes:
        return contextlib.nullcontext()
    types = dict.fromkeys(mesh.explicit_axes, AxisType.Auto)
    return jax.sharding.use_abstract_mesh(mesh.update_axis_types(types))


for _primitive in PRIMITIVES.values():
    for _platform in (*_PLATFORMS, None):
        _rule = functools.partial(_lower, _platform or "this platform")
        mlir.register_lowering(_primitive, _rule, platform=_platform)
mlir.register_lowering(OPERATION, _lower_operation, platform="cpu")
