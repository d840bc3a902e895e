"""The calls that check the CUDA kernels' tails, and max pooling's gradient."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxconv
from jaxconv._core.curve import Curve
from jaxconv._core.operation import TYPES
from jaxconv._core.pooling import MaxPool, MaxPoolGradient
from jaxconv._core.problem import Pass
from jaxconv._core.tail import Step, Tail, Tailed
from jaxconv._core.task import Task
from jaxconv._lowering import tails
from jaxconv._lowering.decision import Basis, Route
from jaxconv._runtime import backends
from jaxconv._tools.case import Case
from jaxconv._tools.check.calls import Batch, Call, solved
from jaxconv._tools.check.problems import PROBLEMS

# It reads a vector and two images, and its results are small whole numbers.
_TAIL = Tail(
    ("scale", "addend", "input"),
    Curve("ramp", 0, 6),
    roundings=frozenset({Step.affine, Step.addend}),
    sums=3,
    by_sample=True,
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


def _types(device: Any, types: Sequence[str]) -> list[np.dtype]:
    return [jnp.dtype(each) for each in types if each in TYPES and backends.runs_cuda(device)]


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
    scale, addend, other = (
        rng.choice([-2.0, -1, 1, 2], shape) for shape in ((1, v.shape[-1]), v.shape, v.shape)
    )
    v = np.clip((v.astype(dtype) * scale + addend).astype(dtype).astype(float), 0, 6)
    sums = [(v * each).reshape(len(v), -1, v.shape[-1]).sum(1) for each in (1, other, scale)]
    expected = np.concatenate([v.ravel(), np.stack(sums, 1).ravel()])
    arrays = [*own, *(each.astype(dtype) for each in (scale, addend, other))]
    work = Tailed(head, _TAIL, tuple((each.shape, each.dtype) for each in arrays))

    def results(name: str, given: dict[str, Array]) -> Array:
        found = tails.call(Route(backend, name, Basis.asked), work, *given.values())
        return jnp.concatenate([each.ravel().astype(np.float32) for each in found])

    names = (e.full_name for e in tails.eligible(work, backend, device) if e.algorithm == algorithm)
    calls = [
        Call(f"{n} {work.name} with a tail", functools.partial(results, n), expected) for n in names
    ]
    if calls:
        yield Batch(place, jax.device_put({str(i): a for i, a in enumerate(arrays)}, device), calls)
