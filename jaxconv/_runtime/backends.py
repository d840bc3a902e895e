"""Loads the extension modules, registers them with XLA, and says which serves a platform.

A module `_jaxconv.<name>_backend` is imported too, and may register one more. The emulator does.
"""

import importlib
import importlib.util
import os
import pkgutil
import re
from typing import Any

import jax
import jaxlib

from jaxconv._runtime import devices
from jaxconv._runtime.backend import Backend, CpuBackend, CudaBackend

_WHOLE = ("logical", "clock", "threads")  # the other handlers loop over their leading axes

BUILT: dict[str, Backend] = {}
_serving: dict[str, Backend] = {}


def check_jaxlib(built_with: str, running: str) -> None:
    """Registering a handler that was built on newer FFI headers would break JAX itself."""

    def release(version: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", version)[:3]]

    if release(running) < release(built_with):
        raise ImportError(
            f"jaxconv was built against jaxlib {built_with} and cannot run on the older jaxlib "
            f"{running}. Upgrade JAX, or reinstall jaxconv with `pip install .`"
        )


def register(backend: Backend) -> None:
    check_jaxlib(backend.module.jaxlib_version, jaxlib.__version__)
    for (operation, version), handler in backend.module.handlers.items():
        target = backend.target(operation, version)
        jax.ffi.register_ffi_target(target, handler, platform=backend.platform)
        if operation not in _WHOLE:
            jax.ffi.register_ffi_target_as_batch_partitionable(target)
    BUILT[backend.name] = backend


def serve(platform: str, backend: Backend) -> None:
    """Programs that are lowered for that platform from now on go to this back end."""
    _serving[platform] = backend


def for_platform(platform: str) -> Backend | None:
    return _serving.get(platform)


def for_device(device: Any) -> Backend | None:
    return for_platform(devices.platform(device))


def runs_cuda(device: Any) -> bool:
    backend = for_device(device)
    return device.platform == "gpu" or bool(backend and backend.is_cuda)


def _load() -> None:
    package = importlib.util.find_spec("_jaxconv")
    folders = package.submodule_search_locations if package else []
    names = [module.name for module in pkgutil.iter_modules(folders)]
    if "cpu" not in names:
        raise ImportError(
            "jaxconv's kernels are not built: run `pip install .` in its source folder"
        )
    for kind in (CpuBackend, CudaBackend):
        if kind.name in names:
            backend = kind(importlib.import_module(f"_jaxconv.{kind.name}"))
            register(backend)
            serve(kind.name, backend)
    for name in names:
        if name.endswith("_backend"):
            importlib.import_module(f"_jaxconv.{name}")


_load()
CPU = BUILT["cpu"]

if _quota := devices.cpu_quota():
    CPU.module.limit_threads(_quota)
if _isa := os.environ.get("JAXCONV_ISA"):
    CPU.module.use_isa(_isa)
if os.environ.get("JAXCONV_EMULATE") and for_platform("cpu") is CPU:
    raise ValueError(
        f"JAXCONV_EMULATE={os.environ['JAXCONV_EMULATE']} needs the emulator: reinstall with "
        "JAXCONV_EMULATOR=ON"
    )
