"""Writes one custom call, in a form that the partitioner can split along its leading axes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxconv._compat import mlir

_ENCODINGS: dict[type, Any] = {
    bool: bool,
    str: str,
    int: np.int64,
    float: np.float64,
    tuple: lambda values: np.array(values, np.int64),
}


def partitioned_devices(ctx: mlir.LoweringRuleContext) -> int:
    axes = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        sizes = axes.mesh.shape
        return math.prod(size for name, size in sizes.items() if name not in axes.manual_axes)
    return getattr(axes, "num_devices", 1)


def _sharding_rule(split_axes: int, operands: Sequence[Any], results: Sequence[Any]) -> Any:
    """Shardy's rule: the leading axes are shared, and every other axis must stay whole."""
    sizes = list(operands[0].shape[:split_axes])

    def name(factor: int) -> str:
        return chr(ord("i") + factor) if factor < 18 else f"z_{factor - 17}"

    def factors(aval: Any) -> str:
        own = range(len(sizes), len(sizes) + aval.ndim - split_axes)
        sizes.extend(aval.shape[split_axes:])
        return f"[{', '.join(map(name, [*range(split_axes), *own]))}]"

    mapping = "->".join(f"({', '.join(map(factors, avals))})" for avals in (operands, results))
    extents = ", ".join(f"{name(factor)}={size}" for factor, size in enumerate(sizes))
    whole = ", ".join(map(name, range(split_axes, len(sizes))))
    return mlir.ir.Attribute.parse(
        f"#sdy.op_sharding_rule<{mapping} {{{extents}}} need_replication={{{whole}}}, custom>"
    )


def call(
    ctx: mlir.LoweringRuleContext,
    target: str,
    operands: Sequence[Any],
    attributes: Mapping[str, Any],
    *,
    split_axes: int,
    aliases: Mapping[int, int] | None = None,
) -> Any:
    partitioning = {}
    if split_axes:
        partitioning["mhlo.frontend_attributes"] = mlir.ir_attribute(
            {"num_batch_dims": str(split_axes)}
        )
        if jax.config.values.get("jax_use_shardy_partitioner", True):
            partitioning["sdy.sharding_rule"] = _sharding_rule(
                split_axes, ctx.avals_in, ctx.avals_out
            )
    rule = jax.ffi.ffi_lowering(
        target, operand_output_aliases=aliases, extra_attributes=partitioning
    )
    encoded = {name: _ENCODINGS[type(value)](value) for name, value in attributes.items()}
    return rule(ctx, *operands, **encoded)
