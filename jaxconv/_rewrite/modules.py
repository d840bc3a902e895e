"""Wraps the calls of a module, and leaves it a module.

Equinox, NNX and linen know a module by its class, so it gets a subclass. Any other object gets a
proxy. No library is imported here: whoever has one of its modules has done so.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

Wrap = Callable[[Any], Any]  # of a function. It must be hashable, and equal to its like.


def wrapped(target: Any, wrap: Wrap) -> Any:
    kind: type = type(target)
    if _is_module(target, "flax.linen") and target.scope is None:
        return _viewed_as(_linen_subclass(kind, wrap), target)
    if _is_module(target, "equinox") or _is_module(target, "flax.nnx"):
        return _viewed_as(_subclass(kind, wrap), target)
    is_function = inspect.isroutine(target) or isinstance(target, functools.partial | type)
    return wrap(target) if is_function or hasattr(target, "__wrapped__") else _Proxy(target, wrap)


def _is_module(value: Any, library: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), "Module", ()))


def _viewed_as(kind: type, module: Any) -> Any:
    """The two share their attributes, so a change to one is a change to the other."""
    view: Any = object.__new__(kind)
    object.__setattr__(view, "__dict__", vars(module))
    return view


def _derived(base: Any, **methods: Any) -> type:
    # linen names a submodule's parameters after its class.
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    return type(base)(base.__name__, (base,), names | methods)


@functools.cache
def _subclass(base: Any, wrap: Wrap) -> type:
    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrap(base.__call__)(module, *args, **kwargs)

    return _derived(base, __call__=call)


@functools.cache
def _linen_subclass(base: Any, wrap: Wrap) -> type:
    def apply(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrap(_viewed_as(base, module).apply)(*args, **kwargs)

    def __call__(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrap(base.__call__)(module, *args, **kwargs)

    return _derived(base, apply=sys.modules["flax.linen"].nowrap(apply), __call__=__call__)


class _Proxy:
    """Wraps the methods too, as `fit` or `stateless_call` of a Keras model."""

    def __init__(self, target: Any, wrap: Wrap) -> None:
        vars(self).update(__wrapped__=target, _wrap=wrap)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrap(self.__wrapped__)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self.__wrapped__, name)
        return self._wrap(value) if inspect.ismethod(value) else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)
