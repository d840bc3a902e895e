"""What is known of each value of a graph while it is evaluated."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv import _compat
from jaxconv._core import operation
from jaxconv._core.epilogue import ACTIVATIONS
from jaxconv._reroute.fusion import graph
from jaxconv._reroute.fusion.expression import Expression
from jaxconv._reroute.fusion.graph import Node, Value
from jaxconv._reroute.fusion.source import Source
from jaxconv._reroute.fusion.view import Role, View

Step = Callable[[Expression], Expression | None]


@dataclasses.dataclass
class Cell:
    """The views of one value share it, so that it is evaluated once."""

    expression: Expression
    scope: _compat.Scope  # of its last equation
    owns_source: bool = False  # no value on the way here has another use

    @property
    def is_free(self) -> bool:
        """Whether a convolution's epilogue would evaluate it."""
        return self.owns_source and self.expression.fits_the_epilogue

    def evaluate(self, tallies: bool = False) -> None:
        with self.scope():
            self.expression = self.expression.evaluated(self.owns_source, tallies)


@dataclasses.dataclass(frozen=True)
class Image:
    cell: Cell
    view: View
    is_shared: bool = False  # another value has the same cell

    @property
    def is_pending(self) -> bool:
        """Whether a kernel is yet to run for it, which more work could join for free."""
        expression = self.cell.expression
        return not expression.is_source or expression.source.waiting is not None


def is_plain(aval: Any) -> bool:
    """Explicit shardings and those of shard_map would have to follow each reshape."""
    return isinstance(aval, _compat.ShapedArray) and not (
        any(aval.sharding.spec) or aval.sharding.mesh.manual_axes
    )


def has_kernels(aval: Any) -> bool:
    return is_plain(aval) and not aval.weak_type and not operation.refusal(aval)


class State:
    def __init__(self, jaxpr: Any, algorithm: str, rerouted: Callable[[Any], Any]) -> None:
        self.algorithm = algorithm
        self._rerouted = rerouted  # rewrites an equation that is not fused

        # The values that have been put off.
        self.images: dict[Value, Image] = {}
        self.squares: dict[Value, Value] = {}
        self.factors: dict[Value, list[Array]] = {}  # small arrays, whose product broadcasts to it

        # By rank, the batch and channel axes of the first convolution. A guess costs only speed.
        self.layouts: dict[int, tuple[int, int]] = {}
        for eqn in graph.convolutions_in(jaxpr):
            rank, numbers = eqn.outvars[0].aval.ndim, eqn.params.get("dimension_numbers")
            self.layouts.setdefault(rank, numbers.out_spec[:2] if numbers else (0, rank - 1))

    def read(self, value: Value) -> Any:
        if value.array is None and value in self.images:
            image = self.images[value]
            image.cell.evaluate()
            value.array = image.view.restored(image.cell.expression.source.array())
        elif value.array is None:
            assert value.producer
            self.run_as_written(value.producer)
        return value.array

    def run_as_written(self, node: Node) -> None:
        operands = list(map(self.read, node.inputs))
        with node.scope():
            if node.activation:
                results = [ACTIVATIONS[node.activation](*operands)]
            else:
                results = _compat.bind(self._rerouted(node.eqn), operands)
        for value, result in zip(node.outputs, results, strict=True):
            value.array = result

    def image(self, value: Value, user: Node) -> Image | None:
        """Any array of a convolution's rank may start an expression."""
        aval = value.aval
        is_new = value not in self.images and value not in self.factors
        if is_new and has_kernels(aval) and aval.ndim in self.layouts:
            batch, channel = self.layouts[aval.ndim]
            view = View.of_image(aval.shape, [batch], channel)
            if view.axes(Role.pixel) and view.axes(Role.channel):
                source = Source(partial(view.canonical, jnp.asarray(self.read(value))), aval.dtype)
                self.images[value] = Image(Cell(Expression(source, aval.dtype), user.scope), view)
        return self.images.get(value)

    def derive(self, node: Node, value: Value, *steps: Step) -> None:
        """The node's result is an image after some steps. One that does not fit starts anew."""
        image = self.images[value]
        cell, is_alone = image.cell, value.uses == 1 and not image.is_shared
        if cell.is_free and not is_alone:
            cell.evaluate()
        for step in steps:
            if (expression := step(cell.expression)) is None:
                cell.evaluate()
                expression = step(cell.expression)
            assert expression
            cell = Cell(expression, node.scope, cell.owns_source and is_alone)
        self.images[node.result] = Image(cell, image.view)

    def factors_of(self, value: Value) -> list[Array]:
        return self.factors.get(value) or [self.read(value)]

    def coefficients(self, value: Value, view: View) -> list[Array] | None:
        """The factors of an operand, if each is constant over the pixels or over the channels."""
        shapes = [np.shape(each) for each in self.factors.get(value, [])] or [value.aval.shape]
        if any(view.varying(shape) >= {Role.pixel, Role.channel} for shape in shapes):
            return None
        return list(map(view.coefficient, self.factors_of(value)))
