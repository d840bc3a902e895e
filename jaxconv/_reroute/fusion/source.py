"""The array that an expression starts from."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._compat import Scope
from jaxconv._core.affine import Moments
from jaxconv._reroute.convolution import convolve
from jaxconv._reroute.fusion.tally import with_moments
from jaxconv._reroute.fusion.view import View


@dataclasses.dataclass(frozen=True)
class Convolution:
    """One of lax's that has not run yet, so that it can still take an epilogue."""

    x: Array
    w: Array
    params: dict[str, Any]
    view: View
    scope: Scope

    @property
    def _filter_axis(self) -> int:
        """Of the result's channels."""
        return int(self.params["dimension_numbers"].rhs_spec[0])

    def with_scaled_filter(self, scale: Array) -> "Convolution":
        shape = [-1 if axis == self._filter_axis else 1 for axis in range(self.w.ndim)]
        return dataclasses.replace(self, w=self.w * scale.reshape(shape))

    def run(
        self, scale: Any = None, bias: Any = None, residual: Any = None, activation: Any = None
    ) -> Array:
        """Its arrays are canonical, and so is its result."""
        scale, bias = (
            None
            if each is None
            else jnp.broadcast_to(each.ravel(), self.w.shape[self._filter_axis])
            for each in (scale, bias)
        )
        if residual is not None:
            residual = self.view.restored(residual)
        epilogue = {"scale": scale, "bias": bias, "residual": residual, "activation": activation}
        with self.scope():
            y = convolve(self.x, self.w, **epilogue, **self.params)
        return self.view.canonical(y)


class Source:
    """Canonical. It is made when it is first needed, and so are its moments."""

    def __init__(self, origin: Convolution | Callable[[], Array], dtype: np.dtype) -> None:
        self._origin = origin
        self._array: Array | None = None
        self._moments: dict[bool, Array | None] = {}
        self.dtype = dtype

    @property
    def waiting(self) -> Convolution | None:
        origin = self._origin
        return origin if isinstance(origin, Convolution) and self._array is None else None

    def array(self, tallies: bool = False) -> Array:
        """If it `tallies`, a convolution that runs now gives the channels' moments too."""
        if self._array is None:
            make = self._origin.run if isinstance(self._origin, Convolution) else self._origin
            self._array, self._moments[False] = with_moments(make) if tallies else (make(), None)
        return self._array

    def moments(self, by_row: bool) -> tuple[int, Array, Array]:
        """The count, the sums and the centred squares, with axes of 1 for what was summed."""
        array = self.array(tallies=not by_row and self.waiting is not None)
        operation, moments = Moments(by_row, array.ndim - 2), self._moments.get(by_row)
        if moments is None:
            moments = self._moments[by_row] = operation(array)[0]
        sums, squares = operation.spread(moments)
        return operation.count(array.shape), sums, squares
