"""Work that does not change: from turn to turn of a loop, or from call to call of the program.

XLA moves such work out of its loop, or computes it while compiling. It cannot do that with a kernel
of ours. So we do it for the convolutions and poolings, and leave all other steady work to XLA.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from jaxconv import _compat
from jaxconv._compat import Var
from jaxconv._lowering import xla
from jaxconv._lowering.decision import Purpose
from jaxconv._rewrite import constants, equations, log, opening
from jaxconv._rewrite.equations import Body
from jaxconv._rewrite.heads import table
from jaxconv._rewrite.setting import Setting

_MOST_FOLDED = 45_000_000  # elements of one result, which is XLA's own limit


def values(eqns: Iterable[Any], given: Iterable[Var]) -> set[Var]:
    """The given values, and those that follow from them alone."""
    found = set(given)
    for eqn in eqns:
        if equations.is_pure(eqn) and found.issuperset(equations.variables(eqn.invars)):
            found.update(eqn.outvars)
    return found


def out_of_loops(body: Body, setting: Setting) -> Body:
    """Each loop's steady heads come before it, with what they need."""
    return body.with_equations([new for eqn in body.eqns for new in before_loop(eqn, setting)])


def before_loop(loop: Any, setting: Setting) -> list[Any]:
    """The equations that leave its body, and then the loop. Any other equation comes back alone."""
    if not (found := equations.loop_body(loop)) or loop.params.get("length", 2) in (0, 1):
        return [loop]
    closed, operands = found
    inside = setting.inside(loop)
    if not _has_a_head(closed):
        return [loop]
    body = out_of_loops(opening.opened(Body.of(closed)), inside)
    given = _compat.open_form(closed).invars[: len(operands)]
    part = _part_for(_heads(body.eqns, given, inside), body, given)
    if not part.outputs:
        return [loop]
    log.note(log.Rule.steady)
    return equations.before_loop(loop, part, body)


def constant_heads(body: Body, given: Collection[Var], setting: Setting) -> list[Any]:
    """Those that no kernel should run in every call. "native" asks for kernels everywhere."""
    return [
        eqn
        for eqn in _heads(body.eqns, given, setting)
        if eqn.outvars[0].aval.size <= _MOST_FOLDED and setting.algorithm_of(eqn) != "native"
    ]


def folded(body: Body, given: constants.Values, setting: Setting) -> Body:
    """The CPU's kernels compute the constant heads now. Anywhere else, those stay with XLA."""
    heads = constant_heads(body, given, setting)
    part = _part_for(heads, body, list(given))
    computes = setting.is_alone_on_cpu and constants.may_compute(part)
    for eqn in heads:
        runs, who = ("constant", "it is computed") if computes else ("lax", "XLA can compute it")
        log.set_aside(eqn, runs, f"its operands are constants, so {who} once, while compiling")
    if not heads or not computes or setting.purpose is not Purpose.compile:
        return body
    log.note(log.Rule.folded)
    with xla.rerouting("native"):
        results = constants.computed(part, given)
    return constants.in_place(
        body, dict(zip(part.outputs, map(constants.Held, results), strict=True))
    )


def _has_a_head(jaxpr: Any) -> bool:
    return any(
        eqn.primitive in table.REPLACEMENTS
        or any(map(_has_a_head, _compat.jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def _heads(eqns: Sequence[Any], given: Iterable[Var], setting: Setting) -> list[Any]:
    steady = values(eqns, given)
    found = (e for e in eqns if e.primitive in table.REPLACEMENTS and e.outvars[0] in steady)
    return [
        e for e in found if equations.has_known_shapes(e) and not table.reason_to_stay(e, setting)
    ]


def _part_for(heads: Sequence[Any], body: Body, given: Sequence[Var]) -> Body:
    """Those heads with all that they need. Its outputs are what the rest of the body reads.

    Nothing that follows a head is computed on both sides, so each such value has one set of bits.
    """
    after_heads = {each.outvars[0] for each in heads}
    if not after_heads:
        return Body(given, [], [])
    eqns = equations.live([each for each in body.eqns if not each.effects], list(after_heads))
    for eqn in eqns:
        if not after_heads.isdisjoint(equations.variables(eqn.invars)):
            after_heads.update(eqn.outvars)
    rest = (each for each in body.eqns if after_heads.isdisjoint(each.outvars))
    read = equations.variables([*(v for each in rest for v in each.invars), *body.outputs])
    return Body(given, eqns, [each for each in dict.fromkeys(read) if each in after_heads])
