"""Carries what a running linen module writes to its collections out of a trace."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxconv import _compat

Trace = Callable[[Callable[[], Any]], Any]


def carrying_collections(trace: Trace, given: Sequence[Any], thunk: Callable[[], Any]) -> Any:
    """Runs `thunk` under `trace`. A bound module is running, or is among the `given` objects."""
    kind = getattr(sys.modules.get("flax.linen"), "Module", None)
    modules = [*_compat.running_linen_modules(), *given] if kind else []
    scopes = (each.scope for each in modules if isinstance(each, kind or ()) and each.scope)
    roots = {id(each.root): each.root for each in scopes if each.root.mutable}.values()

    def slots() -> Iterator[tuple[dict[str, Any], str]]:
        for root in roots:
            yield from _slots(_compat.linen_collections(root))

    before = {(id(table), name): table[name] for table, name in slots()}
    written: list[tuple[dict[str, Any], str]] = []

    def with_writes() -> tuple[Any, list[Any]]:
        result = thunk()
        written.extend((t, name) for t, name in slots() if before.get((id(t), name)) is not t[name])
        return result, [table[name] for table, name in written]

    result, values = trace(with_writes)
    for (table, name), value in zip(written, values, strict=True):
        table[name] = value
    return result


def _slots(table: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _slots(value)
        else:
            yield table, name
