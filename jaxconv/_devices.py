"""The devices that JAX has, and what to call them."""

import functools
import os
import platform as host
import re
from pathlib import Path
from typing import Any

import jax

from jaxconv import _native
from jaxconv._native import Backend


def gpus() -> list[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def cpu_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _cpu_model() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return model[1] if model else host.machine()


def device_of(x: Any) -> Any:
    """An array's first device, or for anything else the default one."""
    if not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            x = jax.device_put(0)
    return min(x.sharding.addressable_devices, key=lambda device: device.id)


def first_of(backend: Backend) -> Any:
    """A lowering does not know its device, so it goes by this one."""
    return gpus()[0] if backend is _native.CUDA else jax.local_devices(backend="cpu")[0]


def platform(device: Any) -> str:
    return "cuda" if "cuda" in device.client.platform_version.lower() else device.platform


def runs_cuda(device: Any) -> bool:
    """Whether it is a GPU, or the emulator stands in for one."""
    backend = _native.for_platform(device.platform)
    return device.platform == "gpu" or bool(backend and backend.is_cuda)


def describe(backend: Backend | None, device: Any = None) -> str:
    """Tells apart devices whose fastest algorithms may differ. None stands for the first GPU."""
    if backend is _native.CPU:
        return f"{_cpu_model()}, {cpu_cores()} cores, {backend.module.current_isa()}"
    if backend and backend is _native.EMULATOR:
        return f"the CUDA emulator, as sm_{backend.module.device(0)[0]}"
    device = device or next(iter(gpus()), None)
    return device.device_kind if device else "no GPU"
