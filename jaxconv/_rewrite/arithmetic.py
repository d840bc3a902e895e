"""lax's element-wise primitives, as the instructions of a program."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxconv._core.operation import TYPES
from jaxconv._core.program import PIXEL_REDUCTIONS, Instruction

Value = int  # the number of an instruction

COMPARISONS = frozenset({"eq", "ne", "gt", "ge", "lt", "le"})
_BYTES = ("int8", "uint8")
ARRAY_TYPES = frozenset({*TYPES, *_BYTES, "int32", "bool"})

_CHOICES = ("if_greater", "if_at_least", "if_equal")
_MAX_POWER = 8


class Builder:
    """Equal instructions are made once."""

    def __init__(self, rounds: bool = True) -> None:
        self._rounds = rounds
        self.code: list[Instruction] = []
        self._numbers: dict[Instruction, Value] = {}
        self.uncut: dict[tuple[Value, np.dtype], Value] = {}  # a store of bytes cuts them itself
        self.select = functools.cache(self._select)
        self.zero, self.one = self.constant(0), self.constant(1)

    def __call__(self, op: str, *operands: Value, immediate: int = 0) -> Value:
        instruction = Instruction(op, immediate, operands)
        if instruction not in self._numbers:
            self._numbers[instruction] = len(self.code)
            self.code.append(instruction)
        return self._numbers[instruction]

    def constant(self, value: float) -> Value:
        with np.errstate(over="ignore"):
            return self("constant", immediate=int(np.float32(value).view(np.uint32)))

    def truth(self, op: str, a: Value, b: Value) -> Value:
        return self(op, a, b, self.one, self.zero)

    def _select(self, truth: Value, yes: Value, no: Value) -> Value:
        """A truth that a comparison chose needs no value of its own."""
        if truth in (self.zero, self.one):
            return yes if truth == self.one else no
        if (source := self.code[truth]).op not in _CHOICES:
            return self("if_greater", truth, self.zero, yes, no)
        a, b, *branches = source.operands
        return self(source.op, a, b, *(self.select(each, yes, no) for each in branches))

    def rounded(self, value: Value, dtype: np.dtype) -> Value:
        op = f"to_{dtype.name}"
        is_due = self._rounds and dtype.itemsize == 2 and self.code[value].op != op
        return self(op, value) if is_due else value

    def finished(self, ends: Sequence[Instruction]) -> tuple[Instruction, ...]:
        """What those stores and sums need, with products that have one use joined to that use."""
        uses = collections.Counter(each for end in ends for each in end.operands)
        for value in reversed(range(len(self.code))):
            uses.update(self.code[value].operands if uses[value] else ())

        def sole(op: str, value: Value) -> tuple[Value, ...]:
            return (
                self.code[value].operands if self.code[value].op == op and uses[value] == 1 else ()
            )

        def joined(each: Instruction) -> Instruction:
            if each.op.startswith("sum"):
                return each._replace(
                    operands=sole("mul", *each.operands) or (*each.operands, self.one)
                )
            for product, term in (each.operands, each.operands[::-1]) if each.op == "add" else ():
                if factors := sole("mul", product):
                    for a, b in (factors, factors[::-1]):
                        if difference := sole("sub", a):
                            return Instruction("scale_shift", 0, (*difference, b, term))
                    return Instruction("multiply_add", 0, (*factors, term))
            return each

        # With the loads out of the way, the arithmetic is one run, which the CPU makes one loop.
        needed = [value for value in range(len(self.code)) if uses[value] or value == self.one]
        leaves = [value for value in needed if not self.code[value].operands]
        code = [self.code[value] for value in leaves]
        places = {value: place for place, value in enumerate(leaves)}

        def placed(each: Instruction) -> Instruction:
            each = joined(each)
            for value in each.operands:
                if value not in places:
                    code.append(placed(self.code[value]))
                    places[value] = len(code) - 1
            return each._replace(operands=tuple(places[value] for value in each.operands))

        # The array that a tail overwrites may be needed to the last.
        last: list[Instruction] = []
        for end in ends:
            instruction = placed(end)
            (code if end.op in PIXEL_REDUCTIONS else last).append(instruction)
        return (*code, *sorted(last, key=lambda each: each.op == "store"))


def _floor(build: Builder, a: Value, sign: int = 1) -> Value:
    """Or with a sign of -1, the ceiling."""
    nearest = build("round", a)
    further = build("sub", nearest, build.constant(sign))
    return build("if_greater", *(nearest, a)[::sign], further, nearest)


def _power(build: Builder, a: Value, y: int) -> Value:
    if y < 0:
        return build("div", build.one, _power(build, a, -y))
    return a if y == 1 else build("mul", _power(build, a, y // 2), _power(build, a, y - y // 2))


def _converted(build: Builder, a: Value, source: np.dtype, target: np.dtype) -> Value:
    if target == np.bool_:
        return build("if_equal", a, build.zero, build.zero, build.one)
    if target.name not in _BYTES:
        return a if source in (np.bool_, target) else build.rounded(a, target)
    # As in XLA, it saturates and then cuts towards zero, and NaN gives zero.
    least, most = map(build.constant, (np.iinfo(target).min, np.iinfo(target).max))
    a = build("if_equal", a, a, build("min", build("max", a, least), most), build.zero)
    cut = build("if_greater", a, build.zero, _floor(build, a), _floor(build, a, -1))
    build.uncut[cut, target] = a
    return cut


def _not(build: Builder, a: Value) -> Value:
    return build.select(a, build.zero, build.one)


def _same(op: str) -> Callable[..., Value]:
    return lambda build, *operands: build(op, *operands)


# Their results are rounded to their type.
_INEXACT: dict[str, Callable[..., Value]] = {
    **{op: _same(op) for op in ("add", "sub", "mul", "div", "sqrt", "exp", "expm1")},
    **{op: _same(op) for op in ("log", "log1p", "tanh", "logistic", "erf", "erfc", "sin", "cos")},
    "add_any": _same("add"),
    "square": lambda build, a: build("mul", a, a),
    "rsqrt": lambda build, a: build("div", build.one, build("sqrt", a)),
}
_EXACT: dict[str, Callable[..., Value]] = {
    **{op: _same(op) for op in ("max", "min", "abs", "round")},
    "neg": lambda build, a: build("mul", a, build.constant(-1)),
    "floor": _floor,
    "ceil": lambda build, a: _floor(build, a, -1),
    "clamp": lambda build, least, a, most: build("min", build("max", a, least), most),
    "sign": lambda build, a: build(
        "if_greater",
        a,
        build.zero,
        build.one,
        build("if_greater", build.zero, a, build.constant(-1), a),
    ),
    "is_finite": lambda build, a: build.truth(
        "if_greater", build.constant(math.inf), build("abs", a)
    ),
    "gt": lambda build, a, b: build.truth("if_greater", a, b),
    "lt": lambda build, a, b: build.truth("if_greater", b, a),
    "ge": lambda build, a, b: build.truth("if_at_least", a, b),
    "le": lambda build, a, b: build.truth("if_at_least", b, a),
    "eq": lambda build, a, b: build.truth("if_equal", a, b),
    "ne": lambda build, a, b: build("if_equal", a, b, build.zero, build.one),
    "select_n": lambda build, truth, no, yes: build.select(truth, yes, no),
    "and": lambda build, a, b: build.select(a, b, build.zero),
    "or": lambda build, a, b: build.select(a, build.one, b),
    "xor": lambda build, a, b: build.select(a, _not(build, b), b),
    "not": _not,
}


def is_supported(eqn: Any) -> bool:
    name, params = eqn.primitive.name, eqn.params
    if name not in _EXACT and name not in _INEXACT and name not in _WITH_PARAMETERS:
        return False
    *sources, target = (str(each.aval.dtype) for each in (*eqn.invars, *eqn.outvars))
    if name == "convert_element_type":
        if target in _BYTES or sources == ["int32"]:
            return (sources[0] in TYPES and target in _BYTES) or target == "float32"
        return sources[0] in ARRAY_TYPES and target in (*TYPES, "bool")
    return (
        {*sources, target} <= {*TYPES, "bool"}
        and (name not in _INEXACT or set(sources) == {target} != {"bool"})
        and (name != "select_n" or (len(sources) == 3 and sources[0] == "bool"))
        and 0 < abs(params.get("y", 1)) <= _MAX_POWER
        and params.get("rounding_method") != lax.RoundingMethod.AWAY_FROM_ZERO
        and params.get("accuracy") is None
    )


_WITH_PARAMETERS = ("convert_element_type", "integer_pow")


def translated(build: Builder, eqn: Any, operands: Sequence[Value]) -> Value:
    name, dtype = eqn.primitive.name, eqn.outvars[0].aval.dtype
    if name == "convert_element_type":
        return _converted(build, operands[0], eqn.invars[0].aval.dtype, dtype)
    if name == "integer_pow":
        return build.rounded(_power(build, operands[0], eqn.params["y"]), dtype)
    if name in _EXACT:
        return _EXACT[name](build, *operands)
    return build.rounded(_INEXACT[name](build, *operands), dtype)
