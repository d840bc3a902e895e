"""Reads a group's arithmetic from its results backwards, through whatever changes no value."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxconv._compat import Literal, Var
from jaxconv._core.operation import TYPES
from jaxconv._core.problem import Shape
from jaxconv._core.view import Role, View
from jaxconv._rewrite.equations import (
    Atom,
    aligned_operand,
    constant,
    only_moves,
    spreads,
    view_before,
)
from jaxconv._rewrite.groups.flow import Flow, Group

_NAMES = {"add_any": "add"}


class Node(NamedTuple):
    """An array, as it broadcasts to an image."""

    atom: Atom
    aligned: Shape
    view: View

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.atom.aval.dtype)

    @property
    def is_image(self) -> bool:
        return self.aligned == self.view.shape

    @property
    def is_vector(self) -> bool:
        return Role.pixel not in self.view.varying(self.aligned) and self.dtype.name in TYPES

    @property
    def key(self) -> Any:
        """Equal nodes have equal keys, and those can be hashed."""
        return id(self.atom), self.aligned, self.view.plain()


class Reader:
    """It does not look behind the `stored` values, which a kernel of ours writes."""

    def __init__(self, flow: Flow, group: Group, stored: Collection[Var]) -> None:
        self.flow, self.group, self._stored = flow, group, stored
        self.head = self.node(flow.passes[group].outvars[0])

    def node(self, atom: Atom, view: View | None = None) -> Node:
        """The first array that had these values."""
        view = view or self.flow.views[atom]
        node = Node(atom, atom.aval.shape or (1,) * len(view.shape), view)
        if (eqn := self.equation(node)) is None:
            return node
        (source, *_), name = eqn.invars, eqn.primitive.name
        if name == "convert_element_type" and _is_exact(source.aval.dtype, node.dtype):
            return self.node(source, view)
        if not node.is_image:
            return node
        if term := self._beside_zero(eqn):
            return self.node(term, view)
        if spreads(eqn):
            return Node(source, aligned_operand(eqn), view)
        if not only_moves(eqn):
            return node
        before = view_before(eqn, view)
        return self.node(source, before) if before else node

    def _beside_zero(self, eqn: Any) -> Atom:
        """XLA drops a term that is a constant zero, so a negative zero stays negative."""
        orders = {"add": (1, -1), "add_any": (1, -1), "sub": (1,)}.get(eqn.primitive.name, ())
        pairs = (eqn.invars[::order] for order in orders)
        return next((a for a, b in pairs if constant(b, self.flow.producers) == 0), None)

    def equation(self, node: Node) -> Any:
        """If it computes the node element by element, or broadcasts it."""
        if isinstance(node.atom, Literal) or node.atom in self._stored:
            return None
        eqn = self.flow.producers.get(node.atom)
        return eqn if eqn is not None and (self.flow.computes(eqn) or spreads(eqn)) else None

    def operands(self, node: Node, name: str | None = None) -> list[Node]:
        """Those of an image, or with a name, only if that primitive computes it."""
        eqn = self.equation(node) if node.is_image else None
        if eqn is None or only_moves(eqn) or spreads(eqn):
            return []
        is_named = name in (None, _NAMES.get(eqn.primitive.name, eqn.primitive.name))
        return [self.node(each, node.view) for each in eqn.invars] if is_named else []

    def pairs(self, node: Node, name: str) -> Iterator[tuple[Node, Node]]:
        """Its two operands, in each order that gives the same result."""
        if found := self.operands(node, name):
            a, b = found
            yield from ((a, b),) if name == "sub" else ((a, b), (b, a))

    def unrounded(self, node: Node) -> Node:
        """What it is a cast of, if that has the wider type."""
        found = self.operands(node, "convert_element_type")
        is_rounded = found and (found[0].dtype, node.dtype) == (np.float32, self.head.dtype)
        return found[0] if is_rounded else node

    def follows_the_head(self, node: Node) -> bool:
        return not isinstance(node.atom, Literal) and self.flow.groups.get(node.atom) == self.group

    def is_operand(self, node: Node) -> bool:
        """Whether a tail can load it as an image."""
        return node.is_image and node.dtype == self.head.dtype and not self.follows_the_head(node)


def _is_exact(source: np.dtype, target: np.dtype) -> bool:
    return source.name in TYPES and target in (source, np.float32)
