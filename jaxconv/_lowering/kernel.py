"""One call of a kernel whose route is settled.

Only the rewrite makes these primitives, after every transformation, so they need no rules.
"""

import dataclasses
import enum
from collections.abc import Iterable
from typing import Any

import numpy as np
from jax import Array

from jaxconv._compat import Primitive, ShapedArray
from jaxconv._core.operation import OPERATION, Operation, Spec
from jaxconv._core.program import Program
from jaxconv._core.task import FilterForm, Task
from jaxconv._lowering.decision import Route


class Extra(enum.Enum):
    """A last operand that completes x. Each value begins the names of its targets."""

    front = "cached_"  # the first frames, which x lacks
    fill = "filled_"  # the constant of its borders. x may then be uint8, and counts as 128 less.
    zero_point = "centred_"  # a fill that is also subtracted from x


@dataclasses.dataclass(frozen=True)
class Kernel:
    """It takes the head's operands, then any prepared filter, and then the program's operands.

    A program loads the head's sums as its first result, which it may then overwrite.
    """

    head: Task | Operation | None
    program: Program | None
    route: Route
    extra: Extra | None = None
    waits: bool = False  # for one more operand, which it does not read
    overwrites: int | None = None  # the operand in whose memory a lone program puts its result

    @property
    def is_plain(self) -> bool:
        """Whether it is a pass as the public functions make them."""
        is_pass = isinstance(self.head, Task) and self.head.form is FilterForm.plain
        return is_pass and self.program is None and not self.extra and not self.waits

    @property
    def is_generated(self) -> bool:
        backend = self.route.backend
        return self.program is not None and backend is not None and backend.is_cuda

    def __call__(self, *operands: Array, results: Iterable[Spec]) -> list[Array]:
        avals = tuple(ShapedArray(*each) for each in results)
        return list(KERNEL.bind(*operands, kernel=self, results=avals))

    def in_place_of(self, eqn: Any) -> Any:
        results = tuple(each.aval for each in eqn.outvars)
        return eqn.replace(primitive=KERNEL, params={"kernel": self, "results": results})


KERNEL = Primitive("jaxconv_kernel")
KERNEL.multiple_results = True
KERNEL.def_abstract_eval(lambda *_, kernel, results: results)

PREPARE = Primitive("jaxconv_prepare")  # gives the bytes of FilterForm.prepared, from w
PREPARE.def_abstract_eval(lambda _, *, size, **__: ShapedArray((size,), np.uint8))


def is_our_call(eqn: Any) -> bool:
    return eqn is not None and eqn.primitive in (KERNEL, OPERATION)


def kernel_of(eqn: Any) -> Kernel | None:
    return eqn.params["kernel"] if eqn.primitive is KERNEL else None
