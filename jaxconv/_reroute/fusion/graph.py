"""A jaxpr as a flat graph, with small jitted helpers opened."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxconv import _compat
from jaxconv._core.primitives import PRIMITIVES

_MAX_OPENED_EQUATIONS = 40


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    producer: "Node | None" = None
    array: Any = None  # once it is known
    is_literal: bool = False
    uses: int = 0
    first_user: str | None = None  # a node's name
    reach: int = 0  # the size of the largest array that depends on it


@dataclasses.dataclass(eq=False)
class Node:
    eqn: Any
    inputs: list[Value]
    outputs: list[Value]
    scope: _compat.Scope
    activation: str | None = None  # if it stands for the equations of one

    @property
    def result(self) -> Value:
        return self.outputs[0]

    @property
    def name(self) -> str:
        return "activation" if self.activation else str(self.eqn.primitive.name)


def is_derivative(eqn: Any) -> bool:
    """Differentiation has then shared out the forward pass's intermediate values already."""
    return "jvp(" in str(eqn.source_info.name_stack)


def convolutions_in(jaxpr: Any) -> Iterator[Any]:
    """The equations, at any depth, of lax's and of ours."""
    for eqn in jaxpr.eqns:
        if eqn.primitive is lax.conv_general_dilated_p or eqn.primitive in PRIMITIVES.values():
            yield eqn
        for inner in _compat.jaxprs_in_params(eqn.params):
            yield from convolutions_in(inner)


def _is_helper(eqn: Any) -> bool:
    if not _compat.is_plain_jit(eqn) or is_derivative(eqn):
        return False
    inner, avals = eqn.params["jaxpr"], [each.aval for each in eqn.invars]
    takes_image = any(a.ndim > 2 and jnp.issubdtype(a.dtype, jnp.floating) for a in avals)
    is_small = len(inner.eqns) <= _MAX_OPENED_EQUATIONS and not any(convolutions_in(inner))
    return takes_image and is_small


def flatten(
    closed: Any, inputs: Sequence[Value], nodes: list[Node], within: Any = None
) -> list[Value]:
    """Appends to `nodes`, and returns the outputs. `within` is the equation being opened."""
    jaxpr = closed.jaxpr
    constants = [
        Value(v.aval, array=a) for v, a in zip(jaxpr.constvars, closed.consts, strict=True)
    ]
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *inputs), strict=True))

    def read(atom: Any) -> Value:
        if isinstance(atom, _compat.Literal):
            return Value(atom.aval, array=atom.val, is_literal=True)
        return values[atom]

    for own in jaxpr.eqns:
        eqn, operands = _compat.named_within(own, within), list(map(read, own.invars))
        if _is_helper(eqn):
            outputs = flatten(eqn.params["jaxpr"], operands, nodes, eqn)
        else:
            nodes.append(node := Node(eqn, operands, [], _compat.scope_of(eqn)))
            outputs = node.outputs = [Value(each.aval, node) for each in eqn.outvars]
        values.update(zip(eqn.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))
