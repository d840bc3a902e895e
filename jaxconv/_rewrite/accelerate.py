"""`accelerate`: what `enable` does, for one function."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from jaxconv._api.arguments import RerouteAlgorithm, reroute_algorithm
from jaxconv._core import marks
from jaxconv._rewrite import modules

_Callable = TypeVar("_Callable", bound=Callable[..., Any])


def accelerate(fn: _Callable, *, algorithm: RerouteAlgorithm = "auto") -> _Callable:
    """Returns `fn` with what `enable` would do to it and to its derivatives, and no other change.

    `fn` is simply called, so its arguments, its results and its side effects may be anything. It
    composes with `jit`, `grad` and `vmap` on either side. Given a module, it returns a module with
    the same parameters, whose calls are accelerated.

    With `algorithm="native"`, no convolution stays in XLA for being faster there.
    `"fastest"` also allows an FFT for long filters, which rounds differently.

    Examples:
        >>> accelerate(jnp.convolve)(jnp.ones(3), jnp.ones(2)).tolist()
        [1.0, 2.0, 2.0, 1.0]
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {fn!r:.80}")
    return cast("_Callable", modules.wrapped(fn, _Accelerator(reroute_algorithm(algorithm))))


@dataclasses.dataclass(frozen=True)
class _Accelerator:
    algorithm: str

    def __call__(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        # `updated=()`: copying an object's attributes onto the wrapper would only confuse.
        @functools.wraps(fn, updated=())
        def accelerated(*args: Any, **kwargs: Any) -> Any:
            with marks.marked(self.algorithm):
                return fn(*args, **kwargs)

        return accelerated
