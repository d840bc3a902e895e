"""Loads the compiled kernels, and registers them with XLA."""

import dataclasses
import importlib
import importlib.util
import os
import re
from types import ModuleType
from typing import NamedTuple

import jax
import jaxlib

from jaxconv._problem import Pass

# Part of every target's name. It changes only with the handlers' operands or attributes, and
# released versions stay registered, because exported programs name them.
_TARGET_VERSION = 1


class Request(NamedTuple):
    """One pass, as the planners read it."""

    name: str
    dtype: str
    x: tuple[int, ...]
    w: tuple[int, ...]
    y: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    pad: tuple[int, ...]
    groups: int
    flip: bool
    highest_precision: bool


class Candidate(NamedTuple):
    algorithm: str
    variant: str  # its tile, if the algorithm has several
    refusal: str  # why it cannot run the problem; empty if it can
    cycles: float
    scratch_bytes: int
    plan: str
    automatic: bool  # whether "auto" may pick it
    is_substitute: bool  # whether another algorithm's kernel runs under this name

    @property
    def full_name(self) -> str:
        return f"{self.algorithm}/{self.variant}" if self.variant else self.algorithm

    def is_named(self, name: str) -> bool:
        return self.automatic if name == "auto" else name in (self.algorithm, self.full_name)


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    module: ModuleType

    @property
    def is_cuda(self) -> bool:
        return self.name != "cpu"

    def target(self, handler: str) -> str:
        suffix = "_emulated" if self.name == "emulator" else ""
        return f"jaxconv_{handler}_v{_TARGET_VERSION}{suffix}"

    def candidates(self, request: Request, hardware: tuple[int | str, ...]) -> list[Candidate]:
        """`hardware` is (threads[, isa]), or (capability, multiprocessors, shared bytes)."""
        return [Candidate(*row) for row in self.module.candidates(request, *hardware)]


def check_jaxlib(built_with: str, running: str) -> None:
    """Registering a handler that was built on newer FFI headers would break JAX itself."""

    def release(version: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", version)[:3]]

    if release(running) < release(built_with):
        raise ImportError(
            f"jaxconv was built against jaxlib {built_with} and cannot run on the older jaxlib "
            f"{running}. Upgrade JAX, or reinstall jaxconv with `pip install .`"
        )


def _load(name: str, platform: str) -> Backend | None:
    if not importlib.util.find_spec("_jaxconv") or not importlib.util.find_spec(f"_jaxconv.{name}"):
        return None
    backend = Backend(name, importlib.import_module(f"_jaxconv.{name}"))
    check_jaxlib(backend.module.jaxlib_version, jaxlib.__version__)
    for handler, address in backend.module.handlers.items():
        jax.ffi.register_ffi_target(backend.target(handler), address, platform=platform)
    for pass_ in Pass:
        jax.ffi.register_ffi_target_as_batch_partitionable(backend.target(pass_.name))
    return backend


def _load_cpu() -> Backend:
    if backend := _load("cpu", "cpu"):
        return backend
    raise ImportError("jaxconv's kernels are not built: run `pip install .` in its source folder")


CPU = _load_cpu()
CUDA = _load("cuda", "CUDA")
EMULATOR = _load("emulator", "cpu")
BACKENDS = [each for each in (CPU, CUDA, EMULATOR) if each]

_for_cpu_arrays = CPU


def for_platform(platform: str) -> Backend | None:
    return {"cpu": _for_cpu_arrays, "cuda": CUDA}.get(platform)


def emulate(architecture: str | None) -> None:
    """Programs lowered from now on send CPU arrays through the CUDA kernels, or again do not."""
    global _for_cpu_arrays
    if not architecture:
        _for_cpu_arrays = CPU
    elif EMULATOR is None:
        raise ValueError(
            f"JAXCONV_EMULATE={architecture} needs the emulator: reinstall with JAXCONV_EMULATOR=ON"
        )
    else:
        EMULATOR.module.use_architecture(architecture)
        _for_cpu_arrays = EMULATOR


if _isa := os.environ.get("JAXCONV_ISA"):
    CPU.module.use_isa(_isa)
emulate(os.environ.get("JAXCONV_EMULATE"))
