"""Times calls: on a GPU by the card's own clock, and elsewhere by the host's."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxconv._runtime.backend import Backend

MAX_QUEUED = 16  # JAX lets about twice as many programs wait for a GPU
_QUEUEING_NANOSECONDS = 2_000_000


def host_seconds(call: Callable[[], Any], count: int) -> list[float]:
    """Of each call, with the wait for its result."""
    times = []
    for _ in range(count):
        start = time.perf_counter()
        result = call()
        if isinstance(result, Array):  # walking a tree would show in a tiny call
            result.block_until_ready()
        else:
            jax.block_until_ready(result)
        times.append(time.perf_counter() - start)
    return times


def median_seconds(*calls: Callable[[], Any], rounds: int = 7, repeat: int = 1) -> list[float]:
    """After a warm-up. The calls take turns, so that a busy machine slows them all alike."""
    jax.block_until_ready([call() for call in calls])
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, times in zip(calls, samples, strict=True):
            times += host_seconds(call, repeat)
    return [statistics.median(times) for times in samples]


def seconds_per_call(
    call: Callable[[], Any], count: int, backend: Backend | None, device: Any
) -> float:
    """In a batch of queued calls."""
    if backend is None or not backend.is_cuda:
        return host_seconds(lambda: [call() for _ in range(count)], 1)[0] / count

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
        out_shardings=jax.sharding.make_single_device_sharding(device),
    )
    compiled = program.lower().compile()
    compiled().block_until_ready()
    return compiled


def nanoseconds(words: Array) -> int:
    return int(jax.device_get(words).view(np.uint64)[0])
