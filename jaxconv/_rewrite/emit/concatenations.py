"""Has our own threads join images that lie between our kernels.

They are awake, and each finds its pixels in its own cache. XLA would have to wake its threads, and
the next kernel ours.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from jax import lax

from jaxconv._compat import Var
from jaxconv._core.concatenation import Concatenation
from jaxconv._core.operation import OPERATION, TYPES
from jaxconv._lowering.kernel import KERNEL
from jaxconv._rewrite import choice, equations, known, log
from jaxconv._rewrite.equations import Body

_WORD_BYTES = 4


def taken(body: Body) -> Body:
    """XLA could fuse none of those with a neighbour, so nothing is stored that was not before."""
    producers, users, eqns = equations.producers_in(body.eqns), equations.users_in(body.eqns), []
    for eqn in body.eqns:
        if _joins_channels(eqn) and _lies_between_kernels(eqn, producers, users):
            log.note(log.Rule.concatenation)
            operation = Concatenation(len(eqn.invars))
            eqn = eqn.replace(primitive=OPERATION, params={"operation": operation})
            producers[eqn.outvars[0]] = eqn
        eqns.append(eqn)
    return body.with_equations(eqns)


def _joins_channels(eqn: Any) -> bool:
    if not known.is_a(eqn, lax.concatenate_p) or not equations.has_known_shapes(eqn):
        return False
    result = eqn.outvars[0].aval
    if eqn.params["dimension"] != result.ndim - 1 or result.dtype.name not in TYPES:
        return False
    widths = [each.aval.shape[-1] * result.dtype.itemsize for each in eqn.invars]
    is_in_words = all(each % _WORD_BYTES == 0 for each in widths)
    return is_in_words and choice.joins_channels(result.size, min(widths))


def _lies_between_kernels(
    eqn: Any, producers: Mapping[Var, Any], users: Mapping[Var, Sequence[Any]]
) -> bool:
    sources = (equations.producer(each, producers) for each in eqn.invars)
    return all(map(_is_ours, sources)) and any(map(_is_ours, users[eqn.outvars[0]]))


def _is_ours(eqn: Any) -> bool:
    return eqn is not None and eqn.primitive in (KERNEL, OPERATION)
