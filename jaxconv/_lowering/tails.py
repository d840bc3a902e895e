"""The CUDA kernels that can run some tailed work, and its custom call."""

import functools
from typing import Any

import numpy as np
from jax import Array

from jaxconv._core.tail import Tailed
from jaxconv._core.task import Task
from jaxconv._lowering import custom_call, ffi
from jaxconv._lowering.decision import Route
from jaxconv._runtime.backend import Backend, Candidate, Hardware


def _request(work: Tailed) -> dict[str, Any]:
    """Pooling's gradient is planned as a depthwise dgrad."""
    head, options = work.head, {"sums": work.tail.sums, "by_sample": work.tail.by_sample}
    if isinstance(head, Task):
        return head.request | options
    (x, dtype), (y, _), *_ = work.operands
    return options | head.attributes() | {
        "pass": "dgrad", "dtype": dtype.name, "x": x, "w": (*head.of.window, 1, x[-1]), "y": y,
        "groups": x[-1], "extension": (), "borders": (), "flip": False, "highest_precision": False,
    }  # fmt: skip


def eligible(work: Tailed, backend: Backend, device: Any = None) -> list[Candidate]:
    return _eligible(work, backend, backend.hardware(device))


@functools.lru_cache(maxsize=512)
def _eligible(work: Tailed, backend: Backend, hardware: Hardware) -> list[Candidate]:
    if isinstance(work.head, Task):
        listed = backend.candidates(_request(work), hardware)
    else:
        refusal, _ = backend.module.plan_max_pool_gradient(_request(work))
        listed = [Candidate(work.name, "", refusal, 1, 0, "", {}, True, False)]
    return [each for each in listed if not each.refusal and not each.is_substitute]


def algorithm(route: Route, work: Tailed) -> str:
    """What the handler runs for that route."""
    assert route.backend is not None
    named = (each for each in eligible(work, route.backend) if each.is_named(route.algorithm))
    return min(named, key=lambda each: each.cycles).algorithm


def call(route: Route, work: Tailed, *operands: Array) -> list[Array]:
    """On one device."""
    backend, head = route.backend, work.head
    assert backend is not None
    if isinstance(head, Task):
        workspace = backend.module.workspace_bytes(_request(work), 1)
        layout = {"channels_first": False, "transposed_filter": False}
        attributes = custom_call.attributes(head, route) | layout
    else:
        _, workspace = backend.module.plan_max_pool_gradient(_request(work))
        attributes = head.attributes()
    *results, _ = ffi.call(
        backend.target(f"tailed_{work.name}"),
        operands,
        [*work.results, ((workspace,), np.dtype(np.uint8))],
        attributes | work.tail.attributes(),
        split_axes=0,
    )
    return results
