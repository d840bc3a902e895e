"""A dense layer on an image's channels is a pointwise convolution, and so are its gradients.

So is one on a few rows, such as a classifier's last layer.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxconv._core.operation import TYPES
from jaxconv._rewrite import equations, known
from jaxconv._rewrite.heads.convolution import convolve


def image_ranks(rerouted: Iterable[Any]) -> set[int]:
    """Of the images that a program convolves with their channels last."""
    specs = (each.params.get("dimension_numbers") for each in rerouted)
    return {len(each[2]) for each in specs if each and each[2][:2] == (0, len(each[2]) - 1)}


def replacement(eqn: Any, ranks: set[int]) -> Callable[..., Array] | None:
    if not known.is_a(eqn, lax.dot_general_p) or not equations.has_known_shapes(eqn):
        return None
    a, b, result = (each.aval for each in (*eqn.invars, *eqn.outvars))
    (left, right), (batch, _) = (map(tuple, each) for each in eqn.params["dimension_numbers"])
    is_plain = isinstance(eqn.params["precision"], tuple | None)  # and not an algorithm
    has_one_type = a.dtype == b.dtype == result.dtype and a.dtype.name in TYPES
    is_quantised = a.dtype == b.dtype == jnp.int8 and result.dtype == jnp.int32 and b.ndim == 2
    if (
        batch
        or not ranks
        or not is_plain
        or not (has_one_type or is_quantised)
        or 0 in (a.size, b.size)
    ):
        return None
    if not has_an_image(eqn):
        is_by_rows = (left, right, b.ndim) == ((a.ndim - 1,), (0,), 2) and a.shape[-1] > 1
        return _on_rows if is_by_rows else None
    if a.ndim not in ranks:
        return None
    if left == (a.ndim - 1,) and b.ndim == 2:
        # With one input there is no sum. XLA multiplies, which keeps the sign of a zero.
        return _layer if a.shape[-1] > 1 else None
    return _gradient if b.ndim == a.ndim and left == right == tuple(range(a.ndim - 1)) else None


def has_an_image(product: Any) -> bool:
    return bool(max(product.invars[0].aval.shape[1:-1], default=1) > 1)


def is_float_layer(eqn: Any, ranks: set[int]) -> bool:
    return replacement(eqn, ranks) is _layer and eqn.outvars[0].aval.dtype.name in TYPES


def _layer(x: Array, w: Array, *, dimension_numbers: Any, **params: Any) -> Array:
    ((_, (inputs,)), _), rank = dimension_numbers, x.ndim - 2
    image = (0, rank + 1, *range(1, rank + 1))
    kernel = (rank + 1 - inputs, rank + inputs, *range(rank))
    return _pointwise(x, jnp.expand_dims(w, range(rank)), (image, kernel, image), params)


def _on_rows(x: Array, w: Array, **params: Any) -> Array:
    return _layer(x.reshape(1, -1, len(w)), w, **params).reshape(*x.shape[:-1], w.shape[1])


def _gradient(x: Array, dy: Array, **params: Any) -> Array:
    rank = x.ndim - 2
    image, kernel = (rank + 1, *range(rank + 1)), (rank, rank + 1, *range(rank))
    return _pointwise(x, dy, (image, image, kernel), params).reshape(x.shape[-1], dy.shape[-1])


def _pointwise(a: Array, b: Array, specs: Any, params: dict[str, Any]) -> Array:
    ones = (1,) * (a.ndim - 2)
    return convolve(
        a, b, window_strides=ones, padding=((0, 0),) * len(ones), lhs_dilation=ones,
        rhs_dilation=ones, dimension_numbers=lax.ConvDimensionNumbers(*specs),
        feature_group_count=1, batch_group_count=1, precision=params["precision"],
        preferred_element_type=jnp.int32 if a.dtype == jnp.int8 else None, out_sharding=None,
        algorithm=params["algorithm"],
    )  # fmt: skip
