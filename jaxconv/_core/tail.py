"""A CUDA kernel with the arithmetic that follows it. cpp/core/tail.h has the formula."""

import dataclasses
import enum
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._core.curve import Curve
from jaxconv._core.operation import Spec
from jaxconv._core.pooling import MaxPoolGradient
from jaxconv._core.task import Task

VECTORS = ("bias", "centre", "scale", "shift")  # each is [samples or 1, channels]
IMAGES = ("addend", "input", "gate")  # each is like the result

_FLOAT32 = np.dtype(np.float32)


class Step(enum.IntEnum):
    none = 0
    bias = 1
    affine = 2
    addend = 3
    curve = 4


@dataclasses.dataclass(frozen=True)
class Tail:
    names: tuple[str, ...] = ()  # of its operands, in the order of VECTORS and IMAGES
    curve: Curve = dataclasses.field(default_factory=Curve)
    pulls_back: bool = False
    adds_late: bool = False
    roundings: frozenset[Step] = frozenset()
    keeps_before: Step = Step.none
    sums: int = 0
    by_sample: bool = False
    rectifies: bool = False  # whether a pooling's x is max(z, 0), in place of its first operand

    def attributes(self) -> dict[str, Any]:
        curve = self.curve
        return {
            "tail_operands": " ".join(self.names),
            "curve": curve.kind,
            **{name: float(getattr(curve, name)) for name in "abc"},
            "masks": curve.masks,
            "pulls_back": self.pulls_back,
            "adds_late": self.adds_late,
            "roundings": sum(1 << step for step in self.roundings),
            "keeps_before": int(self.keeps_before),
            "sums": self.sums,
            "by_sample": self.by_sample,
            "rectifies": self.rectifies,
        }

    def __str__(self) -> str:
        parts = {
            "bias": "bias" in self.names,
            "affine": self._is_affine,
            "addend": "addend" in self.names,
            self.curve.kind + "'" * self.pulls_back: self.curve.kind != "none",
            f"{self.sums} sum{'s' * (self.sums > 1)}": self.sums,
        }
        return " + ".join(word for word, holds in parts.items() if holds)

    def without_idle_roundings(self) -> "Tail":
        """The store rounds too, and ReLU makes no new digits."""
        steps = {
            Step.bias: "bias" in self.names,
            Step.affine: self._is_affine,
            Step.addend: "addend" in self.names and not self.adds_late,
        }
        before = [step for step, is_there in steps.items() if is_there][-1:]
        curve = self.curve
        is_flat = curve.kind == "ramp" and curve.a == curve.c == 0 and curve.b in (6, math.inf)
        idle = {Step.curve} if is_flat and self.roundings.issuperset(before) else set()
        if not self.sums and not self.adds_late:
            idle |= {Step.curve, *(before if is_flat or curve.kind == "none" else ())}
        return dataclasses.replace(self, roundings=self.roundings - idle)

    @property
    def _is_affine(self) -> bool:
        return not self.pulls_back and bool(set(self.names) & set(VECTORS[1:]))

    def reference(self, v: Array, *operands: Array, where: Array | None = None) -> list[Array]:
        """In `jax.numpy`. Its sums leave out the places at which `where` is false."""
        dtype, shape, pixel_axes = v.dtype, v.shape, tuple(range(1, v.ndim - 1))
        given = self._widened(v, operands)
        after = functools.partial(self._after, dtype)

        def added(value: Array, is_due: bool) -> Array:
            is_added = is_due and "addend" in given
            return after(Step.addend, value + given["addend"]) if is_added else value

        v = v.astype("float32")
        v = after(Step.bias, v + given["bias"]) if "bias" in given else v
        before = {Step.affine: v}
        v = self._normalised(dtype, v, given) if self._is_affine else v
        v = before[Step.curve] = added(v, not self.adds_late)
        if self.curve.kind != "none" and self.pulls_back:
            z = given["gate"] if "gate" in given else self._normalised(dtype, given["input"], given)
            v = after(Step.curve, self.curve.pulled_back(v, z))
        elif self.curve.kind != "none":
            v = after(Step.curve, self.curve.value(v))
        v = added(v, self.adds_late)

        partner = given["input"] - given.get("centre", 0) if "input" in given else v
        factors = 1, partner, given.get("scale", 1)
        axes = pixel_axes if self.by_sample else (0, *pixel_axes)
        totals = ((v * each).sum(axes, where=where) for each in factors[: self.sums])
        sums = [each.reshape(-1, shape[-1]) for each in totals]
        images = [v, *([before[self.keeps_before]] if self.keeps_before else [])]
        return [each.astype(dtype) for each in images] + ([jnp.stack(sums, 1)] if sums else [])

    def pooled(self, x: Array, *operands: Array) -> Array:
        """The image whose maxima a pooling's gradient goes to."""
        if not self.rectifies:
            return x
        given = self._widened(x, operands)
        return jnp.maximum(self._normalised(x.dtype, given["input"], given), 0).astype(x.dtype)

    def _widened(self, image: Array, operands: Sequence[Array]) -> dict[str, Any]:
        pixel_axes = tuple(range(1, image.ndim - 1))
        return {
            name: (jnp.expand_dims(each, pixel_axes) if name in VECTORS else each).astype("float32")
            for name, each in zip(self.names, operands, strict=True)
        }

    def _after(self, dtype: np.dtype, step: Step, value: Array) -> Array:
        return value.astype(dtype).astype("float32") if step in self.roundings else value

    def _normalised(self, dtype: np.dtype, value: Array, given: dict[str, Any]) -> Array:
        scaled = (value - given.get("centre", 0)) * given.get("scale", 1)
        return self._after(dtype, Step.affine, scaled + given.get("shift", 0))


@dataclasses.dataclass(frozen=True)
class Tailed:
    """Its images have one axis of samples."""

    head: Task | MaxPoolGradient
    tail: Tail
    operands: tuple[Spec, ...]  # the head's two, and then the tail's
    is_product: bool = False  # whether the user wrote the head as a product of matrices
    partial_type: np.dtype = _FLOAT32  # in which its sums go from device to device

    def for_samples(self, count: int) -> "Tailed":
        """The same work on another number of samples."""
        head, samples = self.head, self.image[0][0]
        operands = [((count, *s[1:]) if s[0] == samples else s, t) for s, t in self.operands]
        if isinstance(head, Task):
            head, operands[1] = head.with_leading_axes((), (count,)), self.operands[1]
        return dataclasses.replace(self, head=head, operands=tuple(operands))

    @property
    def name(self) -> str:
        return self.head.pass_.name if isinstance(self.head, Task) else self.head.target

    @property
    def image(self) -> Spec:
        head = self.head
        return (head.result.shape, head.dtype) if isinstance(head, Task) else self.operands[0]

    @property
    def results(self) -> list[Spec]:
        (shape, _), tail = self.image, self.tail
        sums = (shape[0] if tail.by_sample else 1, tail.sums, shape[-1]), _FLOAT32
        return [self.image] * (1 + bool(tail.keeps_before)) + [sums] * bool(tail.sums)
