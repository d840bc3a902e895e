"""How overlap-save cuts a pass into blocks, and what that is estimated to cost."""

import math
from typing import NamedTuple

import jax.numpy as jnp

from jaxconv._core.problem import Pass, Shape, is_known, known, window
from jaxconv._core.task import Task


class Rates(NamedTuple):
    """In the cycles that a back end's planner counts."""

    transform: float  # of n real values, per n log2(n), with the copies around it
    product: float  # per complex multiply-add of two spectra
    block: float  # per turn of the loop


# Fitted on an AMD Zen 5, beside the kernels' own times. Products are rounded up, as they vary most.
CPU_RATES = Rates(transform=0.55, product=6, block=1e5)
# For one multiprocessor, from its share of the memory's bandwidth. No card has measured these.
_CUDA_RATES = Rates(transform=0.25, product=0.5, block=6e4)


def cuda_rates(multiprocessors: int) -> Rates:
    transform, product, block = _CUDA_RATES
    return Rates(transform / multiprocessors, product / multiprocessors, block)


class Blocks(NamedTuple):
    """By axis. One whose window is 1 is not transformed, and has one block."""

    windows: Shape
    sizes: Shape  # of the transform
    results: Shape  # of all blocks together, at stride 1

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(i - len(self.windows) for i, extent in enumerate(self.windows) if extent > 1)

    @property
    def steps(self) -> Shape:
        """The results of one block."""
        return tuple(n - extent + 1 for n, extent in zip(self.sizes, self.windows, strict=True))

    @property
    def counts(self) -> Shape:
        return tuple(
            -(-total // step) for total, step in zip(self.results, self.steps, strict=True)
        )


def refusal(task: Task) -> str | None:
    if not jnp.issubdtype(task.dtype, jnp.inexact):
        return f"it needs floats or complex numbers, got {task.dtype}"
    return None if is_known(task.problem.input) else "it needs spatial axes that are not symbolic"


def good_size(least: int) -> int:
    """The next even number with no prime factor above 5."""
    odd = (3**i * 5**j for i in range(4) for j in range(3))
    return min(each << max((-(-least // each) - 1).bit_length(), 1) for each in odd)


def blocks(task: Task) -> Blocks:
    """Blocks are a few windows long, so their memory follows the filter and not the signal."""
    problem = task.problem
    windows = tuple(map(window, problem.kernel, problem.dilation))
    results = tuple(map(window, problem.output, problem.stride))
    results = problem.input if task.pass_ is Pass.dgrad else results

    def of(multiple: int) -> Blocks:
        sizes = (
            good_size(min(multiple * extent, total + extent - 1)) if extent > 1 else total
            for extent, total in zip(windows, results, strict=True)
        )
        return Blocks(windows, tuple(sizes), results)

    return min((of(2**i) for i in range(1, 13)), key=lambda each: cycles(task, each, CPU_RATES))


def cycles(task: Task, cut: Blocks, rates: Rates) -> float:
    """Of one replica."""
    count, size = math.prod(cut.counts), math.prod(cut.sizes)
    samples, filters = count * math.prod(known(task.batch_axes)), math.prod(task.w[-2:])
    transforms = samples * (task.x[-1] + task.y[-1]) + filters
    depth = 1 + math.log2(math.prod(cut.sizes[axis] for axis in cut.axes))
    work = rates.transform * transforms * depth + rates.product * samples * filters / 2
    parts = 2 if jnp.issubdtype(task.dtype, jnp.complexfloating) else 1
    return float(parts * size * work + rates.block * count)
