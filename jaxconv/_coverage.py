"""What our kernels can run on this machine, and why not."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxconv import _devices, _native
from jaxconv._native import Backend, Candidate
from jaxconv._task import Task

_TYPES = ("float32", "float64", "bfloat16", "float16", "int8")
_MAX_RANK = 6
_MIN_COMPUTE_CAPABILITY = 7.5
_H100 = (90, 132, 227 << 10)


def hardware(backend: Backend, device: Any = None) -> tuple[int, ...]:
    """What the back end's planner would see. Without a GPU, a program is exported for an H100."""
    if not backend.is_cuda:
        return (_devices.cpu_cores(),)
    if backend is _native.EMULATOR:
        return backend.module.device(0)
    device = device or next(iter(_devices.gpus()), None)
    return backend.module.device(device.local_hardware_id) if device else _H100


def candidates(task: Task, backend: Backend, device: Any = None) -> list[Candidate]:
    return backend.candidates(task.request, hardware(backend, device))


def able(task: Task, backend: Backend, device: Any = None) -> list[Candidate]:
    """The kernels that can run it, each under its own name."""
    return [
        each
        for each in candidates(task, backend, device)
        if not each.refusal and not each.is_substitute
    ]


def planned(task: Task, backend: Backend, device: Any = None, name: str = "auto") -> Candidate:
    """What the handler runs for that name."""
    named = [
        each
        for each in candidates(task, backend, device)
        if each.is_named(name) and not each.refusal
    ]
    return min(named, key=lambda each: each.cycles)


@functools.cache
def cuda_obstacle() -> str | None:
    """Why this build cannot serve the GPUs at hand. With none, a program may still be exported."""
    if _native.CUDA is None:
        return "jaxconv was built without CUDA; reinstall it on Linux with JAXCONV_CUDA=ON"
    for device in _devices.gpus():
        if float(device.compute_capability) < _MIN_COMPUTE_CAPABILITY:
            return (
                f"{device.device_kind} has compute capability {device.compute_capability}; "
                f"use a card with {_MIN_COMPUTE_CAPABILITY} or newer"
            )
        try:
            _native.CUDA.module.device(device.local_hardware_id)
        except RuntimeError as error:
            return (
                f"{error}; CUDA 13 needs an NVIDIA driver of release 580 or newer, and a build "
                "whose CUDAARCHS covers the card"
            )
    return None


@functools.cache
def _warn_once(obstacle: str) -> None:
    warnings.warn(f"jaxconv's work on the GPU will run in XLA: {obstacle}", stacklevel=2)


def uncovered(dtype: np.dtype, rank: int) -> str | None:
    if dtype.name not in _TYPES:
        return f"jaxconv has no kernels for {dtype}"
    if rank > _MAX_RANK:
        return f"jaxconv has no kernels for a spatial rank above {_MAX_RANK}"
    return None


def obstacle(platform: str, task: Task) -> str | None:
    """Why our kernels cannot run this, or None if they can."""
    if reason := uncovered(task.dtype, task.problem.rank):
        return reason
    if platform == "cuda":
        return cuda_obstacle()
    return None if platform == "cpu" else "jaxconv has kernels only for CPUs and CUDA"


def check_algorithm(platforms: Sequence[str], task: Task) -> None:
    """Raises unless the algorithm that the user insists on runs on one of the platforms."""
    wanted = task.problem.algorithm
    if wanted in ("auto", "xla"):
        return
    reports = []
    for platform in platforms:
        backend = _native.for_platform(platform)
        refusal, others = obstacle(platform, task), []
        if backend and not refusal and wanted != "native":
            listed = candidates(task, backend)
            refusals = [each.refusal for each in listed if each.is_named(wanted)]
            refusal = min(refusals, key=len, default="there is no such kernel")
            others = list(dict.fromkeys(each.algorithm for each in listed if not each.refusal))
        if not refusal:
            return
        reports.append(f"On {platform}, {refusal}; these can: {', '.join([*others, 'xla'])}.")
    raise ValueError(f"algorithm={wanted!r} cannot run this {task.pass_.name}. {' '.join(reports)}")


def serving(platform: str) -> Backend | None:
    """For a trace, which does not know its platform yet. None stands for lax."""
    reason = cuda_obstacle() if platform == "cuda" else None
    if reason and _devices.gpus():
        _warn_once(reason)
    return None if reason else _native.for_platform(platform)


def warn_if_unserved(platform: str, reason: str | None) -> None:
    """Of all the reasons to go to lax, only a GPU that the build cannot serve has a remedy."""
    if reason and platform == "cuda" and reason == cuda_obstacle():
        _warn_once(reason)
