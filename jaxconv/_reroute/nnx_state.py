"""Carries the updates of Flax NNX objects, such as batch statistics, out of a trace."""

import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxconv._reroute.side_effects import REMEDY


def carrying_state(
    trace: Callable[[Callable[[], Any]], Any],
    fn: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Runs `fn(*args, **kwargs)` under `trace`. NNX objects may not be changed from another trace,
    so `fn` gets copies of those among its arguments, or that it is, and changes are copied back.
    """
    nnx: Any = sys.modules.get("flax.nnx")  # without it, there are no such objects

    def is_stateful(value: Any) -> bool:
        return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)

    owner = getattr(fn, "__self__", None)
    call = (fn.__func__, (owner, *args), kwargs) if is_stateful(owner) else (fn, args, kwargs)
    leaves, tree = jax.tree.flatten(call, is_stateful) if nnx else ([], None)
    originals = [leaf for leaf in leaves if is_stateful(leaf)]
    if not originals:
        return trace(lambda: fn(*args, **kwargs))

    def values(objects: list[Any]) -> dict[Any, Any]:
        return {
            path: each.get_value()
            for path, each in nnx.to_flat_state(nnx.state(objects, nnx.Variable))
        }

    def on_copies() -> tuple[Any, dict[int, Any]]:
        copies = nnx.clone(originals)
        before, remaining = values(copies), iter(copies)
        function, positional, named = jax.tree.unflatten(
            tree, [next(remaining) if is_stateful(leaf) else leaf for leaf in leaves]
        )
        result = function(*positional, **named)
        after = values(copies)
        if after.keys() != before.keys():
            raise ValueError(
                "an accelerated function may update the variables of its NNX arguments, but not "
                f"add or remove any; got {sorted(map(str, after.keys() ^ before.keys()))}. "
                f"{REMEDY}"
            )
        return result, {i: after[p] for i, p in enumerate(before) if after[p] is not before[p]}

    result, changes = trace(on_copies)
    variables = nnx.to_flat_state(nnx.state(originals, nnx.Variable)).leaves
    for index, value in changes.items():
        variables[index].set_value(value)
    return result
