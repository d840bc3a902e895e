"""Reads a value of a group as the steps of a tail, from the last one back to the head."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from jax import lax

from jaxconv._core.curve import Curve
from jaxconv._core.tail import Step, Tail
from jaxconv._rewrite import equations, known
from jaxconv._rewrite.groups.tails import curves
from jaxconv._rewrite.groups.tails.reader import Node, Reader

# By name. None says that the formula already counts on there being no such operand.
Operands = Mapping[str, Node | None]

_RELU_DERIVATIVE = Curve("ramp", 0, math.inf, 0, True)
_NO_AFFINE: Operands = dict.fromkeys(("centre", "scale", "shift"))


@dataclasses.dataclass(frozen=True)
class Chain:
    """The steps from `start` on."""

    start: Node
    tail: Tail = dataclasses.field(default_factory=Tail)
    operands: Operands = dataclasses.field(default_factory=dict)
    before: Mapping[Step, Node] = dataclasses.field(default_factory=dict)  # what it could keep
    rectified: Node | None = None  # max(z, 0), if it works out z and the program has that
    gated: Node | None = None  # z, if the operand `gate` is max(z, 0)

    def after(self, step: Step, start: Node, operands: Operands, **fields: Any) -> "Chain":
        """With one more step at the front."""
        tail = dataclasses.replace(self.tail, **fields)
        tail, operands = _rounding(tail, step, self.start), {**self.operands, **operands}
        return dataclasses.replace(self, start=start, tail=tail, operands=operands)

    def noting(self, step: Step) -> "Chain":
        return dataclasses.replace(self, before={**self.before, step: self.start})


def _rounding(tail: Tail, step: Step, result: Node) -> Tail:
    is_narrow = result.dtype.itemsize == 2
    return dataclasses.replace(tail, roundings=tail.roundings | {step}) if is_narrow else tail


def chains(reader: Reader, end: Node) -> Iterator[Chain]:
    """Every way to read it, the simplest first."""
    for late in _added(reader, Chain(end), True):
        for bent in _bent(reader, late):
            for early in _added(reader, bent.noting(Step.curve), False):
                for normalised in _normalised(reader, early):
                    biased = _biased(reader, normalised.noting(Step.affine))
                    yield from (each for each in biased if each.start.key == reader.head.key)


# Each of these first yields the chain without its step.


def _added(reader: Reader, chain: Chain, is_late: bool) -> Iterator[Chain]:
    yield chain
    for v, addend in reader.pairs(reader.unrounded(chain.start), "add"):
        if reader.is_operand(addend) and "addend" not in chain.operands:
            yield chain.after(Step.addend, v, {"addend": addend}, adds_late=is_late)


def _biased(reader: Reader, chain: Chain) -> Iterator[Chain]:
    yield chain
    for v, bias in reader.pairs(reader.unrounded(chain.start), "add"):
        if bias.is_vector and bias.dtype == reader.head.dtype:
            yield chain.after(Step.bias, v, {"bias": bias})


def _normalised(reader: Reader, chain: Chain) -> Iterator[Chain]:
    if chain.tail.pulls_back:
        yield chain
        return
    # The vectors of a tail that has no forward step of this kind are free to serve its sums.
    is_free = chain.tail.curve.kind == "none"
    tail = dataclasses.replace(chain.tail, pulls_back=is_free)
    yield dataclasses.replace(
        chain, tail=tail, operands={**chain.operands, **({} if is_free else _NO_AFFINE)}
    )
    for v, vectors in _affines(reader, chain.start):
        yield chain.after(Step.affine, v, vectors)


def _bent(reader: Reader, chain: Chain) -> Iterator[Chain]:
    if not chain.tail.adds_late:
        yield chain
    for curve, v, z in curves.readings(reader, reader.unrounded(chain.start)):
        bent = chain.after(Step.curve, v, {}, curve=curve, pulls_back=z is not None)
        if z is None:
            yield bent
        elif found := [each for each in _affines(reader, z) if reader.is_operand(each[0])]:
            source, vectors = found[-1]
            operands = {**bent.operands, **vectors, "input": source}
            tail, rectified = _rounding(bent.tail, Step.affine, z), _rectified(reader, z)
            yield dataclasses.replace(bent, tail=tail, operands=operands, rectified=rectified)
        elif reader.is_operand(z):
            # max(z, 0) is above zero where z is, and the next layer needs it anyway.
            gate = _rectified(reader, z) if curve == _RELU_DERIVATIVE else None
            operands = {**bent.operands, "gate": gate or z}
            yield dataclasses.replace(bent, operands=operands, gated=gate and z)


def _affines(reader: Reader, result: Node) -> Iterator[tuple[Node, Operands]]:
    """It as (v - centre) * scale + shift, with more and more of the three."""
    v, vectors = reader.unrounded(result), dict(_NO_AFFINE)
    for name, operation in (("shift", "add"), ("scale", "mul"), ("centre", "sub")):
        if pair := next((each for each in reader.pairs(v, operation) if each[1].is_vector), None):
            v, vectors[name] = pair
            yield v, dict(vectors)


def _rectified(reader: Reader, z: Node) -> Node | None:
    flow = reader.flow
    for eqn in (user for each in equations.variables([z.atom]) for user in flow.users[each]):
        if known.is_a(eqn, lax.max_p) and equations.constant(eqn.invars[1], flow.producers) == 0:
            return z._replace(atom=eqn.outvars[0])
    return None
