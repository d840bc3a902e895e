"""Whether a chain pays: what it saves in traffic, against the rows that it computes twice.

Costs are in the cycles of the CPU's planner, over all threads.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxconv._core.chain import Band, Stage
from jaxconv._core.task import FilterForm, Task
from jaxconv._runtime import backends

_BAND_BYTES = 768 << 10  # of each result between two stages. Half or twice that is no faster.
_CACHED_BYTES = 1 << 20  # for each thread: a smaller image costs nothing to write and read
_SHARED_CACHE_BYTES = 12 << 20
_TRAFFIC_CYCLES = 0.45  # for each byte of an image that goes to main memory and back
_PIECE_CYCLES = 6000  # to set a stage up for a band
_MARGIN = 0.05  # a chain that is estimated to gain less is as likely to lose
_SHAPES = 3  # of bands, each of which has its filters prepared


def threads() -> int:
    return int(backends.CPU.hardware(backends.CPU.first_device())[0])


def traffic_cycles(stage: Stage, dtype: np.dtype) -> float:
    """Of its result, if that is stored whole."""
    size = math.prod(stage.y) * dtype.itemsize
    uncached = max(size - threads() * _CACHED_BYTES, 0)
    return _TRAFFIC_CYCLES * size * uncached / (uncached + _SHARED_CACHE_BYTES)


def band_for(stages: Sequence[Stage], dtype: np.dtype) -> Band:
    """The largest that fits, cut evenly."""
    samples, rows = _samples(stages[0]), stages[-1].rows.output

    def fits(band: Band) -> bool:
        heights = zip(stages[:-1], _heights(stages, band.rows), strict=False)
        sizes = (math.prod(each.y[-each.rank :]) * height for each, height in heights)
        return max(sizes) * band.samples * dtype.itemsize <= _BAND_BYTES

    def largest(total: int, holds: Callable[[int], bool]) -> int:
        most = max(bisect.bisect(range(1, total + 1), False, key=lambda n: not holds(n)), 1)
        return math.ceil(total / math.ceil(total / most))

    if fits(Band(1, rows)):
        return Band(largest(samples, lambda n: fits(Band(n, rows))), rows)
    return Band(1, largest(rows, lambda n: fits(Band(1, n))))


def added_cycles(stages: Sequence[Stage], band: Band, apart: float) -> float:
    """Beyond those that its convolutions take `apart`."""
    parts = _samples(stages[0]) / band.samples, stages[-1].rows.output / band.rows
    bands, each_band, once = math.prod(map(math.ceil, parts)), 0.0, 0.0
    for stage, height in zip(stages, _heights(stages, band.rows), strict=True):
        if isinstance(task := stage.work, Task):
            x = (band.samples, stage.rows.read_by(height), *stage.x[-stage.rank :])
            y = (band.samples, height, *stage.y[-stage.rank :])
            each_band += _cycles(task.in_form(FilterForm.prepared).request | {"x": x, "y": y})
            once += _SHAPES * math.prod(task.w)
    busiest = math.ceil(bands / threads()) * threads() / bands
    total = math.prod(parts) * each_band + bands * len(stages) * _PIECE_CYCLES
    return (1 + _MARGIN) * (busiest * total + once) - apart


def _cycles(request: dict[str, Any]) -> float:
    listed = backends.CPU.candidates(request, (1,))
    return min(each.cycles for each in listed if each.automatic and not each.refusal)


def _samples(stage: Stage) -> int:
    return math.prod(stage.x[: -stage.rank - 1])


def _heights(stages: Sequence[Stage], rows: int) -> list[int]:
    """Of each stage's result."""
    heights = [rows]
    for stage in stages[:0:-1]:
        heights.append(stage.rows.read_by(heights[-1]))
    return heights[::-1]
