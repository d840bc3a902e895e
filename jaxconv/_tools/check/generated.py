"""The calls that check the generated CUDA kernels."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxconv
from jaxconv._core.causal import Causal, CausalGradient
from jaxconv._core.operation import TYPES, Operation
from jaxconv._core.pooling import MaxPool, MaxPoolGradient
from jaxconv._core.problem import Pass, Shape
from jaxconv._core.program import Instruction, Program
from jaxconv._core.task import Task
from jaxconv._core.view import Role, View
from jaxconv._lowering import custom_call
from jaxconv._lowering.generated import code
from jaxconv._lowering.generated.work import Work
from jaxconv._runtime import backends
from jaxconv._tools import reference
from jaxconv._tools.case import Case
from jaxconv._tools.check.calls import Batch, Call, solved
from jaxconv._tools.check.problems import PROBLEMS


def _program(shape: Shape, dtype: np.dtype) -> Program:
    """v = clip(head * scale + addend, -6, 6), and for each sample the sums of v * addend."""
    domain = View.of_image(shape, len(shape) - 2)
    six, minus_six = (int(np.float32(each).view(np.uint32)) for each in (6, -6))
    steps = (
        *(Instruction("load", number) for number in range(3)),
        *(Instruction("constant", bits) for bits in (six, minus_six)),
        Instruction("multiply_add", 0, (2, 0, 1)),
        Instruction("min", 0, (5, 3)),
        Instruction("max", 0, (6, 4)),
        Instruction("sum_pixels", 3, (7, 1)),
        Instruction("store", 2, (7,)),
    )
    sums = domain.only({Role.sample, Role.channel}).shape, np.dtype(np.float32)
    return Program(
        domain, steps, (domain.only({Role.channel}).shape, shape), ((shape, dtype), sums)
    )


def passes(
    algorithm: str, device: Any, types: Sequence[str], problems: Sequence[str]
) -> Iterator[Batch]:
    for case in map(Case.parse, problems or PROBLEMS):
        operands, results = solved(case)
        for dtype, pass_ in (
            (t, p) for t in _types(device, types) for p in (Pass.fprop, Pass.dgrad)
        ):
            arrays = [operands[name].astype(dtype) for name in pass_.operands]
            if task := _task(case, pass_, arrays):
                place = f"{dtype} {case.text!r}"
                yield from _batch(place, task, arrays, results[pass_.result], algorithm, device)


def pooling(device: Any, types: Sequence[str]) -> Iterator[Batch]:
    x, _, dy = Case.parse("3x70x72 k2 s2 g72").integers()
    first_wins = x[:, ::2] >= x[:, 1::2]
    dx = np.stack([dy * first_wins, dy * ~first_wins], 2).reshape(x.shape)
    head = MaxPoolGradient(MaxPool((2,), (2,), (1,), ((0, 0),)))
    for dtype in _types(device, types):
        arrays = [x.astype(dtype), dy.astype(dtype)]
        yield from _batch(f"{dtype} {x.shape}", head, arrays, dx, head.target, device)


def streams(device: Any, types: Sequence[str]) -> Iterator[Batch]:
    """The causal filter over two bands of steps, with a state and with segments."""
    rng, backend = np.random.default_rng(0), backends.for_device(device)
    shapes = {"x": (2, 264, 36), "w": (4, 1, 36), "state": (2, 3, 36), "dy": (2, 264, 36)}
    values = {name: rng.choice([-2.0, -1, 1, 2], shape) for name, shape in shapes.items()}
    bias = np.arange(36) % 7 - 3.5  # keeps z off ReLU's kink
    ids = np.cumsum(rng.random((2, 264)) < 0.1, 1, np.int32)
    expected = reference.causal(**values, bias=bias, ids=ids, dilation=1, activation="relu")
    totals = np.vstack([expected["dw"][:, 0], expected["dbias"]])
    flat = np.concatenate(
        [a.ravel() for a in (expected["y"], expected["dx"], totals, expected["dstate"])]
    )
    weights = np.array([np.vstack([values["w"][:, 0], bias])] * 2, np.float32)

    def results(is_first: bool, arrays: dict[str, Array]) -> Array:
        def run(operation: Operation, *operands: Array) -> Sequence[Array]:
            assert backend is not None
            name = f"generated_{operation.target}"
            return operation.totals(custom_call.operation(backend, operation, name, 1, *operands))

        x, state, dy = (arrays[n].mT if is_first else arrays[n] for n in ("x", "state", "dy"))
        forward, operands = (
            Causal(1, is_first, "relu", True),
            (x, jnp.asarray(weights), state, jnp.asarray(ids)),
        )
        (y,), (dx, dw, dstate) = (
            run(forward, *operands),
            run(CausalGradient(forward), *operands, dy),
        )
        y, dx, dstate = (each.mT if is_first else each for each in (y, dx, dstate))
        return jnp.concatenate(
            [each.ravel().astype(np.float32) for each in (y, dx, dw.sum(0), dstate)]
        )

    layouts = {"channels_last": False, "channels_first": True}
    calls = [
        Call(f"generated causal {n}", functools.partial(results, f), flat)
        for n, f in layouts.items()
    ]
    for dtype in _types(device, types):
        arrays = {name: values[name].astype(dtype) for name in ("x", "state", "dy")}
        yield Batch(f"{dtype} {shapes['x']}", jax.device_put(arrays, device), calls)


def _types(device: Any, types: Sequence[str]) -> list[np.dtype]:
    """The first that has them. Each kernel takes seconds to compile."""
    backend = backends.for_device(device)
    if backend is None or not backend.is_cuda or code.refusal(backend):
        return []
    return [jnp.dtype(each) for each in ("bfloat16", *TYPES) if each in types][:1]


def _task(case: Case, pass_: Pass, arrays: Sequence[np.ndarray]) -> Task | None:
    shape = [case.x] * (pass_ is Pass.dgrad)
    traced = jax.make_jaxpr(lambda *a: getattr(jaxconv, pass_.name)(*a, *shape, **case.options))
    task: Task = next(e.params["task"] for e in traced(*arrays).eqns if "task" in e.params)
    return task if task.problem.has_zeros and not task.is_empty else None


def _batch(
    place: str,
    head: Task | MaxPoolGradient,
    own: Sequence[np.ndarray],
    v: np.ndarray,
    algorithm: str,
    device: Any,
) -> Iterator[Batch]:
    backend, dtype, rng = backends.for_device(device), own[0].dtype, np.random.default_rng(0)
    assert backend is not None
    program = _program(v.shape, dtype)
    scale, addend = (rng.choice([-2.0, -1, 1, 2], shape) for shape in program.operands)
    arrays = [*own, scale.astype(dtype), addend.astype(dtype)]
    work = Work.of(head, program, arrays)
    able = [
        e for e in work.candidates(backend, device) if e.algorithm == algorithm and not e.refusal
    ]
    if not able:
        return
    name = min(able, key=lambda each: each.cycles).full_name
    v = np.clip(v.astype(dtype).astype(float) * scale + addend, -6, 6)
    sums = (v * addend).reshape(len(v), -1, v.shape[-1]).sum(1)

    def results(given: dict[str, Array]) -> Array:
        found = work.call(backend, name, *given.values())
        return jnp.concatenate([each.ravel().astype(np.float32) for each in found])

    call = Call(
        f"{name} {work.name} with a tail", results, np.concatenate([v.ravel(), sums.ravel()])
    )
    yield Batch(place, jax.device_put({str(i): a for i, a in enumerate(arrays)}, device), [call])
