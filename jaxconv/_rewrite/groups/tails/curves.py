"""Tells which curve some arithmetic computes, by its values and not by how it was written."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import scipy.special

from jaxconv._core.curve import Curve
from jaxconv._core.program import Instruction
from jaxconv._rewrite import equations
from jaxconv._rewrite.groups import arithmetic
from jaxconv._rewrite.groups.arithmetic import Builder, Value
from jaxconv._rewrite.groups.tails.reader import Node, Reader

Code = tuple[Instruction, ...]  # its last value, from the loads of z and then of any cotangent

_MAX_STEPS = 40
_FAR = 2.0**20
_GELU = math.sqrt(8 / math.pi)
_GATED = (
    Curve("logistic_gate", 1),
    Curve("logistic_gate", 1.702),
    Curve("logistic_gate", _GELU, 0.044715 * _GELU),
    Curve("hard_gate"),
    Curve("normal_gate"),
)
_GATE_NUMBERS = (
    *(0, 1 / 6, 0.5, 1, 2, 3, 6, 1.702),
    *(0.044715, 3 * 0.044715, _GELU / 2, _GELU, 0.044715 * _GELU / 2, 0.044715 * _GELU),
    *(math.sqrt(0.5), math.sqrt(2), 2 / math.sqrt(math.pi)),
)
_TOLERANCE = 1e-12  # of the probes, which are float64
_SMOOTH: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "exp": np.exp,
    "expm1": np.expm1,
    "tanh": np.tanh,
    "logistic": scipy.special.expit,
    "erf": scipy.special.erf,
    "erfc": scipy.special.erfc,
}
_KINKED: dict[str, Callable[..., Any]] = {
    # Of two zeros, NumPy's extrema may give either.
    "max": lambda a, b: np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b)),
    "min": lambda a, b: np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b)),
    "if_greater": lambda a, b, yes, no: np.where(a > b, yes, no),
    "if_at_least": lambda a, b, yes, no: np.where(a >= b, yes, no),
    "if_equal": lambda a, b, yes, no: np.where(a == b, yes, no),
}


def readings(reader: Reader, result: Node) -> Iterator[tuple[Curve, Node, Node | None]]:
    """The ways to see it as curve(v), or as v * curve'(z): the curve, v, and any z."""
    for v, others in _cuts(reader, [result], True):
        arguments = [z for z, _ in _cuts(reader, others, False)] if others else [None]
        for z in arguments if v.key != result.key else ():
            code = _code(reader, result, [v] if z is None else [z, v])
            if curve := recognised(code, z is not None, reader.head.dtype):
                yield curve, v, z


def _cuts(
    reader: Reader, ends: Sequence[Node], in_group: bool
) -> Iterator[tuple[Node, list[Node]]]:
    """Each single value from which the ends follow, inside the group or else outside it; and what
    they need from the other side.
    """
    flow = reader.flow
    frontier = {each.key: each for each in ends}
    for _ in range(_MAX_STEPS):
        own = [each for each in frontier.values() if reader.follows_the_head(each) == in_group]
        if not own or not all(each.is_image for each in frontier.values()):
            return
        if len(own) == 1 and own[0].dtype != np.bool_:
            yield own[0], [each for each in frontier.values() if each is not own[0]]
        last = frontier.pop(max(own, key=lambda each: flow.place(each.atom)).key)
        operands = reader.operands(last)
        is_cast = reader.operands(last, "convert_element_type") and operands[0].dtype != np.bool_
        if not operands or is_cast:
            return
        variables = (e for e in operands if equations.constant(e.atom, flow.producers) is None)
        frontier |= {each.key: each for each in variables}


def _code(reader: Reader, result: Node, arguments: Sequence[Node]) -> Code:
    build = Builder(rounds=False)
    values = {each.key: build("load", immediate=i) for i, each in enumerate(arguments)}

    def value(node: Node) -> Value:
        if (number := equations.constant(node.atom, reader.flow.producers)) is not None:
            return build.constant(number)
        if node.key not in values:
            operands = list(map(value, reader.operands(node)))
            values[node.key] = arithmetic.translated(build, reader.equation(node), operands)
        return values[node.key]

    last = value(result)
    return tuple(build.code[: last + 1])


@functools.lru_cache(maxsize=256)
def recognised(code: Code, pulls_back: bool, dtype: np.dtype) -> Curve | None:
    """Between its kinks the code is smooth, so that many points which agree leave no doubt."""
    if not _has_plain_kinks(code):
        return None
    z = _probes(code)
    written, meant = _numbers(code), _meant_numbers(code, dtype)
    with np.errstate(all="ignore"):
        fitted = ((each, written) for each in _fitted(code, z, pulls_back))
        gated = ((each, meant) for each in _GATED if meant)
        candidates = itertools.chain(fitted, gated)
        return next(
            (c for c, numbers in candidates if _agrees(code, numbers, c, z, pulls_back)), None
        )


