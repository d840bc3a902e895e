"""What our kernels can run on this machine, and why not."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxconv._core.problem import Pass
from jaxconv._core.task import Task
from jaxconv._lowering import padding_modes, rims
from jaxconv._lowering.decision import Route
from jaxconv._lowering.fft import plan as fft_plan
from jaxconv._lowering.generated import code, work
from jaxconv._runtime import backends, devices
from jaxconv._runtime.backend import Backend, Candidate

PATCHES = "depthwise/patches"  # the one kernel of a plain pass that is generated

_TYPES = (*backends.CPU.module.types, "complex64", "complex128")
_MAX_RANK = backends.CPU.module.max_rank
_TRANSPOSE_CYCLES, _COPY_CYCLES = 4, 2  # of XLA's, per element


class RefusedError(ValueError):
    """The algorithm that the user insists on cannot run."""


class Refusal(NamedTuple):
    reason: str
    has_remedy: bool = False  # which the reason names

    def warn(self) -> None:
        if self.has_remedy:
            _warn_once(self.reason)


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"jaxconv's work on the GPU will run in XLA: {reason}", stacklevel=2)


def candidates(task: Task, backend: Backend, device: Any = None) -> list[Candidate]:
    """Those that cannot read a padding mode's borders pay for an extended copy of x, and
    those that cannot read the channels first pay for the transposes.
    """
    has_rims = not backend.is_cuda and rims.serve(task)
    hardware, request = backend.hardware(device), (rims.inside(task) if has_rims else task).request
    listed = backend.candidates(request, hardware)
    if backend.is_cuda:
        return [*listed, _patches(task, backend, device)]
    if padding_modes.is_gather(task):
        reading = backend.candidates(request := task.request_with_borders, hardware)
        copy = _COPY_CYCLES * math.prod(request["x"])
        listed = [
            plain._replace(cycles=plain.cycles + copy) if own.refusal else own
            for own, plain in zip(reading, listed, strict=True)
        ]
    if not task.may_be_planar:
        return listed
    (planar,) = backend.candidates(request | {"channels_first": True}, hardware)
    moved = sum(math.prod(request[name]) for name in "xy" if request[name][-1] > 1)
    return [
        planar
        if each.full_name == planar.full_name
        else each._replace(cycles=each.cycles + _TRANSPOSE_CYCLES * moved)
        for each in listed
    ]


def _patches(task: Task, backend: Backend, device: Any) -> Candidate:
    algorithm, variant = PATCHES.split("/")
    plain = task.with_zero_padding().plain(task.pass_)
    if reason := work.head_refusal(plain) or code.refusal(backend):
        return Candidate(algorithm, variant, reason, 0, 0, "", {}, False, False, True)
    listed = work.Work.plain(plain).candidates(backend, device)
    found = next(each for each in listed if each.full_name == PATCHES)
    return found._replace(automatic=False, is_generated=True)


def eligible(task: Task, backend: Backend, device: Any = None) -> list[Candidate]:
    """The kernels that can run it, each under its own name."""
    listed = candidates(task, backend, device)
    return [each for each in listed if not each.refusal and not each.is_substitute]


def planned(task: Task, backend: Backend, device: Any = None, name: str = "auto") -> Candidate:
    """What the handler runs for that name."""
    listed = candidates(task, backend, device)
    named = [each for each in listed if each.is_named(name) and not each.refusal]
    return min(named, key=lambda each: each.cycles)


def holds(fact: str, task: Task, route: Route) -> bool:
    """Of the plan that runs it, if that is one of ours."""
    if route.backend is None or route.algorithm == "xla":
        return False
    return bool(planned(task, route.backend, name=route.algorithm).facts.get(fact))


def type_refusal(dtype: np.dtype, rank: int) -> Refusal | None:
    if dtype.name not in _TYPES:
        return Refusal(f"jaxconv has no kernels for {dtype}")
    if rank > _MAX_RANK:
        return Refusal(f"jaxconv has no kernels for a spatial rank above {_MAX_RANK}")
    return None


def platform_refusal(platform: str) -> Refusal | None:
    if backend := backends.for_platform(platform):
        reason = backend.refusal()
        return Refusal(reason, has_remedy=True) if reason else None
    if platform == "cuda":
        reason = "jaxconv was built without CUDA; reinstall it on Linux with JAXCONV_CUDA=ON"
        return Refusal(reason, has_remedy=True)
    return Refusal("jaxconv has kernels only for CPUs and CUDA")


def refusal(platform: str, task: Task) -> Refusal | None:
    return type_refusal(task.dtype, task.problem.rank) or platform_refusal(platform)


def serving(platform: str) -> Backend | None:
    """For a trace, which does not know its platform yet. None stands for lax."""
    refused = platform_refusal(platform)
    if refused and devices.gpus():
        refused.warn()
    return None if refused else backends.for_platform(platform)


def is_one_call(task: Task, route: Route) -> bool:
    """On the CPU."""
    is_plain = route.is_ours_on_cpu and not task.is_empty
    return is_plain and (task.problem.has_zeros or holds("reads_borders", task, route))


def takes_a_tail(task: Task, route: Route) -> bool:
    """Whether it runs a program on its result while that is in cache.

    Every kernel's epilogue can rescale the sums of int8, which is what most of their programs do.
    """
    return is_one_call(task, route) and (task.dtype == np.int8 or holds("runs_a_tail", task, route))


def with_kernel(platform: str, target: str) -> Backend | None:
    """The back end that runs an operation there. None stands for `jax.numpy`."""
    backend = backends.for_platform(platform)
    if backend and any(name == target for name, _ in backend.module.handlers):
        return serving(platform)
    return backends.CPU if platform == "cpu" else None


def wanted(platform: str, task: Task) -> str:
    """The user's algorithm. One name for all passes keeps its variant in those that have it."""
    name, backend = task.algorithm, backends.for_platform(platform)
    if "/" not in name or len(set(task.problem.algorithms)) > 1:
        return name
    if backend is None or refusal(platform, task):
        return name
    having = [
        pass_
        for pass_ in Pass
        if any(each.is_named(name) for each in candidates(task.plain(pass_), backend))
    ]
    return name.partition("/")[0] if having and task.pass_ not in having else name


def check_algorithm(platforms: Sequence[str], task: Task, name: str) -> None:
    """Raises unless the algorithm that the user insists on runs on one of the platforms."""
    if name == "fft" and (why := fft_plan.refusal(task)):
        raise RefusedError(f"algorithm='fft' cannot run this {task.pass_.name}: {why}")
    if name in ("auto", "fastest", "fft", "xla"):
        return
    reports = []
    for platform in platforms:
        backend, refused = backends.for_platform(platform), refusal(platform, task)
        reason, others = refused.reason if refused else "", []
        if backend and not refused and name != "native":
            listed = candidates(task, backend)
            reasons = [each.refusal for each in listed if each.is_named(name)]
            reason = min(reasons, key=len, default="there is no such kernel")
            others = list(dict.fromkeys(each.algorithm for each in listed if not each.refusal))
        if not reason:
            return
        reports.append(f"On {platform}, {reason}; these can: {', '.join([*others, 'xla'])}.")
    raise RefusedError(f"algorithm={name!r} cannot run this {task.pass_.name}. {' '.join(reports)}")
