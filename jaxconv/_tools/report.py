"""`report`: one table of a whole model's convolutions, pooling and fused blocks."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import lax

from jaxconv import _compat
from jaxconv._core import marks
from jaxconv._core.causal import Causal, CausalGradient
from jaxconv._core.notation import notation
from jaxconv._core.operation import OPERATION
from jaxconv._core.primitives import PRIMITIVES
from jaxconv._core.program import FUSED, PROGRAM, Program
from jaxconv._core.tail import TAILED, Tailed
from jaxconv._core.task import Task
from jaxconv._lowering import labels, tails, xla
from jaxconv._lowering.decision import Purpose, Route
from jaxconv._lowering.layout import ProgramLayout
from jaxconv._lowering.routing import route_operation
from jaxconv._rewrite import table, walk
from jaxconv._rewrite.setting import Setting
from jaxconv._runtime import devices
from jaxconv._tools import tracing
from jaxconv._tools.explain import choice
from jaxconv._tools.table import Table

_SHOWN = {
    *PRIMITIVES.values(),
    FUSED,
    OPERATION,
    PROGRAM,
    TAILED,
    table.REROUTED,
    *table.REPLACEMENTS,
}


@dataclasses.dataclass(frozen=True)
class Row:
    """One operation of a report.

    Attributes:
        name: Its name in the model, or else its line of source.
        operation: Its kind.
        shapes: Its shapes and geometry.
        runs: "lax", or our algorithm.
        reason: Why that runs it.
        flops: Those of a convolution, over all turns of any scan around it.
    """

    name: str
    operation: str
    shapes: str
    runs: str
    reason: str
    flops: int


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Table):
    """The `rows` that `report` prints, and their total `flops`."""

    rows: tuple[Row, ...]

    @property
    def flops(self) -> int:
        return sum(row.flops for row in self.rows)

    def cells(self) -> list[tuple[str, ...]]:
        rows = [("name", "operation", "shapes", "MFLOP", "runs")]
        for row in self.rows:
            flops = f"{row.flops / 1e6:.1f}" if row.flops else ""
            note = f" [{self._reasons.index(row.reason) + 1}]" if row.runs == "lax" else ""
            rows.append((row.name, row.operation, row.shapes, flops, row.runs + note))
        return list(rows)

    def notes(self) -> list[str]:
        in_lax = sum(row.runs == "lax" for row in self.rows)
        total = f"{self.flops / 1e9:.3f} GFLOP in all. {in_lax} of {len(self.rows)} stay in lax."
        return [*(f"[{n}] {reason}" for n, reason in enumerate(self._reasons, 1)), total]

    @functools.cached_property
    def _reasons(self) -> list[str]:
        return list(dict.fromkeys(row.reason for row in self.rows if row.runs == "lax"))


def report(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Prints and returns what runs each operation of `fn(*args, **kwargs)`, and why.

    `fn` is only traced, so arrays may be `jax.ShapeDtypeStruct`s. It is described as it stands:
    call `enable` first, or pass `accelerate(fn)`, to see what they do to it.

    Examples:
        >>> report(conv, jnp.ones((2, 16, 8)), jnp.ones((5, 8, 8))).flops  # doctest: +ELLIPSIS
        name...
        20480
    """
    call, arrays, device = tracing.of_its_arrays("report", fn, args, kwargs)
    setting = Setting(xla.rerouting.value, (devices.platform(device),), Purpose.inspect)
    traced = jax.make_jaxpr(call)(arrays)
    with marks.unmarked():
        rewritten = walk.rewritten(traced, setting, keeps_marks=True)
        found = Report(tuple(_rows(rewritten, setting, device, "", ProgramLayout())))
    found.show()
    return found


