"""A region as a program, and the equations that bring its arrays to it and back."""

import itertools
import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._compat import Var
from jaxconv._core.program import PIXEL_REDUCTIONS, Instruction, Program
from jaxconv._core.task import Task
from jaxconv._lowering.decision import Route
from jaxconv._lowering.kernel import Kernel
from jaxconv._rewrite.fused import Head
from jaxconv._rewrite.groups.region import End, Region, Source
from jaxconv._rewrite.view import Role

_KEPT_ROLES = {
    "store": set(Role),
    "sum_pixels": {Role.sample, Role.channel},
    "max_pixels": {Role.sample, Role.channel},
    "sum_channels": {Role.sample, Role.pixel},
}


def _in_floats(task: Task) -> Task:
    """A program reads int32 as float32. If the pass writes that, the program can overwrite it."""
    epilogue = task.epilogue
    if epilogue.dtype != np.int32 or not all(each.per_channel for each in epilogue.addends):
        return task
    return replace(task, epilogue=replace(epilogue, dtype=np.dtype(np.float32)))


class Assembly:
    """Alone, or as the tail of the pass `after`. It overwrites sums that nothing else needs."""

    def __init__(self, region: Region, after: Any = None) -> None:
        self._region = region
        self._head: Head | None = after and after.params["call"].head
        self._sums = sums = after and after.outvars[0]
        self._sources = [each for each in region.sources if each.array is not sums]
        self._ends: list[End | None] = list(dict.fromkeys(region.ends.values()))
        self._keeps_sums = after is not None and self._is_needed(sums)
        self._task: Task | None = None
        if self._head and isinstance(self._head.work, Task):
            task = self._head.work.not_planar()
            self._task = task = task if self._keeps_sums else _in_floats(task)
            fitting = (
                e for e in self._ends if e and (e.op, e.dtype) == ("store", task.result.dtype)
            )
            self._sums_type = task.result.dtype
            first = None if self._keeps_sums else next(fitting, None)
            self._ends = [first, *(each for each in self._ends if each != first)]
        self._joins_samples = self._nothing_tells_samples_apart()
        self.program = self._program()
        self.inputs = [*(after.invars if after else ()), *(each.array for each in self._sources)]
        self.outputs = [*region.ends, *([sums] if self._keeps_sums else [])]

    @property
    def has_a_whole_array(self) -> bool:
        """The handler needs one, so it cannot run a program that only sums broadcasts."""
        whole = self._region.group.domain
        writes_one = any(shape == self.program.domain for shape, _ in self.program.results)
        return writes_one or any(each.own_view.domain == whole for each in self._sources)

    def run(self, route: Route, *arrays: Array) -> list[Array]:
        first = len(arrays) - len(self._sources)
        operands = list(map(self._canonical, self._sources, arrays[first:]))
        specs = list(self.program.results)
        if self._head and self._task:
            operands = [*self._head.operands(*arrays[:first]), *operands]
            specs[0] = self._task.result.shape, self._task.result.dtype
        results = Kernel(self._task, self.program, route)(*operands, results=specs)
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

    def _nothing_tells_samples_apart(self) -> bool:
        """If no operand differs between samples, the batch is treated as one sample with more
        pixels, which leaves fewer partial sums.
        """
        flow, whole = self._region.flow, self._region.group.domain
        sums = (
            flow.producers[v] for v, end in self._region.ends.items() if end.op in PIXEL_REDUCTIONS
        )
        return all(
            each.own_view.domain[:2] in (whole[:2], (1, 1)) for each in self._sources
        ) and all(
            set(flow.views[eqn.invars[0]].axes(Role.sample)) <= set(eqn.params["axes"])
            for eqn in sums
        )

    def _shape(self, roles: Collection[Role]) -> tuple[int, int, int]:
        sizes = (
            n if role in roles else 1
            for role, n in zip(Role, self._region.group.domain, strict=True)
        )
        samples, pixels, channels = sizes
        return (
            (1, samples * pixels, channels) if self._joins_samples else (samples, pixels, channels)
        )

    def _roles(self, end: End | None) -> set[Role]:
        roles = _KEPT_ROLES[end.op if end else "store"]
        return roles - {Role.sample} if self._joins_samples and Role.pixel not in roles else roles

    def _program(self) -> Program:
        count = len(self._sources)  # which is also the number of the pass's sums
        places = itertools.count()
        numbers = [count if e.array is self._sums else next(places) for e in self._region.sources]
        ends = [Instruction(e.op, count + i, (e.value,)) for i, e in enumerate(self._ends) if e]
        code = tuple(
            each._replace(immediate=numbers[each.immediate]) if each.op == "load" else each
            for each in self._region.build.finished(ends[::-1])
        )
        results = tuple(
            (self._shape(self._roles(each)), each.dtype if each else self._sums_type)
            for each in self._ends
        )
        return Program(self._shape(set(Role)), code, results)

    def _canonical(self, source: Source, array: Array) -> Array:
        view = source.own_view
        shape = self._shape(view.varying(view.shape))
        if array.size == math.prod(self.program.domain) and not view.is_transposed:
            return array  # for a reshape, XLA would compute it a second time
        if shape[1:] != self.program.domain[1:]:
            array = array.astype(np.float32)
        array = jnp.broadcast_to(array.reshape(source.aligned), view.shape)
        return view.canonical(array, shape)

    def _restored(self, value: Var, end: End, array: Array) -> Array:
        flow = self._region.flow
        if end.op == "store":
            return flow.views[value].restored(array)
        eqn = flow.producers[value]
        view = flow.views[eqn.invars[0]].only(self._roles(end))
        reduce = lax.reduce_max if end.op == "max_pixels" else lax.reduce_sum
        sums = view.summed(array, eqn.params["axes"], reduce)
        return sums.reshape(value.aval.shape).astype(value.aval.dtype)
