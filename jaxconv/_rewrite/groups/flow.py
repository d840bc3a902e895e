"""Follows images through a flat list of equations, and finds those that one pass could compute.

A value's *level* is the last of our passes that it depends on, and the number of times since then
that a whole image had to be ready, as for a sum. The element-wise operations and the sums of one
level and one domain are a *fusion group*. A group reads only from lower levels, so no two groups
can need each other.

A CUDA kernel whose tile has all the channels can also sum over those, and go on. Such a sum and
what follows from it are *row values*. They stay in the group of that kernel's pass.
"""

import collections
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxconv._compat import Literal, Var
from jaxconv._core import sharding
from jaxconv._core.operation import OPERATION, TYPES, Operation
from jaxconv._core.pooling import MaxPoolGradient
from jaxconv._core.problem import Pass, is_known
from jaxconv._core.task import Task
from jaxconv._core.view import Role, View
from jaxconv._lowering.generated.work import has_whole_rows
from jaxconv._lowering.layout import ProgramLayout
from jaxconv._rewrite import equations, known, log
from jaxconv._rewrite.equations import Atom, Body, only_moves
from jaxconv._rewrite.fused import head_in
from jaxconv._rewrite.groups import arithmetic
from jaxconv._rewrite.setting import Setting

Level = tuple[int, int]

_REDUCTIONS = ("reduce_sum", "reduce_max")
_MAX_DEPTH = 64  # of the equations in one group that follow each other


class Group(NamedTuple):
    level: Level
    sizes: tuple[int, ...]  # of its domain: the samples, the pixels and the channels


def is_array(atom: Atom) -> bool:
    """Whether it is of a kind that a program can read."""
    aval = atom.aval
    is_typed = arithmetic.type_name(getattr(aval, "dtype", None)) in arithmetic.ARRAY_TYPES
    if not is_typed or hasattr(aval, "inner_aval") or sharding.awaits_a_sum(aval):
        return False
    return is_known(aval.shape) and aval.size > 0


def summed_role(view: View, axes: Sequence[int]) -> Role | None:
    """One that a sum over those axes covers whole."""
    roles = (Role.pixel, Role.channel)
    return next((role for role in roles if set() < set(view.axes(role)) <= set(axes)), None)


