"""A pass as one XLA custom call, in a form that the partitioner can split along the batch.

With R shards, every operand gets a leading axis of R: the batch is cut into R parts and w is
repeated. The handlers loop over leading axes, so any part of that axis is a valid call.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._compat import Primitive, ShapedArray, mlir
from jaxconv._core.problem import Pass
from jaxconv._core.task import Operand, Task
from jaxconv._lowering.decision import Basis, Route


def run(route: Route, devices: int, task: Task, *operands: Array) -> Array:
    backend, replicas = route.backend, task.replicas
    assert backend is not None
    workspace = None
    if backend.is_cuda:  # the replicas share one budget, while each shard has a device to itself
        known = math.prod(size for size in replicas if isinstance(size, int))
        workspace = backend.module.workspace_bytes(task.request, known)

    def call(task: Task, arrays: Sequence[Array]) -> Array:
        results = [ShapedArray(task.result.shape, task.result.dtype)]
        if workspace is not None:
            results.append(ShapedArray((*task.replicas, workspace), np.dtype(np.uint8)))
        split_axes = len(task.replicas) if devices > 1 and not task.is_symbolic else 0
        return _custom_call_p.bind(
            *arrays, task=task, route=route, results=tuple(results), split_axes=split_axes
        )[0]

    shards = task.shards(devices)
    if shards == 1:  # with no reshape, which would make XLA copy a donated c
        return call(task, operands)

    def shared_out(array: Array, operand: Operand) -> Array:
        if operand.has_batch:
            return array.reshape(operand.shape)
        return jnp.broadcast_to(jnp.expand_dims(array, len(replicas)), operand.shape)

    sharded = task.with_leading_axes((*replicas, shards), (math.prod(task.batch_axes) // shards,))
    if task.pass_ is Pass.wgrad:  # the shards are partial sums, so the epilogue waits for the total
        sums = call(sharded.unrounded(), list(map(shared_out, operands[:2], sharded.operands)))
        return task.epilogue.apply(sums.sum(len(replicas), dtype=sums.dtype), operands[2:])
    result = call(sharded, list(map(shared_out, operands, sharded.operands)))
    return result.reshape(task.result.shape)


def _attributes(task: Task, route: Route) -> dict[str, Any]:
    """Those of the newest version in cpp/ffi/table.h."""
    epilogue = task.epilogue
    values = task.geometry | {
        "algorithm": route.algorithm,
        "insists": route.basis is Basis.asked,
        "alpha": epilogue.alpha,
        "beta": epilogue.beta,
        "addends": " ".join(each.name for each in epilogue.addends),
        "activation": epilogue.activation or "none",
    }
    encodings: dict[type, Any] = {int: np.int64, float: np.float64, bool: bool, str: str}
    return {
        name: np.array(value, np.int64) if type(value) is tuple else encodings[type(value)](value)
        for name, value in values.items()
    }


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


def _lower(
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    task: Task,
    route: Route,
    results: Sequence[Any],
    split_axes: int,
) -> Any:
    partitioning = {}
    if split_axes:
        partitioning["mhlo.frontend_attributes"] = mlir.ir_attribute(
            {"num_batch_dims": str(split_axes)}
        )
        if jax.config.values.get("jax_use_shardy_partitioner", True):
            partitioning["sdy.sharding_rule"] = _sharding_rule(split_axes, ctx.avals_in, results)
    assert route.backend is not None
    rule = jax.ffi.ffi_lowering(
        route.backend.target(task.pass_.name),
        operand_output_aliases={
            index: 0 for index, each in enumerate(task.epilogue.addends, 2) if each.in_place
        },
        extra_attributes=partitioning,
    )
    return rule(ctx, *operands, **_attributes(task, route))


# It exists only inside lowerings, so it needs no other rules.
_custom_call_p = Primitive("jaxconv_custom_call")
_custom_call_p.multiple_results = True
_custom_call_p.def_abstract_eval(lambda *_, results, **__: results)
mlir.register_lowering(_custom_call_p, _lower)
