"""A primitive for the work around a convolution: a `jax.numpy` function that has a kernel.

The function gives the meaning. It serves other platforms, forward mode and higher derivatives, so a
kernel is needed only for what must be fast: the operation itself and its gradient.

All arrays of an operation have the same leading axes, which hold independent samples. Its labels
name their other axes: "p" for those of the pixels, "c" for the channels, and "_" for one that is
never sharded.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from jax import Array

from jaxconv._compat import Primitive, ad, batching
from jaxconv._core import derived_rules, sharding
from jaxconv._core.problem import Shape

Spec = tuple[Shape, np.dtype]

TYPES = ("float32", "bfloat16", "float16")


def refusal(aval: Any) -> str | None:
    """Why an array is left to XLA."""
    if aval.dtype.name not in TYPES:
        return f"jaxconv has no kernel for it in {aval.dtype}"
    if not all(isinstance(size, int) and size > 0 for size in aval.shape):
        return "its shape is symbolic or empty"
    return "an axis after the first is sharded" if any(aval.sharding.spec.partitions[1:]) else None


class Operation(abc.ABC):
    """Subclasses are frozen dataclasses."""

    target: ClassVar[str]
    # If it has a gradient of its own: the cotangents of the operands, from (operands, cotangents).
    gradient: Any = None

    @property
    @abc.abstractmethod
    def rank(self) -> int:
        """The number of axes that hold pixels."""

    @property
    @abc.abstractmethod
    def labels(self) -> tuple[str, ...]:
        """Of the operands, and then of the results. The first is an image's."""

    @abc.abstractmethod
    def reference(self, *operands: Array) -> list[Array]: ...

    @abc.abstractmethod
    def results(self, *operands: Any) -> list[Spec]: ...

    @abc.abstractmethod
    def attributes(self) -> dict[str, Any]: ...

    def totals(self, results: Sequence[Array]) -> Sequence[Array]:
        """Adds up any partial sums, which a kernel may share out as it likes."""
        return results

    def layouts(self, *operands: Any) -> list[sharding.Axes]:
        """Of the operands, and then of the results."""
        first = operands[0].ndim - self.rank - 1
        shapes = [each.shape for each in operands] + [each for each, _ in self.results(*operands)]

        def layout(label: str, shape: Shape) -> sharding.Axes:
            axes = sharding.numbered("sample", shape[:first])
            for letter in label:
                sizes = shape[len(axes) :][: self.rank if letter == "p" else 1]
                name = "pixel" if letter == "p" else "channel"
                axes += ((),) if letter == "_" else sharding.numbered(name, sizes)
            return axes

        return list(map(layout, self.labels, shapes))

    def __call__(self, *operands: Array) -> list[Array]:
        return list(OPERATION.bind(*sharding.vary_alike(operands), operation=self))

    def tangents(self, operands: Sequence[Array], tangents: Sequence[Array | None]) -> list[Array]:
        """Of the results. Transposing them runs `gradient`."""
        given = tuple(each is not None for each in tangents)
        arrays = [*operands, *(each for each in tangents if each is not None)]
        return list(TANGENT.bind(*sharding.vary_alike(arrays), operation=self, given=given))


OPERATION = Primitive("jaxconv_operation")
TANGENT = Primitive("jaxconv_tangent")  # takes the operands and the tangents


def _value(*operands: Array, operation: Operation) -> list[Array]:
    return operation.reference(*operands)


def _tangent(*arrays: Array, operation: Operation, given: tuple[bool, ...]) -> list[Array]:
    remaining = iter(arrays[len(arrays) - sum(given) :])
    tangents = [next(remaining) if each else None for each in given]
    return list(derived_rules.jvp(operation.reference, arrays[: len(given)], tangents)[1])


REFERENCES: dict[Primitive, Callable[..., Any]] = {OPERATION: _value, TANGENT: _tangent}


def _abstract_eval(*avals: Any, operation: Operation, given: Sequence[bool] = ()) -> list[Any]:
    operands = avals[: len(given)] if given else avals
    layouts = operation.layouts(*operands)
    results = zip(layouts[len(operands) :], operation.results(*operands), strict=True)
    return [sharding.result(avals[:1], [layouts[0], axes], *spec) for axes, spec in results]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, operation: Operation) -> Any:
    results, given = operation(*primals), derived_rules.without_zeros(tangents)
    if operation.gradient is None:
        return results, derived_rules.jvp(operation.reference, primals, given)[1]
    return results, operation.tangents(primals, given)


def _transpose(
    cotangents: Sequence[Any], *arrays: Any, operation: Operation, given: tuple[bool, ...]
) -> list[Array | None]:
    known = len(given)
    gradients = operation.gradient(arrays[:known], list(map(ad.instantiate_zeros, cotangents)))
    wanted = [each for each, is_given in zip(gradients, given, strict=True) if is_given]
    pairs = zip(wanted, arrays[known:], strict=True)
    return [*[None] * known, *(each if ad.is_undefined_primal(a) else None for each, a in pairs)]


def _batch(
    primitive: Primitive, axis: Any, arrays: Sequence[Array], dims: Sequence[Any], **params: Any
) -> tuple[Any, list[int | None]]:
    is_mapped = any(dim is not None for dim in dims)
    if is_mapped:
        arrays = [
            batching.bdim_at_front(array, dim, axis.size, axis.explicit_mesh_axis)
            for array, dim in zip(arrays, dims, strict=True)
        ]
    is_empty = is_mapped and not (isinstance(axis.size, int) and axis.size)  # or symbolic
    results = (REFERENCES[primitive] if is_empty else primitive.bind)(*arrays, **params)
    return results, [0 if is_mapped else None] * len(results)


for _primitive, _function in REFERENCES.items():
    _primitive.multiple_results = True
    _primitive.def_abstract_eval(_abstract_eval)
    derived_rules.define(_primitive, _function)
    batching.fancy_primitive_batchers[_primitive] = functools.partial(_batch, _primitive)
ad.primitive_jvps[OPERATION] = _jvp
ad.primitive_transposes[TANGENT] = _transpose