def _numbers(code: Code) -> dict[int, float]:
    """Its constants, by their bits."""
    return {each.immediate: _number(each.immediate) for each in code if each.op == "constant"}


def _meant_numbers(code: Code, dtype: np.dtype) -> dict[int, float] | None:
    """Those of a gate before they were rounded to a type. With any other, the code is no gate."""
    exact = [sign * each for each in _GATE_NUMBERS for sign in (1, -1)]
    meant = {float(np.asarray(each, t)): each for t in (dtype, np.float32) for each in exact}
    numbers = _numbers(code)
    if not meant.keys() >= set(numbers.values()):
        return None
    return {bits: meant[each] for bits, each in numbers.items()} | {0: 0.0}


def _has_plain_kinks(code: Code) -> bool:
    """Whether it compares only constants, z, and z plus a constant, or choices among those."""
    plain: list[bool] = []
    for op, immediate, operands in code:
        kinds = {code[each].op for each in operands}
        if op in _KINKED and not all(plain[each] for each in operands[:2]):
            return False
        if operands and op not in _KINKED and op not in _SMOOTH:
            return False
        is_shift = op in ("add", "sub") and kinds == {"load", "constant"}
        is_passed_on = (is_shift or op in _KINKED) and all(plain[each] for each in operands)
        plain.append(op == "constant" or (op, immediate) == ("load", 0) or is_passed_on)
    return True


def _number(bits: int) -> float:
    return float(np.uint32(bits).view(np.float32))


def _probes(code: Code) -> np.ndarray:
    """At every kink that it may have and between them, and far and wide."""
    constants = _numbers(code).values()
    signed = [sign * each for each in (*constants, 3) for sign in (1, -1) if math.isfinite(each)]
    kinks = np.unique(np.add.outer(signed, signed))
    wide = np.geomspace(1 / _FAR, _FAR, 256)
    between = (kinks[1:] + kinks[:-1]) / 2
    unusual = [-0.0, np.inf, -np.inf, np.nan]
    return np.concatenate([kinks, between, np.linspace(-16, 16, 1025), wide, -wide, unusual])


def _evaluated(code: Code, numbers: dict[int, float], z: Any, cotangent: Any = 1.0) -> Any:
    values: list[Any] = []
    for op, immediate, operands in code:
        if operands:
            values.append((_SMOOTH.get(op) or _KINKED[op])(*(values[each] for each in operands)))
        else:
            values.append(numbers[immediate] if op == "constant" else (z, cotangent)[immediate])
    return np.broadcast_to(values[-1], np.shape(z))


def _fitted(code: Code, probes: np.ndarray, pulls_back: bool) -> Iterator[Curve]:
    """The curves whose parameters can be read off its values."""
    numbers = _numbers(code)
    below, zero, far_below, far = _evaluated(code, numbers, np.array([-1, 0, -_FAR, _FAR])).tolist()
    if not pulls_back:
        yield Curve("ramp", abs(below) and -below, far if 0 < far < _FAR else math.inf)
        if far_below:
            yield Curve("elu", -far_below)
        return
    flat = probes[(probes > 0) & (_evaluated(code, numbers, probes) == 0)]
    for masks in (True, False):
        yield Curve("ramp", below, float(flat.min(initial=math.inf)), zero, masks)
    if zero:
        yield Curve("elu", zero)


def _agrees(
    code: Code, numbers: dict[int, float], curve: Curve, z: np.ndarray, pulls_back: bool
) -> bool:
    """A smooth curve's sums cancel, so its error also goes by the value that goes in. A ramp's
    zeros are exact, and have a sign.
    """
    cotangents: Any = (np.cos(np.arange(z.size)), -1.0, np.inf) if pulls_back else (z,)
    for v in cotangents:
        theirs = _evaluated(code, numbers, z, v)
        ours = curve.pulled_back(v, z) if pulls_back else curve.value(z)
        size = abs(theirs) + (0 if curve.kind == "ramp" else abs(v))
        is_close = np.isfinite(size) & (abs(ours - theirs) <= _TOLERANCE * size) | (ours == theirs)
        if curve.kind == "ramp":
            is_close &= (np.signbit(ours) == np.signbit(theirs)) | (theirs != 0)
        # Sums of an infinity's multiples give NaN or not, depending on their order.
        are_lost = ~np.isfinite(ours) & ~np.isfinite(theirs) & pulls_back
        if not (is_close | (np.isnan(ours) & np.isnan(theirs)) | are_lost).all():
            return False
    return True