class Flow:
    def __init__(self, body: Body, setting: Setting, left_to_xla: Collection[int]) -> None:
        """`left_to_xla` has the ids of equations."""
        self.eqns, self.setting = body.eqns, setting
        self.outputs = set(equations.variables(body.outputs))
        self.producers = equations.producers_in(self.eqns)
        self.users = equations.users_in(self.eqns)
        self.views: dict[Var, View] = {}
        self.groups: dict[Var, Group] = {}  # of what is computed element by element, or summed
        self.passes: dict[Group, Any] = {}  # that groups follow at once
        self.rows: set[Var] = set()  # Their views have one channel.
        self._left_to_xla = left_to_xla
        self._with_rows: dict[Level, Group] = {}
        self._computable = {id(each) for each in self.eqns if self._is_computable(each)}
        self._levels: dict[Var, Level] = collections.defaultdict(lambda: (0, 0))
        self._depths: dict[Var, int] = collections.defaultdict(int)
        self._places = {value: i for i, eqn in enumerate(self.eqns) for value in eqn.outvars}
        # These tell other images from filters. A layout is the number of spatial axes and whether
        # the channels come before them, and an image is the sizes of its batch and its pixels.
        self._layouts: dict[tuple[int, bool], None] = {}
        self._images: set[tuple[int, ...]] = set()

        self._pass_views = self._channels_last_passes()
        after_effects = (0, 0)
        for number, eqn in enumerate(self.eqns, 1):
            level = self._visit(eqn, number)
            if eqn.effects:
                level = after_effects = max(level, after_effects)
            self._levels.update(dict.fromkeys(eqn.outvars, level))

    def computes(self, eqn: Any) -> bool:
        """Whether a program could compute its result element by element."""
        return id(eqn) in self._computable

    def place(self, atom: Atom) -> int:
        """It comes after those of its operands."""
        return -1 if isinstance(atom, Literal) else self._places.get(atom, -1)

    def is_sum(self, eqn: Any) -> bool:
        """A maximum over the pixels counts as one."""
        is_grouped = eqn.primitive.name in _REDUCTIONS and eqn.outvars[0] in self.groups
        return is_grouped and not only_moves(eqn) and eqn.outvars[0] not in self.rows

    def is_row_sum(self, eqn: Any) -> bool:
        is_sum = eqn.primitive.name == "reduce_sum" and not only_moves(eqn)
        return is_sum and eqn.outvars[0] in self.rows

    def spreads_a_row(self, eqn: Any) -> bool:
        """Whether it repeats a row value for every channel."""
        return equations.spreads(eqn) and eqn.outvars[0] in self.groups

    def partial_type(self, reduction: Any) -> np.dtype:
        """The type of a kernel's share of it. Devices exchange no wider a type than stock's."""
        is_shared = self.setting.devices > 1
        return np.dtype(reduction.outvars[0].aval.dtype if is_shared else np.float32)

    def group_of(self, eqn: Any) -> Group | None:
        """A pass has none, since it needs its operands whole."""
        is_pass = id(eqn) in self._pass_views
        return None if is_pass or not eqn.outvars else self.groups.get(eqn.outvars[0])

    def _is_computable(self, eqn: Any) -> bool:
        is_light = only_moves(eqn) or arithmetic.is_supported(eqn)
        return is_light and self._may_take(eqn) and is_array(eqn.outvars[0])

    def _may_take(self, eqn: Any) -> bool:
        is_free = id(eqn) not in self._left_to_xla and not known.doubt(eqn)
        return is_free and bool(self.setting.algorithm_of(eqn))

    def _channels_last_passes(self) -> dict[int, View | None]:
        """With their results' views. A program around a planar pass would bring transposes back."""
        layout, is_for_cpu = ProgramLayout(), self.setting.is_for_cpu
        found: dict[int, View | None] = {}
        for eqn in self.eqns:
            head = head_in(eqn)
            if eqn.primitive is OPERATION:
                layout.note_operation()
            elif head and isinstance(head.work, Operation):
                layout.note_operation()
                is_planar = is_for_cpu and head.kernel.outvars[0].aval.shape[-1] == 1
                if isinstance(head.work, MaxPoolGradient) and not is_planar:
                    found[id(eqn)] = head.view
            elif head and isinstance(task := head.work, Task):
                is_planar = is_for_cpu and layout.settle(task, "cpu").may_be_planar
                if task.pass_ is not Pass.wgrad and not is_planar and is_array(eqn.outvars[0]):
                    found[id(eqn)] = head.view
                    self._layouts[task.problem.rank, task.problem.channels_first] = None
                    self._images |= {
                        tuple(n for n in each[:-1] if n > 1) for each in (task.x, task.y)
                    }
        return found

    def _visit(self, eqn: Any, number: int) -> Level:
        """Returns the level of its results."""
        inputs = equations.variables(eqn.invars)
        for each in inputs:
            self._guess_view(each)
        if id(eqn) in self._pass_views:
            if view := self._pass_views[id(eqn)]:
                self.views[eqn.outvars[0]] = view
                self.groups[eqn.outvars[0]] = group = Group((number, 0), view.sizes)
                self.passes[group] = eqn
                work = eqn.params["call"].head.work
                if self.setting.is_for_cuda and isinstance(work, Task) and has_whole_rows(work):
                    self._with_rows[group.level] = group
            return number, 0
        level = max((self._levels[each] for each in inputs), default=(0, 0))
        images = [each for each in inputs if each in self.views and each not in self.rows]
        if level in self._with_rows and self._joins_as_a_row(eqn, self._with_rows[level], images):
            return level
        rows = [each for each in inputs if each in self.rows and self._levels[each] == level]
        if not images:
            return (level[0], level[1] + 1) if rows else level
        if self._is_our_sum(eqn, images[0]):
            self.groups[eqn.outvars[0]] = Group(level, self.views[images[0]].sizes)
        elif self.computes(eqn) and (view := self._view_after(eqn, images)):
            return self._join(eqn, view, level)
        return level[0], level[1] + 1

    def _joins_as_a_row(self, eqn: Any, group: Group, images: Sequence[Var]) -> bool:
        """It does if it makes a row value, or makes an image from row values and no other image."""
        own = [v for v in equations.variables(eqn.invars) if self.groups.get(v) == group]
        if (
            len(eqn.outvars) != 1
            or not own
            or not self._may_take(eqn)
            or not is_array(eqn.outvars[0])
        ):
            return False
        (result,), depth = eqn.outvars, 1 + max(self._depths[each] for each in own)
        if not all(each in self.views and not self.views[each].is_transposed for each in own):
            return False
        view = self._row_view(eqn, self.views[own[0]], bool(images))
        if view is None or view.is_transposed or depth > _MAX_DEPTH:
            return False
        if view.sizes not in (group.sizes, (*group.sizes[:2], 1)):
            return False
        self.views[result], self.groups[result], self._depths[result] = view, group, depth
        if view.sizes != group.sizes:
            log.note(log.Rule.row)
            self.rows.add(result)
        return True

    def _row_view(self, eqn: Any, view: View, reads_an_image: bool) -> View | None:
        """That of its result, if `view` is that of its first operand in the group."""
        shape = eqn.outvars[0].aval.shape
        if reads_an_image:
            is_sum = eqn.primitive.name == "reduce_sum" and eqn.outvars[0].aval.dtype.name in TYPES
            is_whole = is_sum and summed_role(view, eqn.params["axes"]) is Role.channel
            if is_whole and eqn.outvars[0].aval.size == math.prod(view.sizes[:2]):
                return view.only({Role.sample, Role.pixel}).reshaped(shape)
            return None
        if only_moves(eqn):
            return equations.view_after(eqn, view)
        if equations.spreads(eqn):
            aligned = view.reshaped(equations.aligned_operand(eqn))
        else:
            aligned = view if self.computes(eqn) and len(view.shape) == len(shape) else None
        if aligned is None:
            return None
        axes = zip(aligned.roles, aligned.shape, shape, strict=True)
        return View.of(shape, (role if old == new else Role.channel for role, old, new in axes))

    def _join(self, eqn: Any, view: View, level: Level) -> Level:
        """It goes to the next level if an operand of this one is not in its group and its view."""
        (result,), group = eqn.outvars, Group(level, view.sizes)
        inputs = equations.variables(eqn.invars)
        peers = [v for v in inputs if v in self.groups and self.groups[v].level == level]
        depth = 1 + max((self._depths[each] for each in peers), default=0)
        fitting = {view.plain(), view.only({Role.sample, Role.pixel}).plain()}
        is_apart = not only_moves(eqn) and any(self.views[v].plain() not in fitting for v in peers)
        if depth > _MAX_DEPTH:
            log.note(log.Rule.long_group)
        if is_apart or depth > _MAX_DEPTH:
            group, depth = Group((level[0], level[1] + 1), view.sizes), 1
        self.views[result], self.groups[result], self._depths[result] = view, group, depth
        return group.level

    def _guess_view(self, value: Var) -> None:
        """For an image that no pass has just made. A wrong guess costs only speed."""
        if value in self.views or not is_array(value):
            return
        shape = value.aval.shape
        guesses = [View.of_image(shape, *each) for each in self._layouts if len(shape) > each[0]]
        head = head_in(self.producers.get(value))
        if head and head.view and isinstance(head.work, Operation):
            guesses = [head.view]
        for view in guesses:
            sizes = tuple(shape[axis] for axis in view.axes(Role.sample) + view.axes(Role.pixel))
            if sizes in self._images and min(view.sizes[1:]) > 1:
                self.views[value] = view
                return

    def _is_our_sum(self, eqn: Any, image: Var) -> bool:
        if eqn.primitive.name not in _REDUCTIONS or not self._may_take(eqn):
            return False
        role = summed_role(self.views[image], eqn.params["axes"])
        is_peak = eqn.primitive.name == "reduce_max"
        if (is_peak or not self.setting.is_for_cpu) and role is not Role.pixel:
            return False
        if is_peak and not self.setting.is_for_cpu:
            return False
        return role is not None and eqn.outvars[0].aval.dtype.name in TYPES

    def _view_after(self, eqn: Any, images: Sequence[Var]) -> View | None:
        result = eqn.outvars[0].aval
        if not (whole := [each for each in images if each.aval.size == result.size]):
            return None
        view = self.views[max(whole, key=self._levels.__getitem__)]
        return equations.view_after(eqn, view) if only_moves(eqn) else view.reshaped(result.shape)
