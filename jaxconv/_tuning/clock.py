"""Times a batch of queued calls: on a GPU by the card's own clock, and elsewhere by the host's."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxconv._native import Backend

MAX_QUEUED = 16  # JAX lets about twice as many programs wait for a GPU
_QUEUEING_NANOSECONDS = 2_000_000


def seconds_per_call(
    call: Callable[[], Any], count: int, backend: Backend | None, device: Any
) -> float:
    if backend is None or not backend.is_cuda:
        start = time.perf_counter()
        jax.block_until_ready([call() for _ in range(count)])
        return (time.perf_counter() - start) / count

    # The first stamp holds the stream up while the host queues the calls, so they run back to back.
    count = min(count, MAX_QUEUED)
    before, after = (stamp(backend, device, delay) for delay in (_QUEUEING_NANOSECONDS, 0))
    first = before()
    for _ in range(count - 1):
        call()
    last_result = call()
    last = after()
    jax.block_until_ready(last_result)  # which raises a kernel's error
    return max(nanoseconds(last) - nanoseconds(first), 1) / 1e9 / count


@functools.cache
def stamp(backend: Backend, device: Any, delay: int) -> Callable[[], Array]:
    """A program that waits for `delay` nanoseconds, and then gives the card's time."""
    call = jax.ffi.ffi_call(backend.target("clock"), jax.ShapeDtypeStruct((2,), np.uint32))
    program = jax.jit(
        functools.partial(call, delay=np.int64(delay)),
        out_shardings=jax.sharding.SingleDeviceSharding(device),
    )
    compiled = program.lower().compile()
    compiled().block_until_ready()
    return compiled


def nanoseconds(words: Array) -> int:
    return int(jax.device_get(words).view(np.uint64)[0])
