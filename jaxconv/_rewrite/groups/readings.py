"""Reads some equations as others that give the same values, and need fewer stored images.

A reading only tells a kernel of ours what to compute. Whatever XLA runs is the user's equation.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxconv._compat import Literal, Var
from jaxconv._rewrite import equations, known, log
from jaxconv._rewrite.equations import Atom, Body
from jaxconv._rewrite.fused import call_of
from jaxconv._rewrite.setting import Setting

Producers = Mapping[Var, Any]


def read(body: Body, masks: Mapping[int, Var]) -> Body:
    """`masks` has the boolean factor of some products, by their ids."""
    producers, users = equations.producers_in(body.eqns), equations.users_in(body.eqns)
    users.update({each: [] for each in equations.variables(body.outputs)})  # They must stay.

    def reading(eqn: Any) -> Any:
        if id(eqn) in masks:
            return _as_choice(eqn, masks[id(eqn)], producers)
        if known.is_a(eqn, lax.reduce_sum_p):
            while (merged := _as_one_sum(eqn, producers, users)) is not eqn:
                eqn = merged
            return eqn
        return _without_extremum(eqn, producers) if known.is_a(eqn, lax.eq_p) else eqn

    return body.with_equations(equations.live(list(map(reading, body.eqns)), body.outputs))


def _as_choice(product: Any, mask: Var, producers: Producers) -> Any:
    log.note(log.Rule.mask)
    other = product.invars[product.invars[0] is mask]
    zero = Literal(np.float32(0), jax.typeof(np.float32(0)))
    operands = [producers[mask].invars[0], zero, other]
    return product.replace(primitive=lax.select_n_p, invars=operands, params={})


def _as_one_sum(total: Any, producers: Producers, users: Mapping[Var, Sequence[Any]]) -> Any:
    """Under `vmap`, a gradient may be summed over the samples first and over the pixels later."""
    value, moves = total.invars[0], []
    while (first := equations.producer(value, producers)) and len(users[value]) == 1:
        if not equations.only_moves(first):
            break
        value = first.invars[0]
        moves.append(first)
    else:
        return total
    if not known.is_a(first, lax.reduce_sum_p) or value.aval.dtype != np.float32:
        return total
    # Only the axes that are longer than 1 are followed.
    shape = first.invars[0].aval.shape
    axes = [i for i, size in enumerate(shape) if i not in first.params["axes"] and size != 1]
    for move in reversed(moves):
        before, after = (_long_axes(each[0]) for each in (move.invars, move.outvars))
        if move.primitive is lax.transpose_p:
            axes = [axes[before.index(move.params["permutation"][i])] for i in after]
        elif [shape[i] for i in axes] != [move.outvars[0].aval.shape[i] for i in after]:
            return total
    places = zip(_long_axes(total.invars[0]), axes, strict=True)
    kept = [axis for place, axis in places if place not in total.params["axes"]]
    if kept != sorted(kept):
        return total
    log.note(log.Rule.two_sums)
    summed = tuple(i for i in range(len(shape)) if i not in kept)
    return total.replace(invars=first.invars, params=first.params | {"axes": summed})


def _long_axes(atom: Atom) -> list[int]:
    return [axis for axis, size in enumerate(atom.aval.shape) if size != 1]


def _without_extremum(eqn: Any, producers: Producers) -> Any:
    """The derivative of `maximum` asks whether a == max(a, b), which is a >= b."""
    a, result = eqn.invars
    extremum = equations.producer(result, producers)
    if not known.is_a(extremum, lax.max_p, lax.min_p):
        return eqn
    if result.aval.dtype.kind == "c" or result.aval.shape != eqn.outvars[0].aval.shape:
        return eqn
    value = equations.constant(a, producers)
    for own, other in (extremum.invars, extremum.invars[::-1]):
        if own is a or (value is not None and value == equations.constant(own, producers)):
            log.note(log.Rule.extremum)
            primitive = lax.ge_p if extremum.primitive is lax.max_p else lax.le_p
            return eqn.replace(primitive=primitive, invars=[own, other])
    return eqn


def with_stored_maxima(body: Body, setting: Setting) -> Body:
    """a > c is max(a, c) > c. The maximum is stored anyway, so ReLU's derivative needs no mask.

    This only gives a comparison another operand, so it holds whoever runs that comparison.
    """
    producers, users = equations.producers_in(body.eqns), equations.users_in(body.eqns)
    maxima: dict[tuple[Var, float | None], Var] = {}
    eqns = []
    for eqn in body.eqns:
        if known.is_a(eqn, lax.max_p, lax.gt_p) and setting.algorithm_of(eqn):
            a, limit = eqn.invars[0], equations.constant(eqn.invars[1], producers)
            if limit is not None and _follows_a_head(a, producers, users):
                if eqn.primitive is lax.max_p and eqn.outvars[0].aval == a.aval:
                    maxima[a, limit] = eqn.outvars[0]
                elif eqn.primitive is lax.gt_p and (a, limit) in maxima:
                    log.note(log.Rule.maximum)
                    eqn = equations.with_inputs(eqn, {a: maxima[a, limit]})
        eqns.append(eqn)
    return body.with_equations(eqns)


def _follows_a_head(atom: Atom, producers: Producers, users: Mapping[Var, Sequence[Any]]) -> bool:
    """With nothing but additions between them, and no other use for the head's result."""
    source = equations.producer(atom, producers)
    while source is not None and source.primitive is lax.add_p:
        first = source.invars[0]
        source = equations.producer(first, producers)
        if source is not None and len(users[first]) > 1:
            return False
    return call_of(source) is not None
