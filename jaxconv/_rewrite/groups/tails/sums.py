"""Finds the sums of a group that a tail can add up on its way."""

from typing import Any, NamedTuple

from jaxconv._core.view import Role
from jaxconv._rewrite.groups.flow import summed_role
from jaxconv._rewrite.groups.tails.chain import Operands
from jaxconv._rewrite.groups.tails.reader import Node, Reader


class Sum(NamedTuple):
    eqn: Any
    place: int  # among the tail's three
    sign: int


def taken(
    reader: Reader, eqns: list[Any], end: Node, operands: Operands
) -> tuple[list[Sum], Operands]:
    """With the operands that they add to the given ones."""
    found = []
    for eqn in eqns:
        term, sign = reader.node(eqn.invars[0]), 1
        if summed_role(reader.flow.views[eqn.invars[0]], eqn.params["axes"]) is not Role.pixel:
            continue
        while negated := reader.operands(term, "neg"):
            (term,), sign = negated, -sign
        if (form := _form(reader, term, end)) is None:
            continue
        place, needs = form
        if all(_key(operands.get(name, node)) == _key(node) for name, node in needs.items()):
            found.append(Sum(eqn, place, sign))
            operands = {**operands, **needs}
    return found, operands


def _key(node: Node | None) -> Any:
    return node and node.key


def _form(reader: Reader, term: Node, end: Node) -> tuple[int, Operands] | None:
    if term.key == end.key:
        return 0, {}
    factors = [b for a, b in reader.pairs(term, "mul") if a.key == end.key]
    bases = reader.operands(term, "square") or (
        reader.operands(term, "integer_pow") if _is_square(reader.equation(term)) else []
    )
    if end.key in [each.key for each in (*factors, *bases)]:
        return 1, {"input": None}
    for factor in factors:
        if factor.is_vector:
            return 2, {"scale": factor}
        for source, centre in reader.pairs(factor, "sub"):
            if centre.is_vector and reader.is_operand(source):
                return 1, {"input": source, "centre": centre}
        if reader.is_operand(factor):
            return 1, {"input": factor, "centre": None}
    return None


def _is_square(eqn: Any) -> bool:
    return eqn is not None and eqn.params.get("y") == 2
