"""Has a pass read the frames that are cached in front of a clip where they lie."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax import lax

from jaxconv._compat import Var
from jaxconv._core.problem import Pass
from jaxconv._core.task import FilterForm, Task
from jaxconv._lowering import coverage
from jaxconv._lowering.kernel import Extra, kernel_of
from jaxconv._rewrite import equations, known, log
from jaxconv._rewrite.equations import Body

_TIME = 1  # in [batch, time, height, width, channels]


def apart(body: Body) -> Body:
    """That pays only if nothing else needs the frames joined. XLA takes a slice from its part."""
    users, outputs = equations.users_in(body.eqns), set(equations.variables(body.outputs))
    changed: dict[int, Any] = {}
    for join in filter(_joins_two_clips, body.eqns):
        (clip,) = join.outvars
        readers = [each for each in users[clip] if each.primitive is not lax.slice_p]
        if clip not in outputs and all(_reads_frames_apart(each, clip) for each in readers):
            changed |= {id(each): _with_front(each, join.invars) for each in readers}
    if not changed:
        return body
    log.note(log.Rule.cached_frames)
    eqns = [changed.get(id(each), each) for each in body.eqns]
    return body.with_equations(equations.live(eqns, body.outputs))


def _joins_two_clips(eqn: Any) -> bool:
    if not known.is_a(eqn, lax.concatenate_p) or eqn.params["dimension"] != _TIME:
        return False
    return len(eqn.invars) == 2 and all(
        each.aval.ndim == 5 and each.aval.size for each in eqn.invars
    )


def _reads_frames_apart(eqn: Any, clip: Var) -> bool:
    if not (kernel := kernel_of(eqn)) or not isinstance(task := kernel.head, Task):
        return False
    is_only_x = [each is clip for each in eqn.invars] == [True] + [False] * (len(eqn.invars) - 1)
    is_video = task.problem.rank == 3 and not task.replicas and task.dtype.kind != "c"
    if not is_only_x or not is_video or task.pass_ is Pass.dgrad or task.may_be_planar:
        return False
    plain = task.in_form(FilterForm.plain)
    return coverage.is_one_call(plain, kernel.route) and coverage.holds(
        "reads_a_front", plain, kernel.route
    )


def _with_front(eqn: Any, parts: Sequence[Var]) -> Any:
    front, rest = parts
    kernel = dataclasses.replace(eqn.params["kernel"], extra=Extra.front)
    return kernel.in_place_of(eqn.replace(invars=[rest, *eqn.invars[1:], front]))
