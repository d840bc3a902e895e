"""Which axes of an operation's arrays are sharded together, and the types that this gives."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.sharding import AxisType, PartitionSpec

from jaxconv._compat import ShapedArray
from jaxconv._core.problem import Shape


class Factor(NamedTuple):
    """Axes that have a factor of one name are cut together, even if its sizes differ."""

    name: str
    size: Any


# For each axis its factors, the major one first. An axis that has none is never cut.
Axes = tuple[tuple[Factor, ...], ...]


def numbered(name: str, shape: Shape) -> Axes:
    return tuple((Factor(f"{name}{index}", size),) for index, size in enumerate(shape))


def _spec(axes: Axes, chosen: dict[str, Any]) -> PartitionSpec:
    return PartitionSpec(*(chosen.get(axis[0].name) if axis else None for axis in axes))


def _choose(avals: Sequence[Any], layouts: Sequence[Axes]) -> dict[str, Any]:
    """The mesh axes of each factor. The first operand that shards it wins."""
    majors = [axis[0] for axes in layouts for axis in axes if axis]
    minors = {each.name for axes in layouts for axis in axes for each in axis[1:]}
    chosen: dict[str, Any] = {}
    taken: set[Any] = set()
    for aval, axes in zip(avals, layouts, strict=False):
        for entry, axis in zip(aval.sharding.spec, axes, strict=False):
            names = set(entry if isinstance(entry, tuple) else [entry]) - {None}
            if not names or not axis or axis[0].name in {*chosen, *minors} or names & taken:
                continue
            count = math.prod(aval.sharding.mesh.shape[name] for name in names)
            if all(each.size % count == 0 for each in majors if each.name == axis[0].name):
                chosen[axis[0].name] = entry
                taken |= names
    return chosen


def result(avals: Sequence[Any], layouts: Sequence[Axes], shape: Shape, dtype: Any) -> Any:
    """The abstract result of conformed operands. Its layout is the last."""
    sharded = next((aval for aval in avals if any(aval.sharding.spec)), avals[0])
    sharding = sharded.sharding.update(spec=_spec(layouts[-1], _choose(avals, layouts)))
    return avals[0].update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)


def conform(operands: Sequence[Array], layouts: Sequence[Axes]) -> list[Array]:
    """Makes the operands agree in their types, in explicit mode and in shard_map."""
    avals = [jax.typeof(operand) for operand in operands]
    conformed = list(operands)
    if sharding := next((aval.sharding for aval in avals if any(aval.sharding.spec)), None):
        chosen = _choose(avals, layouts)
        for index, aval in enumerate(avals):
            spec = _spec(layouts[index], chosen)
            if aval.sharding.spec != spec:
                conformed[index] = jax.sharding.reshard(operands[index], sharding.update(spec=spec))
    return vary_alike(conformed)


def automatic() -> contextlib.AbstractContextManager[Any]:
    """Leaves the sharding of what is traced inside to XLA, also where the mesh is explicit."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.explicit_axes:
        return contextlib.nullcontext()
    types = dict.fromkeys(mesh.explicit_axes, AxisType.Auto)
    return jax.sharding.use_abstract_mesh(mesh.update_axis_types(types))


def awaits_a_sum(aval: Any) -> bool:
    """Whether each device holds only a term of its values."""
    return isinstance(aval, ShapedArray) and bool(aval.sharding.spec.unreduced)


def settled(array: Array) -> Array:
    """Without JAX's marks of a sum over devices that is done or pending.

    A pending sum is done now. The cotangent of a reduced array gets its mark back from this.
    """
    aval = jax.typeof(array)
    spec, manual = aval.sharding.spec, aval.manual_axis_type
    if spec.reduced or spec.unreduced:
        return jax.sharding.reshard(
            array, aval.sharding.update(spec=PartitionSpec(*spec.partitions))
        )
    if manual.unreduced:
        array = lax.psum(array, tuple(manual.unreduced))
    return lax.pcast(array, tuple(manual.reduced), to="varying") if manual.reduced else array


def vary_alike(arrays: Sequence[Array]) -> list[Array]:
    """Inside shard_map, makes each vary over every axis that one of them does."""
    own = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(sorted(frozenset().union(*own) - each, key=str)) for each in own]
    return [
        lax.pcast(array, axes, to="varying") if axes else array
        for array, axes in zip(arrays, missing, strict=True)
    ]
