"""Leaves a placeholder in the program, which XLA asks us to replace once it knows the shardings.

`custom_partitioning` does the same, but writes an address into the program, which then never
hits the persistent compilation cache. Our placeholder holds a digest of its work.
"""

import functools
import hashlib
import importlib.metadata
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax import Array

from jaxconv import _compat
from jaxconv._compat import mlir
from jaxconv._core.sharding import Axes
from jaxconv._lowering.partitioning import grid, shardy
from jaxconv._lowering.partitioning.grid import Cut, Grid


class Work(Protocol):
    """Its `repr` says all about it."""

    @property
    def name(self) -> str: ...

    @property
    def layouts(self) -> Sequence[Axes]:
        """Of the operands, and then of the results."""

    def accepts(self, grid: Grid, /) -> bool: ...

    def run(self, grid: Grid, *operands: Array) -> list[Array]:
        """The program of each device."""


class _Placeholder(NamedTuple):
    work: Work
    devices: int
    platforms: tuple[str, ...]
    has_x64: bool


_VERSION = importlib.metadata.version("jaxconv")
_placeholders: dict[bytes, _Placeholder] = {}


def serves(ctx: Any) -> bool:
    """An export may be compiled by another process, and inside shard_map XLA renumbers devices."""
    module = ctx.module_context
    axes = module.axis_context
    is_shared = not isinstance(axes, mlir.SPMDAxisContext) and getattr(axes, "num_devices", 1) > 1
    return is_shared and not module.lowering_parameters.for_export


def lower(ctx: Any, operands: Sequence[Any], work: Work) -> Any:
    module = ctx.module_context
    placeholder = _Placeholder(
        work, module.axis_context.num_devices, tuple(module.platforms), bool(jax.enable_x64.value)
    )
    key = hashlib.sha256(f"{_VERSION} {placeholder}".encode()).hexdigest()
    _placeholders[key.encode()] = placeholder
    attributes = shardy.attributes(ctx, work.layouts)
    results = _compat.placeholder_call(ctx, _target(work.name), operands, key, attributes)
    return _compat.constrained(ctx, results)


@functools.cache
def _target(name: str) -> str:
    target = f"jaxconv_{name}_shared"
    _compat.register_partitioner(target, _partition, _infer)
    return target


def _flat(value: Any, shape: Any) -> list[Any]:
    if not shape.is_tuple():
        return [value]
    return list(value.tuple_shapes() if value is shape else value.tuple_elements())


def _tiling(sharding: Any, rank: int, devices: int) -> list[Cut]:
    if sharding is None or not sharding.is_tiled():
        return [Cut(1, (0,) * devices)] * rank
    counts = sharding.tile_assignment_dimensions()
    held = np.unravel_index(np.argsort(sharding.tile_assignment_devices()), counts)
    return [
        Cut(count, tuple(each.tolist())) for count, each in zip(counts[:rank], held, strict=False)
    ]


def _sharding(tiling: Sequence[Cut], devices: int) -> Any:
    order = np.lexsort([tuple(range(devices)), *(cut.held for cut in reversed(tiling))])
    return _compat.tiled_sharding([cut.parts for cut in tiling], order.tolist())


def _plan(
    key: bytes, shapes: Sequence[Any], shardings: Sequence[Any], result: Any
) -> tuple[Grid, list[Any], Any]:
    """The grid, and with it the shardings of the operands and of the result."""
    work, devices, *_ = _placeholders[key]
    extents = [each.dimensions() for each in (*shapes, *_flat(result, result))]
    arrays = [
        (axes, shape, _tiling(sharding, len(shape), devices))
        for axes, shape, sharding in zip(work.layouts, extents, shardings, strict=False)
    ]
    chosen = grid.choose(devices, arrays, work.accepts)
    wanted = [_sharding(chosen.tiling(axes), devices) for axes in work.layouts]
    operands, results = wanted[: len(shapes)], wanted[len(shapes) :]
    packed = type(results[0]).tuple_sharding(result, results) if result.is_tuple() else results[0]
    return chosen, operands, packed


def _infer(shapes: Any, shardings: Any, result: Any, key: bytes) -> Any:
    """Only GSPMD asks. Shardy reads the rule."""
    return _plan(key, shapes, shardings, result)[2]


def _partition(shapes: Any, shardings: Any, result: Any, wanted: Any, key: bytes) -> Any:
    work, devices, platforms, has_x64 = _placeholders[key]
    chosen, operands, packed = _plan(key, shapes, [*shardings, *_flat(wanted, result)], result)
    local = [
        jax.ShapeDtypeStruct(chosen.local(axes, shape.dimensions()), shape.numpy_dtype())
        for axes, shape in zip(work.layouts, shapes, strict=False)
    ]
    with jax.enable_x64(has_x64):
        program = functools.partial(work.run, chosen)
        module = _compat.device_program(program, local, {grid.DEVICES: devices}, platforms)
    return module, operands, packed
