"""Stand-ins for `flax.linen.Conv` and `flax.linen.ConvTranspose`, and a layer for streams.

They take Flax's arguments, and have its parameters, initial values and outputs. They add
`activation`, `algorithm` and `forward_mode`, and a call takes `residual`, as in `jaxconv.conv`.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxconv._api import layers
from jaxconv._api.arguments import Activation, Algorithm

try:
    from flax import linen
except ModuleNotFoundError as error:
    raise ImportError("jaxconv.linen needs Flax: run `pip install flax`") from error

__all__ = ["CausalConv", "Conv", "ConvTranspose"]


def _parameters(layer: Any, shape: tuple[int, ...]) -> tuple[Array, Array | None]:
    kernel = layer.param("kernel", layer.kernel_init, shape, layer.param_dtype)
    if not layer.use_bias:
        return kernel, None
    return kernel, layer.param("bias", layer.bias_init, (layer.features,), layer.param_dtype)


def _operands(
    layer: Any, inputs: Array, transpose_kernel: bool
) -> tuple[Array, Array, Array | None]:
    shape = layers.kernel_shape(
        layer.kernel_size,
        inputs.shape[-1],
        layer.features,
        layer.feature_group_count,
        transpose_kernel,
    )
    kernel, bias = _parameters(layer, shape)
    return layer.promote_dtype(inputs, layers.masked(kernel, layer.mask), bias, dtype=layer.dtype)


class Conv(linen.Conv):
    """`flax.linen.Conv` on jaxconv's kernels.

    Examples:
        >>> layer = Conv(16, (3, 3), activation="relu")
        >>> layer.init_with_output(jax.random.key(0), jnp.ones((8, 9, 9, 3)))[0].shape
        (8, 9, 9, 16)
    """

    activation: Activation | None = None
    algorithm: Algorithm = "auto"
    forward_mode: bool = False

    @linen.compact
    def __call__(self, inputs: Array, *, residual: Array | None = None) -> Array:
        if self.conv_general_dilated or self.conv_general_dilated_cls:  # the user brought their own
            return layers.apply_epilogue(self, super().__call__(inputs), residual)
        return layers.apply_conv(self, *_operands(self, inputs, transpose_kernel=False), residual)


class ConvTranspose(linen.ConvTranspose):
    """`flax.linen.ConvTranspose` on jaxconv's kernels, with groups and output padding.

    With groups the kernel is `[*kernel, input features / groups, features]`, or
    `[*kernel, features / groups, input features]` under `transpose_kernel=True`.
    `output_padding` lengthens each axis of the result at its high end.
    """

    feature_group_count: int = 1
    output_padding: int | Sequence[int] = 0
    activation: Activation | None = None
    algorithm: Algorithm = "auto"
    forward_mode: bool = False

    @linen.compact
    def __call__(self, inputs: Array, *, residual: Array | None = None) -> Array:
        return layers.apply_conv_transpose(
            self, *_operands(self, inputs, self.transpose_kernel), residual
        )


class CausalConv(linen.Module):
    """`jaxconv.causal_conv` as a layer, with the parameters of `Conv(padding="CAUSAL")`.

    It decodes as `linen.MultiHeadAttention` does. With `decode=True`, `init` makes an empty "cache"
    collection, and each `apply(..., mutable=["cache"])` continues the stream. The cache remembers
    the last step's segment, which `previous_id` overrides.

    Examples:
        >>> layer = CausalConv(8, 4, feature_group_count=8, decode=True)
        >>> layer.init(jax.random.key(0), jnp.ones((2, 1, 8)))["cache"]["cached_inputs"].shape
        (2, 3, 8)
    """

    features: int
    kernel_size: int
    kernel_dilation: int = 1
    feature_group_count: int = 1
    use_bias: bool = True
    activation: Activation | None = None
    decode: bool = False
    dtype: Any = None
    param_dtype: Any = jnp.float32
    precision: Any = None
    kernel_init: Any = linen.linear.default_kernel_init
    bias_init: Any = linen.initializers.zeros
    algorithm: Algorithm = "auto"
    forward_mode: bool = False

    @linen.compact
    def __call__(
        self,
        inputs: Array,
        segment_ids: Array | None = None,
        *,
        previous_id: Array | None = None,
        lengths: Array | None = None,
    ) -> Array:
        shape = layers.causal_kernel_shape(
            self.kernel_size, inputs.shape[-1], self.features, self.feature_group_count
        )
        w, bias = _parameters(self, shape)
        x, w, bias = linen.dtypes.promote_dtype(inputs, w, bias, dtype=self.dtype)
        names = "cached_inputs", "cached_id"
        state, last_id = (self.get_variable("cache", n) if self.decode else None for n in names)
        marks = segment_ids, previous_id, lengths
        y, cache = layers.apply_causal_conv(self, (x, w, bias), (state, last_id), *marks)
        if self.is_initializing():
            cache = jnp.zeros_like(cache[0]), layers.no_ids(x.shape[:-2])
        for name, value in zip(names, cache, strict=True) if self.decode else ():
            self.put_variable("cache", name, value)
        return y
