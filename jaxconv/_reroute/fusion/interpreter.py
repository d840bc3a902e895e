"""Evaluates a jaxpr, and puts off the arithmetic on images for as long as one kernel can do it.

A value that is needed is always computed, so an intermediate one that is used elsewhere keeps its
meaning. `_RULES`, at the end, lists all that is matched.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv import _compat
from jaxconv._core import operation
from jaxconv._core.epilogue import ACTIVATIONS
from jaxconv._reroute import convolution
from jaxconv._reroute.fusion import activations, graph
from jaxconv._reroute.fusion.expression import Expression
from jaxconv._reroute.fusion.graph import Node, Value
from jaxconv._reroute.fusion.source import Convolution, Source
from jaxconv._reroute.fusion.view import Role, View

Step = Callable[[Expression], Expression | None]


@dataclasses.dataclass
class _Cell:
    """The views of one value share it, so that it is evaluated once."""

    expression: Expression
    owns_source: bool = False  # no value on the way here has another use

    def evaluate(self) -> None:
        self.expression = self.expression.evaluated(self.owns_source)


@dataclasses.dataclass(frozen=True)
class _Image:
    cell: _Cell
    view: View
    is_shared: bool = False  # another value has the same cell


def _is_plain(aval: Any) -> bool:
    """Explicit shardings and those of shard_map would have to follow each reshape."""
    return isinstance(aval, _compat.ShapedArray) and not (
        any(aval.sharding.spec) or aval.sharding.mesh.manual_axes
    )


def _is_image(aval: Any) -> bool:
    return _is_plain(aval) and not aval.weak_type and not operation.refusal(aval)


def can_fuse(jaxpr: Any) -> bool:
    return all(_is_plain(each.aval) for each in getattr(jaxpr, "jaxpr", jaxpr).invars) and any(
        _is_image(eqn.outvars[0].aval) and not graph.is_derivative(eqn)
        for eqn in graph.convolutions_in(jaxpr)
    )


def run(closed: Any, operands: Sequence[Any], rerouted: Callable[[Any], Any]) -> list[Any]:
    """`rerouted` rewrites each equation that is not fused."""
    inputs = [Value(aval, array=a) for aval, a in zip(closed.in_avals, operands, strict=True)]
    nodes: list[Node] = []
    outputs = graph.flatten(closed, inputs, nodes)
    interpreter = _Interpreter(closed, rerouted)
    for node in activations.collapse(nodes, outputs):
        interpreter.visit(node)
    return list(map(interpreter.read, outputs))


class _Interpreter:
    def __init__(self, jaxpr: Any, rerouted: Callable[[Any], Any]) -> None:
        self._rerouted = rerouted
        self._images: dict[Value, _Image] = {}
        self._squares: dict[Value, Value] = {}
        self._factors: dict[
            Value, list[Array]
        ] = {}  # smaller arrays, whose product broadcasts to it
        # By rank, the batch and channel axes of the first convolution. A guess costs only speed.
        self._layouts: dict[int, tuple[int, int]] = {}
        for eqn in graph.convolutions_in(jaxpr):
            rank, numbers = eqn.outvars[0].aval.ndim, eqn.params.get("dimension_numbers")
            self._layouts.setdefault(rank, numbers.out_spec[:2] if numbers else (0, rank - 1))

    def visit(self, node: Node) -> None:
        rule = _RULES.get(node.name)
        fusible = rule and _is_image(node.outputs[0].aval) and not graph.is_derivative(node.eqn)
        with _compat.context_of(node.eqn):
            if rule and fusible and rule(self, node, node.outputs[0]):
                return
        self._bind(node)

    def read(self, value: Value) -> Any:
        if value.array is None and value in self._images:
            image = self._images[value]
            image.cell.evaluate()
            value.array = image.view.restored(image.cell.expression.source.array())
        elif value.array is None:  # it was put off in case only its parts would be needed
            assert value.producer
            self._bind(value.producer)
        return value.array

    def _bind(self, node: Node) -> None:
        operands = list(map(self.read, node.inputs))
        with _compat.context_of(node.eqn):
            if node.activation:
                results = [ACTIVATIONS[node.activation](*operands)]
            else:
                results = _compat.bind(self._rerouted(node.eqn), operands)
        for value, result in zip(node.outputs, results, strict=True):
            value.array = result

    def _image(self, value: Value) -> _Image | None:
        aval = value.aval
        is_new = value not in self._images and value not in self._factors
        if is_new and _is_image(aval) and aval.ndim in self._layouts:
            batch, channel = self._layouts[aval.ndim]
            view = View.of_image(aval.shape, [batch], channel)
            if view.axes(Role.pixel) and view.axes(Role.channel):
                source = Source((view, jnp.asarray(self.read(value))), aval.dtype)
                self._images[value] = _Image(_Cell(Expression(source, aval.dtype)), view)
        return self._images.get(value)

    def _is_pending(self, value: Value) -> bool:
        """Whether a kernel is yet to run for it, which more work could join for free."""
        image = self._images.get(value)
        expression = image and image.cell.expression
        return bool(expression and (not expression.is_source or expression.source.waiting))

    def _derive(self, value: Value, result: Value, *steps: Step) -> bool:
        image = self._images[value]
        cell, is_alone = image.cell, value.uses == 1 and not image.is_shared
        if not is_alone and cell.owns_source and cell.expression.fits_the_epilogue:
            cell.evaluate()
        for step in steps:
            if (expression := step(cell.expression)) is None:
                cell.evaluate()
                expression = step(cell.expression)
            assert expression
            cell = _Cell(expression, cell.owns_source and is_alone)
        self._images[result] = _Image(cell, image.view)
        return True

    def _factors_of(self, value: Value) -> list[Array]:
        return self._factors.get(value) or [self.read(value)]

    def _coefficients(self, value: Value, view: View) -> list[Array] | None:
        """The factors of an operand, if each is constant over the pixels or over the channels."""
        shapes = [np.shape(each) for each in self._factors.get(value, [])] or [value.aval.shape]
        if any(view.varying(shape) >= {Role.pixel, Role.channel} for shape in shapes):
            return None
        return list(map(view.coefficient, self._factors_of(value)))

    def _sides(self, node: Node, result: Value) -> list[tuple[Value, Value]]:
        """(image, other operand). One whose kernel is yet to run comes first."""
        a, b = node.inputs
        sides = [(a, b), (b, a)][: 1 + (node.name in ("add", "mul"))]
        whole = [pair for pair in sides if pair[0].aval == result.aval and self._image(pair[0])]
        return sorted(whole, key=lambda pair: (not self._is_pending(pair[0]), pair[0].uses))

    # Each rule says whether it has dealt with the node.

    def convolve(self, node: Node, result: Value) -> bool:
        params = node.eqn.params
        if not convolution.takes_epilogue([each.aval for each in node.inputs], result.aval, params):
            return False
        x, w = map(self.read, node.inputs)
        return self._wait_with(x, w, params, result)

    def _wait_with(self, x: Any, w: Any, params: dict[str, Any], result: Value) -> bool:
        batch, channel, *_ = params["dimension_numbers"].out_spec
        view, dtype = View.of_image(result.aval.shape, [batch], channel), result.aval.dtype
        source = Source(Convolution(jnp.asarray(x), jnp.asarray(w), params, view), dtype)
        self._images[result] = _Image(_Cell(Expression(source, dtype), owns_source=True), view)
        return True

    def project(self, node: Node, result: Value) -> bool:
        """A dense layer on an image's channels is a pointwise convolution."""
        (x, w), ((left, right), batch) = node.inputs, node.eqn.params["dimension_numbers"]
        is_dense = (*left, *right, w.aval.ndim, *batch[0]) == (x.aval.ndim - 1, 0, 2)
        image = (
            self._image(x)
            if is_dense and x.aval.dtype == w.aval.dtype == result.aval.dtype
            else None
        )
        if not image or x.aval.ndim not in self._layouts:
            return False
        if image.view.axes(Role.channel) != list(left) or image.view.extent(Role.pixel) == 1:
            return False
        params = convolution.pointwise(x.aval.ndim, node.eqn.params["precision"])
        filter_ = jnp.expand_dims(self.read(w), range(x.aval.ndim - 2))
        return self._wait_with(self.read(x), filter_, params, result)

    def rearrange(self, node: Node, result: Value) -> bool:
        value, *dynamic = node.inputs
        if dynamic or (node.name == "reshape" and node.eqn.params["dimensions"]):
            return False
        if value.aval.size < result.aval.size or value in self._factors:
            return node.name == "broadcast_in_dim" and self._broadcast(node, result)
        if not (image := self._image(value)):
            return False
        if node.name == "transpose":
            view = image.view.transposed(node.eqn.params["permutation"])
        else:
            view = image.view.reshaped(result.aval.shape)
        if view:
            self._images[result] = _Image(image.cell, view, image.is_shared or value.uses > 1)
        return bool(view)

    def _broadcast(self, node: Node, result: Value) -> bool:
        (value,), axes = node.inputs, node.eqn.params["broadcast_dimensions"]

        def aligned(factor: Array) -> Array:
            sizes = dict(zip(axes, np.shape(factor), strict=False))
            return jnp.reshape(factor, [sizes.get(axis, 1) for axis in range(result.aval.ndim)])

        self._factors[result] = list(map(aligned, self._factors_of(value)))
        return True

    def convert(self, node: Node, result: Value) -> bool:
        (value,), dtype = node.inputs, result.aval.dtype
        image = self._image(value)
        if not image or dtype not in (np.float32, image.cell.expression.source.dtype):
            return False
        expression = image.cell.expression
        if expression.converted(dtype) is None and dtype != np.float32:
            return False
        if dtype == np.float32 and not expression.is_source:  # so that the kernel stays narrow
            image.cell.evaluate()
        return self._derive(value, result, lambda each: each.converted(dtype))

    def add(self, node: Node, result: Value) -> bool:
        for value, other in self._sides(node, result):
            view, is_pending = self._images[value].view, self._is_pending(value)
            terms = self._coefficients(other, view)
            if terms and len(terms) == 1 and (is_pending or terms[0].size > 1):
                term = -terms[0] if node.name == "sub" else terms[0]
                return self._derive(value, result, partial(Expression.plus, term=term))
            is_residual = node.name == "add" and other.aval == result.aval and other is not value
            if is_residual and is_pending and self._images[value].cell.expression.is_affine:
                array = view.canonical(self.read(other))
                return self._derive(value, result, partial(Expression.plus_array, residual=array))
        return False

    def multiply(self, node: Node, result: Value) -> bool:
        a, b = node.inputs
        if node.name == "mul" and a is b:
            return self.square(node, result)
        for value, other in self._sides(node, result):
            factors = self._coefficients(other, self._images[value].view)
            if factors and (self._is_pending(value) or any(each.size > 1 for each in factors)):
                factors = [1 / each for each in factors] if node.name == "div" else factors
                steps = (partial(Expression.times, factor=each) for each in factors)
                return self._derive(value, result, *steps)
        is_outer_product = node.name == "mul" and all(
            each in self._factors or 1 < each.aval.size < result.aval.size for each in (a, b)
        )
        if is_outer_product:
            self._factors[result] = self._factors_of(a) + self._factors_of(b)
        return is_outer_product

    def square(self, node: Node, result: Value) -> bool:
        if node.eqn.params.get("y", 2) != 2 or not self._image(node.inputs[0]):
            return False
        self._squares[result] = node.inputs[0]
        return True

    def total(self, node: Node, result: Value) -> bool:
        (summed,), axes = node.inputs, set(node.eqn.params["axes"])
        if not (image := self._image(self._squares.get(summed, summed))):
            return False
        cell, view = image.cell, image.view
        pixels, channels = set(view.axes(Role.pixel)), set(view.axes(Role.channel))
        by_row = not (pixels and pixels <= axes)
        if by_row and not (channels and channels <= axes):
            return False
        is_free = cell.owns_source and cell.expression.fits_the_epilogue
        if is_free or not cell.expression.can_sum(by_row):
            cell.evaluate()
        sums = cell.expression.sums(by_row, squared=summed in self._squares)
        kept = view.only({Role.sample, Role.pixel if by_row else Role.channel})
        result.array = lax.reduce_sum(kept.restored(sums), sorted(axes)).astype(result.aval.dtype)
        return True

    def activate(self, node: Node, result: Value) -> bool:
        (value,), name = node.inputs, str(node.activation)
        return bool(self._image(value)) and self._derive(
            value, result, lambda each: each.activated(name)
        )


_RULES: dict[str, Callable[[_Interpreter, Node, Value], bool]] = {
    "conv_general_dilated": _Interpreter.convolve,
    "dot_general": _Interpreter.project,
    **dict.fromkeys(
        ("reshape", "transpose", "squeeze", "broadcast_in_dim", "copy"), _Interpreter.rearrange
    ),
    "convert_element_type": _Interpreter.convert,
    **dict.fromkeys(("add", "sub"), _Interpreter.add),
    **dict.fromkeys(("mul", "div"), _Interpreter.multiply),
    **dict.fromkeys(("square", "integer_pow"), _Interpreter.square),
    "reduce_sum": _Interpreter.total,
    "activation": _Interpreter.activate,
}
