"""Joins layers into chains, where the images between them are large and have no other use."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxconv._compat import Var
from jaxconv._core.chain import CHAIN, Chain, Stage
from jaxconv._core.operation import OPERATION, TYPES
from jaxconv._core.pooling import MaxPool
from jaxconv._core.primitives import PRIMITIVES
from jaxconv._core.problem import Pass, is_known
from jaxconv._core.program import FUSED, PIXEL_REDUCTIONS
from jaxconv._core.task import FilterForm
from jaxconv._lowering import coverage
from jaxconv._lowering.decision import Basis, Purpose
from jaxconv._lowering.routing import route
from jaxconv._rewrite import chain_costs, equations
from jaxconv._rewrite.equations import Atom
from jaxconv._rewrite.flow import only_moves
from jaxconv._rewrite.setting import Setting
from jaxconv._rewrite.view import View
from jaxconv._runtime import backends

_MOST_STAGES = 4


class _Link(NamedTuple):
    eqn: Any
    stage: Stage
    cycles: float  # as a call of its own


def chained(eqns: Sequence[Any], outputs: Sequence[Atom], setting: Setting) -> list[Any]:
    if setting.purpose is Purpose.export:
        return list(eqns)
    inputs = (each for eqn in eqns for each in eqn.invars)
    uses = collections.Counter(equations.variables((*inputs, *outputs)))
    producers = equations.producers_in(eqns)
    stages = {id(eqn): _stage(eqn) for eqn in eqns}

    paths: dict[int, list[_Link]] = {}  # by their last equations
    for eqn in eqns:
        if not (stage := stages[id(eqn)]) or not (source := _source(eqn, stage, producers, uses)):
            continue
        earlier = stages[id(source)]
        if not earlier or (earlier.y, earlier.rank) != (stage.x, stage.rank):
            continue
        if not chain_costs.traffic_cycles(earlier, source.outvars[0].aval.dtype):
            continue
        if not (link := _link(eqn, stage, setting)):
            continue
        if id(source) in paths:
            paths[id(eqn)] = [*paths.pop(id(source)), link]
        elif first := _link(source, earlier, setting):
            paths[id(eqn)] = [first, link]

    chains = {id(last): new for path in paths.values() for last, new in _best_chains(path)}
    return [chains.get(id(eqn), eqn) for eqn in eqns]


def _stage(eqn: Any) -> Stage | None:
    """If its shapes allow that."""
    if eqn.primitive is OPERATION and isinstance(eqn.params["operation"], MaxPool):
        work, tail = eqn.params["operation"], None
    elif eqn.primitive in (FUSED, PRIMITIVES[Pass.fprop]):
        work, tail = eqn.params["task"], eqn.params.get("program")
        is_planar = work.may_be_planar and eqn.primitive is not FUSED
        has_c = not all(each.per_channel for each in work.epilogue.addends)
        if work.pass_ is not Pass.fprop or is_planar or has_c or not work.problem.has_zeros:
            return None
        work = work.not_planar().with_plain_filter()
    else:
        return None
    x, y = eqn.invars[0].aval, eqn.outvars[0].aval
    if x.dtype != y.dtype or x.dtype.name not in TYPES or not is_known(x.shape + y.shape):
        return None
    if tail and any(each.op in PIXEL_REDUCTIONS for each in tail.code):
        return None
    stage = Stage(work, tail, x.shape, y.shape, len(eqn.invars) - 1, eqn.source_info)
    return stage if 1 <= stage.rank <= 3 and stage.rows.can_be_cut else None


def _source(eqn: Any, stage: Stage, producers: Mapping[Var, Any], uses: Mapping[Var, int]) -> Any:
    """The equation whose only result is its x, through moves that cancel and with no other use."""
    value, view = eqn.invars[0], View.of_image(stage.x, stage.rank)
    while (source := equations.producer(value, producers)) is not None and uses[value] == 1:
        if not only_moves(source):
            return None if view.is_transposed or len(source.outvars) > 1 else source
        if not (before := view.before(source)):
            break
        value, view = source.invars[0], before
    return None


def _link(eqn: Any, stage: Stage, setting: Setting) -> _Link | None:
    """If a chain may choose its algorithm."""
    if isinstance(task := stage.work, MaxPool):
        return _Link(eqn, stage, 0)
    decided = route(task, "cpu", setting.purpose)
    if decided.basis is Basis.asked or not coverage.is_one_call(task, decided):
        return None
    device = backends.CPU.first_device()
    forms = (task.in_form(each) for each in (FilterForm.plain, FilterForm.prepared))
    plans = (coverage.planned(each, backends.CPU, device, decided.algorithm) for each in forms)
    return _Link(eqn, stage, min(each.cycles for each in plans))


def _best_chains(path: Sequence[_Link]) -> Iterator[tuple[Any, Any]]:
    """Those that save the most together. Each takes the place of its last equation."""
    dtype = path[0].eqn.outvars[0].aval.dtype
    best: list[tuple[float, list[tuple[Any, Any]]]] = [(0, [])]  # for each prefix
    for end in range(1, len(path) + 1):
        options = [best[-1]]
        for start in range(max(end - _MOST_STAGES, 0), end - 1):
            links = path[start:end]
            stages = tuple(each.stage for each in links)
            band = chain_costs.band_for(stages, dtype)
            saved = sum(chain_costs.traffic_cycles(each, dtype) for each in stages[:-1])
            saved -= chain_costs.added_cycles(stages, band, sum(each.cycles for each in links))
            last = links[-1].eqn
            chain = Chain(stages, band, tuple(each.aval for each in last.outvars))
            operands = [links[0].eqn.invars[0], *(v for each in links for v in each.eqn.invars[1:])]
            new = last.replace(primitive=CHAIN, invars=operands, params={"chain": chain})
            options.append((best[start][0] + saved, [*best[start][1], (last, new)]))
        best.append(max(options, key=lambda each: each[0]))
    return iter(best[-1][1])
