"""Decides, once, which convolutions and poolings are ours, and makes a `Fused` of each."""

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from jax import Array, lax

from jaxconv._compat import Var
from jaxconv._core import sharding
from jaxconv._core.primitives import PRIMITIVES
from jaxconv._core.problem import Pads
from jaxconv._rewrite import choice, constants, equations, fused, known, log, steady
from jaxconv._rewrite.equations import Body
from jaxconv._rewrite.fused import Fused, Head, Original
from jaxconv._rewrite.heads import (
    borders,
    causality,
    convolution,
    dense,
    ensembles,
    folding,
    separable,
    table,
    upsampling,
)
from jaxconv._rewrite.heads.folding import Folded, Neighbours
from jaxconv._rewrite.heads.moves import Moves
from jaxconv._rewrite.setting import Setting

_RULES = {
    lax.conv_general_dilated_p: log.Rule.convolution,
    lax.reduce_window_max_p: log.Rule.max_pool,
    lax.reduce_window_sum_p: log.Rule.sum_pool,
    lax.select_and_scatter_add_p: log.Rule.max_pool_gradient,
    lax.dot_general_p: log.Rule.dense,
}


def with_heads(
    body: Body, setting: Setting, given: constants.Values, unchanging: Collection[Var]
) -> Body:
    """XLA can do once what follows from the `given` constants or the `unchanging` inputs alone."""
    folded = set(map(id, steady.constant_heads(body, given, setting)))
    ours = [each for each in body.eqns if is_rerouted(each, setting) and id(each) not in folded]
    finder = _Finder(body, setting, ours, given)
    calls: list[Any] = []
    for eqn in ours:
        with log.attempt("take this operation", "it stays in lax", eqn):
            calls.append(finder.rerouted(eqn))
    ranks = dense.image_ranks(ours) if setting.is_for_cpu or setting.is_for_cuda else set()
    same = steady.values(body.eqns, unchanging)
    for eqn in (each for each in body.eqns if same.isdisjoint(each.outvars)):
        with log.attempt("take this operation", "it runs as it was written", eqn):
            calls += filter(None, [finder.other(eqn, ranks)])
    if setting.keeps_order:
        taken = equations.producers_in(calls)
        return body.with_equations([taken.get(next(iter(e.outvars), None), e) for e in body.eqns])
    eqns = fused.in_place(body.eqns, calls, body.outputs)
    inside = set(map(id, fused.as_written(calls)))
    for eqn in (each for each in eqns if id(each) in inside and is_rerouted(each, setting)):
        with log.attempt("take this operation", "it stays in lax", eqn):
            raise LookupError("another call reads a value from inside its own")
    return body.with_equations(eqns)


def is_rerouted(eqn: Any, setting: Setting) -> bool:
    if eqn.primitive not in table.REPLACEMENTS:
        return False
    if reason := table.reason_to_stay(eqn, setting):
        log.note(log.Rule.stays)
    return not reason


