"""Checks and describes a call once for each signature, which makes an eager call cheap."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax

from jaxconv._compat import Tracer

_Result = TypeVar("_Result")
_PLAIN = frozenset({int, str, bool, float, type(None)})


class _Options:
    """Static arguments. The key tells 1 from True and 1.0, since only one of them may be valid."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values
        self.key = (*values, *map(_frozen, values.values()))
        self.hash = hash(self.key)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Options) and self.key == other.key


def _frozen(value: Any) -> tuple[Any, ...]:
    kind = type(value)
    if kind not in _PLAIN:
        if isinstance(value, tuple | list):
            return kind, *map(_frozen, value)
        if isinstance(value, Mapping):
            return kind, *map(_frozen, value.items())
    return kind, value


def by_signature(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """For a function of positional arrays or Nones, and of options by keyword."""

    def traced(options: _Options, *arrays: Any) -> _Result:
        return function(*arrays, **options.values)

    traced.__name__ = function.__name__.lstrip("_")  # names the program in a profile
    jitted = jax.jit(traced, static_argnums=0, inline=True)

    @functools.wraps(function)
    def call(*arrays: Any, **options: Any) -> _Result:
        static = None
        # A custom_vjp in a shared jaxpr remembers only the last set of gradients that was wanted.
        if not any(isinstance(each, Tracer) for each in arrays):
            with contextlib.suppress(TypeError):  # an option may be an array
                static = _Options(options)
        if static is None:
            return function(
                *(None if a is None else jax.numpy.asarray(a) for a in arrays), **options
            )
        return jitted(static, *arrays)

    return call
