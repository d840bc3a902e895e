"""One device's share of a pass."""

import dataclasses
from collections.abc import Sequence

from jax import Array

from jaxconv._core.epilogue import Epilogue
from jaxconv._core.problem import Pass, window
from jaxconv._core.sharding import Axes
from jaxconv._core.task import Task
from jaxconv._lowering import coverage, execution
from jaxconv._lowering.decision import Basis, Route
from jaxconv._lowering.partitioning.grid import Grid
from jaxconv._lowering.partitioning.halo import Halo


@dataclasses.dataclass(frozen=True)
class SharedPass:
    task: Task
    route: Route

    @property
    def name(self) -> str:
        return self.task.pass_.name

    @property
    def layouts(self) -> Sequence[Axes]:
        return self.task.layouts

    def accepts(self, grid: Grid) -> bool:
        groups, cuts = self.task.problem.groups, grid.cuts
        if {"input", "output"} & set(cuts) and grid.cut(["group"]).parts != groups:
            return False  # a part of each group is no slice of the channels
        insists = self.route.basis is Basis.asked
        return not insists or self._serves(self._local(grid, self._halos(grid)))

    def run(self, grid: Grid, *operands: Array) -> list[Array]:
        task, (local, route) = self.task, self.share(grid)
        if self.is_complete(grid):
            return [execution.function(local, route)(*self.with_halos(grid, *operands))]
        summed = grid.lacking(task.layouts[-1])
        folded = self._halos(grid) if task.pass_ is Pass.dgrad else []
        masked = summed | {each.factor for each in folded}  # rubbish in dy would reach real inputs
        factors = [
            grid.without_rubbish(array, axes, operand.shape, masked)
            for array, axes, operand in zip(operands[:2], task.layouts, task.operands, strict=False)
        ]
        # Stock JAX exchanges its sums in the result's type, and a rerouted call sends no more.
        is_stocks = task.problem.rerouted and task.epilogue == Epilogue(task.dtype)
        run = execution.function(local if is_stocks else local.unrounded(), route)
        sums = run(*(factors if folded else self.with_halos(grid, *factors)))
        for halo in folded:
            sums = halo.fold(sums, self._first_pixel_axis + halo.index)
        return [task.epilogue.apply(grid.sum(sums, summed), operands[2:])]

    def share(self, grid: Grid) -> tuple[Task, Route]:
        """What each device runs. What won for the whole task may be unable to run a share of it."""
        local = self._local(grid, self._halos(grid))
        is_able = self._serves(local)
        return local, self.route if is_able else dataclasses.replace(self.route, algorithm="auto")

    def is_complete(self, grid: Grid) -> bool:
        """Whether a device's result needs no terms from the others."""
        is_folded = self.task.pass_ is Pass.dgrad and self._halos(grid)
        return not is_folded and not grid.lacking(self.task.layouts[-1])

    def with_halos(self, grid: Grid, x: Array, *others: Array) -> list[Array]:
        for halo in self._halos(grid):
            x = halo.extend(x, self._first_pixel_axis + halo.index)
        return [x, *others]

    @property
    def _first_pixel_axis(self) -> int:
        return len(self.task.x) - self.task.problem.rank - 1

    def _serves(self, local: Task) -> bool:
        if self.route.backend is None:
            return True
        listed = coverage.candidates(local, self.route.backend)
        return any(each.is_named(self.route.algorithm) and not each.refusal for each in listed)

    def _halos(self, grid: Grid) -> list[Halo]:
        problem = self.task.problem
        windows = map(window, problem.kernel, problem.dilation)
        axes = zip(
            problem.input,
            problem.output,
            windows,
            problem.stride,
            problem.pads,
            problem.modes,
            strict=True,
        )
        halos = (Halo(grid, i, *axis) for i, axis in enumerate(axes))
        return [each for each in halos if each.factor in grid.cuts]

    def _local(self, grid: Grid, halos: Sequence[Halo]) -> Task:
        task, problem = self.task, self.task.problem
        x_axes, w_axes, y_axes = task.plain(Pass.fprop).layouts
        x, w, y = map(grid.local, (x_axes, w_axes, y_axes), (task.x, task.w, task.y))
        first = self._first_pixel_axis
        inputs, pads = list(x[first:-1]), list(problem.pads)
        extension = list(problem.extension or [(0, 0)] * problem.rank)
        for halo in halos:
            # The planner must still see how far off centre the padding is.
            low = halo.pads[0]
            high = (halo.outputs - 1) * halo.stride + halo.extent - halo.size - low
            low, high = low + extension[halo.index][0], high + extension[halo.index][1]
            cropped = min(0, low, high)
            inputs[halo.index], pads[halo.index] = halo.length, (0, 0)
            extension[halo.index] = low - cropped, high - cropped
        groups = grid.cut(["group"]).tile(problem.groups)
        problem = dataclasses.replace(
            problem,
            input=tuple(inputs),
            output=y[first:-1],
            pads=tuple(pads),
            extension=tuple(extension),
            groups=groups,
        )
        x = (*x[:first], *inputs, x[-1])
        return dataclasses.replace(task, problem=problem, x=x, w=w, y=y)
