"""One device's share of an operation."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxconv._core.operation import Operation
from jaxconv._core.pooling import MaxPool, MaxPoolGradient
from jaxconv._core.problem import window
from jaxconv._core.sharding import Axes
from jaxconv._lowering import custom_call
from jaxconv._lowering.partitioning.grid import Grid
from jaxconv._lowering.partitioning.halo import Halo
from jaxconv._runtime.backend import Backend


@dataclasses.dataclass(frozen=True)
class SharedOperation:
    backend: Backend | None  # None stands for `jax.numpy`
    operation: Operation
    algorithm: str
    operands: tuple[Any, ...]  # abstract, and whole

    @property
    def name(self) -> str:
        return self.operation.target

    @property
    def layouts(self) -> Sequence[Axes]:
        return self.operation.layouts(*self.operands)

    def accepts(self, _: Grid) -> bool:
        return True

    def is_complete(self, grid: Grid) -> bool:
        """Whether a device's result needs nothing from the others."""
        return not any(name.startswith("pixel") for name in grid.cuts)

    def run(self, grid: Grid, *operands: Array) -> list[Array]:
        operation = self.operation
        if isinstance(operation, MaxPool | MaxPoolGradient):
            return [self._pool(grid, operation, *operands)]
        return self._call(operation, *operands)

    def _call(self, operation: Operation, *operands: Array) -> list[Array]:
        if self.backend is None:
            return operation.reference(*operands)
        return custom_call.operation(self.backend, operation, self.algorithm, 1, *operands)

    def _real(self, grid: Grid, index: int, array: Array, names: set[str]) -> Array:
        return grid.without_rubbish(array, self.layouts[index], self.operands[index].shape, names)

    def _pool(
        self, grid: Grid, operation: MaxPool | MaxPoolGradient, x: Array, *dy: Array
    ) -> Array:
        pool = operation if isinstance(operation, MaxPool) else operation.of
        first, whole = x.ndim - pool.rank - 1, self.operands[0]
        ((outputs, _),) = pool.results(whole)
        windows = map(window, pool.window, pool.dilation)
        sizes = whole.shape[first:-1], outputs[first:-1]
        axes = zip(*sizes, windows, pool.stride, pool.pads, strict=True)
        every = [Halo(grid, index, *axis) for index, axis in enumerate(axes)]
        halos = [each for each in every if each.factor in grid.cuts]
        pads = tuple((0, 0) if each.factor in grid.cuts else each.pads for each in every)
        local = dataclasses.replace(pool, pads=pads)
        for halo in halos:
            x = halo.extend(x, first + halo.index, -np.inf)
        if not dy:
            return self._call(local, x)[0]
        cotangent = self._real(grid, 1, dy[0], {each.factor for each in halos})
        (dx,) = self._call(MaxPoolGradient(local), x, cotangent)
        for halo in halos:
            dx = halo.fold(dx, first + halo.index)
        return dx
