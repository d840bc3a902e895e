"""`report`: one table of a whole model's convolutions, pooling and fused blocks."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from jax import lax

from jaxconv import _compat
from jaxconv._core import marks
from jaxconv._core.causal import Causal, CausalGradient
from jaxconv._core.notation import notation
from jaxconv._core.operation import OPERATION
from jaxconv._core.primitives import PRIMITIVES
from jaxconv._core.task import Task
from jaxconv._lowering import labels, xla
from jaxconv._lowering.decision import Purpose
from jaxconv._lowering.kernel import KERNEL, Kernel
from jaxconv._lowering.layout import ProgramLayout
from jaxconv._lowering.routing import route, route_operation
from jaxconv._rewrite import log, walk
from jaxconv._rewrite.emit.stage import traced_now
from jaxconv._rewrite.equations import plain_types
from jaxconv._rewrite.fused import FUSED, Fused, call_of
from jaxconv._rewrite.heads import table
from jaxconv._rewrite.setting import Setting
from jaxconv._runtime import devices
from jaxconv._tools import explain, tracing
from jaxconv._tools.table import Table

_SHOWN = {*PRIMITIVES.values(), FUSED, KERNEL, OPERATION, *table.REPLACEMENTS}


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
    call = tracing.Call("report", fn, args, kwargs)
    platforms = (devices.platform(call.device),)
    setting = Setting(xla.rerouting.value, platforms, Purpose.inspect, call.device_count)
    traced = call.traced().jaxpr
    with marks.unmarked(), log.recording() as noted:
        rewritten = walk.rewritten(traced, setting, keeps_marks=True)
        rows = _Describer(call.device).rows(rewritten, setting, "")
        found = Report((*rows, *map(_remarked, (*noted.set_aside, *noted.failures))))
    found.show()
    return found


class _Describer:
    def __init__(self, device: Any) -> None:
        self._device, self._platform = device, devices.platform(device)
        self._layout = ProgramLayout()

    def rows(self, jaxpr: Any, setting: Setting, outer: str) -> Iterator[Row]:
        for eqn in jaxpr.eqns:
            scopes = "/".join(filter(None, (outer, str(eqn.source_info.name_stack))))
            if eqn.primitive in _SHOWN:
                name = labels.layer(scopes, eqn.source_info.traceback)
                yield from self._own_rows(name, eqn, setting)
            for inner in _compat.jaxprs_in_params(eqn.params):
                turns = eqn.params["length"] if eqn.primitive is lax.scan_p else 1
                for row in self.rows(inner, setting.inside(eqn), scopes):
                    yield dataclasses.replace(row, flops=turns * row.flops)

    def _own_rows(self, name: str, eqn: Any, setting: Setting) -> Iterator[Row]:
        if eqn.primitive is KERNEL:
            self._layout.note(eqn.params["kernel"])
            yield self._kernel(name, eqn, eqn.params["kernel"])
        elif eqn.primitive is FUSED:
            yield from self._unwritten(name, eqn, eqn.params["call"], setting)
        elif eqn.primitive is OPERATION:
            self._layout.note_operation()
            yield _operation(name, eqn, self._device)
        elif eqn.primitive in PRIMITIVES.values():
            yield self._pass(name, eqn, eqn.params["task"])
        elif reason := table.reason_to_stay(eqn, setting):  # If it has none, a failure has its row.
            yield _in_lax(name, eqn, reason)

    def _unwritten(self, name: str, eqn: Any, call: Fused, setting: Setting) -> Iterator[Row]:
        """Of a call whose route is XLA, or is left to its lowering."""
        if call.head is None or call.program is not None:
            return
        head = call.head if call.head.body else traced_now(call.head, plain_types(eqn.invars))
        if isinstance(head.work, Task) and call.route:
            yield self._kernel(name, eqn, Kernel(head.work, None, call.route))
        elif isinstance(head.work, Task):
            yield self._pass(name, eqn, head.work)
        elif head.kernel and not call.route:
            yield from self._own_rows(name, head.kernel, setting)

    def _pass(self, name: str, eqn: Any, task: Task) -> Row:
        task = self._layout.settle(task, self._platform)
        decided = route(task, self._platform, Purpose.inspect, 1, self._device)
        return self._kernel(name, eqn, Kernel(task, None, decided))

    def _kernel(self, name: str, eqn: Any, kernel: Kernel) -> Row:
        head, program, reason = kernel.head, kernel.program, kernel.route.reason
        if head and (kernel.is_generated or not isinstance(head, Task)):
            kind, runs = labels.operation(head, program), kernel.route.algorithm.partition("/")[0]
        elif isinstance(head, Task):
            made = explain.described(head, kernel.route, self._device)
            kind, runs, reason = labels.operation(head, program), made.algorithm, made.reason
        else:
            kind, runs = str(program), kernel.route.algorithm
        if not isinstance(head, Task):
            return Row(name, kind, _shapes(eqn), runs, reason, 0)
        shapes = f"{head.dtype} {notation(head)}"
        return Row(name, kind, shapes, runs.replace("xla", "lax"), reason, head.flops)


def _shapes(eqn: Any) -> str:
    aval = max((each.aval for each in eqn.invars), key=lambda each: each.size)
    return f"{aval.dtype} {'x'.join(map(str, aval.shape))}"


def _remarked(remark: log.Remark) -> Row:
    if (eqn := remark.eqn) is None:
        return Row("", "the rewrite", "", remark.runs, remark.reason, 0)
    name = labels.layer(str(eqn.source_info.name_stack), eqn.source_info.traceback)
    kind = call.description if (call := call_of(eqn)) else eqn.primitive.name
    return Row(name, kind, _shapes(eqn), remark.runs, remark.reason, 0)


def _operation(name: str, eqn: Any, device: Any) -> Row:
    operation = eqn.params["operation"]
    kind = operation.target
    flops = 0
    if isinstance(operation, Causal | CausalGradient):
        x, weights, *_ = (each.aval for each in eqn.invars)
        flops = 2 * x.size * (weights.shape[-2] - 1) * (1 if isinstance(operation, Causal) else 2)
    avals = [each.aval for each in eqn.invars]
    found = route_operation(operation, avals, devices.platform(device), Purpose.inspect, 1, device)
    return Row(name, kind, _shapes(eqn), found.algorithm.replace("xla", "lax"), found.reason, flops)


def _in_lax(name: str, eqn: Any, reason: str) -> Row:
    flops = 0
    if eqn.primitive is lax.conv_general_dilated_p:
        w, y = eqn.invars[1].aval, eqn.outvars[0].aval
        outputs = w.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
        flops = 2 * y.size * w.size // max(outputs * math.prod(eqn.params["lhs_dilation"]), 1)
    return Row(name, table.REPLACEMENTS[eqn.primitive].name, _shapes(eqn), "lax", reason, flops)
