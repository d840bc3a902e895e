"""Random programs are right under default settings, and would not be if a rule were wrong."""

import dataclasses
import math

import jax
import pytest
import runner
from jax import lax

import jaxconv
from jaxconv._lowering.partitioning import grid
from jaxconv._rewrite import choice, equations, log, opening
from jaxconv._rewrite.emit import filters
from jaxconv._rewrite.groups import arithmetic, copies, identities, readings
from jaxconv._rewrite.heads import borders, ensembles, folding, upsampling

pytestmark = pytest.mark.uses_lax  # The limits in choice.py hold, as they do for a user.

QUICK = range(240)
QUICK_ON_CUDA = range(48)
ONLY_ON_CUDA = {log.Rule.generated, log.Rule.row, log.Rule.split, log.Rule.pooled}


def test_the_quick_run_makes_every_rule_fire():
    tally = runner.Tally()
    for seed in QUICK:
        runner.check(seed, tally=tally)
    print(tally)
    assert set(log.Rule) - set(tally.rules) == ONLY_ON_CUDA
    assert set(tally.programs) == set(runner.WAYS)
    assert tally.excused.total() <= len(QUICK) / 50


def test_the_quick_run_on_cuda(cuda):
    tally = runner.Tally()
    for seed in QUICK_ON_CUDA:
        runner.check(seed, for_cuda=True, tally=tally)
    print(tally)
    assert tally.rules[log.Rule.generated] >= 5
    assert set(tally.rules) >= ONLY_ON_CUDA


@pytest.mark.long
@pytest.mark.parametrize("first", range(0, 2000, 100))
def test_more_programs(backend, first):
    for seed in range(
        first + QUICK.stop, first + QUICK.stop + (100 if backend.backend == "cpu" else 20)
    ):
        runner.check(seed, for_cuda=backend.backend != "cpu")


def test_the_programs_lie_on_both_sides_of_every_limit(monkeypatch):
    """So moving a limit either way changes some decision."""
    questions = []
    with monkeypatch.context() as spying:
        for name in (
            "why_xla_is_faster",
            "replicates",
            "takes_dense",
            "streams_dense",
            "joins_on_our_threads",
            "folds_upsampling",
            "spares_a_copy",
            "pays_alone",
            "pays_as_tail",
        ):
            real = getattr(choice, name)
            spying.setattr(
                choice, name, lambda *a, real=real: questions.append((real, a)) or real(*a)
            )
        for seed in (*range(7, 4600, 8), *range(100), 332, 579, 611, 2044):  # These join slivers.
            case = runner.Case(seed)
            jaxconv.report(jaxconv.accelerate(case.function), *case.arguments)

    def answers():
        return [function(*arguments) for function, arguments in questions]

    usual, idle = answers(), []
    limits = {name: each for name, each in vars(choice).items() if isinstance(each, int | float)}
    assert len(limits) > 15
    for name, value in limits.items():
        for moved in (0, math.inf):
            monkeypatch.setattr(choice, name, moved)
            idle += [(name, moved)] * (answers() == usual)
        monkeypatch.setattr(choice, name, value)
    assert not idle


def changing_step(primitive, rule, change):
    """A step of folding.py, whose result is changed."""

    def plant(monkeypatch):
        def spoiled(step):
            return lambda before, near: (after := step(before, near)) and change(before, after)

        steps = [(r, spoiled(step) if r is rule else step) for r, step in folding._STEPS[primitive]]
        monkeypatch.setitem(folding._STEPS, primitive, steps)

    return plant


def with_params(folded, **params):
    return folded._replace(params=folded.params | params)


def ends_exchanged(_, after):
    return with_params(after, padding=tuple(pair[::-1] for pair in after.params["padding"]))


def wrapping(owner, name, wrap):
    return lambda monkeypatch: monkeypatch.setattr(owner, name, wrap(getattr(owner, name)))


def replacing(owner, name, value):
    return wrapping(owner, name, lambda _: value)


def strictly(real):
    def reading(eqn, producers):
        found = real(eqn, producers)
        return found.replace(primitive=lax.gt_p) if found.primitive is lax.ge_p else found

    return reading


def with_the_other_flip(real):
    def with_filter(eqn, task, *filters):
        problem = dataclasses.replace(task.problem, flip=not task.problem.flip)
        return real(eqn, dataclasses.replace(task, problem=problem), *filters)

    return with_filter


CONVOLUTION = lax.conv_general_dilated_p
FAULTS = {
    "a flip is lost": changing_step(
        CONVOLUTION, log.Rule.flip, lambda _, a: with_params(a, flip=False)
    ),
    "a pad goes to the wrong end": changing_step(CONVOLUTION, log.Rule.pad, ends_exchanged),
    "a crop goes to the wrong end": changing_step(CONVOLUTION, log.Rule.crop, ends_exchanged),
    "a pad of ones is folded": replacing(
        folding.Neighbours,
        "changes",
        lambda _, eqn: (
            folding.widths(eqn) if eqn and eqn.primitive in (lax.pad_p, lax.slice_p) else None
        ),
    ),
    "a broadcast never transposes": replacing(
        equations, "_keeps_order", equations.has_known_shapes
    ),
    "all constants are merged": wrapping(
        opening,
        "_operand_key",
        lambda real: lambda atom: real(atom) if equations.variables([atom]) else 0,
    ),
    "a tie is no maximum": wrapping(readings, "_without_extremum", strictly),
    "a mask is multiplied": replacing(identities.Identities, "_visit", lambda *_: None),
    "XLA's algebra is split": replacing(identities, "_simplified", lambda *_: identities.Form.none),
    "a value is computed two ways": replacing(copies, "meeting", lambda _: (set(), set())),
    "a negated zero is positive": lambda monkeypatch: monkeypatch.setitem(
        arithmetic._EXACT, "neg", lambda build, a: build("sub", build.zero, a)
    ),
    "the models of an ensemble change places": wrapping(
        ensembles,
        "_replicated",
        lambda real: lambda x, w, **p: real(x, w[::-1], **p),
    ),
    "an upsampled layer's weights are reversed": wrapping(
        upsampling, "_boxed", lambda real: lambda w, *rest: real(jax.numpy.flip(w), *rest)
    ),
    "a reflection repeats the edge": wrapping(
        borders,
        "_border",
        lambda real: (
            lambda *a: (b := real(*a)) and b._replace(mode=b.mode.replace("reflect", "symmetric"))
        ),
    ),
    "a device's sums are not added": replacing(grid.Grid, "sum", lambda _, array, names: array),
    "a filter's new form is reversed": wrapping(filters, "_with_filter", with_the_other_flip),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_quick_run_finds_a_planted_fault(monkeypatch, name):
    FAULTS[name](monkeypatch)
    with pytest.raises(AssertionError, match=r"seed \d+ .*result") as caught:
        list(map(runner.check, QUICK))
    print(caught.value)
    jax.clear_caches()
