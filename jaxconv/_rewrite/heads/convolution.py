"""One use of lax's convolution primitive, as the pass of ours that it is."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconv._api import passes
from jaxconv._api.arguments import MAX_EXTENT
from jaxconv._api.input_dilation import adjoint_filter, dilated_conv
from jaxconv._core.problem import Pass, Shape, inverse, is_known, known, permuted, window
from jaxconv._lowering import coverage


def refusal(operands: Sequence[Any], result: Any, params: dict[str, Any]) -> str | None:
    """Why a convolution of these abstract values stays as lax has it."""
    lhs = operands[0]
    if jnp.issubdtype(lhs.dtype, jnp.integer) != jnp.issubdtype(result.dtype, jnp.integer):
        return f"jaxconv does not sum {lhs.dtype} in {result.dtype}"
    w_shape = operands[1].shape
    if not is_known(result.shape if is_wgrad(w_shape, result.shape, params) else w_shape):
        return "its filter's shape is symbolic"
    geometry = (params[each] for each in ("window_strides", "lhs_dilation", "rhs_dilation"))
    extents = itertools.chain(lhs.shape, w_shape, result.shape, *geometry, *params["padding"])
    if max(map(abs, known(tuple(extents))), default=0) > MAX_EXTENT:
        return f"an extent is over {MAX_EXTENT}"
    refused = coverage.type_refusal(lhs.dtype, lhs.ndim - 2)
    return refused.reason if refused else None


def is_wgrad(w_shape: Shape, shape: Shape, params: dict[str, Any]) -> bool:
    """JAX writes a filter's gradient as a convolution with batch and features exchanged."""
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    taps, pixels = permuted(w_shape, rhs_spec[2:]), permuted(shape, out_spec[2:])
    if lhs_spec[1] > lhs_spec[0] or not is_known(pixels):
        return False
    sums_a_batch = rhs_spec == lhs_spec or lhs_spec[1] == rhs_spec[1] == 0
    return sums_a_batch or not is_known(taps) or math.prod(taps) >= math.prod(pixels)


def is_dgrad(params: dict[str, Any]) -> bool:
    """For an input's gradient it exchanges the filter's channels: HWIO and OIHW are the usual."""
    outputs, inputs, *_ = params["dimension_numbers"].rhs_spec
    return bool(outputs > inputs) == (min(outputs, inputs) == 0)


def can_flip(operands: Sequence[Any], result: Any, params: dict[str, Any]) -> bool:
    is_static = all(is_known(each.shape) for each in operands)
    return is_static and not is_wgrad(operands[1].shape, result.shape, params)


def convolve(x: Array, w: Array, *, algorithm: str, flip: bool = False, **params: Any) -> Array:
    """It takes the parameters of `lax.conv_general_dilated_p`. `flip` reverses the taps of w.

    A `padding_mode` is that of x, or if it `is_gradient`, that of the layer whose gradient it is.
    """
    result, _ = lax.conv_general_dilated_p.abstract_eval(jax.typeof(x), jax.typeof(w), **params)
    if any(0 in known(array.shape) for array in (x, w, result)):
        y = jnp.zeros(result.shape, result.dtype)
        if varying := result.manual_axis_type.varying:
            y = lax.pcast(y, tuple(varying), to="varying")
    else:
        y = _convolve(
            x, w, result.shape, result.dtype, params | {"algorithm": algorithm, "flip": flip}
        )
    if jax.typeof(y).sharding.spec != result.sharding.spec:
        y = jax.sharding.reshard(y, result.sharding)
    return y


