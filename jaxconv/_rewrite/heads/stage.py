"""Decides, once, which convolutions and poolings are ours, and makes a `Fused` of each."""

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from jax import Array, lax

from jaxconv._compat import Var
from jaxconv._core import sharding
from jaxconv._core.primitives import PRIMITIVES
from jaxconv._core.problem import Pads
from jaxconv._rewrite import choice, equations, fused, known, log, steady
from jaxconv._rewrite.equations import Body
from jaxconv._rewrite.fused import Fused, Head, Original
from jaxconv._rewrite.heads import causality, convolution, dense, ensembles, folding, table
from jaxconv._rewrite.heads.folding import Folded, Neighbours
from jaxconv._rewrite.setting import Setting

_RULES = {
    lax.conv_general_dilated_p: log.Rule.convolution,
    lax.reduce_window_max_p: log.Rule.max_pool,
    lax.reduce_window_sum_p: log.Rule.sum_pool,
    lax.select_and_scatter_add_p: log.Rule.max_pool_gradient,
    lax.dot_general_p: log.Rule.dense,
}


def with_heads(
    body: Body, setting: Setting, constants: Collection[Var], unchanging: Collection[Var]
) -> Body:
    """The last two are among its inputs. What follows from them alone, XLA can do once."""
    folded = set(map(id, steady.constant_heads(body, constants, setting)))
    ours = [each for each in body.eqns if is_rerouted(each, setting) and id(each) not in folded]
    finder = _Finder(body, setting, ours)
    calls: list[Any] = []
    for eqn in ours:
        with log.attempt("take this operation", "it stays in lax", eqn):
            calls.append(finder.rerouted(eqn))
    ranks = dense.image_ranks(ours) if setting.is_for_cpu else set()
    same = steady.values(body.eqns, unchanging)
    for eqn in (each for each in body.eqns if setting.fuses and same.isdisjoint(each.outvars)):
        with log.attempt("take this operation", "it runs as it was written", eqn):
            calls += filter(None, [finder.other(eqn, ranks)])
    if setting.keeps_order:
        taken = equations.producers_in(calls)
        return body.with_equations([taken.get(next(iter(e.outvars), None), e) for e in body.eqns])
    return body.with_equations(fused.in_place(body.eqns, calls, body.outputs))


def is_rerouted(eqn: Any, setting: Setting) -> bool:
    if eqn.primitive not in table.REPLACEMENTS:
        return False
    if reason := table.reason_to_stay(eqn, setting):
        log.note(log.Rule.stays)
    return not reason


class _Finder:
    def __init__(self, body: Body, setting: Setting, ours: Sequence[Any]) -> None:
        self._near, self._setting = Neighbours(body), setting
        self._bodies: dict[Hashable, Body] = {}  # Equal layers are traced once.
        # Between convolutions, a pooling takes their layout, so that the transposes cancel.
        self._keeps_planes = not any(each.primitive is lax.conv_general_dilated_p for each in ours)
        self._ensembles = ensembles.Ensembles(ours, self._near, setting)

    def rerouted(self, eqn: Any) -> Any:
        replacement, found = table.REPLACEMENTS[eqn.primitive], Folded.of(eqn)
        function = replacement.function
        extension: Pads = ()
        if equations.has_known_shapes(eqn) and not self._setting.keeps_order:
            found = folding.folded(eqn, self._near, replacement.refusal)
            if eqn.primitive is lax.conv_general_dilated_p:
                extension = () if _is_wgrad(found) else causality.extension(found, self._near)
                function, found = ensembles.convolve, self._ensembles.folded(eqn, found)
        return self._call(eqn, self._bound(function, eqn, found), found, extension)

    def other(self, eqn: Any, ranks: set[int]) -> Any:
        """A dense layer on an image, or a pass that the user has called, can have a tail too."""
        if not equations.has_known_shapes(eqn):
            return None
        if known.is_a(eqn, *PRIMITIVES.values()):
            function = functools.partial(eqn.primitive.bind, **eqn.params)
            return self._call(eqn, function, Folded.of(eqn))
        algorithm = self._setting.algorithm_of(eqn)
        if not algorithm or not (pointwise := dense.replacement(eqn, ranks)):
            return None
        if algorithm != "native" and not choice.takes_dense(eqn):
            return None
        found = folding.folded(eqn, self._near, lambda *_: None)
        return self._call(eqn, self._bound(pointwise, eqn, found), found)

    def _bound(self, function: Callable[..., Array], eqn: Any, found: Folded) -> Any:
        log.note(_RULES[eqn.primitive])
        options = {"algorithm": self._setting.algorithm_of(eqn), "keeps_planes": self._keeps_planes}
        return functools.partial(function, **options, **found.params)

    def _call(
        self, eqn: Any, function: functools.partial[Array], found: Folded, extension: Pads = ()
    ) -> Any:
        inputs, outputs, body = found.inputs, [found.result], None
        is_plain = equations.has_known_shapes(eqn) and not sharding.awaits_a_sum(found.result.aval)
        if self._setting.fuses and is_plain:
            types = tuple(each.aval for each in (*inputs, *outputs))
            key = function.func, tuple(function.keywords.items()), types, eqn.ctx
            if key not in self._bodies:
                self._bodies[key] = equations.traced(
                    lambda *a: [function(*a)], inputs, outputs, eqn
                )
            body = self._bodies[key]
        original = Original.between(inputs, outputs, self._near.producers)
        return Fused(Head(function, extension, body), None, None, original).equation(eqn)


def _is_wgrad(conv: Folded) -> bool:
    return convolution.is_wgrad(conv.inputs[1].aval.shape, conv.result.aval.shape, conv.params)
