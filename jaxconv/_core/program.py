"""Element-wise arithmetic and sums as one pass over memory. cpp/core/op.h has the operations.

These primitives are made only by the rewrite, after every transformation, so they need no rules.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxconv._compat import Primitive, ShapedArray
from jaxconv._core.operation import Spec
from jaxconv._core.task import Task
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


PROGRAM = Primitive("jaxconv_program")
# A pass whose filter may have another form, and which may have a program as its tail. That one's
# operands come last. The first result holds the pass's sums until the program overwrites them.
FUSED = Primitive("jaxconv_fused")
PREPARE = Primitive("jaxconv_prepare")  # gives the bytes of FilterForm.prepared, from w
PREPARE.def_abstract_eval(lambda _, *, size, **__: ShapedArray((size,), np.uint8))


def _abstract_eval(*_: Any, program: Program | None, task: Task | None = None) -> list[Any]:
    results = [ShapedArray(*each) for each in program.results] if program else []
    return [ShapedArray(task.result.shape, task.result.dtype), *results[1:]] if task else results


for _primitive in (PROGRAM, FUSED):
    _primitive.multiple_results = True
    _primitive.def_abstract_eval(_abstract_eval)
