"""All that is matched. Each rule takes one equation, and says whether it has dealt with it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._reroute import convolution
from jaxconv._reroute.fusion.expression import Expression
from jaxconv._reroute.fusion.graph import Node, Value
from jaxconv._reroute.fusion.source import Convolution, Source
from jaxconv._reroute.fusion.state import Cell, Image, State
from jaxconv._reroute.fusion.view import Role, View


def _convolve(state: State, node: Node) -> bool:
    params, operands = node.eqn.params, [each.aval for each in node.inputs]
    if takes_epilogue := convolution.takes_epilogue(operands, node.result.aval, params):
        x, w = map(state.read, node.inputs)
        _put_off(state, node, x, w, params)
    return takes_epilogue


def _project(state: State, node: Node) -> bool:
    """A dense layer on an image's channels is a pointwise convolution."""
    (x, w), ((left, right), (batch, _)) = node.inputs, node.eqn.params["dimension_numbers"]
    rank, has_one_type = x.aval.ndim, x.aval.dtype == w.aval.dtype == node.result.aval.dtype
    is_dense = (left, right, batch, w.aval.ndim) == ((rank - 1,), (0,), (), 2)
    image = is_dense and has_one_type and rank in state.layouts and state.image(x, node)
    if not image or image.view.axes(Role.channel) != [rank - 1] or not image.view.axes(Role.pixel):
        return False
    params = convolution.pointwise(rank, node.eqn.params["precision"])
    _put_off(state, node, state.read(x), jnp.expand_dims(state.read(w), range(rank - 2)), params)
    return True


def _put_off(state: State, node: Node, x: Any, w: Any, params: dict[str, Any]) -> None:
    aval, (batch, channel, *_) = node.result.aval, params["dimension_numbers"].out_spec
    view = View.of_image(aval.shape, [batch], channel)
    params = params | {"algorithm": state.algorithm}
    source = Source(
        Convolution(jnp.asarray(x), jnp.asarray(w), params, view, node.scope), aval.dtype
    )
    cell = Cell(Expression(source, aval.dtype), node.scope, owns_source=True)
    state.images[node.result] = Image(cell, view)


def _rearrange(state: State, node: Node) -> bool:
    (value, *dynamic), result = node.inputs, node.result
    if dynamic or (node.name == "reshape" and node.eqn.params["dimensions"]):
        return False
    if value.aval.size < result.aval.size or value in state.factors:
        return node.name == "broadcast_in_dim" and _broadcast(state, node)
    if not (image := state.image(value, node)):
        return False
    if node.name == "transpose":
        view = image.view.transposed(node.eqn.params["permutation"])
    else:
        view = image.view.reshaped(result.aval.shape)
    if view:
        state.images[result] = Image(image.cell, view, image.is_shared or value.uses > 1)
    return bool(view)


def _broadcast(state: State, node: Node) -> bool:
    def aligned(factor: Array) -> Array:
        sizes = dict(zip(node.eqn.params["broadcast_dimensions"], np.shape(factor), strict=False))
        return jnp.reshape(factor, [sizes.get(axis, 1) for axis in range(node.result.aval.ndim)])

    state.factors[node.result] = list(map(aligned, state.factors_of(node.inputs[0])))
    return True


def _convert(state: State, node: Node) -> bool:
    (value,), dtype = node.inputs, node.result.aval.dtype
    if not (image := state.image(value, node)):
        return False
    expression = image.cell.expression
    if dtype == np.float32:
        # Its kernel stays narrow, unless running statistics are about to join the same epilogue.
        goes_on = value.uses == node.result.uses == 1 and node.result.first_user in ("sub", "mul")
        can_wait = goes_on and image.cell.is_free and expression.is_affine
        if not expression.is_source and not can_wait:
            image.cell.evaluate()
    elif dtype != expression.source.dtype or expression.converted(dtype) is None:
        return False
    state.derive(node, value, partial(Expression.converted, dtype=dtype))
    return True


