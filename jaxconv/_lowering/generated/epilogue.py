"""The epilogue of a plain pass, as the program of a generated kernel."""

import math

import numpy as np

from jaxconv._core.program import Instruction, Program
from jaxconv._core.task import Task
from jaxconv._core.view import Role, View

_GELU_LINEAR = math.sqrt(8 / math.pi)  # GELU's tanh form is z * logistic(a * z + b * z^3).
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def as_program(task: Task) -> Program:
    """Its first result is the sums in float32, and its second is the result of the pass."""
    result, epilogue, code = task.result, task.epilogue, []
    domain = View.of_image(result.shape, task.problem.rank).with_samples(math.prod(task.replicas))
    assert domain is not None

    def step(op: str, *operands: int, immediate: int = 0) -> int:
        code.append(Instruction(op, immediate, operands))
        return len(code) - 1

    def constant(value: float) -> int:
        return step("constant", immediate=int(np.float32(value).view(np.uint32)))

    count = len(epilogue.addends)
    z = step("load", immediate=count)
    if epilogue.alpha != 1:
        z = step("mul", z, constant(epilogue.alpha))
    for number, addend in enumerate(epilogue.addends):
        z = step(
            "multiply_add", step("load", immediate=number), constant(epilogue.factor(addend)), z
        )
    if epilogue.activation == "relu":
        z = step("max", z, constant(0))
    elif epilogue.activation == "silu":
        z = step("mul", z, step("logistic", z))
    elif epilogue.activation == "gelu":
        slope = step(
            "multiply_add", step("mul", z, z), constant(_GELU_CUBIC), constant(_GELU_LINEAR)
        )
        z = step("mul", z, step("logistic", step("mul", z, slope)))
    step("store", z, immediate=count + 1)

    channels = domain.only({Role.sample, Role.channel}).shape
    operands = tuple(channels if each.per_channel else result.shape for each in epilogue.addends)
    results = (result.shape, np.dtype(np.float32)), (result.shape, result.dtype)
    return Program(domain, tuple(code), operands, results)
