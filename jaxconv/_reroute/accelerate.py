"""`accelerate`: reroutes the lax code of one function, and fuses its blocks."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax import Array

from jaxconv._api.arguments import RerouteAlgorithm, reroute_algorithm
from jaxconv._compat import Tracer, is_tracing
from jaxconv._reroute import rewrite, switch
from jaxconv._reroute.nnx_state import carrying_state

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def accelerate(
    fn: Callable[_Parameters, _Result], *, algorithm: RerouteAlgorithm = "auto"
) -> Callable[_Parameters, _Result]:
    """Returns `fn` with its convolutions, pooling and normalisation on jaxconv's kernels.

    Its arguments and results may be anything. It composes with `jit`, `grad` and `vmap` on either
    side. Inside one of those `fn` is traced, and so cannot branch on values that it computes.

    Take gradients outside it, as in `grad(accelerate(f))`, so that whole blocks can be fused.
    With `algorithm="native"`, no convolution stays in XLA for being faster there.

    Example:
        >>> accelerate(jnp.convolve)(jnp.ones(3), jnp.ones(2)).tolist()
        [1.0, 2.0, 2.0, 1.0]
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {fn!r:.80}")

    trace = functools.partial(_run_rerouted, rewrite.rewriter(reroute_algorithm(algorithm)))
    is_jitted = hasattr(fn, "lower")

    # `updated=()`: copying a module's attributes onto the wrapper would only confuse.
    @functools.wraps(fn, updated=())
    def accelerated(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        # Fusion needs a trace. Without one, whatever fn runs is lowered before it returns.
        if not is_jitted and not is_tracing():
            with switch.rerouting(algorithm):
                return fn(*args, **kwargs)
        return carrying_state(trace, fn, args, kwargs)

    return accelerated


def _run_rerouted(rewriter: rewrite.Rewriter, thunk: Callable[[], Any]) -> Any:
    traced = object()  # stands for a tracer, which must not outlive its trace
    skeletons = []

    def traced_leaves() -> list[Array]:
        leaves, tree = jax.tree.flatten(thunk())
        skeletons.append((tree, [traced if isinstance(x, Tracer) else x for x in leaves]))
        return [leaf for leaf in leaves if isinstance(leaf, Tracer)]

    values = iter(rewriter.run(jax.make_jaxpr(traced_leaves)()))
    ((tree, leaves),) = skeletons
    return jax.tree.unflatten(tree, [next(values) if leaf is traced else leaf for leaf in leaves])
