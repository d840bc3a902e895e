"""What the public functions share: from a user's arguments to one call of a primitive, and back."""

from collections.abc import Callable, Mapping

from jax import Array
from jax.typing import DTypeLike

from jaxconv._api.arrays import Layout, Types, check_addressable, check_shape
from jaxconv._core import primitives, sharding
from jaxconv._core.epilogue import ADDENDS, Epilogue
from jaxconv._core.problem import Pass, Problem, Shape, inverse, permuted
from jaxconv._core.task import Task
from jaxconv._lowering import coverage, rules


def run(
    pass_: Pass,
    problem: Problem,
    layout: Layout,
    a: Array,
    b: Array,
    addends: Mapping[str, Array | None],
    *,
    out_dtype: DTypeLike | None,
    activation: str | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    bind: Callable[..., Array] = primitives.bind,
) -> Array:
    """The arrays are in the user's layout, and the shapes of `a` and `b` have been checked."""
    types = Types.of(a, b, out_dtype)
    image_order = layout.image_order("x", a.shape)
    orders = {"x": image_order, "y": image_order, "w": layout.filter_order}
    a, b = (each.transpose(orders[name]) for each, name in zip((a, b), pass_.operands, strict=True))
    task = Task.of(pass_, problem, types.operand, a.shape, b.shape)
    for shape in task.shapes.values():
        check_addressable(shape)
    # Only lowering knows the platform, but what none of them can run is refused now.
    coverage.check_algorithm(rules.own_platforms(), task, task.algorithm)

    order = orders[pass_.result]
    shape = permuted(task.result.shape, inverse(order))
    given = {name: array for name in ADDENDS if (array := addends.get(name)) is not None}
    for name, array in given.items():
        _check_addend(name, array, shape, task.result.shape[-1])
    beta = types.scale("beta", beta)
    if not beta:
        given.pop("c", None)
    elif "c" not in given:
        raise ValueError(f"beta={beta} needs c, an array of shape {shape}; got None")

    # The kernel reads these in the type that it writes, and they must not be rounded on the way.
    stored = types.stored
    for name, array in given.items():
        types.check_addend(name, array)
        if not ADDENDS[name].per_channel:
            given[name] = array.transpose(order)
            stored = stored if array.dtype == stored else types.accumulator

    alpha, activation = types.scale("alpha", alpha), types.activation(activation)
    named = tuple(ADDENDS[name] for name in given)
    task = task.with_epilogue(Epilogue(stored, alpha, beta, named, activation))
    arrays = [
        array.astype(operand.dtype)
        for array, operand in zip((a, b, *given.values()), task.operands, strict=True)
    ]
    arrays = sharding.conform(arrays, task.layouts)
    return bind(task, *arrays).astype(types.result).transpose(inverse(order))


def _check_addend(name: str, array: Array, result: Shape, channels: int) -> None:
    if ADDENDS[name].per_channel:
        check_shape(name, array, (channels,), "one value per output channel")
    else:
        check_shape(name, array, result, "like the result")
