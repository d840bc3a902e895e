"""lax's element-wise primitives, as the instructions of a program."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxconv._compat import ShapedArray
from jaxconv._core.operation import TYPES
from jaxconv._core.program import REDUCTIONS, Instruction
from jaxconv._core.view import Role

Value = int  # the number of an instruction

COMPARISONS = frozenset({"eq", "ne", "gt", "ge", "lt", "le"})
_BYTES = ("int8", "uint8")
ARRAY_TYPES = frozenset({*TYPES, *_BYTES, "int32", "bool"})

_CHOICES = ("if_greater", "if_at_least", "if_equal")
_MAX_POWER = 8

type_name = functools.cache(str)  # NumPy works the name out anew each time.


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

    def is_zero(self, value: Value) -> bool:
        return self.code[value].op == "constant" and not self.code[value].immediate & 0x7FFFFFFF

    def bounds(self, value: Value) -> tuple[float, float]:
        """As far as clipping tells. The value may also be NaN."""
        op, immediate, operands = self.code[value]
        if op == "constant":
            return (float(np.uint32(immediate).view(np.float32)),) * 2
        if op not in ("max", "min") or self.code[operands[1]].op != "constant":
            return -math.inf, math.inf
        clip, limit = max if op == "max" else min, self.bounds(operands[1])[0]
        low, high = self.bounds(operands[0])
        return clip(low, limit), clip(high, limit)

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
        op = f"to_{type_name(dtype)}"
        is_due = self._rounds and dtype.itemsize == 2 and self.code[value].op != op
        return self(op, value) if is_due else value

    def finished(self, ends: Sequence[Instruction]) -> tuple[Instruction, ...]:
        """What those stores and sums need. A value keeps its bits, whatever else is needed."""
        uses = collections.Counter(each for end in ends for each in end.operands)
        for value in reversed(range(len(self.code))):
            uses.update(self.code[value].operands if uses[value] else ())

        def sole(op: str, value: Value) -> tuple[Value, ...]:
            is_sole = self.code[value].op == op and uses[value] == 1
            return self.code[value].operands if is_sole else ()

        def joined(each: Instruction) -> Instruction:
            if each.op.startswith("sum"):
                factors = sole("mul", *each.operands) or (*each.operands, self.one)
                return each._replace(operands=factors)
            if each.op == "multiply_add":
                a, b, term = each.operands
                for first, second in ((a, b), (b, a)):
                    if difference := sole("sub", first):
                        return Instruction("scale_shift", 0, (*difference, second, term))
            return each

        # With the loads out of the way, the arithmetic is one run, which the CPU makes one loop.
        needed = [value for value in range(len(self.code)) if uses[value] or value == self.one]
        leaves = [value for value in needed if not self.code[value].operands]
        code = [self.code[value] for value in leaves]
        places = {value: place for place, value in enumerate(leaves)}

        def placed(each: Instruction) -> Instruction:
            return each._replace(operands=tuple(places[value] for value in each.operands))

        # The array that a tail overwrites may be needed to the last.
        last: list[Instruction] = []
        for end in map(joined, ends):
            waiting = list(reversed(end.operands))
            while waiting:
                instruction = joined(self.code[waiting[-1]])
                if missing := [each for each in instruction.operands if each not in places]:
                    waiting.append(missing[0])
                elif (value := waiting.pop()) not in places:
                    places[value] = len(code)
                    code.append(placed(instruction))
            (code if REDUCTIONS.get(end.op) is Role.pixel else last).append(placed(end))
        return (*code, *sorted(last, key=lambda each: each.op == "store"))


def _add(build: Builder, a: Value, b: Value, op: str = "add") -> Value:
    """XLA drops a term that is a constant zero, so a negative zero stays negative."""
    if build.is_zero(b):
        return a
    return b if op == "add" and build.is_zero(a) else build(op, a, b)


def _negated(build: Builder, a: Value) -> Value:
    return build("mul", a, build.constant(-1))


def _floor(build: Builder, a: Value) -> Value:
    nearest = build("round", a)
    return build("if_greater", nearest, a, build("sub", nearest, build.one), nearest)


def _extremum(op: str) -> Callable[..., Value]:
    """The CPU's loops are shorter if a constant comes second."""
    return lambda build, a, b: build(op, *((b, a) if build.code[a].op == "constant" else (a, b)))


