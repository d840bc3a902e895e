"""One device's share of a fused call.

The arithmetic is element-wise steps and final sums. So each device runs it on its part of the
image, and only the sums are added across devices. Where the head's own result needs terms from
other devices, the head and the arithmetic run apart.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._compat import ShapedArray
from jaxconv._core.problem import Shape
from jaxconv._core.program import REDUCTIONS, Program
from jaxconv._core.sharding import Axes, numbered
from jaxconv._core.tail import VECTORS, Tailed
from jaxconv._core.task import Task
from jaxconv._lowering import coverage, custom_call, tails
from jaxconv._lowering.decision import Route
from jaxconv._lowering.partitioning.grid import Grid
from jaxconv._lowering.partitioning.operations import SharedOperation
from jaxconv._lowering.partitioning.passes import SharedPass


def _summed(grid: Grid, image: Axes, total: Axes) -> set[str]:
    """The factors that are cut, and over which that image is summed for that total."""
    return grid.lacking(total) - grid.lacking(image)


@dataclasses.dataclass(frozen=True)
class SharedProgram:
    """On the CPU."""

    head: SharedPass | None
    program: Program

    @property
    def name(self) -> str:
        return f"fused_{self.head.name}" if self.head else "program"

    @functools.cached_property
    def layouts(self) -> Sequence[Axes]:
        shapes = (*self.program.operands, *(shape for shape, _ in self.program.results))
        return [*(self.head.layouts[:-1] if self.head else ()), *map(self._layout, shapes)]

    def accepts(self, grid: Grid) -> bool:
        return not self.head or self.head.accepts(grid)

    def run(self, grid: Grid, *operands: Array) -> list[Array]:
        first = len(operands) - len(self.program.operands)
        program, masks = self._share(grid)
        results = self._results(grid, program, operands[:first], [*operands[first:], *masks])
        layouts = self.layouts[len(operands) :]
        return [
            (grid.max if end == "max_pixels" else grid.sum)(each, _summed(grid, self._image, axes))
            for each, end, axes in zip(results, program.ends, layouts, strict=True)
        ]

    def _results(
        self, grid: Grid, program: Program, own: Sequence[Array], others: Sequence[Array]
    ) -> list[Array]:
        if not self.head:
            return custom_call.program(program, *others)
        task, route = self.head.share(grid)
        if self.head.is_complete(grid) and coverage.takes_a_tail(task, route):
            return custom_call.fused(
                route, task, program, *self.head.with_halos(grid, *own), *others
            )
        return custom_call.program(program, *others, sums=self.head.run(grid, *own)[0])

    def _share(self, grid: Grid) -> tuple[Program, list[Array]]:
        """A device's program, and the masks that keep rubbish out of its sums."""
        whole = self.program

        def local(shape: Shape) -> Shape:
            return grid.local(self._layout(shape), shape)

        program = Program(
            whole.domain.resized(local(whole.domain.shape)),
            whole.code,
            tuple(map(local, whole.operands)),
            tuple((local(shape), dtype) for shape, dtype in whole.results),
        )
        masks = []
        for role in sorted({REDUCTIONS[end] for end in whole.ends if end != "store"}):
            axes = (self._image[i] for i, each in enumerate(whole.domain.roles) if each is role)
            names = {each.name for factors in axes for each in factors}
            if (is_real := grid.real(self._image, whole.domain.shape, names)) is not None:
                program = program.masked(role)
                masks.append(jnp.broadcast_to(is_real, program.operands[-1]).astype(np.float32))
        return program, masks

    @property
    def _image(self) -> Axes:
        return self.head.layouts[-1] if self.head else numbered("axis", self.program.domain.shape)

    def _layout(self, shape: Shape) -> Axes:
        axes = zip(self._image, shape, self.program.domain.shape, strict=True)
        return tuple(factors if size == whole else () for factors, size, whole in axes)


@dataclasses.dataclass(frozen=True)
class SharedTail:
    """On CUDA. Apart from its head, a tail is left to XLA's loops."""

    work: Tailed
    route: Route

    @property
    def name(self) -> str:
        return f"tailed_{self.work.name}"

    @functools.cached_property
    def layouts(self) -> Sequence[Axes]:
        (*own, image), work = self._head.layouts, self.work

        def by_channel(shape: Shape) -> Axes:
            samples = image[0] if shape[0] == work.image[0][0] else ()
            return samples, *[()] * (len(shape) - 2), image[-1]

        others = zip(work.tail.names, work.operands[2:], strict=True)
        results = [image] * len(work.results)
        if work.tail.sums:
            results[-1] = by_channel(work.results[-1][0])
        return [*own, *(by_channel(s) if n in VECTORS else image for n, (s, _) in others), *results]

    def accepts(self, grid: Grid) -> bool:
        return self._head.accepts(grid)

    def run(self, grid: Grid, *operands: Array) -> list[Array]:
        work, image = self.work, self._head.layouts[-1]
        summed = _summed(grid, image, self.layouts[-1])
        is_real = grid.real(image, work.image[0], summed)
        results = self._fused(grid, *operands) if is_real is None else None
        if results is None:
            a, b, *others = operands
            (result,) = self._head.run(grid, work.tail.pooled(a, *others), b)
            results = work.tail.reference(result, *others, where=is_real)
        if summed:
            results[-1] = grid.sum(results[-1].astype(work.partial_type), summed).astype(np.float32)
        return results

    def _fused(self, grid: Grid, *operands: Array) -> list[Array] | None:
        """None if no kernel can run the device's share as one."""
        head, local = self._head, self.work.head
        if not head.is_complete(grid):
            return None
        if isinstance(head, SharedPass):
            local, _ = head.share(grid)
            operands = (*head.with_halos(grid, *operands[:2]), *operands[2:])
        specs = tuple((each.shape, each.dtype) for each in operands)
        work = dataclasses.replace(self.work, head=local, operands=specs)
        assert self.route.backend is not None
        able = tails.eligible(work, self.route.backend)
        for name in (self.route.algorithm, "auto"):
            if any(each.is_named(name) for each in able):
                return tails.call(dataclasses.replace(self.route, algorithm=name), work, *operands)
        return None

    @functools.cached_property
    def _head(self) -> SharedPass | SharedOperation:
        if isinstance(self.work.head, Task):
            return SharedPass(self.work.head, self.route)
        avals = tuple(ShapedArray(*each) for each in self.work.operands[:2])
        return SharedOperation(None, self.work.head, avals)
