"""Which of the groups' values are written to memory. Any other is computed again where needed."""

import collections
import functools
from collections.abc import Collection
from typing import Any

import numpy as np

from jaxconv._compat import Var
from jaxconv._rewrite import equations, log
from jaxconv._rewrite.equations import only_moves
from jaxconv._rewrite.groups.flow import Flow, Group

# To compute a value again may take this many arrays, and this many operations.
_MAX_SOURCES = 2
_MAX_STEPS = 40
_MAX_FOR_LOOPS = 2  # images that one group stores for XLA's loops

# XLA fuses these with what comes before them, as it does an element-wise operation.
_LOOPS = {"argmax", "argmin", "broadcast_in_dim", "concatenate", "dynamic_slice", "pad", "rev"}
_LOOPS |= {"slice", "stack", *(f"reduce_{n}" for n in ("and", "max", "min", "or", "prod", "sum"))}
# These need their operands in memory, though their results may have the same shape.
_WHOLE = {"conv_general_dilated", "dot_general", "fft", "sort", "cumsum", "cumprod", "cummax"}


def stored_values(flow: Flow, pinned: Collection[Var]) -> set[Var]:
    """The `pinned` values are among them."""
    stored = _needed_whole(flow, {*flow.outputs, *pinned})
    stored -= _cheaper_to_compute(flow, stored - {*flow.outputs, *pinned})
    # XLA's loop over the pixels computes any other row value from these, for next to nothing.
    row_sums = {each for each in flow.rows if flow.is_row_sum(flow.producers[each])}
    stored = (stored - flow.rows) | row_sums | flow.rows.intersection(pinned)
    members: dict[Group, list[Any]] = {group: [] for group in flow.passes}
    for eqn in flow.eqns:
        if (group := flow.group_of(eqn)) in members and not flow.is_sum(eqn):
            members[group].append(eqn)
    for group, eqns in members.items():
        stored |= _in_place_of_the_sums(flow, flow.passes[group].outvars[0], eqns, stored)
    _add_costly(flow, stored)
    return (
        stored - (row_sums - _read_later(flow, stored - row_sums) - set(pinned))
        if row_sums
        else stored
    )


def _read_later(flow: Flow, stored: set[Var]) -> set[Var]:
    """The values that work outside their own group needs, to compute those that are not stored."""
    needed: set[Var] = set()
    for eqn in reversed(flow.eqns):
        if not flow.group_of(eqn) or flow.is_sum(eqn):
            continue
        if (result := eqn.outvars[0]) in needed or is_used_later(flow, result):
            needed.add(result)
            if (result not in stored or flow.spreads_a_row(eqn)) and not flow.is_row_sum(eqn):
                needed.update(equations.variables(eqn.invars))
    return needed


def is_used_later(flow: Flow, value: Var) -> bool:
    group = flow.groups.get(value)
    return value in flow.outputs or any(flow.group_of(each) != group for each in flow.users[value])


def _needed_whole(flow: Flow, stored: set[Var]) -> set[Var]:
    """XLA reads whole arrays, and it is XLA that moves an array which is stored in two shapes."""
    for eqn in reversed(flow.eqns):
        if not flow.group_of(eqn) or (only_moves(eqn) and eqn.outvars[0] in stored):
            stored.update(equations.variables(eqn.invars))
    return stored


def _cheaper_to_compute(flow: Flow, stored: set[Var]) -> set[Var]:
    """XLA's loops can compute their operands on the way, from an image that is stored once.

    That saves a write and an array for each of a group's values that only such loops read.
    """
    by_group = collections.defaultdict(list)
    for value in stored & flow.groups.keys():
        eqn = flow.producers[value]
        if flow.computes(eqn) and not only_moves(eqn) and _goes_only_to_loops(flow, value):
            by_group[flow.groups[value]].append(value)
    # On a GPU, XLA's loops are bound by memory whatever they compute.
    most = _MAX_FOR_LOOPS if flow.setting.is_for_cpu else 0
    found = {v for values in by_group.values() if len(values) > most for v in values}
    if found:
        log.note(log.Rule.unstored)
    return found


def _goes_only_to_loops(flow: Flow, value: Var) -> bool:
    """Outside the groups."""

    def is_a_loop(user: Any) -> bool:
        if only_moves(user):
            return _goes_only_to_loops(flow, user.outvars[0])
        if flow.group_of(user) or user.primitive.name in _LOOPS:
            return True
        if not equations.is_pure(user) or user.primitive.name in _WHOLE:
            return False
        return len({each.aval.shape for each in (*user.invars, *user.outvars)} - {()}) == 1

    return value not in flow.outputs and all(map(is_a_loop, flow.users[value]))


def _in_place_of_the_sums(flow: Flow, sums: Var, members: list[Any], stored: set[Var]) -> set[Var]:
    """A convolution always writes one image. Make that the last value that every later use depends
    on, so that no second image is stored.
    """
    dominators = {sums: [sums]}  # Every path from the sums to a value goes through these, in order.
    for eqn in members:
        inputs = equations.variables(eqn.invars)
        paths = [dominators[each] for each in inputs if each in dominators and each not in stored]
        if paths:
            dominators[eqn.outvars[0]] = [*functools.reduce(_common, paths), eqn.outvars[0]]
    later = [path for v, path in dominators.items() if v not in stored and is_used_later(flow, v)]
    shared = functools.reduce(_common, later) if later else []
    fitting = [each for each in shared if each.aval.dtype.itemsize <= sums.aval.dtype.itemsize]
    return set(fitting[-1:])


def _common(a: list[Var], b: list[Var]) -> list[Var]:
    return [each for each in a if each in b]


def _add_costly(flow: Flow, stored: set[Var]) -> None:
    sources: dict[Var, set[Var]] = {}
    steps: dict[Var, set[Var]] = {}
    for eqn in flow.eqns:
        if eqn.primitive.name == "broadcast_in_dim" and not only_moves(eqn):
            sources[eqn.outvars[0]], steps[eqn.outvars[0]] = set(), set()
        if not flow.computes(eqn) or eqn.outvars[0] in flow.rows:
            continue
        (result,) = eqn.outvars
        whole = [v for v in equations.variables(eqn.invars) if v.aval.size == result.aval.size]
        sources[result] = set().union(*({v} if v in stored else sources.get(v, {v}) for v in whole))
        steps[result] = {result}.union(*(steps.get(v, ()) for v in whole if v not in stored))
        # A mask is a quarter of an array, and nothing that follows no image is worth reading twice.
        most = 1 if result.aval.dtype == np.bool_ or result not in flow.groups else _MAX_SOURCES
        is_costly = len(sources[result]) > most or len(steps[result]) > _MAX_STEPS
        if len(steps[result]) > 2 * _MAX_STEPS or (
            is_costly and (result not in flow.groups or is_used_later(flow, result))
        ):
            stored.add(result)
