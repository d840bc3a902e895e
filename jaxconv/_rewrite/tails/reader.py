"""Reads a wave's arithmetic from its results backwards, through whatever changes no value."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxconv._compat import Literal, Var
from jaxconv._core.operation import TYPES
from jaxconv._core.problem import Shape
from jaxconv._rewrite.equations import Atom
from jaxconv._rewrite.flow import Flow, Wave, only_moves, spreads
from jaxconv._rewrite.view import Role, View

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

    def __init__(self, flow: Flow, wave: Wave, stored: Collection[Var]) -> None:
        self.flow, self.wave, self._stored = flow, wave, stored
        self.head = self.node(flow.passes[wave].outvars[0])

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
        if spreads(eqn):
            sizes = dict(zip(eqn.params["broadcast_dimensions"], source.aval.shape, strict=True))
            return Node(source, tuple(sizes.get(i, 1) for i in range(len(view.shape))), view)
        if not only_moves(eqn):
            return node
        before = view.before(eqn)
        return self.node(source, before) if before else node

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
        return not isinstance(node.atom, Literal) and self.flow.waves.get(node.atom) == self.wave

    def is_operand(self, node: Node) -> bool:
        """Whether a tail can load it as an image."""
        return node.is_image and node.dtype == self.head.dtype and not self.follows_the_head(node)


def _is_exact(source: np.dtype, target: np.dtype) -> bool:
    return source.name in TYPES and target in (source, np.float32)
