"""`quantized_conv`: 8-bit operands, exact 32-bit sums, and a scale."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxconv._api import arguments, geometry
from jaxconv._api.arguments import Activation, Algorithm, LayoutName, Padding, PaddingMode, PerAxis
from jaxconv._api.arrays import Layout, as_array, as_optional, check_shape, kind
from jaxconv._api.conv import conv
from jaxconv._api.signature import by_signature
from jaxconv._compat import Tracer
from jaxconv._core import marks
from jaxconv._core.epilogue import ACTIVATIONS
from jaxconv._core.problem import EXACT_BYTE_TERMS, Pads, Problem, inverse

_BYTES = (np.int8, np.uint8)


def quantized_conv(
    x: ArrayLike,
    w: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    x_zero_point: ArrayLike = 0,
    out_scale: ArrayLike | None = None,
    out_zero_point: ArrayLike = 0,
    out_dtype: DTypeLike = jnp.float32,
    stride: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: PaddingMode = "zeros",
    flip: bool = False,
    activation: Activation | None = None,
    layout: LayoutName = "channels_last",
    algorithm: Algorithm = "auto",
) -> Array:
    """Returns `activation(scale * ((x - x_zero_point) * w + bias))`, with the sums in int32.

    An 8-bit result is `round(that value / out_scale) + out_zero_point`.

    Args:
        x: int8 or uint8, laid out as in `conv`. Padding stands for the zero point.
        w: int8.
        scale: A number, or one per output channel. It multiplies in float32, or in float64 for a
            result of that type.
        bias: Integers `[K]`, of at most 32 bits.
        x_zero_point: The value of x that stands for zero.
        out_scale: The step of an 8-bit result: a positive number, or one per output channel.
            Without it, `scale` must include its reciprocal. That is right only for the activations
            that a scale passes through, which are ReLU and leaky ReLU.
        out_zero_point: Added to an 8-bit result, after the rounding.
        out_dtype: A float type, int8 or uint8. The last two round to nearest even, and saturate.
        stride: As in `conv`, like the remaining arguments.

    Examples:
        >>> x, w = jnp.uint8([[10], [20], [250]]), jnp.int8([[[1]], [[2]]])
        >>> quantized_conv(x, w, 0.5, x_zero_point=10, out_dtype=jnp.int8).ravel().tolist()
        [10, 127, 120]
    """
    x, w, result = as_array("x", x), as_array("w", w), _result_type(out_dtype)
    if x.dtype not in _BYTES or w.dtype != np.int8:
        raise TypeError(f"x must be int8 or uint8, and w int8; got {x.dtype} and {w.dtype}")
    # The kernels take int8, so uint8 moves down by 128, and its zero point with it.
    zero = _zero_point("x_zero_point", x_zero_point, x.dtype) - 128 * (x.dtype == np.uint8)
    return _quantized_conv(
        x, w, as_array("scale", scale), as_optional("bias", bias),
        None if not isinstance(zero, Tracer) and zero == 0 else zero,
        _out_scale(out_scale, result, activation),
        _zero_point("out_zero_point", out_zero_point, result),
        result=result, activation=activation, layout=layout, stride=stride, padding=padding,
        dilation=dilation, groups=groups, padding_mode=padding_mode, flip=flip, algorithm=algorithm,
    )  # fmt: skip


def _result_type(value: Any) -> np.dtype:
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(jnp.dtype(value)))
    if dtype not in _BYTES and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"out_dtype must be a float type, int8 or uint8; got {dtype}")
    return dtype


def _out_scale(value: Any, result: np.dtype, activation: Any) -> Any:
    arguments.one_of("activation", activation, (None, *ACTIVATIONS))
    if value is None:
        if result in _BYTES and activation not in (None, "relu", "leaky_relu"):
            raise ValueError(
                f"activation={activation!r} needs out_scale for a result in {result}, since it "
                "acts on the real value. If scale alone gives the result's steps, pass out_scale=1"
            )
        return None
    if result not in _BYTES:
        raise ValueError(f"out_scale is only for a result in int8 or uint8, got {result}")
    array = as_array("out_scale", value)
    known = np.asarray(1 if isinstance(array, Tracer) else array).real
    if not ((known > 0) & np.isfinite(known)).all():
        raise ValueError(f"out_scale must be positive and finite, got {value!r:.80}")
    return array


def _zero_point(name: str, value: Any, dtype: np.dtype) -> Any:
    array = value if isinstance(value, Tracer) else np.asarray(value)
    if array.size != 1 or not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must be one integer, got {value!r:.80}")
    least, most = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype in _BYTES else (0, 0)
    if not isinstance(array, Tracer) and not least <= array.item() <= most:
        raise ValueError(f"{name} must be from {least} to {most} for {dtype}, got {array.item()}")
    return array.reshape(()).astype(np.int32)


@by_signature
def _quantized_conv(
    x: Array,
    w: Array,
    scale: Array,
    bias: Array | None,
    x_zero: Array | None,
    out_scale: Array | None,
    out_zero: Array,
    *,
    result: np.dtype,
    activation: str | None,
    layout: str,
    **options: Any,
) -> Array:
    axes = Layout.named(layout, w.shape)
    problem = geometry.describe("x", x.shape, w.shape, axes, precision=None, **options)
    order = axes.image_order("x", x.shape)
    x, w = x.transpose(order), w.transpose(axes.filter_order)
    _check_channelwise({"scale": scale, "out_scale": out_scale}, bias, w.shape[-1])

    x = (x ^ 128).view(np.int8) if x.dtype == np.uint8 else x
    if x_zero is not None:  # once the padding holds it too, it adds the same to all of a channel
        zero = x_zero.astype(np.int8)
        x, options["padding"] = _padded(x, zero, problem)
        given: Any = np.zeros(w.shape[-1], np.int32) if bias is None else bias.astype(np.int32)
        bias = given - zero.astype(np.int32) * _sums_by_output(w)

    real = np.float64 if result == np.float64 else np.float32
    with marks.marked():  # so that the arithmetic becomes the pass's tail
        y = conv(x, w, bias, **options).astype(real) * scale.astype(real).ravel()
        y = ACTIVATIONS[activation](y) if activation else y
        if out_scale is not None:
            y = y / out_scale.astype(real).ravel()
        if result in _BYTES:
            y = jnp.clip(jnp.round(y) + out_zero, np.iinfo(result).min, np.iinfo(result).max)
        return y.astype(result).transpose(inverse(order))


def _check_channelwise(scales: dict[str, Array | None], bias: Array | None, channels: int) -> None:
    for name, scale in scales.items():
        if scale is not None and scale.shape not in ((), (1,)):
            check_shape(name, scale, (channels,), "or be one number")
        if scale is not None and kind(scale.dtype) > kind(np.dtype(float)):
            raise TypeError(f"{name} must be real, got {scale.dtype}")
    if bias is not None:
        check_shape("bias", bias, (channels,), "one value per output channel")
        if not jnp.issubdtype(bias.dtype, jnp.integer):
            raise TypeError(f"bias must be int32, in the units of the sums; got {bias.dtype}")


def _sums_by_output(w: Array) -> Array:
    """XLA's CPU adds float32 several times as fast as integers, and few bytes add up exactly."""
    terms = math.prod(w.shape[:-1])
    is_exact = isinstance(terms, int) and terms <= EXACT_BYTE_TERMS
    return w.sum(tuple(range(w.ndim - 1)), np.float32 if is_exact else np.int32).astype(np.int32)


def _padded(x: Array, value: Array, problem: Problem) -> tuple[Array, Pads]:
    """Along the axes that are padded with zeros. Also gives the padding that is left to do."""
    axes = list(zip(problem.pads, problem.modes, strict=True))
    now = [(*pair, 0) if mode == "zeros" else (0, 0, 0) for pair, mode in axes]
    config = [*[(0, 0, 0)] * (x.ndim - len(now) - 1), *now, (0, 0, 0)]
    left = tuple((0, 0) if mode == "zeros" else pair for pair, mode in axes)
    return lax.pad(x, value, config), left
