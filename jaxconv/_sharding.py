"""Meshes. Only leading axes stay sharded: the kernels see whole samples and whole filters."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxconv._problem import Pass, Problem, Shape


def result_aval(pass_: Pass, problem: Problem, a: Any, shape: Shape, dtype: Any) -> Any:
    """The result is sharded like the first operand's leading axes, and varies as that does."""
    kept = problem.replica_axes if pass_ is Pass.wgrad else len(shape) - problem.rank - 1
    spec = PartitionSpec(*a.sharding.spec[:kept], *[None] * (len(shape) - kept))
    return a.update(
        shape=shape, dtype=dtype, weak_type=False, sharding=a.sharding.update(spec=spec)
    )


def conform(operands: Sequence[Array], batched: Sequence[bool], batch_axes: int) -> list[Array]:
    """Gives the operands the types that the primitives need, in explicit mode and in shard_map.

    Those marked in `batched` share the batch's sharding, and the others are replicated.
    """
    avals = [jax.typeof(operand) for operand in operands]
    specs = [aval.sharding.spec[:batch_axes] for aval, b in zip(avals, batched, strict=True) if b]
    batch_spec = next((spec for spec in specs if any(spec)), ())
    sharding = next((aval.sharding for aval in avals if any(aval.sharding.spec)), None)
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))

    conformed = []
    for operand, aval, has_batch in zip(operands, avals, batched, strict=True):
        if sharding is not None:
            leading = batch_spec if has_batch else ()
            spec = PartitionSpec(*leading, *[None] * (aval.ndim - len(leading)))
            if aval.sharding.spec != spec:
                operand = jax.sharding.reshard(operand, sharding.update(spec=spec))
        if missing := varying - aval.manual_axis_type.varying:
            operand = lax.pcast(operand, tuple(sorted(missing, key=str)), to="varying")
        conformed.append(operand)
    return conformed
