"""A program in `jax.numpy`, with every rounding that it has."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv._core.program import POOLED, REDUCTIONS, ROW_SUM, Program
from jaxconv._core.view import Role

# It sums an image over those axes and keeps them, where other devices have some of the channels.
RowSum = Callable[[Array, Sequence[int]], Array]

_SAME_IN_LAX = {"add", "sub", "mul", "div", "max", "min", "abs", "sqrt", "exp", "expm1", "log"}
_SAME_IN_LAX |= {"log1p", "tanh", "logistic", "erf", "erfc", "sin", "cos"}

_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(lax, name) for name in _SAME_IN_LAX},
    "multiply_add": lambda a, b, c: a * b + c,
    "scale_shift": lambda a, b, c, d: (a - b) * c + d,
    "if_greater": lambda a, b, c, d: jnp.where(a > b, c, d),
    "if_at_least": lambda a, b, c, d: jnp.where(a >= b, c, d),
    "if_equal": lambda a, b, c, d: jnp.where(a == b, c, d),
    "round": jnp.round,
    "to_bfloat16": functools.partial(lax.reduce_precision, exponent_bits=8, mantissa_bits=7),
    "to_float16": lambda a: lax.optimization_barrier(a.astype(np.float16)).astype(np.float32),
}


def results(
    program: Program,
    operands: Sequence[Array],
    head: Array | None = None,
    sum_rows: RowSum | None = None,
) -> list[Array]:
    """`head` has the sums of any pass. They are also the first result, unless that is stored."""
    values, domain = _values(program, operands, head, sum_rows), program.domain
    found = {} if head is None else {len(operands): head}
    for each in program.code:
        terms = [jnp.broadcast_to(values[place], domain.shape) for place in each.operands]
        if each.op == "store":
            shape, _ = program.results[each.immediate - len(operands)]
            found[each.immediate] = terms[0][tuple(map(slice, shape))]
        elif each.op in REDUCTIONS:
            axes = domain.axes(REDUCTIONS[each.op])
            reduce = jnp.max if each.op == "max_pixels" else jnp.sum
            found[each.immediate] = reduce(functools.reduce(jnp.multiply, terms), axes)
    specs = enumerate(program.results, len(operands))
    return [jnp.reshape(found[i], shape).astype(dtype) for i, (shape, dtype) in specs]


def pooled(program: Program, operands: Sequence[Array], x: Array) -> Array:
    """The image whose maxima a pooling's gradient goes to: x, unless the program computes it."""
    for each in program.code:
        if each.op == POOLED:
            value = _values(program, operands, x)[each.operands[0]]
            return jnp.broadcast_to(value, program.domain.shape).reshape(x.shape).astype(x.dtype)
    return x


def _values(
    program: Program, operands: Sequence[Array], head: Array | None, sum_rows: RowSum | None = None
) -> dict[int, Array]:
    values: dict[int, Array] = {}
    arrays, shape = [*operands, head], program.domain.shape
    for place, (op, immediate, sources) in enumerate(program.code):
        if op == "constant":
            values[place] = jnp.asarray(np.uint32(immediate).view(np.float32))
        elif op == "load":
            array = jnp.asarray(arrays[immediate], np.float32)
            values[place] = array.reshape(shape) if array.size == np.prod(shape) else array
        elif op == ROW_SUM:
            terms = jnp.broadcast_to(values[sources[0]], shape)
            axes = program.domain.axes(Role.channel)
            values[place] = sum_rows(terms, axes) if sum_rows else terms.sum(axes, keepdims=True)
        elif op in _FUNCTIONS:
            values[place] = _FUNCTIONS[op](*jnp.broadcast_arrays(*(values[i] for i in sources)))
    return values
