"""Lowers the primitives: to our custom calls on CPU and CUDA, and to lax elsewhere."""

import contextlib
import math
from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import AxisType

from jaxconv import _execution, _native
from jaxconv._problem import Epilogue, Pass, Problem
from jaxconv._routing import Purpose, route
from jaxconv._task import Task


def lower(
    platform: str,
    pass_: Pass,
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    problem: Problem,
    epilogue: Epilogue,
) -> Any:
    avals: Any = ctx.avals_in
    a, b, *_ = avals
    task = Task.of(pass_, problem, a.dtype, a.shape, b.shape, epilogue)
    devices = _partitioned_devices(ctx)
    purpose = (
        Purpose.export if ctx.module_context.lowering_parameters.for_export else Purpose.compile
    )
    algorithm = route(task, platform, purpose, devices).algorithm
    run = _execution.function(task, _native.for_platform(platform), algorithm, devices)

    # The types were checked while tracing. From here on, sharding is the partitioner's business.
    with _auto_sharding():
        plain = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]
        rule = mlir.lower_fun(run, False)
        return rule(ctx.replace(avals_in=plain), *operands)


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
