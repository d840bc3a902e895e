"""Names each custom call after its layer, its pass and its shape, for profilers to show."""

import contextlib
import contextvars
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxconv._compat import ir
from jaxconv._core.notation import notation
from jaxconv._core.operation import Operation
from jaxconv._core.program import Program
from jaxconv._core.task import FilterForm, Task

RIM = "jaxconv_rim"  # the scope of the thin passes that add to a dgrad with borders

_LIBRARIES = (*sysconfig.get_paths().values(), str(Path(__file__).parents[1]), "<frozen")


class Label(NamedTuple):
    layer: str
    operation: str
    shapes: str
    task: Task | None
    algorithm: str | None = None  # if the task alone does not tell
    flops: int = 0

    @property
    def identifier(self) -> str:
        words = "jaxconv", self.layer, self.operation, self.shapes.partition(" ")[2]
        return re.sub(r"[\W_]+", "_", " ".join(words), flags=re.ASCII)


_current: contextvars.ContextVar[Label | None] = contextvars.ContextVar("label", default=None)
_lowered: dict[str, Label] = {}  # by their identifiers, the latest last
_MOST_LABELS = 1 << 14


def layer(scopes: str, traceback: Any) -> str:
    """The scopes without JAX's transformations. Where there are none, the user's line of source."""
    plain = re.sub(
        r"jit\([^()]*\)|\w+\(|\)|\b(while/body|cond/branch_\w+|closed_call)\b", "", scopes
    )
    if name := "/".join(filter(None, plain.split("/"))):
        return name
    frames = (f for f in getattr(traceback, "frames", ()) if not f.file_name.startswith(_LIBRARIES))
    return next((f"{Path(each.file_name).name}:{each.line_num}" for each in frames), "")


def operation(task: Task | Operation, tail: Program | None) -> str:
    if isinstance(task, Operation):
        return " + ".join(filter(None, (task.target, str(tail or ""))))
    epilogue = task.epilogue
    parts = [task.pass_.name, *(each.name for each in epilogue.addends), epilogue.activation, tail]
    form = "prepared " * (task.form is FilterForm.prepared)
    return form + " + ".join(str(each) for each in parts if each)


@contextlib.contextmanager
def describing(
    ctx: Any,
    work: Task | Program | Operation,
    tail: Program | None = None,
    algorithm: str | None = None,
) -> Iterator[None]:
    """For the custom calls that are lowered meanwhile."""
    name = layer(str(ctx.name_stack), ctx.traceback)
    if isinstance(work, Task):
        shapes = f"{work.dtype} {notation(work)}"
        label = Label(name, operation(work, tail), shapes, work, algorithm, work.flops)
    else:
        largest = max((*ctx.avals_in, *ctx.avals_out), key=lambda each: each.ndim)
        shape = work.domain.sizes if isinstance(work, Program) else largest.shape
        kind = str(work) if isinstance(work, Program) else operation(work, tail)
        label = Label(name, kind, f"{largest.dtype} {'x'.join(map(str, shape))}", None)
    token = _current.set(label)
    try:
        yield
    finally:
        _current.reset(token)


def location(ctx: Any, target: str) -> Any:
    """XLA names an instruction after the last part of this."""
    if not (label := _current.get()):
        return ir.Location.name(f"{ctx.name_stack}/{target}")
    if RIM in str(ctx.name_stack):
        label = Label(label.layer, "dgrad of a rim", label.shapes, None)
    _lowered.pop(label.identifier, None)
    _lowered[label.identifier] = label
    if len(_lowered) > _MOST_LABELS:
        _lowered.pop(next(iter(_lowered)), None)
    return ir.Location.name(f"{ctx.name_stack}/{label.identifier}")


def lowered(identifier: str) -> Label | None:
    """A profile may find a program that was lowered long before it began."""
    return _lowered.get(identifier)
