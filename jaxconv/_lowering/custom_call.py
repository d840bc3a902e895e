"""A pass or an operation as one custom call.

Where our own partitioner cannot serve, XLA can still split the call along its batch. With R shards,
every operand gets a leading axis of R: the batch is cut into R parts and w is repeated. The
handlers loop over leading axes, so any part of that axis is a valid call.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._core.operation import Operation, Spec
from jaxconv._core.problem import Pass, known
from jaxconv._core.program import Program
from jaxconv._core.task import FilterForm, Operand, Task
from jaxconv._lowering import coverage, ffi
from jaxconv._lowering.decision import Basis, Route
from jaxconv._lowering.generated import causal
from jaxconv._lowering.generated.work import Work
from jaxconv._lowering.kernel import Extra
from jaxconv._runtime import backends
from jaxconv._runtime.backend import Backend


def _call(
    route: Route,
    devices: int,
    task: Task,
    operands: Sequence[Array],
    others: Sequence[Spec],
    tail: dict[str, Any] | None = None,
    prefix: str = "",
) -> list[Array]:
    """The result, and then the `others`."""
    assert route.backend is not None
    planar = task.may_be_planar and coverage.holds("planar", task, route)
    fact = "reads_transposed_filter"
    transposed = task.may_transpose_filter and coverage.holds(fact, task, route)

    # XLA cancels these transposes against those around the primitive.
    arrays, shape = list(operands), task.result.shape
    if planar:
        arrays[: len(task.operands)] = map(task.to_planar, task.operands, operands)
        shape = task.planar_shape(task.result)
    if task.form is FilterForm.taps_last:
        transposed = True
    elif transposed:
        arrays[1] = arrays[1].swapaxes(-1, -2)
    result, *rest = ffi.call(
        route.backend.target(prefix + task.pass_.name),
        arrays,
        [(shape, task.result.dtype), *others],
        attributes(task, route)
        | {"channels_first": planar, "transposed_filter": transposed}
        | (tail or {}),
        split_axes=len(task.replicas) if devices > 1 and not task.is_symbolic else 0,
        aliases={i: 0 for i, each in enumerate(task.epilogue.addends, 2) if each.in_place},
    )
    return [task.from_planar(task.result, result) if planar else result, *rest]


def _fused_attributes(task: Task, program: Program | None, operands: int) -> dict[str, Any]:
    is_prepared = task.form is FilterForm.prepared
    return {
        "has_tail": program is not None,
        "tail_operands": operands - len(task.operands) - is_prepared,
        "is_prepared": is_prepared,
        "taps_last": task.form is FilterForm.taps_last,
    } | (program.attributes() if program else {})


def fused(
    route: Route, task: Task, program: Program | None, *operands: Array, extra: Extra | None = None
) -> list[Array]:
    """On one device."""
    options = _fused_attributes(task, program, len(operands) - bool(extra))
    prefix, count = extra.value if extra else "fused_", len(task.operands)
    if extra:
        operands = (*operands[:count], operands[-1], *operands[count:-1])
    if program is None:
        return _call(route, 1, task, operands, (), options, prefix)
    first = len(operands) - len(program.operands)
    arrays, results = _flat(program, operands[first:])
    return _unflat(
        program, _call(route, 1, task, [*operands[:first], *arrays], results[1:], options, prefix)
    )


def fused_operation(operation: Operation, program: Program, *operands: Array) -> list[Array]:
    """On one CPU device."""
    first = len(operands) - len(program.operands)
    arrays, results = _flat(program, operands[first:])
    found = ffi.call(
        backends.CPU.target(f"fused_{operation.target}"),
        [*operands[:first], *arrays],
        [*operation.results(*operands[:first]), *results[1:]],
        operation.attributes() | program.attributes(),
        split_axes=0,
    )
    return _unflat(program, found)


def prepare(task: Task, algorithm: str, size: int, w: Array) -> list[Array]:
    shapes = {"pass": task.pass_.name, "x": task.x, "y": task.y, "algorithm": algorithm}
    target, result = backends.CPU.target("prepare"), ((size,), np.dtype(np.uint8))
    return ffi.call(target, [w], [result], shapes | task.geometry, split_axes=0)


def program(
    program: Program, *operands: Array, sums: Array | None = None, overwrites: int | None = None
) -> list[Array]:
    """Given the `sums` of its pass, a tail runs by itself, and overwrites them."""
    if sums is not None:
        overwrites = len(operands)
        program, operands = program.with_operand(sums.shape), (*operands, sums)
    (arrays, specs), aliases = _flat(program, operands), {}
    if overwrites is not None:
        arrays[overwrites], aliases[overwrites] = arrays[overwrites].reshape(specs[0][0]), 0
    target, attributes = backends.CPU.target("program"), program.attributes()
    results = ffi.call(target, arrays, specs, attributes, split_axes=0, aliases=aliases)
    return _unflat(program, results)


def _flat(program: Program, operands: Sequence[Array]) -> tuple[list[Array], list[Spec]]:
    """The operands and the results, as the handler takes them."""
    results = [
        (program.flat(shape), dtype if end == "store" else np.dtype(np.float32))
        for (shape, dtype), end in zip(program.results, program.ends, strict=True)
    ]
    return [each.reshape(program.flat(each.shape)) for each in operands], results


def _unflat(program: Program, results: Sequence[Array]) -> list[Array]:
    pairs = zip(results, program.results, strict=True)
    return [each.reshape(shape).astype(dtype) for each, (shape, dtype) in pairs]


def run(route: Route, devices: int, task: Task, *operands: Array) -> Array:
    backend, replicas = route.backend, task.replicas
    assert backend is not None
    if route.algorithm == coverage.PATCHES:
        if devices == 1:
            return Work.plain(task).call(backend, route.algorithm, *operands)[-1]
        route = dataclasses.replace(route, algorithm="depthwise")  # which XLA can split
    workspace = []
    if backend.is_cuda:  # the replicas share one budget, while each shard has a device to itself
        workspace = [backend.module.workspace_bytes(task.request, math.prod(known(replicas)))]

    def call(task: Task, arrays: Sequence[Array]) -> Array:
        extra = [((*task.replicas, size), np.dtype(np.uint8)) for size in workspace]
        return _call(route, devices, task, arrays, extra)[0]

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


def attributes(task: Task, route: Route) -> dict[str, Any]:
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


def operation(
    backend: Backend, operation: Operation, name: str, devices: int, *operands: Array
) -> list[Array]:
    """`name` is that of its prebuilt kernel or of its generated one."""
    code = causal.code(backend, operation, operands) if name.startswith("generated") else None
    return ffi.call(
        backend.target(name if code else operation.target),
        operands,
        operation.results(*operands),
        operation.attributes() | (code.attributes() if code else {}),
        split_axes=operands[0].ndim - operation.rank - 1 if devices > 1 else 0,
    )
