"""Arithmetic on an array that has been put off, in the form that one kernel can run.

    activation((source - centre - row_centre) * scale * row_scale + shift + residual)

Coefficients are canonical, with an axis of 1 wherever they are constant. None stands for no term.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxconv._core import derived_rules
from jaxconv._core.affine import PIECEWISE_LINEAR, Affine, stacked, summed_axes
from jaxconv._core.epilogue import ACTIVATIONS
from jaxconv._core.primitives import filter_takes_scale
from jaxconv._reroute.fusion.source import Convolution, Source


def _times(a: Any, b: Any) -> Any:
    return b if a is None else a * b


def _plus(a: Any, b: Any) -> Any:
    return b if a is None else a + b


def _is_by_row(coefficient: Array) -> bool:
    return any(size > 1 for size in coefficient.shape[1:-1])


@dataclasses.dataclass(frozen=True)
class Expression:
    source: Source
    dtype: np.dtype  # the source's, or float32
    centre: Any = None
    scale: Any = None
    shift: Any = None
    row_centre: Any = None
    row_scale: Any = None
    residual: Any = None
    activation: str | None = None

    @property
    def is_scaled(self) -> bool:
        return self.scale is not None or self.row_scale is not None

    @property
    def has_rows(self) -> bool:
        return self.row_centre is not None or self.row_scale is not None

    @property
    def has_columns(self) -> bool:
        return any(each is not None for each in (self.centre, self.scale, self.shift))

    @property
    def is_affine(self) -> bool:
        return self.residual is None and self.activation is None

    @property
    def is_source(self) -> bool:
        return self.is_affine and not self.has_rows and not self.has_columns

    # Each of the next five gives None if the result does not have this form.

    def plus(self, term: Array) -> "Expression | None":
        if self.activation:
            return None
        if not _is_by_row(term):
            return dataclasses.replace(self, shift=_plus(self.shift, term))
        row_centre = _plus(self.row_centre, -term)
        return None if self.is_scaled else dataclasses.replace(self, row_centre=row_centre)

    def times(self, factor: Array) -> "Expression | None":
        if not self.is_affine:
            return None
        if not self.is_scaled and self.shift is not None:  # subtracting first loses no digits
            self = dataclasses.replace(self, centre=-self.shift, shift=None)
        if not _is_by_row(factor):
            shift = None if self.shift is None else self.shift * factor
            return dataclasses.replace(self, scale=_times(self.scale, factor), shift=shift)
        row_scale = _times(self.row_scale, factor)
        return dataclasses.replace(self, row_scale=row_scale) if self.shift is None else None

    def plus_array(self, residual: Array) -> "Expression | None":
        return dataclasses.replace(self, residual=residual) if self.is_affine else None

    def activated(self, name: str) -> "Expression | None":
        return None if self.activation else dataclasses.replace(self, activation=name)

    def converted(self, dtype: np.dtype) -> "Expression | None":
        """To the source's type or float32. Like XLA, this may skip a rounding on the way."""
        fits = self.residual is None or self.residual.dtype == dtype
        return dataclasses.replace(self, dtype=dtype) if fits else None

    def can_sum(self, by_row: bool) -> bool:
        return self.is_affine and not (self.has_columns if by_row else self.has_rows)

    def sums(self, by_row: bool, squared: bool) -> Array:
        """Over the channels or else the pixels, from the source's moments."""
        count, sums, squares = self.source.moments(by_row)
        columns = self.centre, self.scale, self.shift
        centre, scale, shift = (self.row_centre, self.row_scale, None) if by_row else columns
        if centre is not None:
            sums = sums - count * centre
        if scale is not None:
            sums, squares = sums * scale, squares * jnp.square(scale)
        if shift is not None:
            sums = sums + count * shift
        return squares + sums * (sums / count) if squared else sums

    @property
    def fits_the_epilogue(self) -> bool:
        """Of a convolution that nothing else uses."""
        columns = self.centre, self.scale, self.shift
        return (
            self.source.waiting is not None
            and self.dtype == self.source.dtype
            and not self.has_rows
            and all(each is None or len(each) == 1 for each in columns)
        )

    def evaluated(self, owns_source: bool, tallies: bool = False) -> "Expression":
        """It `tallies` if the moments of the channels are about to be needed."""
        convolution = self.source.waiting
        if self.is_source and self.dtype == self.source.dtype:
            return self
        if convolution and owns_source and self.fits_the_epilogue:
            source = Source(lambda: self._in_the_epilogue(convolution), self.dtype)
            source.array(tallies)
        else:
            y = self.applied_to(self.source.array().astype(self.dtype))
            source = Source(lambda: y, self.dtype)
        return Expression(source, self.dtype)

    def _in_the_epilogue(self, convolution: Convolution) -> Array:
        if self.scale is None:
            return convolution.run(None, self.shift, self.residual, self.activation)
        arrays = convolution.x, convolution.w, self.centre, self.scale, self.shift, self.residual
        # A rule that JAX keeps for later must hold no tracer.
        without_arrays: Any = {"x": None, "w": None}
        form = dataclasses.replace(convolution, **without_arrays)
        return _scaled(form, self.dtype, self.activation)(*arrays)

    @property
    def bias(self) -> Any:
        """What is added once the source is scaled."""
        return self.shift if self.centre is None else _plus(self.shift, -self.centre * self.scale)

    def applied_to(self, x: Array) -> Array:
        # XLA fuses these with their neighbours for free, and there are no coefficients to sum for.
        if not (self.has_rows or self.has_columns) and self.activation in (None, *PIECEWISE_LINEAR):
            z = _plus(self.residual, x)
            return ACTIVATIONS[self.activation](z) if self.activation else z

        rank = x.ndim - 2

        def given(by_row: bool, *pairs: tuple[Any, int]) -> Array:
            axes = summed_axes(by_row, rank)
            return stacked(
                x, by_row, rank, *(d if c is None else c.squeeze(axes) for c, d in pairs)
            )

        operands = [x, given(False, (self.centre, 0), (self.scale, 1), (self.shift, 0))]
        if self.has_rows:
            operands.append(given(True, (self.row_centre, 0), (self.row_scale, 1)))
        if self.residual is not None:
            operands.append(self.residual)
        operation = Affine(
            self.activation, self.is_scaled, self.has_rows, self.residual is not None, rank
        )
        return operation(*operands)[0]


def _scaled(form: Convolution, dtype: np.dtype, activation: str | None) -> Callable[..., Array]:
    """A convolution with a scale, as a function of x, w, centre, scale, shift and residual.

    It is one kernel unless it is differentiated: the scale's gradient needs what that one drops.
    """

    def run(is_whole: bool, x: Array, w: Array, *arrays: Any) -> Array:
        centre, scale, shift, residual = arrays
        convolution = dataclasses.replace(form, x=x, w=w)
        expression = Expression(
            Source(convolution, dtype), dtype, centre, scale, shift,
            residual=residual, activation=activation,
        )  # fmt: skip
        if is_whole:
            return convolution.run(scale, expression.bias, residual, activation)
        if filter_takes_scale(w, form.view.shape):
            return convolution.with_scaled_filter(scale).run(
                None, expression.bias, residual, activation
            )
        return expression.applied_to(expression.source.array())

    def differentiate(primals: Any, tangents: Any) -> Any:
        given = [None if isinstance(each, SymbolicZero) else each for each in tangents]
        return derived_rules.jvp(lambda *arrays: run(False, *arrays), primals, given)

    function = jax.custom_jvp(lambda *arrays: run(True, *arrays))
    function.defjvp(differentiate, symbolic_zeros=True)
    return function
