"""Puts the rewrite in the way of every program that JAX lowers, and switches it on and off."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax

from jaxconv import _compat
from jaxconv._api import arguments
from jaxconv._api.arguments import RerouteAlgorithm
from jaxconv._compat import mlir
from jaxconv._core import marks
from jaxconv._lowering import xla
from jaxconv._lowering.decision import Purpose
from jaxconv._rewrite import any_size, log, walk
from jaxconv._rewrite.heads import table
from jaxconv._rewrite.setting import Setting
from jaxconv._runtime import memory

STOCK = "stock"  # As the algorithm of `rerouting`, it switches off `accelerate` too.


def enable(*, keep_memory: bool = True, algorithm: RerouteAlgorithm = "auto") -> None:
    """Speeds up every program that this process compiles, and changes nothing else about it.

    Convolutions and pooling run on jaxconv's kernels where that is faster, and on the CPU the
    arithmetic around them is fused, wherever the gradient is taken. It may be called at any time.
    It calls `keep_memory` unless told not to, with no warning where that cannot work.
    `algorithm` is as in `accelerate`.

    Examples:
        >>> enable()
        >>> jnp.convolve(jnp.ones(3), jnp.ones(2)).tolist()
        [1.0, 2.0, 2.0, 1.0]
        >>> disable()
    """
    checked = arguments.reroute_algorithm(algorithm)
    if arguments.flag("keep_memory", keep_memory):
        memory.keep_if_possible()
    install()
    xla.rerouting.set_global(checked)


def disable() -> None:
    """Undoes the rerouting of `enable`. Memory that is kept stays so."""
    xla.rerouting.set_global(None)


def rerouting(algorithm: str) -> Any:
    """`enable` as a context, for this thread."""
    install()
    return xla.rerouting(algorithm)


@functools.cache
def install() -> None:
    """JAX has no public way to see a whole program, so a release may take this one away."""
    try:
        any_size.install()
        _compat.wrap_module_lowering(_lower_module)
    except (AttributeError, ImportError, TypeError) as error:
        outcome = "rerouted but not fused" if _reroute_one_by_one() else "left to stock JAX"
        warnings.warn(
            f"jaxconv cannot rewrite programs under JAX {jax.__version__} ({error!r}), so they are "
            f"{outcome}. Results are not affected. Upgrade jaxconv, or report this",
            stacklevel=2,
        )


marks.before_marking.append(install)


def _lower_module(stock: Callable[..., Any], name: str, jaxpr: Any, **options: Any) -> Any:
    with marks.unmarked():
        with log.attempt("rewrite a program", "it is left to stock JAX"):
            jaxpr = _rewritten(jaxpr, **options)
        return stock(name, jaxpr, **options)


def _rewritten(
    jaxpr: Any, *, platforms: Any, axis_context: Any, lowering_parameters: Any, **_: Any
) -> Any:
    is_export, algorithm = lowering_parameters.for_export, xla.rerouting.value
    setting = Setting(
        # An export would be refused for our custom calls, which its author knows nothing of.
        algorithm=None if is_export or algorithm == STOCK else algorithm,
        platforms=tuple(platforms),
        purpose=Purpose.export if is_export else Purpose.compile,
        devices=getattr(axis_context, "num_devices", 0),
        follows_marks=algorithm != STOCK,
    )
    rewritten = walk.rewritten(jaxpr, setting)
    # JAX has already numbered the constants that it passes, by their order in the program.
    if _compat.hoisted_constants(rewritten) != _compat.hoisted_constants(jaxpr):
        return walk.rewritten(jaxpr, dataclasses.replace(setting, keeps_order=True))
    return rewritten


def _reroute_one_by_one() -> bool:
    """Swaps the lowering rules of lax's primitives, and returns whether it could."""
    try:
        for primitive, replacement in table.REPLACEMENTS.items():
            for platform in replacement.platforms:
                stock = _compat.lowering_rule(primitive, platform)
                rule = functools.partial(_lower_alone, primitive, stock)
                mlir.register_lowering(primitive, rule, platform=platform, cacheable=False)
    except (AttributeError, LookupError, TypeError):
        return False
    return True


def _lower_alone(
    primitive: Any, stock: Callable[..., Any], ctx: Any, *operands: Any, **params: Any
) -> Any:
    is_export = ctx.module_context.lowering_parameters.for_export
    algorithm = marks.algorithm_in(ctx.jaxpr_eqn_ctx) or (not is_export and xla.rerouting.value)
    refusal = table.REPLACEMENTS[primitive].refusal
    if (
        not algorithm
        or xla.rerouting.value == STOCK
        or refusal(ctx.avals_in, ctx.avals_out[0], params)
    ):
        return stock(ctx, *operands, **params)
    ours = functools.partial(table.REPLACEMENTS[primitive].function, algorithm=algorithm, **params)
    with xla.unrerouted():
        return mlir.lower_fun(ours, False)(ctx, *operands)
