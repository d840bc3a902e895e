"""Stand-ins for `flax.nnx.Conv` and `flax.nnx.ConvTranspose`.

They take Flax's arguments, and have its parameters, initial values and outputs. They add
`activation`, `algorithm` and `forward_mode`, and a call takes `residual`, as in `jaxconv.conv`.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax

from jaxconv._api import layers
from jaxconv._api.arguments import Activation, Algorithm

try:
    from flax import nnx
except ModuleNotFoundError as error:
    raise ImportError("jaxconv.nnx needs Flax: run `pip install flax`") from error

__all__ = ["Conv", "ConvTranspose"]


def _operands(layer: Any, inputs: Array) -> tuple[Array, Array, Array | None]:
    kernel = layers.masked(layer.kernel[...], layer.mask)
    bias = None if layer.bias is None else layer.bias[...]
    return layer.promote_dtype((inputs, kernel, bias), dtype=layer.dtype)


class Conv(nnx.Conv):
    """`flax.nnx.Conv` on jaxconv's kernels.

    Example:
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
