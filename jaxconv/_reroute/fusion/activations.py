"""Recognises activations. The patterns are traced from the functions themselves."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxconv._core.epilogue import ACTIVATIONS
from jaxconv._reroute.fusion.graph import Node, Value, flatten

# `jnp.maximum(x, 0)` is not among them: its derivative at zero is a half.
_SPELLINGS: list[tuple[str, Callable[[Array], Array]]] = [
    *ACTIVATIONS.items(),
    ("hard_swish", lambda x: x * jax.nn.relu6(x + 3) / 6),
    ("hard_swish", lambda x: x * jax.nn.relu6(x + 3) * (1 / 6)),
    ("gelu_exact", lambda x: x * (jax.lax.erf(x / np.sqrt(2)) + 1) / 2),
    ("gelu_exact", lambda x: 0.5 * x * (1 + jax.lax.erf(x / np.sqrt(2)))),
]


@functools.cache
def _patterns() -> list[tuple[str, Value, Value]]:
    """Each with its input and its output."""
    patterns = []
    for name, function in _SPELLINGS:
        jaxpr = jax.make_jaxpr(function)(jax.ShapeDtypeStruct((2, 2, 2), np.float32))
        x = Value(jaxpr.in_avals[0])
        (y,) = flatten(jaxpr, [x], [])
        patterns.append(
            (name, x, y.producer.inputs[0] if y.producer and y.producer.name == "copy" else y)
        )
    return patterns


def _identity(node: Node) -> Any:
    """A function with a derivative rule of its own is known by where it is defined."""
    params = node.eqn.params
    if node.name == "custom_jvp_call":
        return node.name, params["call_jaxpr"].jaxpr.debug_info.func_src_info
    return node.name, params.get("y")


def _match(pattern: Value, value: Value, bound: dict[Value, Value]) -> dict[Value, Value] | None:
    if pattern.is_literal:
        rounded = np.asarray(pattern.array).astype(value.aval.dtype)
        return bound if value.is_literal and np.array_equal(rounded, value.array) else None
    if pattern in bound or pattern.producer is None:
        return bound | {pattern: value} if bound.get(pattern, value) is value else None
    if value.producer is None or _identity(value.producer) != _identity(pattern.producer):
        return None
    inputs = value.producer.inputs
    for order in (inputs, inputs[::-1])[: 1 + (value.producer.name in ("add", "mul"))]:
        found: dict[Value, Value] | None = bound | {pattern: value}
        for part, candidate in zip(pattern.producer.inputs, order, strict=True):
            found = None if found is None else _match(part, candidate, found)
        if found:
            return found
    return None


def _size(value: Value) -> int:
    size = getattr(value.aval, "size", 0)
    return size if isinstance(size, int) else 0  # it may be symbolic


def collapse(nodes: list[Node], outputs: list[Value]) -> list[Node]:
    """Makes one node of each activation, drops what is then unused, and counts the uses."""
    for value in outputs:
        value.uses += 1
    kept = []
    for node in reversed(nodes):
        if not node.eqn.effects and not any(value.uses for value in node.outputs):
            continue
        for name, x, y in _patterns() if len(node.outputs) == 1 else ():
            found = _match(y, node.outputs[0], {})
            if found and found[x].aval == node.outputs[0].aval:
                node.activation, node.inputs = name, [found[x]]
                break
        reach = max((max(each.reach, _size(each)) for each in node.outputs), default=0)
        for value in node.inputs:
            value.uses, value.reach = value.uses + 1, max(value.reach, reach)
            value.first_user = node.name
        kept.append(node)
    return kept[::-1]
