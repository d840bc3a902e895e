"""A problem in one line, as `explain` writes it and `bench` and `check` read it."""

import math
from collections.abc import Iterable
from typing import Any

from jaxconv._core.task import Task


def notation(task: Task) -> str:
    """Of one replica. A transposed convolution is written as the one whose adjoint it is."""

    def per_axis(values: Iterable[Any], separator: str = "x") -> str:
        entries = list(map(str, values))
        return separator.join(entries[:1] if len(set(entries)) == 1 else entries)

    problem = task.problem
    pads = (low if low == high else f"{low}:{high}" for low, high in problem.pads)
    fields = {
        "k": per_axis(problem.kernel),
        "o": str(task.y[-1]),
        "s": per_axis(problem.stride),
        "d": per_axis(problem.dilation),
        "p": per_axis(pads, ","),
        "g": str(problem.groups),
    }
    defaults = {"o": str(task.x[-1]), "p": "0"}
    words = [
        key + value for key, value in fields.items() if value not in ("", defaults.get(key, "1"))
    ]
    mode = problem.padding_mode.replace("constant", "zeros")  # A zero point stands for zero.
    words += ["flip"] * problem.flip + [mode] * (mode != "zeros")
    shape = (math.prod(task.batch_axes), *problem.input, task.x[-1])
    return " ".join(["x".join(map(str, shape)), *words])
