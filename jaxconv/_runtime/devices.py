"""The devices that JAX has, and what to call them."""

import functools
import os
import platform as host
import re
from pathlib import Path
from typing import Any

import jax

from jaxconv._compat import Tracer


def gpus() -> list[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def cpu_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores(limits: Path = Path("/sys/fs/cgroup")) -> int:
    """Those that a container's quota lets run all the time, in either version of cgroups."""
    files = limits / "cpu.max", limits / "cpu/cpu.cfs_quota_us", limits / "cpu/cpu.cfs_period_us"
    words = [
        word for each in files if os.access(each, os.R_OK) for word in each.read_text().split()
    ]
    has_quota = len(words) == 2 and all(map(str.isdigit, words))
    return min(cpu_cores(), int(words[0]) // int(words[1])) if has_quota else cpu_cores()


@functools.cache
def cpu_model() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return model[1] if model else host.machine()


def device_of(x: Any) -> Any:
    """An array's first device, or for anything else the default one."""
    if not isinstance(x, jax.Array) or isinstance(x, Tracer):
        with jax.ensure_compile_time_eval():
            x = jax.device_put(0)
    return min(x.sharding.addressable_devices, key=lambda device: device.id)


def platform(device: Any) -> str:
    return "cuda" if "cuda" in device.client.platform_version.lower() else device.platform
