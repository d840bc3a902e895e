"""`accelerate`: reroutes the lax code of one function, and fuses its blocks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax import Array

from jaxconv._api.arguments import RerouteAlgorithm, reroute_algorithm
from jaxconv._compat import Tracer, is_tracing
from jaxconv._reroute import modules, rewrite, side_effects, switch
from jaxconv._reroute.linen_state import carrying_collections
from jaxconv._reroute.nnx_state import carrying_state

_Callable = TypeVar("_Callable", bound=Callable[..., Any])


def accelerate(fn: _Callable, *, algorithm: RerouteAlgorithm = "auto") -> _Callable:
    """Returns `fn` with its convolutions, pooling and normalisation on jaxconv's kernels.

    Its arguments and results may be anything. It composes with `jit`, `grad` and `vmap` on either
    side. Inside one of those `fn` is traced, and so cannot branch on values that it computes.
    Given a module, it returns a module with the same parameters, whose calls are accelerated.

    Take gradients outside it, as in `grad(accelerate(f))`, so that whole blocks can be fused.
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
        trace = functools.partial(_run_rerouted, rewrite.rewriter(self.algorithm))
        is_jitted = hasattr(fn, "lower")

        # `updated=()`: copying an object's attributes onto the wrapper would only confuse.
        @functools.wraps(fn, updated=())
        def accelerated(*args: Any, **kwargs: Any) -> Any:
            # Fusion needs a trace. Without one, whatever fn runs is lowered before it returns.
            if not is_jitted and not is_tracing():
                with switch.rerouting(self.algorithm):
                    return fn(*args, **kwargs)
            if side_effects.is_initializing():
                return fn(*args, **kwargs)
            with side_effects.explained():
                given = fn, getattr(fn, "__self__", None), *args, *kwargs.values()
                carrying = functools.partial(carrying_collections, trace, given)
                return carrying_state(carrying, fn, args, kwargs)

        return accelerated


def _run_rerouted(rewriter: rewrite.Rewriter, thunk: Callable[[], Any]) -> Any:
    traced = object()  # stands for a tracer, which must not outlive its trace
    skeletons = []

    def traced_leaves() -> list[Array]:
        leaves, tree = jax.tree.flatten(thunk())
        skeletons.append((tree, [traced if isinstance(x, Tracer) else x for x in leaves]))
        return [leaf for leaf in leaves if isinstance(leaf, Tracer)]

    # JAX names the traced function when a tracer that leaked from it is used.
    traced_leaves.__name__ = "jaxconv.accelerate (code with side effects needs jaxconv.enable)"
    values = iter(rewriter.run(jax.make_jaxpr(traced_leaves)()))
    ((tree, leaves),) = skeletons
    return jax.tree.unflatten(tree, [next(values) if leaf is traced else leaf for leaf in leaves])
