"""Has our own threads prepare an image that is quantised with a zero point, for its kernel.

Its padding must hold that zero point, and uint8 must move down into int8. XLA would wake its own
threads for that, which takes as long as a narrow layer does.
"""

import math
from typing import Any

import numpy as np
from jax import lax

from jaxconv._compat import Literal, ShapedArray
from jaxconv._core.operation import OPERATION
from jaxconv._core.padding import BytePadding
from jaxconv._lowering.kernel import KERNEL, is_our_call
from jaxconv._rewrite import choice, equations, known, log
from jaxconv._rewrite.equations import Atom, Body
from jaxconv._rewrite.heads.folding import Neighbours

_ZERO = Literal(np.int8(0), ShapedArray((), np.dtype(np.int8)))


def taken(body: Body) -> Body:
    near = Neighbours(body)
    eqns = [_as_ours(each, near) or each for each in body.eqns]
    return body.with_equations(equations.live(eqns, body.outputs))


def _as_ours(eqn: Any, near: Neighbours) -> Any:
    """None unless it lies between a kernel and an image that XLA has no loop of its own for."""
    is_a_pad = known.is_a(eqn, lax.pad_p)
    if not (is_a_pad or known.is_a(eqn, lax.bitcast_convert_type_p)):
        return None
    (result,) = eqn.outvars
    is_an_operand = any(user.primitive is KERNEL for user in near.users[result])
    if result.aval.dtype != np.int8 or not is_an_operand or not equations.has_known_shapes(eqn):
        return None

    padded, value = eqn.invars if is_a_pad else (result, _ZERO)
    config = eqn.params["padding_config"] if is_a_pad else [(0, 0, 0)] * result.aval.ndim
    image = _unsigned(padded, near) or padded
    producer = near.producer(image)
    if producer and not is_our_call(producer):
        return None
    if any(low < 0 or high < 0 or gap for low, high, gap in config):
        return None
    pads = tuple((low, high) for low, high, _ in config)
    if image.aval == result.aval:  # XLA drops a padding that adds nothing.
        return None
    last = max((axis for axis, pair in enumerate(pads) if any(pair)), default=0)
    if not choice.copies_on_our_threads(image.aval.size, math.prod(image.aval.shape[last:])):
        return None
    log.note(log.Rule.zero_point)
    return eqn.replace(
        primitive=OPERATION, invars=[image, value], params={"operation": BytePadding(pads)}
    )


def _unsigned(image: Atom, near: Neighbours) -> Atom | None:
    """The uint8 of which it is `as_int8`."""
    cast = near.producer(image)
    if not cast or not known.is_a(cast, lax.bitcast_convert_type_p):
        return None
    flip = near.producer(cast.invars[0])
    if not flip or not known.is_a(flip, lax.xor_p):
        return None
    source, mask = flip.invars
    is_the_sign = isinstance(mask, Literal) and np.ndim(mask.val) == 0 and mask.val == 128
    return source if is_the_sign and source.aval.dtype == np.uint8 else None
