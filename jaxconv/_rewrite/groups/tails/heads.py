"""The work that a tail can follow. Until it gets one, its equation stays as it was."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import Array, lax

from jaxconv._core.epilogue import Epilogue
from jaxconv._core.operation import TYPES, Spec
from jaxconv._core.pooling import MaxPoolGradient
from jaxconv._core.problem import Algorithms, Pass, Problem
from jaxconv._core.task import Task
from jaxconv._rewrite import equations
from jaxconv._rewrite.equations import Atom
from jaxconv._rewrite.fused import head_in
from jaxconv._rewrite.heads import dense, pooling


class Head(NamedTuple):
    work: Task | MaxPoolGradient
    inputs: Sequence[Atom]
    is_product: bool = False
    operands: Callable[..., Sequence[Array]] = lambda *arrays: arrays  # the kernel's, from those

    @property
    def specs(self) -> list[Spec]:
        """Of its two operands, as the kernel takes them."""
        arrays = (
            self.work.operands if isinstance(self.work, Task) else (e.aval for e in self.inputs)
        )
        return [(each.shape, each.dtype) for each in arrays]


def head_of(eqn: Any, algorithm: str, ranks: set[int]) -> Head | None:
    """`ranks` are those of the images that the program convolves."""
    if not equations.has_known_shapes(eqn):
        return None
    if gradient := pooling.plain_gradient(eqn):
        return Head(gradient, eqn.invars[::-1])
    if dense.is_layer(eqn, ranks):
        return Head(_pointwise(eqn, algorithm), eqn.invars, True)
    head = head_in(eqn)
    if not head or not head.view or not isinstance(task := head.work, Task):
        return None
    is_plain = task.epilogue == Epilogue(task.dtype) and task.problem.has_zeros
    if not is_plain or task.replicas or task.is_empty or task.dtype.name not in TYPES:
        return None
    task = task.with_leading_axes((), (math.prod(task.batch_axes),))
    return Head(task, eqn.invars, operands=head.operands)


def _pointwise(eqn: Any, algorithm: str) -> Task:
    """A dense layer is an fprop, or with its matrix transposed a dgrad."""
    image, matrix = (each.aval for each in eqn.invars)
    (_, (summed,)), _ = eqn.params["dimension_numbers"]
    pixels, ones = image.shape[1:-1], (1,) * (image.ndim - 2)
    is_exact = lax.Precision.HIGHEST in (eqn.params["precision"] or ())
    problem = Problem(
        input=pixels, output=pixels, kernel=ones, stride=ones, dilation=ones,
        pads=((0, 0),) * len(ones), padding_mode="zeros", groups=1, flip=False,
        precision=lax.Precision.HIGHEST if is_exact else lax.Precision.DEFAULT,
        algorithms=Algorithms(*[algorithm] * 3), rerouted=True,
    )  # fmt: skip
    pass_ = Pass.dgrad if summed else Pass.fprop
    return Task.of(pass_, problem, image.dtype, image.shape, (*ones, *matrix.shape))
