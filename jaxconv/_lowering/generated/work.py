"""A head and the program that follows it, as one generated kernel."""

import dataclasses
import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._core.operation import Operation, Spec
from jaxconv._core.pooling import MaxPoolGradient
from jaxconv._core.problem import Pass, Shape
from jaxconv._core.program import ROW_SUM, Program
from jaxconv._core.task import Task
from jaxconv._lowering import ffi
from jaxconv._lowering.generated import source
from jaxconv._lowering.generated.code import Code
from jaxconv._lowering.generated.epilogue import as_program
from jaxconv._runtime.backend import Backend, Candidate, Hardware

_FLOAT32 = np.dtype(np.float32)
_UNNAMED = {"constant", "load", "store", "to_bfloat16", "to_float16"}
_MOST_ROW_CHANNELS = 128
_MOST_NAME = 100  # characters
_NO_GEOMETRY = {"extension": (), "borders": (), "flip": False, "highest_precision": False}


def has_whole_rows(task: Task) -> bool:
    """Whether some tile has all the channels of a pixel, so that a program can sum over them."""
    channels = task.result.shape[-1]
    fits = channels <= _MOST_ROW_CHANNELS and channels % 4 == 0
    return fits and task.problem.groups == 1 and not head_refusal(task)


def head_refusal(task: Task) -> str | None:
    """Why no generated kernel can start with it."""
    epilogue, is_int8 = task.epilogue, task.dtype == np.int8
    if task.pass_ is Pass.wgrad or task.is_symbolic or task.is_empty or not task.problem.has_zeros:
        return "it needs fprop or dgrad, with known sizes, no empty array and zeros as its padding"
    if task.dtype.itemsize > 4 or task.dtype.kind == "c":
        return "it needs float32, bfloat16, float16 or int8"
    addends = [each.name for each in epilogue.addends]
    has_exact_bias = is_int8 and addends == ["bias"] and not task.replicas
    if epilogue.alpha != 1 or epilogue.activation or (addends and not has_exact_bias):
        return "it needs a pass that has no epilogue of its own"
    return None


