"""Follows images through a flat list of equations, and finds those that one pass could compute.

A value's *level* is the last of our passes that it depends on, and the number of times since then
that a whole image had to be ready, as for a sum. The element-wise operations and the sums of one
level and one domain are a *fusion group*. A group reads only from lower levels, so no two groups
can need each other.
"""

import collections
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxconv._compat import Literal, Var
from jaxconv._core import sharding
from jaxconv._core.operation import OPERATION, TYPES, Operation
from jaxconv._core.problem import Pass, is_known
from jaxconv._core.task import Task
from jaxconv._core.view import Role, View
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
    def __init__(
        self,
        body: Body,
        setting: Setting,
        left_to_xla: Collection[int],
        others: Collection[int] = (),
    ) -> None:
        """The last two have the ids of equations. `others` count as passes on one batch axis."""
        self.eqns, self.setting = body.eqns, setting
        self.outputs = set(equations.variables(body.outputs))
        self.producers = equations.producers_in(self.eqns)
        self.users = equations.users_in(self.eqns)
        self.views: dict[Var, View] = {}
        self.groups: dict[Var, Group] = {}  # of what is computed element by element, or summed
        self.passes: dict[Group, Any] = {}  # that groups follow at once
        self._left_to_xla, self._others = left_to_xla, others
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
        return is_grouped and not only_moves(eqn)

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
            if id(eqn) in self._others:
                result = eqn.outvars[0].aval
                found[id(eqn)] = View.of_image(result.shape, result.ndim - 2)
            elif eqn.primitive is OPERATION or (head and isinstance(head.work, Operation)):
                layout.note_operation()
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
            return number, 0
        level = max((self._levels[each] for each in inputs), default=(0, 0))
        if not (images := [each for each in inputs if each in self.views]):
            return level
        if self._is_our_sum(eqn, images[0]):
            self.groups[eqn.outvars[0]] = Group(level, self.views[images[0]].sizes)
        elif self.computes(eqn) and (view := self._view_after(eqn, images)):
            return self._join(eqn, view, level)
        return level[0], level[1] + 1

    def _join(self, eqn: Any, view: View, level: Level) -> Level:
        """It goes to the next level if an operand of this one is not in its group and its view."""
        (result,), group = eqn.outvars, Group(level, view.sizes)
        inputs = equations.variables(eqn.invars)
        peers = [v for v in inputs if v in self.groups and self.groups[v].level == level]
        depth = 1 + max((self._depths[each] for each in peers), default=0)
        is_apart = not only_moves(eqn) and any(self.views[v].plain() != view.plain() for v in peers)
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
        if eqn.primitive.name == "reduce_max" and not (
            role is Role.pixel and self.setting.is_for_cpu
        ):
            return False
        return role is not None and eqn.outvars[0].aval.dtype.name in TYPES

    def _view_after(self, eqn: Any, images: Sequence[Var]) -> View | None:
        result = eqn.outvars[0].aval
        if not (whole := [each for each in images if each.aval.size == result.size]):
            return None
        view = self.views[max(whole, key=self._levels.__getitem__)]
        return equations.view_after(eqn, view) if only_moves(eqn) else view.reshaped(result.shape)
