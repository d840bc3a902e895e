"""What the rewrite knows of a jaxpr's surroundings."""

import dataclasses
import math
from typing import Any

from jaxconv import _compat
from jaxconv._core import marks
from jaxconv._lowering.decision import Purpose
from jaxconv._runtime import backends


@dataclasses.dataclass(frozen=True)
class Setting:
    algorithm: str | None  # for equations that have no mark. None leaves them alone.
    platforms: tuple[str, ...]
    purpose: Purpose
    devices: int = 1  # over which XLA will partition it; 0 if that is not known
    keeps_order: bool = False  # of the equations, which rules fusion out
    is_in_loop: bool = False  # or in a branch, which XLA compiles alike
    is_manual: bool = False  # whether it is inside a `shard_map`
    steady_inputs: int = 0  # the first ones of a loop's body, which are the same in every turn
    lasting_inputs: tuple[int, ...] = ()  # those of them from which a filter may be prepared
    follows_marks: bool = True

    def algorithm_of(self, eqn: Any) -> str | None:
        return (marks.algorithm_in(eqn.ctx) if self.follows_marks else None) or self.algorithm

    @property
    def is_for_cpu(self) -> bool:
        return self.platforms == ("cpu",) and backends.for_platform("cpu") is backends.CPU

    @property
    def is_for_cuda(self) -> bool:
        backend = backends.for_platform(self.platforms[0])
        return len(self.platforms) == 1 and backend is not None and backend.is_cuda

    @property
    def fuses(self) -> bool:
        """An export may run on another card, for which no kernel has been generated."""
        generates = self.is_for_cuda and self.purpose is not Purpose.export
        # Our partitioner serves neither an export nor the axes that a `shard_map` leaves to XLA.
        may_share = self.devices > 1 and self.purpose is not Purpose.export and not self.is_manual
        is_served = self.devices == 1 or may_share
        return (self.is_for_cpu or generates) and is_served and not self.keeps_order

    @property
    def is_alone_on_cpu(self) -> bool:
        """Whether it runs on one device of this very CPU, so that work can be done for it now."""
        is_local = self.devices == 1 and self.purpose is not Purpose.export
        return is_local and self.is_for_cpu and self.fuses

    def inside(self, eqn: Any) -> "Setting":
        """For the jaxprs among its parameters."""
        name, devices = eqn.primitive.name, self.devices
        if name == "shard_map":
            manual = {*eqn.params["mesh"].manual_axes, *_compat.newly_manual_axes(eqn)}
            devices = math.prod(
                n for axis, n in eqn.params["mesh"].shape.items() if axis not in manual
            )
        _, steady = _compat.loop_body(eqn) or (None, [])
        return dataclasses.replace(
            self,
            steady_inputs=len(steady),
            lasting_inputs=(),
            algorithm=self.algorithm_of(eqn),
            devices=devices,
            is_in_loop=self.is_in_loop or name in ("scan", "while", "cond"),
            is_manual=self.is_manual or name == "shard_map",
        )
