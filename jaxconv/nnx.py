"""Stand-ins for `flax.nnx.Conv` and `flax.nnx.ConvTranspose`, and a layer for streams.

They take Flax's arguments, and have its parameters, initial values and outputs. They add
`activation`, `algorithm` and `forward_mode`, and a call takes `residual`, as in `jaxconv.conv`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconv._api import arguments, layers
from jaxconv._api.arguments import Activation, Algorithm

try:
    from flax import nnx
except ModuleNotFoundError as error:
    raise ImportError("jaxconv.nnx needs Flax: run `pip install flax`") from error

__all__ = ["CausalConv", "Conv", "ConvTranspose"]


def _operands(layer: Any, inputs: Array) -> tuple[Array, Array, Array | None]:
    kernel = layers.masked(layer.kernel[...], layer.mask)
    bias = None if layer.bias is None else layer.bias[...]
    return layer.promote_dtype((inputs, kernel, bias), dtype=layer.dtype)


class Conv(nnx.Conv):
    """`flax.nnx.Conv` on jaxconv's kernels.

    Examples:
        >>> Conv(3, 16, (3, 3), activation="relu", rngs=nnx.Rngs(0))(jnp.ones((8, 9, 9, 3))).shape
        (8, 9, 9, 16)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] | None = 1,
        *,
        feature_group_count: int = 1,
        activation: Activation | None = None,
        algorithm: Algorithm = "auto",
        forward_mode: bool = False,
        **kwargs: Any,
    ) -> None:
        shape = layers.kernel_shape(kernel_size, in_features, out_features, feature_group_count)
        kwargs["feature_group_count"] = feature_group_count
        super().__init__(in_features, out_features, shape[:-2], strides, **kwargs)
        self.activation = activation
        self.algorithm = algorithm
        self.forward_mode = forward_mode

    def __call__(
        self, inputs: Array, out_sharding: Any = None, *, residual: Array | None = None
    ) -> Array:
        if self.conv_general_dilated is not lax.conv_general_dilated:  # the user brought their own
            return layers.apply_epilogue(self, super().__call__(inputs, out_sharding), residual)
        y = layers.apply_conv(self, *_operands(self, inputs), residual)
        if out_sharding is None:
            return y
        # As in Flax, it describes the result with exactly one batch axis.
        flat = y.reshape(-1, *y.shape[1 - len(self.kernel_shape) :])
        return jax.sharding.reshard(flat, out_sharding).reshape(y.shape)


class ConvTranspose(nnx.ConvTranspose):
    """`flax.nnx.ConvTranspose` on jaxconv's kernels, with groups and output padding.

    With groups the kernel is `[*kernel, in_features / groups, out_features]`, or
    `[*kernel, out_features / groups, in_features]` under `transpose_kernel=True`.
    `output_padding` lengthens each axis of the result at its high end.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] | None = None,
        *,
        feature_group_count: int = 1,
        output_padding: int | Sequence[int] = 0,
        activation: Activation | None = None,
        algorithm: Algorithm = "auto",
        forward_mode: bool = False,
        kernel_init: Any = nnx.nn.linear.default_kernel_init,
        transpose_kernel: bool = False,
        **kwargs: Any,
    ) -> None:
        shape = layers.kernel_shape(
            kernel_size, in_features, out_features, feature_group_count, transpose_kernel
        )
        kwargs["kernel_init"] = lambda key, _ungrouped, dtype: kernel_init(key, shape, dtype)
        kwargs["transpose_kernel"] = transpose_kernel
        super().__init__(in_features, out_features, shape[:-2], strides, **kwargs)
        self.kernel_shape = shape
        self.feature_group_count = feature_group_count
        self.output_padding = output_padding
        self.activation = activation
        self.algorithm = algorithm
        self.forward_mode = forward_mode

    def __call__(self, inputs: Array, *, residual: Array | None = None) -> Array:
        return layers.apply_conv_transpose(self, *_operands(self, inputs), residual)


class CausalConv(nnx.Module):
    """`jaxconv.causal_conv` as a layer, with the parameters of `Conv(padding="CAUSAL")`.

    It decodes as `nnx.MultiHeadAttention` does: call `init_cache`, and then pass `decode=True` or
    set that attribute. Each call then continues the stream, by any number of steps. The cache
    remembers the last step's segment, which `previous_id` overrides.

    Examples:
        >>> layer = CausalConv(8, 8, 4, feature_group_count=8, rngs=nnx.Rngs(0))
        >>> layer.init_cache((2, 1, 8))
        >>> layer(jnp.ones((2, 1, 8)), decode=True).shape, layer.cached_inputs.shape
        ((2, 1, 8), (2, 3, 8))
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int,
        *,
        kernel_dilation: int = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        activation: Activation | None = None,
        decode: bool = False,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        precision: Any = None,
        kernel_init: Any = nnx.nn.linear.default_kernel_init,
        bias_init: Any = nnx.nn.linear.default_bias_init,
        algorithm: Algorithm = "auto",
        forward_mode: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        groups = feature_group_count
        shape = layers.causal_kernel_shape(kernel_size, in_features, out_features, groups)
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, param_dtype))
        bias = nnx.Param(bias_init(rngs.params(), shape[-1:], param_dtype)) if use_bias else None
        self.bias: Any = nnx.data(bias)
        self.cached_inputs: Any = nnx.data(None)
        self.cached_id: Any = nnx.data(None)
        (self.kernel_dilation,) = arguments.per_axis("kernel_dilation", kernel_dilation, 1)
        self.feature_group_count = groups
        self.activation = activation
        self.decode = decode
        self.dtype = dtype
        self.precision = precision
        self.algorithm = algorithm
        self.forward_mode = forward_mode

    def init_cache(self, input_shape: Sequence[int], dtype: Any = None) -> None:
        """Starts a stream of inputs `[*batch, steps, features]`. Their length does not matter."""
        *batch, _, features = input_shape
        history = (self.kernel.shape[0] - 1) * self.kernel_dilation
        dtype = dtype or self.dtype or self.kernel.dtype
        self.cached_inputs = nnx.Cache(jnp.zeros((*batch, history, features), dtype))
        self.cached_id = nnx.Cache(layers.no_ids(batch))

    def __call__(
        self,
        inputs: Array,
        segment_ids: Array | None = None,
        *,
        previous_id: Array | None = None,
        lengths: Array | None = None,
        decode: bool | None = None,
    ) -> Array:
        decodes = self.decode if decode is None else decode
        if decodes and self.cached_inputs is None:
            raise ValueError("decoding needs a cache: call init_cache(inputs.shape) first")
        arrays = inputs, self.kernel[...], None if self.bias is None else self.bias[...]
        operands = nnx.nn.dtypes.promote_dtype(arrays, dtype=self.dtype)
        cache = (self.cached_inputs[...], self.cached_id[...]) if decodes else (None, None)
        marks = segment_ids, previous_id, lengths
        y, (state, last_id) = layers.apply_causal_conv(self, operands, cache, *marks)
        if decodes:
            self.cached_inputs[...] = state.astype(self.cached_inputs.dtype)
            self.cached_id[...] = last_id
        return y
