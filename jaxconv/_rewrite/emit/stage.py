"""Settles the route of each fused call, and writes the call out as its kernel."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from jaxconv import _compat
from jaxconv._compat import mlir
from jaxconv._core.operation import OPERATION
from jaxconv._core.task import Task
from jaxconv._lowering import rules, xla
from jaxconv._lowering.decision import Basis, Route
from jaxconv._lowering.kernel import Kernel, kernel_of
from jaxconv._lowering.layout import ProgramLayout
from jaxconv._lowering.routing import route
from jaxconv._rewrite import equations, log
from jaxconv._rewrite.equations import Body, Names
from jaxconv._rewrite.fused import FUSED, Fused, Head, call_of
from jaxconv._rewrite.setting import Setting

_FAILED = "write out a kernel", "XLA runs its equations"


def emitted(eqn: Any, setting: Setting, layout: ProgramLayout) -> tuple[list[Any], Names]:
    """Its equations, and the new names of its results.

    A call stays as it is if its route is XLA, or if only its lowering can tell the route.
    """
    call = call_of(eqn)
    if call is None or (call.head and not call.head.body):
        return [eqn], {}
    decided = Route(None, "xla", Basis.uncovered, "jaxconv failed to write out its kernel")
    with log.attempt(*_FAILED, eqn):
        if call.program and call.route:
            run = functools.partial(call.program.run, call.route)
            return _in_place_of(eqn, equations.traced(run, eqn.invars, eqn.outvars, eqn), layout)
        assert call.head
        if call.head.needs_a_program:
            decided = Route(
                None, "xla", Basis.planned, "on a GPU, it is ours only in a fused kernel"
            )
            return [eqn.replace(params={"call": dataclasses.replace(call, route=decided)})], {}
        if not isinstance(task := call.head.work, Task):
            return _in_place_of(eqn, _with_kernel(call.head, None), layout)
        task = layout.settle(task, setting.platforms[0])
        decided = call.route or route(task, setting.platforms[0], setting.purpose, setting.devices)
        is_measured_gain = call.head.saves_products and decided.basis is Basis.measured
        if decided.algorithm != "xla" or is_measured_gain:
            return _in_place_of(eqn, _with_kernel(call.head, Kernel(task, None, decided)), layout)
    return [eqn.replace(params={"call": dataclasses.replace(call, route=decided)})], {}


def _in_place_of(eqn: Any, body: Body, layout: ProgramLayout) -> tuple[list[Any], Names]:
    eqns, results = equations.inlined(body, eqn.invars, eqn, is_ours=True)
    for each in eqns:
        if each.primitive is OPERATION:
            layout.note_operation()
        elif kernel := kernel_of(each):
            layout.note(kernel)
    return eqns, dict(zip(eqn.outvars, results, strict=True))


def _with_kernel(head: Head, kernel: Kernel | None) -> Body:
    assert head.body is not None
    eqns = [kernel.in_place_of(e) if kernel and e is head.kernel else e for e in head.body.eqns]
    return head.body.with_equations(eqns)


def traced_now(head: Head, avals: Sequence[Any]) -> Head:
    """With a body for operands of those types."""
    with xla.unrerouted(), _compat.keeping_types(avals):
        closed = jax.make_jaxpr(head.function)(*avals)
    assert not closed.consts
    return dataclasses.replace(head, body=Body.of(closed))


def _lower(platform: str | None, ctx: Any, *operands: Any, call: Fused) -> Any:
    function: Callable[..., list[Array]] = call.original.run
    if call.head and not call.route:
        with log.attempt(*_FAILED):
            head = traced_now(call.head, ctx.avals_in)
            kernel = rules.routed(platform, ctx, head.work) if isinstance(head.work, Task) else None
            if not kernel or kernel.route.algorithm != "xla":
                function = functools.partial(_evaluated, _with_kernel(head, kernel))
    with xla.unrerouted(), _compat.keeping_types((*ctx.avals_in, *ctx.avals_out)):
        return list(mlir.lower_fun(function, True)(ctx, *operands))


def _evaluated(body: Body, *arrays: Array) -> list[Array]:
    return equations.evaluated(body, arrays)


_compat.register_by_platform(FUSED, _lower, rules.PLATFORMS)