def _rows(
    jaxpr: Any, setting: Setting, device: Any, outer: str, layout: ProgramLayout
) -> Iterator[Row]:
    for eqn in jaxpr.eqns:
        scopes = "/".join(filter(None, (outer, str(eqn.source_info.name_stack))))
        name = labels.layer(scopes, eqn.source_info.traceback) if eqn.primitive in _SHOWN else ""
        if eqn.primitive in (OPERATION, PROGRAM, FUSED):
            layout.note_operation()
        if eqn.primitive in (FUSED, *PRIMITIVES.values()):
            task = layout.settle(eqn.params["task"], devices.platform(device))
            yield _convolution(name, task, eqn.params.get("program"), device)
        elif eqn.primitive is TAILED:
            yield _tailed(name, eqn, **eqn.params)
        elif eqn.primitive is OPERATION:
            yield _operation(name, eqn, device)
        elif eqn.primitive is PROGRAM:
            reason = "XLA would take more passes over memory, or slower ones"
            yield Row(name, str(eqn.params["program"]), _shapes(eqn), "program", reason, 0)
        elif eqn.primitive is table.REROUTED:
            for row in _rows(_expanded(eqn), setting, device, scopes, layout):
                yield dataclasses.replace(row, name=name)
        elif eqn.primitive in table.REPLACEMENTS:
            yield _in_lax(name, eqn, setting)
        for inner in _compat.jaxprs_in_params(eqn.params):
            turns = eqn.params["length"] if eqn.primitive is lax.scan_p else 1
            for row in _rows(inner, setting.inside(eqn), device, scopes, layout):
                yield dataclasses.replace(row, flops=turns * row.flops)


def _expanded(eqn: Any) -> Any:
    params = dict(eqn.params)
    function = functools.partial(table.REPLACEMENTS[params.pop("stock")].function, **params)
    operands = (jax.ShapeDtypeStruct(each.aval.shape, each.aval.dtype) for each in eqn.invars)
    return jax.make_jaxpr(function)(*operands)


def _shapes(eqn: Any) -> str:
    aval = max((each.aval for each in eqn.invars), key=lambda each: each.size)
    return f"{aval.dtype} {'x'.join(map(str, aval.shape))}"


def _convolution(name: str, task: Task, tail: Program | None, device: Any) -> Row:
    made = choice(task, device, 1)
    shapes, runs = f"{task.dtype} {notation(task)}", made.algorithm.replace("xla", "lax")
    return Row(name, labels.operation(task, tail), shapes, runs, made.reason, task.flops)


def _tailed(name: str, eqn: Any, work: Tailed, route: Route) -> Row:
    head, kind = work.head, labels.operation(work.head, work.tail)
    runs = tails.algorithm(route, work)
    if isinstance(head, Task):
        return Row(name, kind, f"{head.dtype} {notation(head)}", runs, route.reason, head.flops)
    return Row(name, kind, _shapes(eqn), runs, route.reason, 0)


def _operation(name: str, eqn: Any, device: Any) -> Row:
    operation = eqn.params["operation"]
    kind = operation.target
    flops = 0
    if isinstance(operation, Causal | CausalGradient):
        x, weights, *_ = (each.aval for each in eqn.invars)
        flops = 2 * x.size * (weights.shape[-2] - 1) * (1 if isinstance(operation, Causal) else 2)
    avals = [each.aval for each in eqn.invars]
    route = route_operation(operation, avals, devices.platform(device), Purpose.inspect, 1, device)
    return Row(name, kind, _shapes(eqn), route.algorithm.replace("xla", "lax"), route.reason, flops)


def _in_lax(name: str, eqn: Any, setting: Setting) -> Row:
    flops = 0
    if eqn.primitive is lax.conv_general_dilated_p:
        w, y = eqn.invars[1].aval, eqn.outvars[0].aval
        outputs = w.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
        flops = 2 * y.size * w.size // max(outputs * math.prod(eqn.params["lhs_dilation"]), 1)
    reason = str(table.reason_to_stay(eqn, setting))
    return Row(name, table.REPLACEMENTS[eqn.primitive].name, _shapes(eqn), "lax", reason, flops)
