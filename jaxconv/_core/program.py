"""Element-wise arithmetic and sums as one pass over memory. cpp/core/op.h has the operations."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from jaxconv._core.operation import Spec
from jaxconv._core.problem import Shape
from jaxconv._core.view import Role, View
from jaxconv._runtime import backends

_NUMBERS = {name: number for number, name in enumerate(backends.CPU.module.operations)}
_MAX_OPERANDS = 4

# With the role that each sums over.
REDUCTIONS = {"sum_pixels": Role.pixel, "max_pixels": Role.pixel, "sum_channels": Role.channel}
# Only CUDA has these two.
POOLED = "pooled"  # an end, whose operand is the image to whose maxima a pooling's gradient goes
ROW_SUM = "row_sum"  # a value: the sum of its operand over the pixel's channels
_WITH_AN_ARRAY = ("load", "store", *REDUCTIONS)


class Instruction(NamedTuple):
    op: str
    immediate: int = 0  # a constant's bits, or an array's number among the operands and results
    operands: tuple[int, ...] = ()  # earlier instructions


@dataclasses.dataclass(frozen=True)
class Program:
    """Its arrays have the domain's shape, with axes of 1 where they do not vary.

    So it splits along any axis. Only sums need anything from the other parts.
    """

    domain: View
    code: tuple[Instruction, ...]
    operands: tuple[Shape, ...]
    results: tuple[Spec, ...]  # A sum is added up in float32, whatever its type here.

    @property
    def ends(self) -> list[str]:
        """The operation that writes each result. A pass's sums count as stored."""
        found = {each.immediate: each.op for each in self.code if each.op in REDUCTIONS}
        return [found.get(len(self.operands) + i, "store") for i in range(len(self.results))]

    @property
    def written(self) -> list[int]:
        """The results that it stores. On CUDA, the sums of a pass need not be among them."""
        stores = (each.immediate for each in self.code if each.op == "store")
        return sorted(each - len(self.operands) for each in stores)

    def places_of(self, *ops: str) -> list[int]:
        return [place for place, each in enumerate(self.code) if each.op in ops]

    def needed_for(self, places: Collection[int], given: str = "") -> list[int]:
        """Those instructions and all that they depend on. One that is `given` needs nothing."""
        needed = set(places)
        for place, each in reversed(list(enumerate(self.code))):
            if place in needed and each.op != given:
                needed.update(each.operands)
        return sorted(needed)

    def flat(self, shape: Shape) -> Shape:
        """That of one of its arrays, as the handler takes it."""
        is_whole = math.prod(shape) == math.prod(self.domain.shape)
        return shape if is_whole else self.domain.resized(shape).sizes

    def attributes(self) -> dict[str, Any]:
        rows = (
            (_NUMBERS[op], immediate, *operands, *[0] * (_MAX_OPERANDS - len(operands)))
            for op, immediate, operands in self.code
        )
        return {"domain": self.domain.sizes, "code": tuple(word for row in rows for word in row)}

    def with_operand(self, shape: Shape) -> "Program":
        """With one more operand at the end, which nothing loads."""

        def moved(each: Instruction) -> Instruction:
            is_result = each.op in _WITH_AN_ARRAY and each.immediate >= len(self.operands)
            return each._replace(immediate=each.immediate + 1) if is_result else each

        code = tuple(map(moved, self.code))
        return dataclasses.replace(self, code=code, operands=(*self.operands, shape))

    def masked(self, role: Role) -> "Program":
        """Its sums over that role leave out the places where one more operand is zero."""
        program = self.with_operand(self.domain.only({role}).shape)
        lowest = int(np.float32(-np.inf).view(np.uint32))
        mask, zero, least = range(3)
        code = [Instruction("load", len(self.operands))]
        code += [Instruction("constant", 0), Instruction("constant", lowest)]
        places: list[int] = []
        for each in program.code:
            operands = [places[value] for value in each.operands]
            if REDUCTIONS.get(each.op) is role:
                neutral = least if each.op == "max_pixels" else zero
                code += [Instruction("if_greater", 0, (mask, zero, v, neutral)) for v in operands]
                operands = list(range(len(code) - len(operands), len(code)))
            places.append(len(code))
            code.append(each._replace(operands=tuple(operands)))
        return dataclasses.replace(program, code=tuple(code))

    def __str__(self) -> str:
        sums = sum(each.op.startswith("sum") or each.op == ROW_SUM for each in self.code)
        peaks = sum(each.op == "max_pixels" for each in self.code)
        steps = sum(each.op not in ("constant", "load", "store", POOLED) for each in self.code)
        counts = {"step": steps - sums - peaks, "sum": sums, "peak": peaks}
        return " + ".join(f"{n} {word}{'s' * (n > 1)}" for word, n in counts.items() if n) or "cast"
