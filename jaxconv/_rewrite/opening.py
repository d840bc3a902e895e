"""The first stage: one flat list of the user's equations, in which each value is computed once."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jaxconv import _compat
from jaxconv._compat import Literal
from jaxconv._rewrite import equations, log
from jaxconv._rewrite.equations import Atom, Body, Names
from jaxconv._rewrite.fused import is_kernel


def opened(body: Body) -> Body:
    """XLA inlines every plain call, so the rewrite sees the same neighbours as it does."""
    flat: list[Any] = []
    outputs = equations.renamed(body.outputs, _open(body.eqns, flat))
    return Body(body.inputs, equations.live(flat, outputs), outputs)


def _open(eqns: Sequence[Any], flat: list[Any]) -> Names:
    """Appends them with their calls opened, and returns the new names of the calls' results."""
    names: Names = {}
    for eqn in (equations.with_inputs(each, names) for each in eqns):
        if (jaxpr := _compat.plain_body(eqn)) is None:
            flat.append(eqn)
        elif _compat.is_gaussian(eqn):
            flat.append(eqn.replace(primitive=equations.GAUSSIAN, params={}))
        else:
            inner, results = equations.inlined(Body.of(jaxpr), eqn.invars, eqn)
            results = equations.renamed(results, _open(inner, flat))
            names.update(zip(eqn.outvars, results, strict=True))
    return names


def merged(body: Body) -> Body:
    """XLA merges equal equations too, but could not once they are inside our kernels."""
    names: Names = {}
    first: dict[Hashable, Any] = {}
    kept = []
    for eqn in (equations.with_inputs(each, names) for each in body.eqns):
        key = _key(eqn)
        if key is None or first.setdefault(key, eqn) is eqn:
            kept.append(eqn)
        else:
            names[eqn.outvars[0]] = first[key].outvars[0]
            log.note(log.Rule.merge)
    return Body(body.inputs, kept, equations.renamed(body.outputs, names))


def _key(eqn: Any) -> Hashable:
    if len(eqn.outvars) != 1 or not (equations.is_pure(eqn) or is_kernel(eqn)):
        return None
    operands = tuple(map(_operand_key, eqn.invars))
    key = eqn.primitive, operands, tuple(eqn.params.items()), eqn.outvars[0].aval, eqn.ctx
    try:
        hash(key)
    except TypeError:
        return None
    return key


def _operand_key(atom: Atom) -> Hashable:
    """A number goes by its bits, since zeros of two signs are equal."""
    if not isinstance(atom, Literal):
        return atom
    return (atom.aval, np.asarray(atom.val).tobytes()) if np.ndim(atom.val) == 0 else id(atom.val)
