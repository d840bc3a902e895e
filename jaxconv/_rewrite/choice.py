"""Where XLA's own code is the faster, on the CPU."""

import math
from typing import Any

from jaxconv._core.program import Program
from jaxconv._rewrite.setting import Setting

_LEAST_ALONE = 4096  # values, below which a call costs more than it saves
_LEAST_CHANNELS = 4


def why_xla_is_faster(eqn: Any, setting: Setting) -> str | None:
    return None


def pays_alone(program: Program, is_transposed: bool) -> bool:
    """XLA's loops over one result are good. Its sums are not, and each result has its own loop."""
    has_sums = any(each.op.startswith("sum") for each in program.code)
    return math.prod(program.domain) >= _LEAST_ALONE and (has_sums or len(program.results) > 1)
