"""A short depthwise filter along a stream, as an operation. cpp/core/causal.h has its formula.

Its operands are x, the weights with the bias as their last row, the state, and any segment ids.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._core.epilogue import ACTIVATIONS
from jaxconv._core.operation import TYPES, Operation, Spec
from jaxconv._core.problem import is_known
from jaxconv._runtime import backends

_KERNELS = backends.CPU.module


def has_kernel(x: Any, taps: int, dilation: int) -> bool:
    is_short = max(taps - 1, 1) * dilation <= _KERNELS.max_causal_history
    fits = is_short and taps <= _KERNELS.max_causal_taps and x.dtype.name in TYPES
    return bool(fits and is_known(x.shape[-2:]) and 0 not in x.shape[-2:])


def windows(x: Array, state: Array, ids: Array | None, dilation: int) -> list[Array]:
    """What each tap meets, with channels last: x shifted, and zero beyond the step's segment."""
    steps, history = x.shape[-2], state.shape[-2]
    stream = jnp.concatenate([state, x], -2)
    starts = range(0, history + 1, dilation)
    shifted = [lax.slice_in_dim(stream, each, each + steps, axis=-2) for each in starts]
    if ids is None:
        return shifted
    extended = extended_ids(ids, history)
    masks = (lax.slice_in_dim(extended, each, each + steps, axis=-1) == ids for each in starts)
    return [jnp.where(mask[..., None], each, 0) for mask, each in zip(masks, shifted, strict=True)]


def extended_ids(ids: Array, history: int) -> Array:
    """The state belongs to the first step's segment."""
    return jnp.concatenate([jnp.repeat(ids[..., :1], history, -1), ids], -1)


@dataclasses.dataclass(frozen=True)
class Causal(Operation):
    dilation: int
    channels_first: bool
    activation: str | None
    has_ids: bool

    target = "causal"
    rank = 1

    @property
    def labels(self) -> tuple[str, ...]:
        image = "c_" if self.channels_first else "_c"
        return image, "_c", image, *["_"] * self.has_ids, image

    def reference(self, *operands: Array) -> list[Array]:
        x, weights, state, *ids = operands
        wide = (each.astype(np.float32) for each in (x, state))
        stream, before = (each.mT if self.channels_first else each for each in wide)
        *taps, z = jnp.split(weights, weights.shape[-2], -2)
        met = windows(stream, before, ids[0] if ids else None, self.dilation)
        for tap, each in zip(taps, met, strict=True):
            z += tap * each
        y = (ACTIVATIONS[self.activation](z) if self.activation else z).astype(x.dtype)
        return [y.mT if self.channels_first else y]

    def results(self, *operands: Any) -> list[Spec]:
        return [(operands[0].shape, operands[0].dtype)]

    def attributes(self) -> dict[str, Any]:
        return vars(self) | {"activation": self.activation or "none"}

    def gradient(self, operands: Sequence[Array], dy: Sequence[Array]) -> list[Any]:
        gradient = CausalGradient(self)
        return [*gradient.totals(gradient(*operands, *dy)), *[None] * self.has_ids]


@dataclasses.dataclass(frozen=True)
class CausalGradient(Operation):
    """Takes dy too. The weights' cotangent comes in parts, one for each band of steps."""

    of: Causal

    target = "causal_gradient"
    rank = 1

    @property
    def labels(self) -> tuple[str, ...]:
        image = self.of.labels[0]
        return *self.of.labels, image, "__c", image

    def reference(self, *operands: Array) -> list[Array]:
        x, weights, state, *ids, dy = operands
        _, pullback = jax.vjp(lambda *each: self.of.reference(*each, *ids), x, weights, state)
        dx, total, dstate = pullback([dy])
        others = [(0, self._bands(x) - 1), (0, 0), (0, 0)]
        return [dx, jnp.pad(total[..., None, :, :], [(0, 0)] * (x.ndim - 2) + others), dstate]

    def results(self, *operands: Any) -> list[Spec]:
        x, weights, state, *_ = operands
        partials = (*x.shape[:-2], self._bands(x), *weights.shape[-2:])
        return [(x.shape, x.dtype), (partials, weights.dtype), (state.shape, state.dtype)]

    def attributes(self) -> dict[str, Any]:
        return self.of.attributes()

    def totals(self, results: Sequence[Array]) -> Sequence[Array]:
        dx, partials, dstate = results
        return dx, partials.sum(-3), dstate

    def _bands(self, x: Any) -> int:
        return int(-(-x.shape[-1 if self.of.channels_first else -2] // _KERNELS.causal_band))
