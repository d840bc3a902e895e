"""Makes any call with any arguments one that JAX can trace."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxconv._compat import Tracer
from jaxconv._runtime import devices


def of_its_arrays(
    tool: str, fn: Any, args: Any, kwargs: Any
) -> tuple[Callable[..., Any], Any, Any]:
    """A function of the call's arrays alone, those arrays, and the device that they are on."""
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {fn!r:.80}")
    if inspect.ismethod(fn):  # so that a module's state is traced as a copy
        fn, args = fn.__func__, (fn.__self__, *args)
    leaves, tree = jax.tree.flatten((fn, args, kwargs))
    if any(isinstance(leaf, Tracer) for leaf in leaves):
        raise TypeError(f"{tool} looks at a whole program, so call it outside jit, grad and vmap")
    array_types = jax.Array | np.ndarray | jax.ShapeDtypeStruct
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, array_types)}

    def call(arrays: dict[int, Any]) -> list[Any]:
        filled = [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
        function, positional, named = jax.tree.unflatten(tree, filled)
        # A training step may return nothing, and change its arguments instead.
        outputs = jax.tree.leaves((function(*positional, **named), function, positional, named))
        given = set(map(id, arrays.values()))
        return [each for each in outputs if isinstance(each, Tracer) and id(each) not in given]

    placed = (each for each in arrays.values() if getattr(each, "committed", False))
    return call, arrays, devices.device_of(next(placed, None))
