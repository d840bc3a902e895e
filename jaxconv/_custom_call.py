"""A pass as one XLA custom call, in a form that the partitioner can split along the batch.

With R shards, every operand gets a leading axis of R: the batch is cut into R parts and w is
repeated. The handlers loop over leading axes, so any part of that axis is a valid call.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxconv import _epilogue
from jaxconv._native import Backend, Request
from jaxconv._problem import Epilogue, Pass, Problem, accumulator
from jaxconv._task import Task


def run(
    backend: Backend,
    devices: int,
    pass_: Pass,
    problem: Problem,
    epilogue: Epilogue,
    *operands: Array,
) -> Array:
    a, b, *addends = operands
    replicas = a.shape[: problem.replica_axes]
    task = Task.of(pass_, problem, a.dtype, a.shape, b.shape)
    partitioned = devices > 1 and not task.is_symbolic
    shards = task.shards(devices)
    workspace = None
    if backend.is_cuda:  # the replicas share one budget, while each shard has a device to itself
        known = math.prod(size for size in replicas if isinstance(size, int))
        workspace = backend.module.workspace_bytes(task.request, known)
    call = functools.partial(_call, backend.target(pass_.name), workspace, partitioned, pass_)
    if shards == 1:  # with no reshape, which would make XLA copy a donated c
        return call(problem, epilogue, *operands)

    def cut(image: Array) -> Array:
        return image.reshape(
            *replicas,
            shards,
            math.prod(task.batch_axes) // shards,
            *image.shape[-problem.rank - 1 :],
        )

    def repeat(array: Array) -> Array:
        own = array.shape[len(replicas) :]
        return jnp.broadcast_to(array.reshape(*replicas, 1, *own), (*replicas, shards, *own))

    sharded = dataclasses.replace(problem, replica_axes=len(replicas) + 1)
    if pass_ is Pass.wgrad:  # the shards are partial sums, so the epilogue waits for their total
        sums = call(sharded, Epilogue(accumulator(a.dtype)), cut(a), cut(b))
        return _epilogue.apply(epilogue, sums.sum(len(replicas), dtype=sums.dtype), addends)
    bias, c = epilogue.addends(addends)
    arrays = [f(x) for f, x in ((cut, a), (repeat, b), (repeat, bias), (cut, c)) if x is not None]
    result = call(sharded, epilogue, *arrays)
    return result.reshape(task.shapes[pass_.result])


def _call(
    target: str,
    workspace: int | None,
    partitioned: bool,
    pass_: Pass,
    problem: Problem,
    epilogue: Epilogue,
    *operands: Array,
) -> Array:
    a, b, *_ = operands
    task = Task.of(pass_, problem, a.dtype, a.shape, b.shape)
    results = [jax.core.ShapedArray(task.shapes[pass_.result], epilogue.dtype)]
    if workspace is not None:
        shape = (*a.shape[: problem.replica_axes], workspace)
        results.append(jax.core.ShapedArray(shape, np.dtype(np.uint8)))
    return _custom_call_p.bind(
        *operands,
        target=target,
        results=tuple(results),
        request=task.request,
        epilogue=epilogue,
        algorithm=problem.algorithm,
        split_axes=problem.replica_axes if partitioned else 0,
    )[0]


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
    target: str,
    results: Sequence[Any],
    request: Request,
    epilogue: Epilogue,
    algorithm: str,
    split_axes: int,
) -> Any:
    partitioning = {}
    if split_axes:
        partitioning["mhlo.frontend_attributes"] = mlir.ir_attribute(
            {"num_batch_dims": str(split_axes)}
        )
        if jax.config.values.get("jax_use_shardy_partitioner", True):
            partitioning["sdy.sharding_rule"] = _sharding_rule(split_axes, ctx.avals_in, results)
    rule = jax.ffi.ffi_lowering(
        target,
        operand_output_aliases={len(operands) - 1: 0} if epilogue.beta else None,
        extra_attributes=partitioning,
    )
    return rule(
        ctx,
        *operands,
        stride=np.array(request.stride, np.int64),
        dilation=np.array(request.dilation, np.int64),
        pad=np.array(request.pad, np.int64),
        groups=np.int64(request.groups),
        flip=request.flip,
        highest_precision=request.highest_precision,
        algorithm=algorithm,
        alpha=np.float64(epilogue.alpha),
        beta=np.float64(epilogue.beta),
        has_bias=epilogue.has_bias,
        activation=epilogue.activation or "none",
    )


# It exists only inside lowerings, so it needs no other rules.
_custom_call_p = Primitive("jaxconv_custom_call")
_custom_call_p.multiple_results = True
_custom_call_p.def_abstract_eval(lambda *_, results, **__: results)
mlir.register_lowering(_custom_call_p, _lower)
