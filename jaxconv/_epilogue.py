"""The epilogue in `jax.numpy`, for the few cases in which it cannot happen inside a kernel."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._arguments import ACTIVATIONS
from jaxconv._problem import Epilogue


def along_channels(bias: Array, ndim: int) -> Array:
    """Lines a bias [*replicas, channels] up with a result."""
    return jnp.expand_dims(bias, range(bias.ndim - 1, ndim - 1))


def scaled(value: Array, scale: float) -> Array:
    return value if scale == 1 else value * np.float64(scale).astype(value.dtype)


def apply(epilogue: Epilogue, sums: Array, addends: Sequence[Array]) -> Array:
    bias, c = epilogue.addends(addends)
    value = scaled(sums, epilogue.alpha)
    if bias is not None:
        value += along_channels(bias, sums.ndim)
    if c is not None:
        value += scaled(c.astype(sums.dtype), epilogue.beta)
    if epilogue.activation:
        value = ACTIVATIONS[epilogue.activation](value)
    return value.astype(epilogue.dtype)
