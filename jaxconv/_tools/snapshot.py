"""Remembers the Python state that a function can reach, so that tracing it can be undone."""

import collections
import contextlib
import gc
import types
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

# What these hold is JAX's own business, or belongs to no model.
_OPAQUE = (str, bytes, int, float, type, types.ModuleType, types.CodeType, types.FrameType)
_ARRAYS = (np.ndarray, jax.Array)
_CONTAINERS = (dict, list, set, types.CellType)


class Snapshot:
    """It copies every dictionary, list, set and closure cell, and the attributes of objects."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._roots = list(roots)
        self._reached = list(
            _reachable(self._roots)
        )  # They are kept so that their ids stay theirs.
        self._copies = [(e, _contents(e)) for e in self._reached if isinstance(e, _CONTAINERS)]
        functions = (each for each in self._reached if isinstance(each, types.FunctionType))
        self._globals = [(each.__globals__, _named_globals(each)) for each in functions]

    def has_gained(self, kind: type) -> bool:
        """Whether a new object of that kind can now be reached."""
        known = set(map(id, self._reached))
        return any(isinstance(e, kind) and id(e) not in known for e in _reachable(self._roots))

    def restore(self) -> None:
        for container, copy in self._copies:
            if not _is_same(_contents(container), copy):
                _refill(container, copy)
        for variables, values in self._globals:
            variables.update(values)


def _reachable(roots: Iterable[Any]) -> Iterator[Any]:
    waiting, seen = list(roots), {}
    while waiting:
        each = waiting.pop()
        if id(each) not in seen and not isinstance(each, _OPAQUE):
            seen[id(each)] = each
            yield each
            waiting += _referents(each)


def _referents(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):
        held = value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
        return [*held, *_named_globals(value).values()]
    library = type(value).__module__.partition(".")[0]
    if isinstance(value, _ARRAYS) or library in ("jaxlib", "logging", "threading", "weakref"):
        return [getattr(value, "__wrapped__", None)] if library == "jaxlib" else []
    # An object's attributes become a dictionary only when that is asked for.
    with contextlib.suppress(AttributeError):
        object.__getattribute__(value, "__dict__")
    return gc.get_referents(value)


def _named_globals(function: types.FunctionType) -> dict[str, Any]:
    """Those of JAX's own functions are left out, since its caches rightly change."""
    variables = function.__globals__
    if str(variables.get("__name__")).partition(".")[0] in ("jax", "jaxconv"):
        return {}
    names: set[str] = set()
    codes = [function.__code__]
    while codes:
        names.update((code := codes.pop()).co_names)
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return {name: variables[name] for name in names & variables.keys()}


def _contents(container: Any) -> list[Any]:
    """Of a dictionary, its keys and values in turn. A subclass's own methods are not called."""
    if isinstance(container, types.CellType):
        return gc.get_referents(container)
    if isinstance(container, dict):
        return [each for pair in dict.items(container) for each in pair]
    return list((list if isinstance(container, list) else set).__iter__(container))


def _is_same(a: list[Any], b: list[Any]) -> bool:
    return list(map(id, a)) == list(map(id, b))


def _refill(container: Any, contents: list[Any]) -> None:
    if isinstance(container, types.CellType):
        container.cell_contents = next(iter(contents), None)
    elif isinstance(container, list):
        list.__setitem__(container, slice(None), contents)
    else:
        kind: Any = next(
            k for k in (collections.OrderedDict, dict, set) if isinstance(container, k)
        )
        kind.clear(container)
        kind.update(
            container, contents if kind is set else zip(contents[::2], contents[1::2], strict=True)
        )
