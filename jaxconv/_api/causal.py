"""`causal_conv`: a convolution along time, with a state and with segments."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxconv._api import arguments, stream
from jaxconv._api.arguments import Activation, Algorithm, LayoutName
from jaxconv._api.arrays import Layout, Types, as_array, as_optional, check_shape, kind
from jaxconv._api.conv import conv
from jaxconv._api.signature import by_signature
from jaxconv._core import causal, sharding
from jaxconv._core.causal import Causal
from jaxconv._core.problem import Algorithms, known

_OWN_CHOICE = [Algorithms(*[name] * 3) for name in ("auto", "native", "fastest", "depthwise")]


def causal_conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    state: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    previous_id: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    dilation: int = 1,
    groups: int = 1,
    activation: Activation | None = None,
    layout: LayoutName = "channels_last",
    precision: Any = None,
    out_dtype: DTypeLike | None = None,
    algorithm: Algorithm = "auto",
    forward_mode: bool = False,
) -> tuple[Array, Array]:
    """Filters a stream, so that no output sees a later step or another segment.

    Args:
        x: `[*batch, T, C]`, or `[*batch, C, T]` with channels first.
        w: `[taps, C / groups, K]`, or `[K, C / groups, taps]` with channels first. The last tap
            meets the present step.
        bias: `[K]`.
        state: The `(taps - 1) * dilation` steps before x, laid out as x is. By default, zeros.
        segment_ids: Integers `[*batch, T]`. A tap counts only if its input has the output's id.
        previous_id: Integers `[*batch]`, the segment of the step before x. The state counts only
            where that is the first step's. Giving both `state` and `segment_ids` needs it.
        lengths: Integers `[*batch]` from 0 to T: how many steps of each row are real. The state
            that is returned is the one after those.
        dilation: The spacing of the taps.
        groups: As in `conv`, like the remaining arguments.

    Returns:
        The result, and the state that continues the stream. That has x's type, and is zero outside
        the last real step's segment.

    Examples:
        >>> y, state = causal_conv(jnp.ones((4, 1)), jnp.ones((3, 1, 1)), segment_ids=[0, 0, 0, 1])
        >>> y.ravel().tolist(), state.ravel().tolist()
        ([1.0, 2.0, 3.0, 1.0], [0.0, 1.0])
    """
    arrays = (
        as_array("x", x),
        as_array("w", w),
        as_optional("bias", bias),
        as_optional("state", state),
        as_optional("segment_ids", segment_ids),
        as_optional("previous_id", previous_id),
        as_optional("lengths", lengths),
    )
    stream.check_lengths(arrays[-1], arrays[0], layout)
    return _causal_conv(
        *arrays, dilation=dilation, groups=groups, activation=activation, layout=layout,
        precision=precision, out_dtype=out_dtype, algorithm=algorithm, forward_mode=forward_mode,
    )  # fmt: skip


@by_signature
def _causal_conv(
    x: Array,
    w: Array,
    bias: Array | None,
    state: Array | None,
    ids: Array | None,
    previous_id: Array | None,
    lengths: Array | None,
    *,
    layout: str,
    **options: Any,
) -> tuple[Array, Array]:
    if w.ndim != 3:
        raise ValueError(f"w must have an axis of taps and two of channels, got shape {w.shape}")
    # conv's checks of the arrays and the options, on the axes as the user has them.
    checked: dict[str, Any] = options | {"padding": "CAUSAL", "layout": layout, "algorithm": "auto"}
    result = jax.eval_shape(functools.partial(conv, **checked), x, w, bias)
    axes = Layout.named(layout, w.shape)
    w = w.transpose(axes.filter_order)
    (dilation,) = arguments.per_axis("dilation", options.pop("dilation"), 1)

    def turned(image: Array) -> Array:
        return image.mT if axes.channels_first else image

    *batch, steps, channels = turned(x).shape
    history = (w.shape[0] - 1) * dilation
    before = turned(jnp.zeros((*batch, history, channels), x.dtype))
    if state is not None:
        check_shape("state", state, before.shape, f"the {history} steps before x")
        if kind(state.dtype) > kind(x.dtype):
            raise TypeError(f"state must convert to x's type {x.dtype}, got {state.dtype}")
        before = state.astype(x.dtype)
    stream.check_marks((*batch, steps), state is not None, ids, previous_id, lengths)
    but_time = (*sharding.numbered("batch", tuple(batch)), (), *sharding.numbered("c", (channels,)))
    x, before = map(turned, sharding.conform([turned(x), turned(before)], [but_time] * 2))
    if known([steps]) == [0]:
        return jnp.zeros(result.shape, result.dtype), before
    if ids is not None and previous_id is not None:
        before = stream.continued(before, ids, previous_id, lengths)

    promoted = x.astype(Types.of(x, w, None).operand)
    if (
        options["groups"] == channels == w.shape[-1]
        and arguments.algorithms(options["algorithm"]) in _OWN_CHOICE
        and result.dtype == promoted.dtype
        and causal.has_kernel(promoted, w.shape[0], dilation)
    ):
        operation = Causal(dilation, axes.channels_first, options["activation"], ids is not None)
        y = _depthwise(operation, promoted, w, bias, before, ids, options["forward_mode"])
    else:
        given = None if state is None and ids is None else turned(before)
        y = turned(_by_passes(turned(x), w, bias, given, ids, dilation, options))
    return y, turned(stream.next_state(turned(x), turned(before), ids, lengths))


def _depthwise(
    operation: Causal,
    x: Array,
    w: Array,
    bias: Array | None,
    state: Array,
    ids: Array | None,
    forward_mode: bool,
) -> Array:
    last = jnp.zeros_like(w[0]) if bias is None else bias[None]
    weights = jnp.concatenate([each.astype(np.float32) for each in (w[:, 0], last)])
    # With a sharded batch, the cotangent of these copies is summed where it lies.
    like = jax.typeof(x).sharding
    spec = (*like.spec[:-2], None, like.spec[-2 if operation.channels_first else -1])
    placed = like.update(spec=spec) if any(spec) else None
    weights = jnp.broadcast_to(weights, x.shape[:-2] + weights.shape, out_sharding=placed)
    operands = [x, weights, state.astype(x.dtype)]
    if ids is not None:
        operands.append(_in_32_bits(ids))
    operands = sharding.conform(operands, operation.layouts(*operands))
    return operation(*operands)[0] if forward_mode else _with_vjp(operation, *operands)


def _in_32_bits(ids: Array) -> Array:
    """Wider ids might agree in their low bits, so their runs are numbered instead."""
    if ids.dtype.itemsize <= 4:
        return ids.astype(np.int32)
    return jnp.cumsum(jnp.diff(ids, prepend=ids[..., :1]) != 0, -1, np.int32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_vjp(operation: Causal, *operands: Array) -> Array:
    return operation(*operands)[0]


def _forward(operation: Causal, *operands: Array) -> tuple[Array, Sequence[Array]]:
    return operation(*operands)[0], operands


def _backward(operation: Causal, operands: Sequence[Array], dy: Array) -> tuple[Any, ...]:
    return tuple(operation.gradient(operands, [dy]))


_with_vjp.defvjp(_forward, _backward)


def _by_passes(
    x: Array,
    w: Array,
    bias: Array | None,
    state: Array | None,
    ids: Array | None,
    dilation: int,
    options: dict[str, Any],
) -> Array:
    if state is None:
        return conv(x, w, bias, padding="CAUSAL", dilation=dilation, **options)
    if ids is None:
        whole = jnp.concatenate([state, x], -2)
        return conv(whole, w, bias, padding="VALID", dilation=dilation, **options)
    # Each step is an image of its own, which holds what its taps meet.
    met = jnp.stack(causal.windows(x, state, ids, dilation), -2)
    return conv(met, w, bias, padding="VALID", **options)[..., 0, :]
