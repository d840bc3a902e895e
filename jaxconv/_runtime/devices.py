"""The devices that JAX has, and what to call them."""

import functools
import math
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


@functools.cache
def cpu_quota(root: Path = Path("/")) -> int | None:
    """The cores that this process may keep busy, in either version of cgroups.

    A limit may stand on the process's own group, as under systemd or Slurm, or on any above it.
    """
    memberships, limits = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    text = memberships.read_text() if os.access(memberships, os.R_OK) else ""
    own = re.findall(r"^\d+:(?:|(?:.*,)?cpu(?:,.*)?):/(.*)$", text, re.MULTILINE)
    groups = {Path(), *(each for path in map(Path, own) for each in (path, *path.parents))}
    quotas = (
        _quota(*files)
        for group in groups
        for files in (
            [limits / group / "cpu.max"],
            [limits / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")],
        )
    )
    return min(filter(None, quotas), default=None)


def _quota(*files: Path) -> int | None:
    words = " ".join(each.read_text() for each in files if os.access(each, os.R_OK)).split()
    is_limited = len(words) == 2 and all(map(str.isdigit, words))
    return math.ceil(int(words[0]) / int(words[1])) if is_limited else None


def cpu_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(filter(None, (cores, cpu_quota())), default=1)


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
