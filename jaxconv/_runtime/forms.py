"""Keeps prepared filters beside the programs that use them.

As constants of a program, XLA would copy each several times, and take seconds to compile. So the
program has only a digest of the form, by which its kernel finds that. A kernel that finds none
reads the plain filter.
"""

import hashlib
from typing import Any

import numpy as np

from jaxconv._runtime import backends


class Form:
    """Kernels find it for as long as this object lives."""

    def __init__(self, content: Any) -> None:
        self.digest = hashlib.sha256(content).digest()
        self._owner = backends.CPU.module.hold_form(self.digest, np.frombuffer(content, np.uint8))

    def __reduce__(self) -> tuple[Any, ...]:
        """For an executable that is serialised."""
        return Form, (backends.CPU.module.held_form(self.digest),)
