"""The stand-in for `jax.lax.conv_general_dilated`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxconv import _coverage
from jaxconv._arguments import REROUTED
from jaxconv._input_dilation import dilated_conv
from jaxconv._operands import inverse, permuted
from jaxconv._passes import wgrad
from jaxconv._problem import Shape, window


def conv_general_dilated(
    lhs: Array,
    rhs: Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
) -> Array:
    """`jax.lax.conv_general_dilated` on jaxconv's kernels, with the same arguments and results.

    Example:
        >>> conv_general_dilated(jnp.ones((1, 3, 9)), jnp.ones((8, 3, 3)), (2,), "VALID").shape
        (1, 8, 4)
    """

    def stock() -> Array:
        return lax.conv_general_dilated(
            lhs, rhs, window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers,
            feature_group_count, batch_group_count, precision, preferred_element_type, out_sharding,
        )  # fmt: skip

    # Tracing lax's call checks the arguments by its rules, and gives their canonical form.
    eqns = jax.make_jaxpr(stock)().jaxpr.eqns
    call = next(each for each in eqns if each.primitive is lax.conv_general_dilated_p)
    result: Any = call.outvars[0].aval
    x, w = jnp.asarray(lhs), jnp.asarray(rhs)
    same_kind = jnp.issubdtype(x.dtype, jnp.integer) == jnp.issubdtype(result.dtype, jnp.integer)
    if not same_kind or _coverage.uncovered(x.dtype, x.ndim - 2):
        return stock()

    if any(0 in array.shape for array in (x, w, result)):
        y = jnp.zeros(result.shape, result.dtype)
        if varying := result.manual_axis_type.varying:
            y = lax.pcast(y, tuple(varying), to="varying")
    else:
        y = _convolve(x, w, result.shape, result.dtype, call.params)
    if jax.typeof(y).sharding.spec != result.sharding.spec:
        y = jax.sharding.reshard(y, result.sharding)
    return y


def _convolve(lhs: Array, rhs: Array, shape: Shape, dtype: Any, params: dict[str, Any]) -> Array:
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    options = {
        "precision": params["precision"] or "default",
        "out_dtype": dtype,
        "algorithm": REROUTED,
    }
    batch_groups = params["batch_group_count"]
    outputs = permuted(shape, out_spec[2:])

    def channels_last(spec: Sequence[int]) -> tuple[int, ...]:
        return spec[0], *spec[2:], spec[1]

    # JAX writes a filter's gradient as a convolution with dy, with batch and features exchanged.
    kernel = permuted(rhs.shape, rhs_spec[2:])
    if (
        lhs_spec[1] < lhs_spec[0]
        and math.prod(kernel) >= math.prod(outputs)
        and params["feature_group_count"] == math.prod(params["lhs_dilation"]) == 1
    ):
        x = lhs.transpose(lhs_spec[1], *lhs_spec[2:], lhs_spec[0])
        dy = rhs.transpose(rhs_spec[1], *rhs_spec[2:], rhs_spec[0])
        order = (*out_spec[2:], *out_spec[:2])
        return _as_wgrad(x, dy, permuted(shape, order), params, options).transpose(inverse(order))

    x = lhs.transpose(channels_last(lhs_spec))
    if batch_groups > 1:  # they become groups of channels
        x = jnp.moveaxis(x.reshape(batch_groups, -1, *x.shape[1:]), 0, -2)
        x = x.reshape(*x.shape[:-2], -1)
    y = dilated_conv(
        x,
        rhs.transpose(*rhs_spec[2:], rhs_spec[1], rhs_spec[0]),
        None,
        input_dilation=params["lhs_dilation"],
        stride=params["window_strides"],
        padding=params["padding"],
        dilation=params["rhs_dilation"],
        groups=params["feature_group_count"] * batch_groups,
        forward_mode=True,
        **options,
    )
    return y.transpose(inverse(channels_last(out_spec)))


def _as_wgrad(
    x: Array, dy: Array, w_shape: Shape, params: dict[str, Any], options: dict[str, Any]
) -> Array:
    stride, dilation = params["rhs_dilation"], params["window_strides"]
    spans = zip(map(window, dy.shape[1:-1], stride), map(window, w_shape, dilation), strict=True)
    pads = [
        (low, sum(span) - 1 - size - low)
        for span, size, (low, _) in zip(spans, x.shape[1:-1], params["padding"], strict=True)
    ]
    groups = params["batch_group_count"]
    return wgrad(
        x, dy, w_shape, stride=stride, padding=pads, dilation=dilation, groups=groups, **options
    )