def _sides(state: State, node: Node) -> list[tuple[Value, Value]]:
    """(image, other operand). One whose kernel is yet to run comes first."""
    a, b = node.inputs
    sides = [(a, b), (b, a)][: 1 + (node.name in ("add", "mul"))]
    whole = [(x, y) for x, y in sides if x.aval == node.result.aval and state.image(x, node)]
    return sorted(whole, key=lambda pair: (not state.images[pair[0]].is_pending, pair[0].uses))


def _add(state: State, node: Node) -> bool:
    for value, other in _sides(state, node):
        image = state.images[value]
        terms = state.coefficients(other, image.view)
        if terms and len(terms) == 1 and (image.is_pending or terms[0].size > 1):
            term = -terms[0] if node.name == "sub" else terms[0]
            state.derive(node, value, partial(Expression.plus, term=term))
            return True
        is_residual = node.name == "add" and other.aval == value.aval and other is not value
        if is_residual and image.is_pending and image.cell.expression.is_affine:
            residual = image.view.canonical(state.read(other))
            state.derive(node, value, partial(Expression.plus_array, residual=residual))
            return True
    return False


def _multiply(state: State, node: Node) -> bool:
    a, b = node.inputs
    if node.name == "mul" and a is b:
        return _square(state, node)
    for value, other in _sides(state, node):
        factors = state.coefficients(other, state.images[value].view)
        if factors and (state.images[value].is_pending or any(each.size > 1 for each in factors)):
            factors = [1 / each for each in factors] if node.name == "div" else factors
            state.derive(node, value, *(partial(Expression.times, factor=each) for each in factors))
            return True
    is_outer_product = node.name == "mul" and all(
        each in state.factors or 1 < each.aval.size < node.result.aval.size for each in (a, b)
    )
    if is_outer_product:
        state.factors[node.result] = state.factors_of(a) + state.factors_of(b)
    return is_outer_product


def _square(state: State, node: Node) -> bool:
    if is_square := node.eqn.params.get("y", 2) == 2 and bool(state.image(node.inputs[0], node)):
        state.squares[node.result] = node.inputs[0]
    return is_square


def _sum(state: State, node: Node) -> bool:
    (summed,), axes, is_squared = (
        node.inputs,
        node.eqn.params["axes"],
        node.inputs[0] in state.squares,
    )
    # Through the moments each pixel's gradient rounds with the mean. A loss must keep its zeros.
    if is_squared and node.result.reach < summed.aval.size:
        return False
    if not (image := state.image(state.squares.get(summed, summed), node)):
        return False
    cell, view = image.cell, image.view
    whole = [r for r in (Role.pixel, Role.channel) if set() < set(view.axes(r)) <= set(axes)]
    if not whole:
        return False
    by_row = whole[0] is Role.channel
    if cell.is_free or not cell.expression.can_sum(by_row):
        cell.evaluate(tallies=not by_row)
    sums = view.only(set(Role) - {whole[0]}).restored(cell.expression.sums(by_row, is_squared))
    node.result.array = lax.reduce_sum(sums, axes).astype(node.result.aval.dtype)
    return True


def _activate(state: State, node: Node) -> bool:
    if image := state.image(node.inputs[0], node):
        state.derive(node, node.inputs[0], partial(Expression.activated, name=str(node.activation)))
    return bool(image)


RULES: dict[str, Callable[[State, Node], bool]] = {
    "conv_general_dilated": _convolve,
    "dot_general": _project,
    **dict.fromkeys(("reshape", "transpose", "squeeze", "broadcast_in_dim", "copy"), _rearrange),
    "convert_element_type": _convert,
    **dict.fromkeys(("add", "sub"), _add),
    **dict.fromkeys(("mul", "div"), _multiply),
    **dict.fromkeys(("square", "integer_pow"), _square),
    "reduce_sum": _sum,
    "activation": _activate,
}
