"""Follows images through a flat list of equations, and finds those that one pass could compute.

A value's *level* is the last of our passes that it depends on, and the number of times since then
that a whole image had to be ready, as for a sum. The element-wise operations and the sums of one
level and one domain need nothing that needs them, so together they are a *wave*.
"""

import collections
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jaxconv._compat import Literal, Var
from jaxconv._core.operation import OPERATION, TYPES
from jaxconv._core.primitives import PRIMITIVES
from jaxconv._core.problem import Pass, is_known
from jaxconv._lowering.layout import ProgramLayout
from jaxconv._rewrite import arithmetic, equations
from jaxconv._rewrite.equations import IDENTITIES, Atom
from jaxconv._rewrite.setting import Setting
from jaxconv._rewrite.view import Role, View

Level = tuple[int, int]

IMAGE_PASSES = (PRIMITIVES[Pass.fprop], PRIMITIVES[Pass.dgrad])
_REDUCTIONS = ("reduce_sum", "reduce_max")
_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim", *IDENTITIES)


class Wave(NamedTuple):
    level: Level
    domain: tuple[int, ...]


def is_array(atom: Atom) -> bool:
    """Of a kind that a program can read."""
    aval = atom.aval
    is_typed = str(getattr(aval, "dtype", None)) in arithmetic.ARRAY_TYPES
    return is_typed and not hasattr(aval, "inner_aval") and is_known(aval.shape) and aval.size > 0


def only_moves(eqn: Any) -> bool:
    """Whether its result has its operand's elements, once each."""
    name = eqn.primitive.name
    if name not in ("transpose", *_RESHAPES) or len(eqn.invars) != 1:
        return False
    if name == "reshape" and eqn.params.get("dimensions") is not None:
        return False
    return is_array(eqn.invars[0]) and eqn.invars[0].aval.size == eqn.outvars[0].aval.size


def spreads(eqn: Any) -> bool:
    is_broadcast = eqn.primitive.name == "broadcast_in_dim" and not only_moves(eqn)
    return is_broadcast and not isinstance(eqn.invars[0], Literal)


def summed_role(view: View, axes: Sequence[int]) -> Role | None:
    """One that a sum over those axes covers whole."""
    roles = (Role.pixel, Role.channel)
    return next((role for role in roles if set() < set(view.axes(role)) <= set(axes)), None)