def _power(build: Builder, a: Value, y: int) -> Value:
    if y < 0:
        return build("div", build.one, _power(build, a, -y))
    return a if y == 1 else build("mul", _power(build, a, y // 2), _power(build, a, y - y // 2))


def _converted(build: Builder, a: Value, source: np.dtype, target: np.dtype) -> Value:
    if target == np.bool_:
        return build("if_equal", a, build.zero, build.zero, build.one)
    if type_name(target) not in _BYTES:
        return a if source in (np.bool_, target) else build.rounded(a, target)
    # As in XLA, it saturates and then cuts towards zero, and NaN gives zero.
    least, most = np.iinfo(target).min, np.iinfo(target).max
    low, high = build.bounds(a)
    a = a if low >= least else build("max", a, build.constant(least))
    a = a if high <= most else build("min", a, build.constant(most))
    a = build("if_equal", a, a, a, build.zero)
    size = _floor(build, build("abs", a))
    cut = build("if_greater", a, build.zero, size, build("sub", build.zero, size))
    build.uncut[cut, target] = a
    return cut


def _not(build: Builder, a: Value) -> Value:
    return build.select(a, build.zero, build.one)


def _same(op: str) -> Callable[..., Value]:
    return lambda build, *operands: build(op, *operands)


# Their results are rounded to their type.
_INEXACT: dict[str, Callable[..., Value]] = {
    **{op: _same(op) for op in ("mul", "div", "sqrt", "exp", "expm1")},
    **{op: _same(op) for op in ("log", "log1p", "tanh", "logistic", "erf", "erfc", "sin", "cos")},
    "add": _add,
    "add_any": _add,
    "sub": functools.partial(_add, op="sub"),
    "square": lambda build, a: build("mul", a, a),
    "one_minus_square": lambda build, a: build(
        "mul", build("add", build.one, a), build("sub", build.one, a)
    ),
    "jaxconv_gaussian": lambda build, a: build("exp", build("mul", _negated(build, a), a)),
    "rsqrt": lambda build, a: build("div", build.one, build("sqrt", a)),
}
_EXACT: dict[str, Callable[..., Value]] = {
    **{op: _same(op) for op in ("abs", "round")},
    **{op: _extremum(op) for op in ("max", "min")},
    "neg": _negated,
    "floor": _floor,
    "ceil": lambda build, a: _negated(build, _floor(build, _negated(build, a))),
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
    if not all(isinstance(each.aval, ShapedArray) for each in eqn.invars):
        return False
    *sources, target = (type_name(each.aval.dtype) for each in (*eqn.invars, *eqn.outvars))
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
    )


_WITH_PARAMETERS = ("convert_element_type", "integer_pow")


def is_exact(eqn: Any) -> bool:
    """Whether its result needs no rounding."""
    if eqn.primitive is lax.convert_element_type_p:
        source, target = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
        return bool(target in (source, np.float32, np.bool_) or source == np.bool_)
    return eqn.primitive.name in _EXACT


def joined_sum(build: Builder, operands: Sequence[Value], product: int) -> Value:
    """The sum of two float32 values, of which that one is not rounded if it is still a product."""
    factors, term = build.code[operands[product]], operands[1 - product]
    if factors.op != "mul" or build.is_zero(term):
        return _add(build, operands[0], operands[1])
    return build("multiply_add", *factors.operands, term)


def translated(build: Builder, eqn: Any, operands: Sequence[Value]) -> Value:
    name, dtype = eqn.primitive.name, eqn.outvars[0].aval.dtype
    if name == "convert_element_type":
        return _converted(build, operands[0], eqn.invars[0].aval.dtype, dtype)
    if name == "integer_pow":
        return build.rounded(_power(build, operands[0], eqn.params["y"]), dtype)
    if name in _EXACT:
        return _EXACT[name](build, *operands)
    return build.rounded(_INEXACT[name](build, *operands), dtype)
