"""How one call of `causal_conv` continues another: the marks of a row, and the next state."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._api.arrays import check_shape
from jaxconv._compat import Tracer, max_dim
from jaxconv._core import causal
from jaxconv._core.problem import Shape


def check_lengths(lengths: Any, x: Any, layout: str) -> None:
    """Their values, where those are known. Traced ones are clipped."""
    if lengths is None or isinstance(lengths, Tracer) or x.ndim < 2:
        return
    steps, values = x.shape[-1 if layout == "channels_first" else -2], np.asarray(lengths).real
    if isinstance(steps, int) and ((values < 0) | (values > steps)).any():
        raise ValueError(f"lengths must be from 0 to x's {steps} steps, got {values!s:.80}")


def check_marks(
    rows: Shape,
    has_state: bool,
    ids: Array | None,
    previous_id: Array | None,
    lengths: Array | None,
) -> None:
    for name, array, shape, meaning in (
        ("segment_ids", ids, rows, "one id for each step of x"),
        ("previous_id", previous_id, rows[:-1], "one id for each row of x"),
        ("lengths", lengths, rows[:-1], "one count for each row of x"),
    ):
        if array is not None:
            check_shape(name, array, shape, meaning)
            if not jnp.issubdtype(array.dtype, jnp.integer):
                raise TypeError(f"{name} must be integers, got {array.dtype}")
    if previous_id is not None and ids is None:
        raise ValueError("previous_id needs segment_ids, with whose first step it is compared")
    if previous_id is None and ids is not None and has_state:
        raise ValueError(
            "state and segment_ids together need previous_id, the segment of the step before x. "
            "If the state always belongs to x's first step, pass previous_id=segment_ids[..., 0]"
        )


def continued(state: Array, ids: Array, previous_id: Array, lengths: Array | None) -> Array:
    """Zero where x starts another segment. A row with no real step starts none."""
    goes_on = previous_id.astype(ids.dtype) == ids[..., 0]
    if lengths is not None:
        goes_on |= lengths <= 0
    # With AVX2, JAX 0.12.1 aborts on compiling this choice in bfloat16 together with a transpose.
    wide = state.astype(np.float32) if state.dtype == jnp.bfloat16 else state
    return jnp.where(goes_on[..., None, None], wide, jnp.zeros_like(wide)).astype(state.dtype)


def last_id(ids: Array, previous_id: Array, lengths: Any) -> Array:
    """Of each row's last real step."""
    ids = jnp.concatenate([previous_id[..., None], ids.astype(previous_id.dtype)], -1)
    return ids[..., -1] if lengths is None else _from(ids, lengths, 1, -1)[..., 0]


def next_state(x: Array, state: Array, ids: Array | None, lengths: Array | None) -> Array:
    """With channels last."""
    steps, history = x.shape[-2], state.shape[-2]
    if lengths is None:
        recent = lax.slice_in_dim(x, max_dim(steps - history, 0), steps, axis=-2)
        whole = jnp.concatenate([state, recent], -2)
        tail = lax.slice_in_dim(whole, recent.shape[-2], None, axis=-2)
    else:
        tail = _from(jnp.concatenate([state, x], -2), lengths, history, -2)
    if ids is None:
        return tail
    ids = causal.extended_ids(ids, history)
    if lengths is None:
        ids = lax.slice_in_dim(ids, steps, None, axis=-1)
    else:
        ids = _from(ids, lengths, history, -1)
    return jnp.where((ids == ids[..., -1:])[..., None], tail, 0)


def _from(array: Array, starts: Any, count: int, axis: int) -> Array:
    """`count` steps of each row, from its own start."""
    starts = jnp.clip(jnp.asarray(starts).astype(np.int32), 0, array.shape[axis] - count)
    places = starts[..., None] + lax.broadcasted_iota(np.int32, (*starts.shape, count), starts.ndim)
    places = places[..., None] if axis == -2 else places
    return jnp.take_along_axis(array, places, axis, mode="promise_in_bounds")