def _convolve(lhs: Array, rhs: Array, shape: Shape, dtype: Any, params: dict[str, Any]) -> Array:
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    options = {
        "precision": params["precision"] or "default",
        "out_dtype": dtype,
        "algorithm": params["algorithm"],
        "rerouted": True,
        "padding_mode": params.get("padding_mode", "zeros"),
        "channels_first": lhs_spec[2:] == tuple(range(2, lhs.ndim)),
    }
    batch_groups = params["batch_group_count"]

    def channels_last(spec: Sequence[int]) -> tuple[int, ...]:
        return spec[0], *spec[2:], spec[1]

    if is_wgrad(rhs.shape, shape, params):
        x = lhs.transpose(lhs_spec[1], *lhs_spec[2:], lhs_spec[0])
        dy = rhs.transpose(rhs_spec[1], *rhs_spec[2:], rhs_spec[0])
        order = (*out_spec[2:], *out_spec[:2])
        dw = _as_wgrads(x, dy, permuted(shape, order), params, options)
        return dw.transpose(inverse(order))

    x = lhs.transpose(channels_last(lhs_spec))
    y = dilated_conv(
        _in_groups(x, batch_groups) if batch_groups > 1 else x,
        rhs.transpose(*rhs_spec[2:], rhs_spec[1], rhs_spec[0]),
        None,
        None,
        input_dilation=params["lhs_dilation"],
        stride=params["window_strides"],
        padding=params["padding"],
        dilation=params["rhs_dilation"],
        groups=params["feature_group_count"] * batch_groups,
        flip=params["flip"],
        is_gradient=params.get("is_gradient", is_dgrad(params)),
        transposed_filter=rhs_spec[0] < rhs_spec[1],
        activation=None,
        forward_mode=True,
        **options,
    )
    return y.transpose(inverse(channels_last(out_spec)))


def _in_groups(x: Array, count: int) -> Array:
    """That many parts of the batch become groups of the channels."""
    x = jnp.moveaxis(x.reshape(count, -1, *x.shape[1:]), 0, -2)
    return x.reshape(*x.shape[:-2], -1)


def _as_wgrads(
    x: Array, dy: Array, w_shape: Shape, params: dict[str, Any], options: dict[str, Any]
) -> Array:
    """Under vmap, each group of features is the batch of one replica.

    If it `interleaves`, the replicas become groups of the channels, as they are in their layer.
    """
    replicas = params["feature_group_count"]
    if replicas == 1:
        return _as_wgrad(x, dy, w_shape, params, options)
    if params.get("interleaves"):
        x = _in_groups(x, replicas)
        return _as_wgrad(x, dy, w_shape, params | {"batch_group_count": replicas}, options)
    one = (*w_shape[:-1], w_shape[-1] // replicas)
    dw = jax.vmap(lambda x, dy: _as_wgrad(x, dy, one, params, options), (0, -2), -2)(
        x.reshape(replicas, -1, *x.shape[1:]), dy.reshape(*dy.shape[:-1], replicas, -1)
    )
    return dw.reshape(w_shape)


def _as_wgrad(
    x: Array, dy: Array, w_shape: Shape, params: dict[str, Any], options: dict[str, Any]
) -> Array:
    stride, dilation = params["rhs_dilation"], params["window_strides"]
    groups, lows = params["batch_group_count"], [low for low, _ in params["padding"]]
    *kernel, inputs, outputs = w_shape
    windows = list(map(window, kernel, dilation))

    # A transposed layer's is the gradient of the convolution whose adjoint the layer is.
    if is_transposed := math.prod(params["lhs_dilation"]) > 1:
        gaps = [(0, 0, step - 1) for step in (1, *stride, 1)]
        x, dy, stride = lax.pad(dy, dy.dtype.type(0), gaps), x, params["lhs_dilation"]
        lows = [extent - 1 - low for extent, low in zip(windows, lows, strict=True)]
        w_shape = (*kernel, outputs // groups, inputs * groups)

    axes = zip(x.shape[1:-1], map(window, dy.shape[1:-1], stride), windows, lows, strict=True)
    pads = [(low, span + extent - 1 - size - low) for size, span, extent, low in axes]
    dw = passes.run(
        x, dy, None, pass_=Pass.wgrad, x_shape=x.shape, w_shape=w_shape, alpha=1.0, beta=0.0,
        stride=stride, padding=pads, dilation=dilation, groups=groups,
        flip=is_transposed, layout="channels_last", **options,
    )  # fmt: skip
    return adjoint_filter(dw, groups) if is_transposed else dw
