"""Finds the element-wise operations of which only a small part is ever read.

A kernel of ours would compute all of it. XLA takes the slice first, and computes only that part.
"""

import collections
from collections.abc import Iterator
from typing import Any

from jaxconv._compat import Var
from jaxconv._rewrite import equations, log
from jaxconv._rewrite.equations import Body
from jaxconv._rewrite.groups import arithmetic

_SLICES = ("slice", "dynamic_slice", "gather")
_SMALL_SHARE = 0.5


def mostly_unread(body: Body) -> Iterator[Any]:
    if not any(each.primitive.name in _SLICES for each in body.eqns):
        return
    shares: dict[Var, float] = collections.defaultdict(float)
    shares.update(dict.fromkeys(equations.variables(body.outputs), 1))
    for eqn in reversed(body.eqns):
        if not equations.has_known_shapes(eqn) or not eqn.outvars:
            shares.update(dict.fromkeys(equations.variables(eqn.invars), 1))
            continue
        result, is_arithmetic = eqn.outvars[0], arithmetic.is_supported(eqn)
        share = min(shares[result], 1)
        if is_arithmetic and 0 < share <= _SMALL_SHARE:
            log.note(log.Rule.sliced)
            yield eqn
        for operand in equations.variables(eqn.invars):
            size = getattr(operand.aval, "size", 0)
            if eqn.primitive.name in _SLICES and operand is eqn.invars[0] and size:
                shares[operand] += share * result.aval.size / size
            elif (is_arithmetic or equations.only_moves(eqn)) and size == result.aval.size:
                # Two uses on the way to one slice read the same part.
                shares[operand] = max(shares[operand], share)
            else:
                shares[operand] = 1
