"""Element-wise arithmetic and sums as one pass over memory. cpp/core/op.h has the operations."""

import dataclasses
from typing import Any, NamedTuple

from jaxconv._core.operation import Spec
from jaxconv._runtime import backends

_NUMBERS = {name: number for number, name in enumerate(backends.CPU.module.operations)}
_MAX_OPERANDS = 4

PIXEL_REDUCTIONS = ("sum_pixels", "max_pixels")


class Instruction(NamedTuple):
    op: str
    immediate: int = 0  # a constant's bits, or an array's number among the operands and results
    operands: tuple[int, ...] = ()  # earlier instructions


@dataclasses.dataclass(frozen=True)
class Program:
    domain: tuple[int, int, int]  # the samples, the pixels and the channels
    code: tuple[Instruction, ...]
    results: tuple[Spec, ...]

    def attributes(self) -> dict[str, Any]:
        rows = (
            (_NUMBERS[op], immediate, *operands, *[0] * (_MAX_OPERANDS - len(operands)))
            for op, immediate, operands in self.code
        )
        return {"domain": self.domain, "code": tuple(word for row in rows for word in row)}

    def __str__(self) -> str:
        sums = sum(each.op.startswith("sum") for each in self.code)
        peaks = sum(each.op == "max_pixels" for each in self.code)
        steps = sum(each.op not in ("constant", "load", "store") for each in self.code)
        counts = {"step": steps - sums - peaks, "sum": sums, "peak": peaks}
        return " + ".join(f"{n} {word}{'s' * (n > 1)}" for word, n in counts.items() if n) or "cast"