class _Finder:
    def __init__(
        self, body: Body, setting: Setting, ours: Sequence[Any], given: constants.Values
    ) -> None:
        self._near, self._setting = Neighbours(body), setting
        self._moves = Moves(body, self._near, given)
        # A call's own equations may read a list of indices, which is no operand of the call.
        self._producers = self._near.producers | {
            v: constants.equation(v, constants.Held(array), user)
            for v, array in self._moves.lists.items()
            for user in self._near.users[v][:1]
        }
        self._bodies: dict[Hashable, Body] = {}  # Equal layers are traced once.
        # Between convolutions, a pooling takes their layout, so that the transposes cancel.
        self._keeps_planes = not any(each.primitive is lax.conv_general_dilated_p for each in ours)
        self._ensembles = ensembles.Ensembles(ours, self._near, setting)

    def rerouted(self, eqn: Any) -> Any:
        replacement, found = table.REPLACEMENTS[eqn.primitive], Folded.of(eqn)
        extension: Pads = ()
        if equations.has_known_shapes(eqn) and not self._setting.keeps_order:
            found = folding.folded(eqn, self._near, replacement.refusal)
            if eqn.primitive is lax.conv_general_dilated_p:
                if self._setting.is_for_cpu and self._is_plain(eqn):
                    found = borders.folded(found, self._near, self._moves) or found
                extension = () if _is_wgrad(found) else causality.extension(found, self._near)
                found = self._in_its_best_form(eqn, found)
        function = self._bound(found.function or replacement.function, eqn, found)
        return self._call(eqn, function, found, extension)

    def _in_its_best_form(self, eqn: Any, conv: Folded) -> Folded:
        """Each of these takes the reshapes around it, which only plain types allow."""
        if not self._is_plain(eqn):
            return conv
        if "padding_mode" in conv.params:
            return separable.folded(conv, self._moves) or conv
        insists = self._setting.algorithm_of(eqn) == "native"
        return (
            self._ensembles.folded(eqn, conv)
            or upsampling.folded(conv, self._moves, insists)
            or separable.folded(conv, self._moves)
            or self._ensembles.interleaved(eqn, conv)
        )

    def other(self, eqn: Any, ranks: set[int]) -> Any:
        """A dense layer on an image, or a pass that the user has called, can have a tail too."""
        if not self._is_plain(eqn):
            return None
        if known.is_a(eqn, *PRIMITIVES.values()):
            function = functools.partial(eqn.primitive.bind, **eqn.params)
            return self._call(eqn, function, Folded.of(eqn))
        algorithm = self._setting.algorithm_of(eqn)
        if not algorithm or not (pointwise := dense.replacement(eqn, ranks)):
            return None
        if not self._setting.is_for_cpu and not dense.is_float_layer(eqn, ranks):
            return None
        if not dense.has_an_image(eqn):
            if not choice.streams_dense(eqn, self._setting):
                return None
            log.note(log.Rule.streamed)
        elif algorithm != "native" and not choice.takes_dense(eqn):
            return None
        found = folding.folded(eqn, self._near, lambda *_: None)
        return self._call(eqn, self._bound(pointwise, eqn, found), found)

    def _is_plain(self, eqn: Any) -> bool:
        """Whether its replacement can be traced now, with no shardings in its types."""
        is_whole = not any(sharding.awaits_a_sum(each.aval) for each in eqn.outvars)
        return self._setting.fuses and is_whole and equations.has_known_shapes(eqn)

    def _bound(self, function: Callable[..., Array], eqn: Any, found: Folded) -> Any:
        log.note(_RULES[eqn.primitive])
        options = {"algorithm": self._setting.algorithm_of(eqn), "keeps_planes": self._keeps_planes}
        return functools.partial(function, **options, **found.params)

    def _call(
        self, eqn: Any, function: functools.partial[Array], found: Folded, extension: Pads = ()
    ) -> Any:
        inputs, outputs, body = found.inputs, [found.result], None
        if self._is_plain(eqn):
            types = tuple(each.aval for each in (*inputs, *outputs))
            key = function.func, tuple(function.keywords.items()), types, eqn.ctx
            if key not in self._bodies:
                self._bodies[key] = equations.traced(
                    lambda *a: [function(*a)], inputs, outputs, eqn
                )
            body = self._bodies[key]
        original = Original.between(inputs, outputs, self._producers)
        self._near.seal(found.result)
        is_convolution = eqn.primitive is lax.conv_general_dilated_p or fused.is_kernel(eqn)
        needs_a_program = self._setting.is_for_cuda and not is_convolution
        head = Head(function, extension, body, found.saves_products, needs_a_program)
        return Fused(head, None, None, original).equation(eqn)


def _is_wgrad(conv: Folded) -> bool:
    return convolution.is_wgrad(conv.inputs[1].aval.shape, conv.result.aval.shape, conv.params)
