"""What a framework hands to the benchmark."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# Training is SGD with momentum on a squared error.
LEARNING_RATE, MOMENTUM = 1e-4, 0.9


class Step(NamedTuple):
    enqueue: Callable[[], Any]  # gives the loss, or at inference the outputs, and does not wait
    parameters: int
    wait: Callable[[Any], Any] = lambda value: value  # for all of that step. NumPy can read it then
    program: str | None = None  # XLA's, which names what a profile shows
    momenta: Callable[[], Any] = tuple  # after one step, they are the gradients

    def run(self) -> np.ndarray:
        return np.asarray(self.wait(self.enqueue()))
