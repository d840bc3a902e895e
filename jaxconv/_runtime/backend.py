"""A back end: an extension module, and what its planner needs to know of the hardware."""

import abc
import concurrent.futures
import functools
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxconv._runtime import devices
from jaxconv._runtime.compiler import Compiler, Nvrtc

Hardware = tuple[int | str, ...]

_MIN_COMPUTE_CAPABILITY = 7.5
_H100 = (90, 132, 227 << 10)


class Candidate(NamedTuple):
    algorithm: str
    variant: str  # its tile, if the algorithm has several
    refusal: str  # why it cannot run the problem; empty if it can
    cycles: float
    scratch_bytes: int
    plan: str
    facts: dict[str, int]  # the plan's figures
    automatic: bool  # whether "auto" may pick it
    is_substitute: bool  # whether another algorithm's kernel runs under this name
    is_generated: bool = False  # whether a plain pass must compile it first

    @property
    def full_name(self) -> str:
        return f"{self.algorithm}/{self.variant}" if self.variant else self.algorithm

    @property
    def awaits_trial(self) -> bool:
        """Whatever else "auto" leaves out is less exact than it promises."""
        return self.is_generated or (not self.automatic and self.algorithm in ("wgmma", "amx"))

    @property
    def may_win(self) -> bool:
        return self.automatic or self.awaits_trial

    def is_named(self, name: str) -> bool:
        if name == "auto":
            return self.automatic
        return name == self.full_name or (name == self.algorithm and not self.is_generated)


class Backend(abc.ABC):
    name: str
    platform: str  # under which XLA knows its targets
    is_cuda = False
    measures_unasked = False  # at first compile

    def __init__(self, module: ModuleType) -> None:
        self.module = module

    def __repr__(self) -> str:
        return self.name

    def target(self, operation: str, version: int | None = None) -> str:
        """By default, the newest version's."""
        versions = (each for name, each in self.module.handlers if name == operation)
        return f"jaxconv_{operation}_v{version or max(versions)}"

    def candidates(self, request: dict[str, Any], hardware: Hardware) -> list[Candidate]:
        return [Candidate(*row) for row in self.module.candidates(request, *hardware)]

    def refusal(self) -> str | None:
        """Why it cannot serve the devices at hand, with the remedy."""
        return None

    def compiler(self) -> Compiler:
        """For the generated kernels of a CUDA back end."""
        raise NotImplementedError

    def first_device(self) -> Any:
        """A lowering does not know its device, so it goes by this one. None if there is none."""
        return jax.local_devices(backend="cpu")[0]

    @abc.abstractmethod
    def hardware(self, device: Any = None) -> Hardware:
        """What the planner sees when a handler runs there."""

    @abc.abstractmethod
    def describe(self, device: Any = None) -> str:
        """Tells apart devices whose fastest algorithms may differ."""


class CpuBackend(Backend):
    name = platform = "cpu"

    def hardware(self, device: Any = None) -> Hardware:
        """The threads, which an instruction set may follow. They decide no refusal."""
        return (_pool_threads(self, device) if device else devices.cpu_cores(),)

    def describe(self, device: Any = None) -> str:
        return f"{devices.cpu_model()}, {devices.cpu_cores()} cores, {self.module.current_isa()}"


@functools.cache
def _pool_threads(backend: Backend, device: Any) -> int:
    call = jax.ffi.ffi_call(backend.target("threads"), jax.ShapeDtypeStruct((), np.int32))
    program = jax.jit(call, out_shardings=jax.sharding.make_single_device_sharding(device))
    with concurrent.futures.ThreadPoolExecutor(1) as thread:  # outside the caller's traces
        return int(thread.submit(lambda: jax.device_get(program())).result())


class CudaBackend(Backend):
    name, platform = "cuda", "CUDA"
    is_cuda = measures_unasked = True

    def refusal(self) -> str | None:
        """With no GPU there is none, since a program may still be exported."""
        for device in devices.gpus():
            if float(device.compute_capability) < _MIN_COMPUTE_CAPABILITY:
                return (
                    f"{device.device_kind} has compute capability {device.compute_capability}; "
                    f"use a card with {_MIN_COMPUTE_CAPABILITY} or newer"
                )
            try:
                self.hardware(device)
            except RuntimeError as error:
                return (
                    f"{error}; CUDA 13 needs an NVIDIA driver of release 580 or newer, and a build "
                    "whose CUDAARCHS covers the card"
                )
        return None

    def compiler(self) -> Compiler:
        device = self.first_device()
        return _nvrtc(round(10 * float(device.compute_capability)) if device else int(_H100[0]))

    def first_device(self) -> Any:
        return next(iter(devices.gpus()), None)

    def hardware(self, device: Any = None) -> Hardware:
        """The capability, the multiprocessors and the shared bytes. With no GPU, an H100's."""
        device = device or self.first_device()
        return _card(self.module.device, device.local_hardware_id) if device else _H100

    def describe(self, device: Any = None) -> str:
        device = device or self.first_device()
        return str(device.device_kind) if device else "no GPU"


_nvrtc = functools.cache(Nvrtc)


@functools.cache
def _card(ask: Any, ordinal: int) -> Hardware:
    return tuple(ask(ordinal))
