"""What a framework hands to the benchmark."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# Training is SGD with momentum on a squared error.
LEARNING_RATE, MOMENTUM = 1e-4, 0.9


class Step(NamedTuple):
    run: Callable[[], np.ndarray]  # gives the loss, or at inference the outputs
    parameters: int
    program: str | None = None  # XLA's, which names what a profile shows
