"""Meshes. Only leading axes stay sharded: the kernels see whole samples and whole filters."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxconv._core.problem import Shape


def like(aval: Any, kept: int, shape: Shape, dtype: Any) -> Any:
    """An abstract result that is sharded like `aval`'s first axes, and varies as that does."""
    spec = PartitionSpec(*aval.sharding.spec[:kept], *[None] * (len(shape) - kept))
    return aval.update(
        shape=shape, dtype=dtype, weak_type=False, sharding=aval.sharding.update(spec=spec)
    )


def conform(operands: Sequence[Array], batched: Sequence[bool], batch_axes: int) -> list[Array]:
    """Gives the operands the types that the primitives need, in explicit mode and in shard_map.

    Those marked in `batched` share the batch's sharding, and the others are replicated.
    """
    avals = [jax.typeof(operand) for operand in operands]
    specs = [aval.sharding.spec[:batch_axes] for aval, b in zip(avals, batched, strict=True) if b]
    batch_spec = next((spec for spec in specs if any(spec)), ())
    sharding = next((aval.sharding for aval in avals if any(aval.sharding.spec)), None)

    conformed = []
    for operand, aval, has_batch in zip(operands, avals, batched, strict=True):
        if sharding is not None:
            leading = batch_spec if has_batch else ()
            spec = PartitionSpec(*leading, *[None] * (aval.ndim - len(leading)))
            if aval.sharding.spec != spec:
                operand = jax.sharding.reshard(operand, sharding.update(spec=spec))
        conformed.append(operand)
    return vary_alike(conformed)


def vary_alike(arrays: Sequence[Array]) -> list[Array]:
    """Inside shard_map, makes each vary over every axis that one of them does."""
    own = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(sorted(frozenset().union(*own) - each, key=str)) for each in own]
    return [
        lax.pcast(array, axes, to="varying") if axes else array
        for array, axes in zip(arrays, missing, strict=True)
    ]
