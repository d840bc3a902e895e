"""What the public functions share: from a user's arguments to one call of a primitive, and back."""

from collections.abc import Callable
from typing import Any

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxconv import _coverage, _native, _primitives, _sharding
from jaxconv._operands import Layout, Types, as_array, check_addressable, inverse, permuted
from jaxconv._problem import Epilogue, Pass, Problem, Shape, describe
from jaxconv._task import Task


def check_geometry(
    name: str,
    shape: Shape,
    w_shape: Shape,
    layout: Layout,
    *,
    transposed: bool = False,
    **geometry: Any,
) -> Problem:
    """`shape` is x's, or y's if `transposed`. Both shapes are in the user's layout."""
    sizes = layout.spatial(permuted(shape, layout.image_order(name, shape)))
    kernel = permuted(w_shape, layout.filter_order)[:-2]
    problem = describe(sizes, kernel, transposed=transposed, **geometry)
    layout.check_channels(name, shape, w_shape, problem.groups, outputs=transposed)
    return problem


def run(
    pass_: Pass,
    problem: Problem,
    layout: Layout,
    a: Array,
    b: Array,
    *,
    out_dtype: DTypeLike | None,
    bias: ArrayLike | None = None,
    activation: str | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    c: ArrayLike | None = None,
    bind: Callable[..., Array] = _primitives.bind,
) -> Array:
    """`a` and `b` are in the user's layout, and their shapes have been checked."""
    types = Types.of(a, b, out_dtype)
    image_order = layout.image_order("x", a.shape)
    orders = {"x": image_order, "y": image_order, "w": layout.filter_order}
    names = list(pass_.operands)
    operands = [
        array.astype(types.operand).transpose(orders[name])
        for array, name in zip((a, b), names, strict=True)
    ]
    task = Task.of(pass_, problem, types.operand, operands[0].shape, operands[1].shape)
    shapes = task.shapes
    for shape in shapes.values():
        check_addressable(shape)
    # Only lowering knows the platform, but what none of them can run is refused now.
    platforms = ["cpu", "cuda"] if _native.CUDA else ["cpu"]
    _coverage.check_algorithm(platforms, task)

    order = orders[pass_.result]
    result_shape = permuted(shapes[pass_.result], inverse(order))
    if bias is not None:
        bias = _shaped("bias", bias, shapes[pass_.result][-1:], "one value per output channel")
        operands.append(types.addend("bias", bias, types.accumulator))
        names.append("bias")

    stored = types.stored
    beta = types.scale("beta", beta)
    if c is not None:
        c = _shaped("c", c, result_shape, "like the result")
    if beta and c is None:
        raise ValueError(f"beta={beta} needs c, an array of shape {result_shape}; got None")
    if beta and c is not None:
        # The kernel reads c in the type that it writes, and c must not be rounded on the way.
        stored = stored if c.dtype == stored else types.accumulator
        operands.append(types.addend("c", c, stored).transpose(order))
        names.append(pass_.result)

    epilogue = Epilogue(
        stored, types.scale("alpha", alpha), beta, bias is not None, types.activation(activation)
    )
    batched = [name in ("x", "y") for name in names]
    operands = _sharding.conform(operands, batched, a.ndim - problem.rank - 1)
    return bind(pass_, problem, epilogue, *operands).astype(types.result).transpose(inverse(order))


def _shaped(name: str, value: ArrayLike, shape: Shape, meaning: str) -> Array:
    array = as_array(name, value)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, {meaning}; got {array.shape}")
    return array
