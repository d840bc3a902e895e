"""A region as a program, and the equations that bring its arrays to it and back."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._compat import Var
from jaxconv._core.operation import Operation, Spec
from jaxconv._core.problem import Shape, permuted
from jaxconv._core.program import POOLED, REDUCTIONS, Instruction, Program
from jaxconv._core.task import Task
from jaxconv._core.view import Role, View
from jaxconv._lowering.decision import Route
from jaxconv._lowering.kernel import Kernel
from jaxconv._rewrite.fused import Head
from jaxconv._rewrite.groups.region import End, Region, Source


def _in_floats(task: Task) -> Task:
    """A program reads int32 as float32. If the pass writes that, the program can overwrite it."""
    epilogue = task.epilogue
    if epilogue.dtype != np.int32 or not all(each.per_channel for each in epilogue.addends):
        return task
    return replace(task, epilogue=replace(epilogue, dtype=np.dtype(np.float32)))


def _kept_roles(end: End | None) -> set[Role]:
    summed = end and (Role.channel if end.is_row else REDUCTIONS.get(end.op))
    return {role for role in Role if role is not summed}


def _size(source: Source) -> int:
    """Of the array that the program would read."""
    return math.prod(source.own_view.shape)


class Assembly:
    """Alone, or as the tail of the pass `after`. It overwrites sums that nothing else needs."""

    def __init__(self, region: Region, after: Any = None) -> None:
        self._region, self._is_for_cpu = region, region.flow.setting.is_for_cpu
        self._head: Head | None = after and after.params["call"].head
        self._sums = sums = after and after.outvars[0]
        self._ends: list[End | None] = list(dict.fromkeys(region.ends.values()))
        self._keeps_sums = after is not None and self._is_needed(sums)
        self.work: Task | Operation | None = self._head and self._head.work
        if isinstance(self.work, Task):
            task = self.work.not_planar()
            self.work = _in_floats(task) if self._is_for_cpu and not self._keeps_sums else task
        if self._head:
            self._image: Shape = self._head.kernel.outvars[0].aval.shape
            work = self.work
            self._sums_type = work.result.dtype if isinstance(work, Task) else sums.aval.dtype
            fitting = (
                e
                for e in self._ends
                if e and (e.op, e.dtype, e.is_row) == ("store", self._sums_type, False)
            )
            first = None if self._keeps_sums else next(fitting, None)
            self._ends = [first, *(each for each in self._ends if each != first)]
            if self._keeps_sums and not self._is_for_cpu:  # There only a store writes anything.
                self._ends[0] = End("store", region.value_of(sums), self._sums_type)
        self._sources = [each for each in region.sources if each.array is not sums]
        self._samples = self._fewest_samples(whole := self._whole_view())
        self._domain = self._joined(whole)
        self._sources = [each._replace(view=self._joined(each.view)) for each in self._sources]
        self.program = self._program()
        self.inputs = [*(after.invars if after else ()), *(each.array for each in self._sources)]
        if region.pooled:  # The kernel computes x, so any image of its type can take its place.
            self.inputs[1] = region.pooled.stand_in
        self.outputs = [*region.ends, *([sums] if self._keeps_sums else [])]

    @property
    def has_a_whole_array(self) -> bool:
        """The handler needs one, so it cannot run a program that only sums broadcasts."""
        whole = self._domain.sizes
        writes_one = any(shape == self._domain.shape for shape, _ in self.program.results)
        return writes_one or any(each.own_view.sizes == whole for each in self._sources)

    @property
    def operand_specs(self) -> tuple[Spec, ...]:
        """Those of the kernel on CUDA, where each array keeps its type."""
        own = (each.aval for each in self._head.kernel.invars) if self._head else ()
        types = (each.array.aval.dtype for each in self._sources)
        return *((a.shape, a.dtype) for a in own), *zip(self.program.operands, types, strict=True)

    def run(self, route: Route, *arrays: Array) -> list[Array]:
        kernel = Kernel(self.work, self.program, route)
        return self.around(lambda *each: kernel(*each, results=self.program.results), *arrays)

    def operands(self, *arrays: Array) -> list[Array]:
        """Those of the kernel, from the user's."""
        first = len(arrays) - len(self._sources)
        own = self._head.operands(*arrays[:first]) if self._head else []
        return [*own, *map(self._canonical, self._sources, arrays[first:])]

    def around(self, kernel: Callable[..., Sequence[Array]], *arrays: Array) -> list[Array]:
        """The user's results, by a function that gives the program's."""
        results = kernel(*self.operands(*arrays))
        ends = self._region.ends.items()
        restored = [self._restored(v, end, results[self._ends.index(end)]) for v, end in ends]
        if self._keeps_sums:
            restored.append(self._region.flow.views[self._sums].restored(results[0]))
        return restored

    def _is_needed(self, value: Var) -> bool:
        """By anything but this region, once that has written its results."""
        flow, ends = self._region.flow, self._region.ends
        waiting, seen = [value], set()
        while waiting:
            if (each := waiting.pop()) in seen or each in ends:
                continue
            seen.add(each)
            if each in flow.outputs or any(
                flow.group_of(u) != self._region.group for u in flow.users[each]
            ):
                return True
            waiting += [user.outvars[0] for user in flow.users[each]]
        return False

    def _whole_view(self) -> View:
        """It keeps the user's axes, since any of them may be sharded."""
        if work := self.work:
            return View.of_image(
                self._image, work.problem.rank if isinstance(work, Task) else work.rank
            )
        whole = self._region.group.sizes
        views = [each.view for each in self._sources if each.own_view.sizes == whole]
        return [*views, *map(self._view_of, self._region.ends)][0].in_order()

    def _view_of(self, result: Var) -> View:
        """That of the image which is summed for it, or which is stored as it."""
        flow = self._region.flow
        is_sum = self._region.ends[result].op in REDUCTIONS
        return flow.views[flow.producers[result].invars[0] if is_sum else result]

    def _fewest_samples(self, view: View) -> int:
        """The samples that nothing tells apart count as one with more pixels.

        That leaves less to set up, and fewer partial sums. A replica is always told apart.
        """
        replicas = math.prod(self.work.replicas) if isinstance(self.work, Task) else 1
        sizes = permuted(view.shape, view.axes(Role.sample))
        counts = itertools.accumulate(sizes, operator.mul, initial=1)
        return next(n for n in counts if n >= replicas and self._suffice(n))

    def _suffice(self, samples: int) -> bool:
        """Whether no operand has to be repeated for so few, and no sum mixes what it should not."""
        for source in self._sources:
            view = source.view.with_samples(samples)
            if view is None or _size(source._replace(view=view)) > _size(source):
                return False
        for result, end in self._region.ends.items():
            if end.op in REDUCTIONS:
                view = self._view_of(result).with_samples(samples)
                summed = set(self._region.flow.producers[result].params["axes"])
                if view is None or not summed.issuperset(view.axes(REDUCTIONS[end.op])):
                    return False
        return True

    def _joined(self, view: View) -> View:
        joined = view.with_samples(self._samples)
        assert joined is not None
        return joined

    def _program(self) -> Program:
        count = len(self._sources)  # which is also the number of the pass's sums
        places = itertools.count()
        numbers = [count if e.array is self._sums else next(places) for e in self._region.sources]
        ends = [Instruction(e.op, count + i, (e.value,)) for i, e in enumerate(self._ends) if e]
        if pooled := self._region.pooled:
            ends.append(Instruction(POOLED, 0, (pooled.value,)))
        code = tuple(
            each._replace(immediate=numbers[each.immediate]) if each.op == "load" else each
            for each in self._region.build.finished(ends[::-1])
        )
        results = tuple(
            (self._domain.only(_kept_roles(each)).shape, each.dtype if each else self._sums_type)
            for each in self._ends
        )
        return Program(self._domain, code, tuple(map(self._operand_shape, self._sources)), results)

    def _operand_shape(self, source: Source) -> Shape:
        view = source.own_view
        # One device needs no reshape, for which XLA would compute the array a second time.
        is_whole = source.array.aval.size == math.prod(self._domain.shape)
        if is_whole and not view.is_transposed and self._region.flow.setting.devices == 1:
            return tuple(source.array.aval.shape)
        return self._domain.only(view.varying(view.shape)).shape

    def _canonical(self, source: Source, array: Array) -> Array:
        view, shape = source.own_view, self._operand_shape(source)
        if array.size == math.prod(self._domain.shape) and not view.is_transposed:
            return array.reshape(shape)
        if self._is_for_cpu and view.sizes[1:] != self._domain.sizes[1:]:
            array = array.astype(np.float32)
        array = jnp.broadcast_to(array.reshape(source.aligned), view.shape)
        return view.canonical(array, shape)

    def _restored(self, value: Var, end: End, array: Array) -> Array:
        view = self._view_of(value)
        if end.op == "store":
            return view.restored(array)
        axes = self._region.flow.producers[value].params["axes"]
        reduce = lax.reduce_max if end.op == "max_pixels" else lax.reduce_sum
        sums = self._joined(view).only(_kept_roles(end)).summed(array, axes, reduce)
        return sums.reshape(value.aval.shape).astype(value.aval.dtype)
