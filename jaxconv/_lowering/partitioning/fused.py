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

from jaxconv._core import evaluation
from jaxconv._core.problem import Shape
from jaxconv._core.program import REDUCTIONS, ROW_SUM, Program
from jaxconv._core.sharding import Axes, numbered
from jaxconv._core.view import Role
from jaxconv._lowering import coverage, custom_call
from jaxconv._lowering.decision import Route
from jaxconv._lowering.generated.work import Work
from jaxconv._lowering.partitioning.grid import Grid
from jaxconv._lowering.partitioning.operations import SharedOperation
from jaxconv._lowering.partitioning.passes import SharedPass
from jaxconv._runtime.compiler import CompileError


def _summed(grid: Grid, image: Axes, total: Axes) -> set[str]:
    """The factors that are cut, and over which that image is summed for that total."""
    return grid.lacking(total) - grid.lacking(image)


@dataclasses.dataclass(frozen=True)
class SharedProgram:
    head: SharedPass | SharedOperation | None
    program: Program
    route: Route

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
        run = self._on_cpu if self.route.is_ours_on_cpu else self._on_cuda
        results = run(grid, program, operands[:first], [*operands[first:], *masks])
        layouts = self.layouts[len(operands) :]
        return [
            each
            if end == "store"
            else (grid.max if end == "max_pixels" else grid.sum)(
                each, _summed(grid, self._image, axes)
            )
            for each, end, axes in zip(results, program.ends, layouts, strict=True)
        ]

    def _on_cpu(
        self, grid: Grid, program: Program, own: Sequence[Array], others: Sequence[Array]
    ) -> list[Array]:
        if (head := self.head) is None:
            return custom_call.program(program, *others)
        if isinstance(head, SharedOperation) and head.is_complete(grid):
            return custom_call.fused_operation(head.operation, program, *own, *others)
        if isinstance(head, SharedPass) and head.is_complete(grid):
            task, route = head.share(grid)
            if coverage.takes_a_tail(task, route):
                return custom_call.fused(
                    route, task, program, *head.with_halos(grid, *own), *others
                )
        return custom_call.program(program, *others, sums=head.run(grid, *own)[0])

    def _on_cuda(
        self, grid: Grid, program: Program, own: Sequence[Array], others: Sequence[Array]
    ) -> list[Array]:
        head, channels = self.head, self._factors(Role.channel) & set(grid.cuts)
        lacks_channels = bool(channels and program.places_of(ROW_SUM))
        if head and head.is_complete(grid) and not lacks_channels:
            if isinstance(head, SharedPass):
                arrays = [*head.with_halos(grid, *own), *others]
                work = Work.of(head.share(grid)[0], program, arrays)
            else:
                work = Work.of(head.operation, program, arrays := [*own, *others])
            if results := self._generated(work, arrays):
                return results
        if isinstance(head, SharedOperation):
            own = [evaluation.pooled(program, others, own[0]), own[1]]
        sums = head.run(grid, *own) if head else []
        alone = self._generated(Work.of(None, program, [*sums, *others]), [*sums, *others])

        def sum_rows(terms: Array, axes: Sequence[int]) -> Array:
            real = grid.without_rubbish(terms, self._image, self.program.domain.shape, channels)
            return grid.sum(real.sum(axes, keepdims=True), channels)

        return alone or evaluation.results(program, others, next(iter(sums), None), sum_rows)

    def _generated(self, work: Work, arrays: Sequence[Array]) -> list[Array] | None:
        """What won for a share of the batch may be unable to run another kind of share."""
        backend = self.route.backend
        assert backend is not None
        if work.excess(backend):
            return None
        kernel = work.planned(backend, self.route.algorithm) or work.planned(backend, "auto")
        try:
            return work.call(backend, kernel.full_name, *arrays) if kernel else None
        except CompileError:
            return None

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
            if (
                is_real := grid.real(self._image, whole.domain.shape, self._factors(role))
            ) is not None:
                program = program.masked(role)
                masks.append(jnp.broadcast_to(is_real, program.operands[-1]).astype(np.float32))
        return program, masks

    def _factors(self, role: Role) -> set[str]:
        axes = zip(self._image, self.program.domain.roles, strict=True)
        return {each.name for factors, own in axes if own is role for each in factors}

    @property
    def _image(self) -> Axes:
        return self.head.layouts[-1] if self.head else numbered("axis", self.program.domain.shape)

    def _layout(self, shape: Shape) -> Axes:
        axes = zip(self._image, shape, self.program.domain.shape, strict=True)
        return tuple(factors if size == whole else () for factors, size, whole in axes)