class Flow:
    def __init__(
        self,
        eqns: Sequence[Any],
        outputs: Sequence[Atom],
        setting: Setting,
        others: Collection[int] = (),
    ) -> None:
        """`others` are the ids of more equations that count as passes, with one axis of samples."""
        self.eqns, self.setting = eqns, setting
        self.outputs = set(equations.variables(outputs))
        self.producers = equations.producers_in(eqns)
        self.users: dict[Var, list[Any]] = collections.defaultdict(list)
        self.views: dict[Var, View] = {}
        self.waves: dict[Var, Wave] = {}  # of what is computed element by element, or summed
        self.passes: dict[Wave, Any] = {}  # that waves follow at once
        self._levels: dict[Var, Level] = collections.defaultdict(lambda: (0, 0))
        # Of the passes' images: the spatial axes and whether the channels come before them; and
        # the sizes of their batches and pixels, which tell other images from filters.
        self._layouts: dict[tuple[int, bool], None] = {}
        self._images: set[tuple[int, ...]] = set()

        self._places = {value: i for i, eqn in enumerate(eqns) for value in eqn.outvars}

        self._others = others

        ranks = self._channels_last_passes()
        after_effects = (0, 0)
        for number, eqn in enumerate(eqns, 1):
            inputs = equations.variables(eqn.invars)
            for each in dict.fromkeys(inputs):
                self.users[each].append(eqn)
                self._guess_view(each)
            level = max((self._levels[each] for each in inputs), default=(0, 0))
            if id(eqn) in ranks:
                level = self._start(eqn, ranks[id(eqn)], (number, 0))
            elif not self._joins_a_wave(eqn, level) and any(each in self.views for each in inputs):
                level = level[0], level[1] + 1
            if eqn.effects:
                level = after_effects = max(level, after_effects)
            self._levels.update(dict.fromkeys(eqn.outvars, level))

    def computes(self, eqn: Any) -> bool:
        """Whether a program could compute its result element by element."""
        is_light = only_moves(eqn) or arithmetic.is_supported(eqn)
        return is_light and self._may_change(eqn) and is_array(eqn.outvars[0])

    def place(self, atom: Atom) -> int:
        """It comes after those of its operands."""
        return -1 if isinstance(atom, Literal) else self._places.get(atom, -1)

    def is_sum(self, eqn: Any) -> bool:
        """A maximum over the pixels counts as one."""
        return eqn.primitive.name in _REDUCTIONS and eqn.outvars[0] in self.waves

    def wave_of(self, eqn: Any) -> Wave | None:
        """None for a pass, which needs its operands whole."""
        is_pass = eqn.primitive in IMAGE_PASSES or id(eqn) in self._others
        return None if is_pass or not eqn.outvars else self.waves.get(eqn.outvars[0])

    def _may_change(self, eqn: Any) -> bool:
        return bool(self.setting.algorithm_of(eqn)) and not eqn.effects

    def _channels_last_passes(self) -> dict[int, int]:
        """With their ranks. A program around a planar pass would bring its transposes back."""
        layout, found, is_for_cpu = ProgramLayout(), {}, self.setting.is_for_cpu
        for eqn in self.eqns:
            if id(eqn) in self._others:
                found[id(eqn)] = eqn.outvars[0].aval.ndim - 2
            if eqn.primitive is OPERATION:
                layout.note_operation()
            if eqn.primitive in PRIMITIVES.values():
                task = eqn.params["task"]
                is_planar = is_for_cpu and layout.settle(task, "cpu").may_be_planar
                if eqn.primitive in IMAGE_PASSES and not is_planar and is_array(eqn.outvars[0]):
                    found[id(eqn)] = task.problem.rank
                    self._layouts[task.problem.rank, task.problem.channels_first] = None
                    self._images |= {
                        tuple(n for n in each[:-1] if n > 1) for each in (task.x, task.y)
                    }
        return found

    def _start(self, eqn: Any, rank: int, level: Level) -> Level:
        (result,) = eqn.outvars
        view = self.views[result] = View.of_image(result.aval.shape, rank)
        self.waves[result] = wave = Wave(level, view.domain)
        self.passes[wave] = eqn
        return level

    def _guess_view(self, value: Var) -> None:
        """For an image that no pass has just made. A wrong guess costs only speed."""
        if value in self.views or not is_array(value):
            return
        shape, source = value.aval.shape, self.producers.get(value)
        is_pooled = source is not None and source.primitive is OPERATION
        for rank, channels_first in self._layouts:
            if len(shape) <= rank:
                continue
            view = View.of_image(shape, rank, channels_first and not is_pooled)
            sizes = tuple(shape[axis] for axis in view.axes(Role.sample) + view.axes(Role.pixel))
            if sizes in self._images and min(view.domain[1:]) > 1:
                self.views[value] = view
                return

    def _joins_a_wave(self, eqn: Any, level: Level) -> bool:
        """A sum joins one too, but its result comes after that."""
        images = [each for each in equations.variables(eqn.invars) if each in self.views]
        if not images or not eqn.outvars:
            return False
        result = eqn.outvars[0]
        if eqn.primitive.name in _REDUCTIONS:
            summed = self.views[images[0]]
            role = summed_role(summed, eqn.params["axes"])
            is_ours = role is not None and result.aval.dtype.name in TYPES
            if eqn.primitive.name == "reduce_max":
                is_ours &= role is Role.pixel and self.setting.is_for_cpu
            if is_ours and self._may_change(eqn):
                self.waves[result] = Wave(level, summed.domain)
            return False
        if view := self.computes(eqn) and self._view_after(eqn, images):
            self.views[result], self.waves[result] = view, Wave(level, view.domain)
        return bool(view)

    def _view_after(self, eqn: Any, images: Sequence[Var]) -> View | None:
        result = eqn.outvars[0].aval
        if not (whole := [each for each in images if each.aval.size == result.size]):
            return None
        view = self.views[max(whole, key=self._levels.__getitem__)]
        if eqn.primitive.name == "transpose":
            return view.transposed(eqn.params["permutation"])
        return view if view.shape == result.shape else view.reshaped(result.shape)
