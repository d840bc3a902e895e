"""What `route` answers."""

import dataclasses
import enum

from jaxconv._runtime.backend import Backend
from jaxconv._runtime.store import Winner


class Purpose(enum.Enum):
    compile = enum.auto()  # a program for this process: it may measure
    export = enum.auto()  # one that may run on another machine, where a winner could be slow
    inspect = enum.auto()  # nothing will run: no measuring, and no word to other processes


class Basis(enum.Enum):
    uncovered = enum.auto()  # our kernels cannot run it here
    asked = enum.auto()
    measured = enum.auto()
    agreed = enum.auto()  # with the other processes of a distributed job
    planned = enum.auto()  # by the cost model


@dataclasses.dataclass(frozen=True)
class Route:
    backend: Backend | None  # None if it is uncovered, or for an FFT
    algorithm: str  # "xla", "fft", the name of a kernel, or "auto" for the planner's choice
    basis: Basis
    reason: str = ""  # for a planned route, why nothing was measured; empty on the CPU
    is_for_gpu: bool = False  # of an uncovered one
    winner: Winner | None = None  # of a measured one

    def bare(self) -> "Route":
        """Only what shapes the program, on which the processes of a job agree."""
        basis = Basis.asked if self.basis is Basis.asked else Basis.planned
        return dataclasses.replace(self, basis=basis, reason="", winner=None)

    @property
    def is_cudnns(self) -> bool:
        return self.algorithm == "xla" and (
            self.backend.is_cuda if self.backend else self.is_for_gpu
        )

    @property
    def is_ours_on_cpu(self) -> bool:
        return self.backend is not None and not self.backend.is_cuda and self.algorithm != "xla"
