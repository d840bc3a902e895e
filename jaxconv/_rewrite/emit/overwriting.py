"""Has a program overwrite an image that nothing else reads, as XLA's own loops do.

A thread then writes to lines that it has just read. It would have to fetch those of another array,
often from the cache of another core.
"""

import dataclasses
from typing import Any

from jax import lax

from jaxconv._lowering.kernel import kernel_of
from jaxconv._rewrite import equations, known, log
from jaxconv._rewrite.equations import Atom, Body
from jaxconv._rewrite.heads.folding import Neighbours


def in_place(body: Body) -> Body:
    near = Neighbours(body)
    return body.with_equations([_overwriting(each, near) for each in body.eqns])


def _overwriting(eqn: Any, near: Neighbours) -> Any:
    """A program with one result writes each element after it has last read that of an operand."""
    kernel = kernel_of(eqn)
    if not kernel or kernel.head or not kernel.program or kernel.program.ends != ["store"]:
        return eqn
    result = eqn.outvars[0].aval
    for place, each in enumerate(eqn.invars):
        if (each.aval.size, each.aval.dtype) == (result.size, result.dtype) and _dies(each, near):
            log.note(log.Rule.overwritten)
            return dataclasses.replace(kernel, overwrites=place).in_place_of(eqn)
    return eqn


def _dies(array: Atom, near: Neighbours) -> bool:
    """Whether a kernel wrote it for this one use. XLA would copy any array that is still needed."""
    while equations.variables([array]) and near.sole_user(array):
        source = near.producer(array)
        if not known.is_a(source, lax.reshape_p) or source.params["dimensions"]:
            return source is not None and kernel_of(source) is not None
        array = source.invars[0]
    return False
