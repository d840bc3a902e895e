"""Has our own threads join images that lie between our kernels.

They are awake, and each finds its pixels in its own cache. XLA would have to wake its threads, and
the next kernel ours. A part that repeats the pixels of a smaller image is read from that image.
"""

from jaxconv._core.concatenation import Concatenation
from jaxconv._core.operation import OPERATION
from jaxconv._core.problem import Shape
from jaxconv._lowering.kernel import is_our_call
from jaxconv._rewrite import choice, constants, equations, log
from jaxconv._rewrite.equations import Atom, Body
from jaxconv._rewrite.heads.folding import Neighbours
from jaxconv._rewrite.heads.moves import Moves
from jaxconv._rewrite.heads.strides import Strides


def taken(body: Body, given: constants.Values) -> Body:
    """XLA could fuse none of those with a neighbour, so nothing is stored that was not before."""
    near, eqns = Neighbours(body), []
    moves = Moves(body, near, given)
    for eqn in body.eqns:
        if choice.joins_on_our_threads(eqn) and any(map(is_our_call, near.users[eqn.outvars[0]])):
            parts = [_written_part(each, near, moves) for each in eqn.invars]
            if all(parts):
                log.note(log.Rule.concatenation)
                arrays, factors = zip(*parts, strict=True)
                params = {"operation": Concatenation(factors)}
                eqn = eqn.replace(primitive=OPERATION, invars=list(arrays), params=params)
                near.producers[eqn.outvars[0]] = eqn
        eqns.append(eqn)
    return body.with_equations(equations.live(eqns, body.outputs))


def _written_part(part: Atom, near: Neighbours, moves: Moves) -> tuple[Atom, Shape] | None:
    """The kernel's result that it is or that it repeats, and the factors of rows and columns."""
    if all(
        is_our_call(near.producer(each)) for each in equations.joined_parts(part, near.producers)
    ):
        return part, (1, 1)
    for array, strides in moves.sources(part):
        small, counts = strides.without_repeats() or (None, ())
        if is_our_call(near.producer(array)) and small == Strides.of(array.aval.shape):
            *outer, rows, columns, channels = 1, 1, *counts
            if max([*outer, channels]) == 1:
                log.note(log.Rule.upsampled_part)
                return array, (rows, columns)
    return None