@dataclasses.dataclass(frozen=True)
class Work:
    """Its operands are the head's, and then the program's. Its results are the program's.

    The first of those stands for the head's own result, and is zero unless the program stores it.
    With no head, one more operand before the program's may hold what a head has computed.
    """

    head: Task | Operation | None  # The only such operation is max pooling's gradient.
    program: Program
    operands: tuple[Spec, ...]

    @classmethod
    def of(cls, head: Any, program: Program, arrays: Sequence[Any]) -> "Work":
        return cls(head, program, tuple((tuple(a.shape), np.dtype(a.dtype)) for a in arrays))

    @classmethod
    def plain(cls, task: Task) -> "Work":
        """A pass with its own epilogue. Its result is the last one."""
        return cls.of(task.plain(task.pass_), as_program(task), task.operands)

    @property
    def name(self) -> str:
        head = self.head
        return head.pass_.name if isinstance(head, Task) else head.target if head else "program"

    @property
    def first(self) -> int:
        """The place of the program's first operand."""
        return len(self.operands) - len(self.program.operands)

    def share(self, devices: int) -> "Work":
        """The same work on one device's part of the first axis, if that is a batch."""
        program, head = self.program, self.head
        whole = program.domain.shape
        is_batch = not isinstance(head, Task) or (head.batch_axes and not head.replicas)
        count = whole[0] // math.gcd(whole[0], devices) if is_batch else whole[0]

        def cut(shape: Shape) -> Shape:
            return (
                (count, *shape[1:]) if len(shape) == len(whole) and shape[0] == whole[0] else shape
            )

        if count == whole[0]:
            return self
        results = tuple((cut(shape), dtype) for shape, dtype in program.results)
        operands = tuple(map(cut, program.operands))
        program = Program(program.domain.resized(cut(whole)), program.code, operands, results)
        specs = [(cut(shape), dtype) for shape, dtype in self.operands]
        if isinstance(head, Task):
            head = head.with_leading_axes((), (count, *head.batch_axes[1:]))
            specs[: self.first] = [(each.shape, each.dtype) for each in head.operands]
        return Work(head, program, tuple(specs))

    def excess(self, backend: Backend) -> str | None:
        """How the program is too large for a kernel."""
        module, program = backend.module, self.program
        if len(self._sums) > module.max_tail_sums:
            return f"it has over {module.max_tail_sums} sums"
        if 1 + len(program.operands) + len(program.written) > module.max_tail_arrays:
            return f"it has over {module.max_tail_arrays} arrays"
        return None

    def candidates(self, backend: Backend, device: Any = None) -> list[Candidate]:
        listed = _candidates(self, backend, backend.hardware(device))
        return [each for each in listed if not each.is_substitute and each.algorithm != "direct"]

    def planned(self, backend: Backend, name: str) -> Candidate | None:
        """The cheapest that has that name and can run it."""
        able = (e for e in self.candidates(backend) if e.is_named(name) and not e.refusal)
        return min(able, key=lambda each: each.cycles, default=None)

    def code(self, backend: Backend, name: str) -> Code:
        """`name` is the full name of a candidate."""
        instance = backend.module.instance(self.request, name, *backend.hardware())
        ops = dict.fromkeys(each.op for each in self.program.code if each.op not in _UNNAMED)
        words = dict.fromkeys(["jaxconv", name, self.name, self.head_type.name, *ops])
        entry = re.sub(r"\W", "_", "_".join(words))[:_MOST_NAME]
        entries = [source.Entry(entry, "run<Tail>(params, arrays)")]
        loads, stores = self._arrays
        tails = source.tail(self.program, self.head_type, loads, stores)
        if isinstance(self.head, MaxPoolGradient):
            tails += source.pooled(self.program, self.head_type, loads)
            entries.append(source.Entry(f"{entry}_maxima", "prepare<Pooled>(params, arrays)"))
        return Code(backend, source.Instance(*instance), tails, tuple(entries))

    def call(self, backend: Backend, name: str, *arrays: Array) -> list[Array]:
        """On one device. Raises CompileError."""
        program, (samples, _, channels) = self.program, self.program.domain.sizes
        own = list(map(jnp.reshape, arrays[self.first :], map(program.flat, program.operands)))
        stored = (program.results[i] for i in program.written)
        results = [(program.flat(shape), dtype) for shape, dtype in stored]
        results += [((samples, len(self._sums), channels), _FLOAT32)] * bool(self._sums)
        workspace = (backend.module.workspace_bytes(self.request, 1),), np.dtype(np.uint8)
        attributes = {"algorithm": name, "tail_operands": len(own if self.head else arrays)}
        *found, _ = ffi.call(
            backend.target(f"generated_{self.name}"),
            [*arrays[: self.first], *own],
            [*results, workspace],
            self.request | attributes | self.code(backend, name).attributes(),
            split_axes=0,
        )
        placed = dict(zip(program.written, found, strict=False))
        placed |= {place: found[-1][:, i] for i, place in enumerate(self._sums)}
        return [
            placed[i].reshape(shape).astype(dtype) if i in placed else jnp.zeros(shape, dtype)
            for i, (shape, dtype) in enumerate(program.results)
        ]

    @functools.cached_property
    def request(self) -> dict[str, Any]:
        """For the planner and the handler. A head that is no pass is planned as a depthwise one."""
        head, (samples, pixels, channels) = self.head, self.program.domain.sizes
        row_bytes = channels * self.head_type.itemsize * bool(self.program.places_of(ROW_SUM))
        tail: dict[str, Any] = {
            "samples": samples,
            "sums": len(self._sums),
            "summed_row_bytes": row_bytes,
        }
        if isinstance(head, Task):
            kind = {"head": "pass", "pass": head.pass_.name, "dtype": head.dtype.name}
            return tail | kind | head.shapes | head.geometry
        tail |= _NO_GEOMETRY | {"groups": channels, "dtype": self.head_type.name}
        if isinstance(head, MaxPoolGradient):
            (x, _), (y, _), *_ = self.operands
            shapes = {"x": x, "w": (*head.of.window, 1, channels), "y": y}
            return tail | {"head": head.target, "pass": "dgrad"} | shapes | head.attributes()
        image = samples, pixels, channels
        geometry = {"stride": (1,), "dilation": (1,), "pad": (0,)}
        shapes = {"x": image, "w": (1, 1, channels), "y": image}
        return tail | {"head": "nothing", "pass": "fprop"} | shapes | geometry

    @property
    def _sums(self) -> list[int]:
        return [i for i, end in enumerate(self.program.ends) if end != "store"]

    @functools.cached_property
    def head_type(self) -> np.dtype:
        """With no head, it is the type by which a thread's channels are counted."""
        if self.head:
            dtype = self.program.results[0][1]
            return dtype if jnp.issubdtype(dtype, np.floating) else _FLOAT32
        size, specs = math.prod(self.program.domain.shape), (*self.operands, *self.program.results)
        narrow = (
            dtype for shape, dtype in specs if math.prod(shape) == size and dtype.itemsize == 2
        )
        return next(narrow, _FLOAT32)

    @property
    def _arrays(self) -> tuple[dict[int, source.Array], dict[int, source.Array]]:
        """Those that the program loads and those that it stores, by their numbers in it."""
        program, count = self.program, len(self.program.operands)
        start = 1 if self.head else self.first
        loads = {
            number: source.operand(program, number, dtype, start + number)
            for number, (_, dtype) in enumerate(self.operands[self.first :])
        }
        if not self.head and self.first:
            loads[count] = source.Array("Image", self.operands[0][1], 0)
        stores = {
            count + result: source.result(program, result, place)
            for place, result in enumerate(program.written, start + count)
        }
        return loads, stores


@functools.lru_cache(maxsize=512)
def _candidates(work: Work, backend: Backend, hardware: Hardware) -> list[Candidate]:
    return backend.candidates(work.request, hardware)
