"""The stand-in for `jax.lax.conv_general_dilated`."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.lax import conv_general_dilated as stock_conv  # a user may put ours in its place
from jax.typing import DTypeLike

from jaxconv._api.signature import by_signature
from jaxconv._core import marks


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

    Examples:
        >>> conv_general_dilated(jnp.ones((1, 3, 9)), jnp.ones((8, 3, 3)), (2,), "VALID").shape
        (1, 8, 4)
    """
    arguments = (
        window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers,
        feature_group_count, batch_group_count, precision, preferred_element_type, out_sharding,
    )  # fmt: skip
    return _conv_general_dilated(lhs, rhs, arguments=arguments)


@by_signature
def _conv_general_dilated(lhs: Array, rhs: Array, *, arguments: tuple[Any, ...]) -> Array:
    with marks.marked():
        return stock_conv(lhs, rhs, *arguments)
