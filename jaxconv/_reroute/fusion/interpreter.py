"""Evaluates a jaxpr, and puts off the arithmetic on images for as long as one kernel can do it.

A value that is needed is always computed, so one that is also used elsewhere keeps its meaning.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jaxconv._reroute.fusion import activations, graph
from jaxconv._reroute.fusion.graph import Node, Value
from jaxconv._reroute.fusion.rules import RULES
from jaxconv._reroute.fusion.state import State, has_kernels, is_plain


def _is_fusible(eqn: Any) -> bool:
    return has_kernels(eqn.outvars[0].aval) and not graph.is_derivative(eqn)


def can_fuse(jaxpr: Any) -> bool:
    inputs = getattr(jaxpr, "jaxpr", jaxpr).invars
    return all(is_plain(each.aval) for each in inputs) and any(
        map(_is_fusible, graph.convolutions_in(jaxpr))
    )


def run(
    closed: Any, operands: Sequence[Any], algorithm: str, rerouted: Callable[[Any], Any]
) -> list[Any]:
    """`rerouted` rewrites each equation that is not fused."""
    inputs = [Value(aval, array=a) for aval, a in zip(closed.in_avals, operands, strict=True)]
    nodes: list[Node] = []
    outputs = graph.flatten(closed, inputs, nodes)
    state = State(closed, algorithm, rerouted)
    for node in activations.collapse(nodes, outputs):
        rule = RULES.get(node.name)
        with node.scope():
            is_done = rule and _is_fusible(node.eqn) and rule(state, node)
        if not is_done:
            state.run_as_written(node)
    return list(map(state.read, outputs))
