"""A pass as one XLA custom call, in a form that the partitioner can split along the batch.

With R shards, every operand gets a leading axis of R: the batch is cut into R parts and w is
repeated. The handlers loop over leading axes, so any part of that axis is a valid call.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._compat import Primitive, ShapedArray, mlir
from jaxconv._core.problem import Pass
from jaxconv._core.task import Operand, Task
from jaxconv._lowering import ffi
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
    return task.geometry | {
        "algorithm": route.algorithm,
        "insists": route.basis is Basis.asked,
        "alpha": epilogue.alpha,
        "beta": epilogue.beta,
        "addends": " ".join(each.name for each in epilogue.addends),
        "activation": epilogue.activation or "none",
    }


def _lower(ctx: Any, *operands: Any, task: Task, route: Route, split_axes: int, **_: Any) -> Any:
    assert route.backend is not None
    target = route.backend.target(task.pass_.name)
    aliases = {index: 0 for index, each in enumerate(task.epilogue.addends, 2) if each.in_place}
    attributes = _attributes(task, route)
    return ffi.call(ctx, target, operands, attributes, aliases=aliases, split_axes=split_axes)


# It exists only inside lowerings, so it needs no other rules.
_custom_call_p = Primitive("jaxconv_custom_call")
_custom_call_p.multiple_results = True
_custom_call_p.def_abstract_eval(lambda *_, results, **__: results)
mlir.register_lowering(_custom_call_p, _lower)
