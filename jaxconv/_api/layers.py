"""What the NNX and Linen layers share: Flax's geometry, translated to the functions'.

`layer` is a layer of either library. Their attributes have the same names.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxconv._api import arguments, stream
from jaxconv._api.arguments import PaddingMode
from jaxconv._api.arrays import as_array, as_optional
from jaxconv._api.causal import causal_conv
from jaxconv._api.conv import conv, convolve
from jaxconv._api.input_dilation import adjoint_filter, dilated_conv
from jaxconv._core.epilogue import ACTIVATIONS
from jaxconv._core.problem import Pads, Pass, window

_MODES: dict[str, PaddingMode] = {"CIRCULAR": "circular", "REFLECT": "reflect"}


def kernel_extents(kernel_size: Any) -> tuple[int, ...]:
    rank = len(kernel_size) if arguments.is_sequence(kernel_size) else 1
    return arguments.per_axis("kernel_size", kernel_size, rank)


def kernel_shape(
    kernel_size: Any, inputs: int, outputs: int, groups: int, transpose_kernel: bool = False
) -> tuple[int, ...]:
    groups = arguments.integer("feature_group_count", groups, 1)
    if inputs % groups or outputs % groups:
        raise ValueError(
            f"feature_group_count must divide the {inputs} input features and the {outputs} "
            f"output features, got {groups}"
        )
    channels = (outputs // groups, inputs) if transpose_kernel else (inputs // groups, outputs)
    return (*kernel_extents(kernel_size), *channels)


def masked(kernel: Array, mask: Array | None) -> Array:
    if mask is None:
        return kernel
    if mask.shape != kernel.shape:
        raise ValueError(f"mask must have the kernel's shape {kernel.shape}, got {mask.shape}")
    return kernel * mask


def apply_epilogue(layer: Any, y: Array, residual: Array | None) -> Array:
    """For a layer that has a convolution of its own."""
    if residual is not None:
        if (shape := as_array("residual", residual).shape) != y.shape:
            raise ValueError(f"residual must have shape {y.shape}, like the result; got {shape}")
        y = (y + residual).astype(y.dtype)
    name = arguments.one_of("activation", layer.activation, (None, *ACTIVATIONS))
    return ACTIVATIONS[name](y) if name else y


def _steps(layer: Any, name: str, rank: int) -> tuple[int, ...]:
    value = getattr(layer, name)
    return arguments.per_axis(name, 1 if value is None else value, rank)


def _options(layer: Any, x: Array, w: Array, bias: Array | None) -> dict[str, Any]:
    if x.ndim < w.ndim - 1:
        raise ValueError(
            f"inputs must have {w.ndim - 2} spatial axes and a feature axis, got shape {x.shape}"
        )
    dtype = getattr(layer, "preferred_element_type", None)
    return {
        "dilation": _steps(layer, "kernel_dilation", w.ndim - 2),
        "groups": layer.feature_group_count,
        "activation": layer.activation,
        "precision": layer.precision,
        "out_dtype": dtype if dtype is None or bias is None else jnp.result_type(dtype, bias),
        "algorithm": layer.algorithm,
        "forward_mode": layer.forward_mode,
    }


def apply_conv(layer: Any, x: Array, w: Array, bias: Array | None, residual: Array | None) -> Array:
    rank = w.ndim - 2
    options = _options(layer, x, w, bias)
    options["stride"] = _steps(layer, "strides", rank)
    padding = arguments.padding(layer.padding, rank, (*arguments.PADDING_NAMES, *_MODES))
    mode: PaddingMode = "zeros"
    pads = padding
    if padding in _MODES:  # whatever the stride
        windows = map(window, w.shape[:-2], options["dilation"])
        mode, pads = _MODES[str(padding)], tuple(((n - 1) // 2, n // 2) for n in windows)

    input_dilation = _steps(layer, "input_dilation", rank)
    if all(step == 1 for step in input_dilation):
        return conv(x, w, bias, residual=residual, padding=pads, padding_mode=mode, **options)
    if isinstance(padding, str):
        raise ValueError(f"with input_dilation, padding must be numeric; got {layer.padding!r}")
    return dilated_conv(
        x, w, bias, residual, input_dilation=input_dilation, padding=padding, **options
    )


def apply_conv_transpose(
    layer: Any, x: Array, w: Array, bias: Array | None, residual: Array | None
) -> Array:
    rank = w.ndim - 2
    options = _options(layer, x, w, bias)
    strides = _steps(layer, "strides", rank)
    windows = tuple(map(window, w.shape[:-2], options["dilation"]))
    padding = arguments.padding(layer.padding, rank, ("SAME", "SAME_LOWER", "VALID", "CIRCULAR"))
    extra = arguments.output_padding(layer.output_padding, strides, options["dilation"])

    if padding == "CIRCULAR":
        if any(extra):
            raise ValueError(f"output_padding must be 0 with 'CIRCULAR' padding, got {extra}")
        axes = zip(x.shape[-rank - 1 : -1], windows, strides, strict=True)
        pads = [_circular_pads(*axis, layer.transpose_kernel) for axis in axes]
        options["padding_mode"] = "circular"
    else:
        # Flax pads the dilated input. The function takes the padding of the adjoint convolution.
        flax_pads = _dilated_input_pads(padding, windows, strides)
        pads = [
            (extent - 1 - low, extent - 1 - high - more)
            for extent, (low, high), more in zip(windows, flax_pads, extra, strict=True)
        ]
    flip = not layer.transpose_kernel
    w = adjoint_filter(w, layer.feature_group_count) if flip else w
    options = {"padding_mode": "zeros", "layout": "channels_last"} | options
    options |= {"stride": strides, "padding": pads, "flip": flip, "transposed_filter": flip}
    return convolve(Pass.dgrad, x, w, bias, residual, **options)


def _dilated_input_pads(
    padding: str | Pads, windows: tuple[int, ...], strides: tuple[int, ...]
) -> Pads:
    if not isinstance(padding, str):
        return padding
    if padding == "SAME_LOWER":
        if any(stride != 1 for stride in strides):
            raise ValueError(f"padding='SAME_LOWER' needs strides of 1, got {strides}")
        return tuple(lax.padtype_to_pads(windows, windows, strides, padding))

    def pair(extent: int, stride: int) -> tuple[int, int]:
        if padding == "VALID":
            return extent - 1, max(extent, stride) - 1
        low = min(extent - 1, (extent + stride - 1) // 2)
        return low, extent + stride - 2 - low

    return tuple(map(pair, windows, strides))


def _circular_pads(size: int, extent: int, stride: int, transpose_kernel: bool) -> tuple[int, int]:
    """Flax centres the "VALID" result on one period, and wraps what sticks out."""
    overhang = max(extent - stride, 0)
    low = (overhang + bool(transpose_kernel)) // 2 % max(size * stride, 1)
    return low, extent - stride - low


def no_ids(batch: Sequence[int]) -> Array:
    """For a cache that has met no segment yet. Its inputs belong to whichever comes first."""
    dtype = jnp.result_type(int)
    return jnp.full(batch, jnp.iinfo(dtype).min, dtype)


def apply_causal_conv(
    layer: Any,
    operands: tuple[Array, Array, Array | None],
    cache: tuple[Array | None, Array | None],
    segment_ids: Any,
    previous_id: Any,
    lengths: Any,
) -> tuple[Array, tuple[Array, Array]]:
    """The result and the next cache, which holds a state and the id of its last step."""
    (x, w, bias), (state, kept_id) = operands, cache
    ids, fresh = as_optional("segment_ids", segment_ids), no_ids(x.shape[:-2])
    if kept_id is None or kept_id.shape != fresh.shape:  # causal_conv names a state's wrong shape
        kept_id = fresh
    has_ids = ids is not None and ids.shape == x.shape[:-1] and ids.size > 0
    if previous_id is None and ids is not None:
        first = ids[..., 0].astype(fresh.dtype) if has_ids else fresh
        previous_id = jnp.where(kept_id == fresh, first, kept_id)
    marks = {"segment_ids": ids, "previous_id": previous_id, "lengths": lengths}
    y, state = causal_conv(x, w, bias, state=state, **marks, **_options(layer, *operands))
    return y, (state, stream.last_id(ids, kept_id, lengths) if has_ids else kept_id)


def causal_kernel_shape(
    kernel_size: Any, inputs: int, outputs: int, groups: int
) -> tuple[int, ...]:
    return kernel_shape(arguments.per_axis("kernel_size", kernel_size, 1), inputs, outputs, groups)
