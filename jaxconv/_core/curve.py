"""The activations that a CUDA kernel's tail has. cpp/core/tail.h defines them."""

import dataclasses
import math
from typing import Any

import jax.scipy.special
import numpy as np
import scipy.special


@dataclasses.dataclass(frozen=True)
class Curve:
    kind: str = "none"
    a: float = 0.0
    b: float = 0.0  # a ramp with no ceiling has infinity
    c: float = 0.0
    masks: bool = False

    def value(self, z: Any) -> Any:
        """Of a NumPy array or a JAX array."""
        xp = z.__array_namespace__()
        if self.kind == "ramp":
            return xp.where(z <= 0, self.a and self.a * z, xp.minimum(z, self.b))
        if self.kind == "elu":
            return xp.where(z > 0, z, self.a * xp.expm1(z))
        return z * self._gate(z)[0]

    def pulled_back(self, v: Any, z: Any) -> Any:
        xp = z.__array_namespace__()
        if self.kind == "ramp":
            above = xp.where(z >= self.b, 0.0, 1.0) if self.b < math.inf else 1.0
            slope = xp.where(z > 0, above, xp.where(z == 0, self.c, self.a))
            return xp.where(slope == 0, 0, slope * v) if self.masks else slope * v
        if self.kind == "elu":
            return xp.where(z > 0, v, self.a * v * xp.exp(z))
        return v * sum(self._gate(z))

    def _gate(self, z: Any) -> tuple[Any, Any]:
        """With z times its derivative."""
        xp = z.__array_namespace__()
        special = scipy.special if xp is np else jax.scipy.special
        if self.kind == "hard_gate":
            return xp.clip(z + 3, 0, 6) / 6, xp.where(abs(z) < 3, z / 6, 0)
        if self.kind == "normal_gate":
            return special.erfc(-z / 2**0.5) / 2, z * xp.exp(-z * z / 2) / math.sqrt(2 * math.pi)
        square = self.b and self.b * z * z
        gate = special.expit(z * (self.a + square))
        return gate, z * (gate * (1 - gate) * (self.a + 3 * square))
