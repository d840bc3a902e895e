"""Whether a program's passes may keep their channels first.

Between two layers that both need the channels last, XLA cancels the transposes. A planar layer
between those two would bring them back. So after the first such layer, all others follow it.
"""

import dataclasses

from jaxconv._core.task import Task
from jaxconv._lowering.kernel import Kernel
from jaxconv._runtime import backends


@dataclasses.dataclass
class ProgramLayout:
    """It is told of a program's work in order."""

    has_channels_last: bool = False

    def settle(self, task: Task, platform: str) -> Task:
        backend = backends.for_platform(platform)
        if backend is None or backend.is_cuda:  # no kernel keeps them first, and trials must know
            return task
        self.has_channels_last |= task.problem.channels_first and not task.may_be_planar
        insists = task.algorithm.endswith("/rows")  # which may be unable to run it otherwise
        return task.not_planar() if self.has_channels_last and not insists else task

    def note(self, kernel: Kernel) -> None:
        """Of one whose layout is settled."""
        if kernel.program:
            self.note_operation()
        elif isinstance(kernel.head, Task) and kernel.route.is_ours_on_cpu:
            self.settle(kernel.head, "cpu")

    def note_operation(self) -> None:
        """Programs and pooling have the channels last."""
        self.has_channels_last = True
