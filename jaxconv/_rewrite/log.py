"""What the rewrite did: which rules it applied, and which work it had to leave to XLA."""

import collections
import contextlib
import contextvars
import dataclasses
import enum
import os
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jaxconv._lowering.coverage import RefusedError


class Rule(enum.Enum):
    """The random programs must make each of these fire."""

    merge = "an equation is merged with an equal one"
    steady = "a convolution or a pooling that does not change leaves its loop"
    folded = "a convolution or a pooling of constants is computed while compiling"
    convolution = "a convolution is ours"
    max_pool = "a max pooling is ours"
    max_pool_gradient = "a max pooling's gradient is ours"
    sum_pool = "a sum over windows is a depthwise convolution"
    dense = "a dense layer is a pointwise convolution"
    streamed = "a dense layer on a few rows is ours, for its large matrix"
    swapped = "a dense layer's gradient is computed as its transpose"
    replicas = "the models of an ensemble are replicas of one pass"
    interleaved = "the models of an ensemble stay groups of the channels"
    stays = "a convolution or a pooling stays in lax"
    pad = "a pad becomes a convolution's padding"
    crop = "a crop becomes a convolution's padding"
    flip = "a kernel reads a reversed filter backwards"
    border = "a padding that wraps, reflects or repeats becomes a convolution's border"
    border_gradient = "the gradient of such a padding joins dgrad"
    upsampling = "a nearest-neighbour upsampling joins the filter after it"
    upsampling_gradient = "the gradient of such an upsampling joins dgrad"
    separable = "a filter runs along an axis of the user's array"
    gaps = "a pad becomes the dilation of a sum over windows"
    off_centre = "a pad or a crop that stays apart makes a layer count as causal"
    maximum = "a comparison reads a stored maximum"
    extremum = "an equality with an extremum is read as a comparison"
    two_sums = "a sum of a sum is read as one"
    mask = "a product with a boolean is read as a choice"
    identity = "XLA keeps operations that it simplifies together"
    sliced = "XLA keeps an operation of which only a part is read"
    unstored = "XLA computes several values again, in place of reading them"
    multiply_add = "a product joins an addition"
    long_group = "a long fusion group is cut"
    contested = "a program runs by itself so that a value keeps its bits"
    pinned = "a value is stored so that XLA and a kernel see the same bits"
    tail = "a program follows a pass on the CPU"
    pooling_tail = "a program follows a max pooling's gradient on the CPU"
    program = "a program runs by itself"
    wgrad_last = "a wgrad waits for its layer's dgrad"
    overwritten = "such a program overwrites one of its operands"
    generated = "a program is compiled into a CUDA kernel"
    row = "a CUDA kernel sums over the channels of a pixel, and goes on"
    split = "a program that is too large for a CUDA kernel is cut"
    pooled = "a pooling's gradient on CUDA computes the pooled image again"
    taps_last = "a filter is read in PyTorch's order"
    cached_frames = "a pass reads the frames in front of a clip where they lie"
    concatenation = "a concatenation between two kernels is ours"
    upsampled_part = "such a concatenation upsamples one of its parts itself"
    fill = "a pass reads a quantised image where it lies"
    zero_point = "a pass subtracts the zero point of its image"
    prepared = "a filter is prepared"
    hoisted = "a filter is prepared before its loop"
    constant = "a constant filter is prepared while compiling"


class Remark(NamedTuple):
    eqn: Any  # the first of those that it is about, or None for a whole program
    reason: str
    runs: str = "lax"


@dataclasses.dataclass
class Log:
    rules: collections.Counter[Rule] = dataclasses.field(default_factory=collections.Counter)
    failures: list[Remark] = dataclasses.field(default_factory=list)
    set_aside: list[Remark] = dataclasses.field(default_factory=list)


_current: contextvars.ContextVar[Log | None] = contextvars.ContextVar("log", default=None)


@contextlib.contextmanager
def recording() -> Iterator[Log]:
    token = _current.set(log := Log())
    try:
        yield log
    finally:
        _current.reset(token)


def note(rule: Rule) -> None:
    if log := _current.get():
        log.rules[rule] += 1


def set_aside(eqn: Any, runs: str, reason: str) -> None:
    """For work that no kernel runs, for a reason that lies outside its own equation."""
    if log := _current.get():
        log.set_aside.append(Remark(eqn, reason, runs))


def is_strict() -> bool:
    """Whether the rewrite checks itself between its stages, and never falls back."""
    return os.environ.get("JAXCONV_STRICT") == "1"


@contextlib.contextmanager
def attempt(action: str, outcome: str, eqn: Any = None) -> Iterator[None]:
    """Skips the rest of its block if that fails, and tells the user what became of the work."""
    try:
        yield
    except (RefusedError, Warning):  # These are meant for the user.
        raise
    except Exception as error:
        if is_strict():
            raise
        reason = f"jaxconv failed to {action} ({error!r:.200}), so {outcome}"
        if log := _current.get():
            log.failures.append(Remark(eqn, reason))
        warnings.warn(
            f"{reason}. Results are not affected. Please report this, with your version of JAX "
            f"({jax.__version__}) and the error that JAXCONV_STRICT=1 raises",
            stacklevel=3,
        )
