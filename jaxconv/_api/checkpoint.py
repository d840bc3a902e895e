"""A policy for `jax.checkpoint`."""

from typing import Any

import jax

from jaxconv._core.causal import Causal
from jaxconv._core.primitives import PRIMITIVES


def convs_saveable(primitive: Any, *avals: Any, **params: Any) -> bool:
    """As `jax.checkpoint_policies.dots_saveable`, and it saves jaxconv's convolutions too.

    Examples:
        >>> jax.checkpoint(conv, policy=convs_saveable)(jnp.ones((4, 1)), jnp.ones((3, 1, 1))).shape
        (4, 1)
    """
    dots_saveable = jax.checkpoint_policies.dots_saveable
    is_ours = primitive in PRIMITIVES.values() or isinstance(params.get("operation"), Causal)
    return is_ours or bool(dots_saveable(primitive, *avals, **params))
