"""What a trace cannot carry gets an error that names `enable`, which traces nothing."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import jax

REMEDY = (
    "jaxconv.accelerate traces its function, which must then be pure and may not branch on arrays. "
    "Accelerate a pure function such as `apply`, or call jaxconv.enable(), which traces nothing."
)

_OF_JAX = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.UnexpectedTracerError,
)


def _haiku_state() -> list[Any] | None:
    """What the `hk.transform` that is running holds, if there is one."""
    haiku: Any = sys.modules.get("haiku")
    with contextlib.suppress(ValueError):
        return haiku and jax.tree.leaves(haiku.get_current_state())
    return None


def is_initializing() -> bool:
    """Haiku makes its parameters as a side effect. Nothing that it computes then is kept."""
    return _haiku_state() is not None and bool(sys.modules["haiku"].running_init())


@contextlib.contextmanager
def explained() -> Iterator[None]:
    flax: Any = sys.modules.get("flax.errors")
    errors: tuple[type[Exception], ...] = (*_OF_JAX, flax.TraceContextError) if flax else _OF_JAX
    before = _haiku_state() or []
    try:
        yield
    except errors as error:
        if REMEDY not in str(error):
            error.args = (f"{error}\n\n{REMEDY}",)
        raise
    if list(map(id, before)) != list(map(id, _haiku_state() or [])):
        raise ValueError(f"the accelerated function changes Haiku's state. {REMEDY}")
