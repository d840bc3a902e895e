"""Marks the equations that are traced in a scope, for the rewrite to find when they are lowered.

The mark is XLA metadata. JAX hands that on to an equation's derivatives, and holds it in the keys
of its caches, so even an eager backward pass has it. The rewrite takes it off again.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from jaxconv import _compat

_KEY = "jaxconv"

before_marking: list[Callable[[], Any]] = []  # importing jaxconv changes nothing in JAX


def marked(algorithm: str = "auto") -> contextlib.AbstractContextManager[Any]:
    for prepare in before_marking:
        prepare()
    return _compat.with_metadata(_KEY, algorithm)


def unmarked() -> contextlib.AbstractContextManager[Any]:
    return _compat.without_metadata(_KEY)


def current() -> str | None:
    return _compat.metadata().get(_KEY)


def algorithm_in(context: Any) -> str | None:
    """Of an equation's `ctx`."""
    return (getattr(context, "xla_metadata", None) or {}).get(_KEY)
