"""Evaluates a jaxpr in float64 with NumPy. It shares no code with jaxconv, and none with XLA."""

import functools

import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.extend.core import Literal


def pad(x, value, config):
    for axis, (low, high, gap) in enumerate(config):
        if low or high or gap:
            size = max(x.shape[axis] * (gap + 1) - gap, 0) + low + high
            places = low + np.arange(x.shape[axis]) * (gap + 1)
            kept = (places >= 0) & (places < size)
            padded = np.full((size, *np.delete(x.shape, axis)), value, x.dtype)
            padded[places[kept]] = np.moveaxis(x, axis, 0)[kept]
            x = np.moveaxis(padded, 0, axis)
    return x


def windows(x, value, extents, strides, padding, gaps=None, dilation=None):
    """A view with the shape [*results, *extents]."""
    ones = (1,) * x.ndim
    x = pad(x, value, [(*pair, gap - 1) for pair, gap in zip(padding, gaps or ones, strict=True)])
    spans = [(n - 1) * step + 1 for n, step in zip(extents, dilation or ones, strict=True)]
    view = np.lib.stride_tricks.sliding_window_view(x, spans)
    return view[tuple(slice(None, None, step) for step in (*strides, *(dilation or ones)))]


def convolution(x, w, *, dimension_numbers, feature_group_count, batch_group_count, **p):
    lhs, rhs, out = dimension_numbers
    x, w = x.transpose(lhs).astype(float), w.transpose(rhs).astype(float)  # Bytes would wrap.
    met = windows(
        x, 0, (1, 1, *w.shape[2:]), (1, 1, *p["window_strides"]), ((0, 0), (0, 0), *p["padding"]),
        (1, 1, *p["lhs_dilation"]), (1, 1, *p["rhs_dilation"]),
    ).squeeze((x.ndim, x.ndim + 1))  # fmt: skip
    groups, rank = feature_group_count * batch_group_count, x.ndim - 2
    parts = zip(
        np.split(met, groups, int(batch_group_count == 1)), np.split(w, groups), strict=True
    )
    summed = [1, *range(2 + rank, 2 + 2 * rank)], list(range(1, 2 + rank))
    y = np.concatenate([np.tensordot(a, b, summed) for a, b in parts], -1)
    return np.moveaxis(y, -1, 1).transpose(np.argsort(out))


def layer_of_ours(x, w, bias, *, task):
    """The programs give it no padding, and no option but its groups."""
    rank = task.problem.rank
    if w.ndim > rank + 2:
        return np.stack([layer_of_ours(*each, task=task) for each in zip(x, w, bias, strict=True)])
    image, kernel = (0, rank + 1, *range(1, rank + 1)), (rank + 1, rank, *range(rank))
    y = convolution(
        x.reshape(-1, *x.shape[-rank - 1 :]), w, dimension_numbers=(image, kernel, image),
        feature_group_count=task.problem.groups, batch_group_count=1, padding=[(0, 0)] * rank,
        **dict.fromkeys(("window_strides", "lhs_dilation", "rhs_dilation"), (1,) * rank),
    )  # fmt: skip
    return y.reshape(*x.shape[: -rank - 1], *y.shape[1:]) + bias


def pooling(reduce, start, x, *, window_dimensions, window_strides, padding, **p):
    geometry = window_dimensions, window_strides, padding, p["base_dilation"], p["window_dilation"]
    return reduce(windows(x, start, *geometry), tuple(range(x.ndim, 2 * x.ndim)))


def max_pool_gradient(dy, x, *, window_dimensions, window_strides, padding, select_prim):
    """The first of several maxima gets it."""
    assert select_prim.name == "ge"
    values, places = (
        windows(each, start, window_dimensions, window_strides, padding).reshape(*dy.shape, -1)
        for each, start in ((x, -np.inf), (np.arange(x.size).reshape(x.shape), x.size))
    )
    chosen = np.take_along_axis(places, values.argmax(-1)[..., None], -1)
    return np.bincount(chosen.ravel(), dy.ravel(), x.size + 1)[:-1].reshape(x.shape)


def product(a, b, *, dimension_numbers, **_):
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    left, right = list(range(a.ndim)), list(range(a.ndim, a.ndim + b.ndim))
    for i, j in zip((*a_summed, *a_batch), (*b_summed, *b_batch), strict=True):
        right[j] = i
    free = [each for each in left + right if (each in left) != (each in right)]
    return np.einsum(
        a.astype(float), left, b.astype(float), right, [*a_batch, *free], optimize=True
    )


def broadcast(x, *, shape, broadcast_dimensions, **_):
    x = x.transpose(np.argsort(broadcast_dimensions))
    new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new), shape)


def cast(x, *, new_dtype, **_):
    if np.issubdtype(new_dtype, np.integer) and x.dtype == float:
        limits = np.iinfo(new_dtype)
        return np.clip(np.nan_to_num(x), limits.min, limits.max).astype(new_dtype)
    return x if jnp.issubdtype(new_dtype, np.floating) else x.astype(new_dtype)


def bitcast(x, *, new_dtype):
    """Newer releases of JAX split a float32 into halves for the derivative of erf."""
    return (x.astype(np.float32) if x.dtype == float else x).view(new_dtype)


def sliced(x, *, start_indices, limit_indices, strides):
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def dynamic_slice(x, *starts, slice_sizes):
    return x[tuple(slice(int(a), int(a) + n) for a, n in zip(starts, slice_sizes, strict=True))]


def gather(x, indices, *, dimension_numbers, **_):
    (axis,) = dimension_numbers.collapsed_slice_dims
    return x.take(indices.ravel(), axis)


def scatter_add(x, indices, updates, *, dimension_numbers, **_):
    (axis,), x = dimension_numbers.inserted_window_dims, x.copy()
    np.add.at(np.moveaxis(x, axis, 0), indices.ravel(), np.moveaxis(updates, axis, 0))
    return x


def minimum(a, b):
    return -maximum(-a, -b) if np.result_type(a, b).kind == "f" else np.minimum(a, b)


def maximum(a, b):
    """Of two zeros, NumPy's takes the second, and lax's the positive one."""
    return np.where((a == 0) & (b == 0), a + b, np.maximum(a, b))


ELEMENTWISE = {
    **{name: getattr(np, name) for name in ["abs", "add", "ceil", "cos", "exp"]},
    **{name: getattr(np, name) for name in ["expm1", "floor", "log", "log1p"]},
    **{name: getattr(np, name) for name in ["sign", "sin", "sqrt", "square", "tanh"]},
    **dict.fromkeys(["copy", "stop_gradient"], np.asarray),
    "add_any": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power,
    "neg": np.negative, "max": maximum, "min": minimum, "round": np.rint,
    "eq": np.equal, "ne": np.not_equal, "gt": np.greater, "ge": np.greater_equal,
    "lt": np.less, "le": np.less_equal, "is_finite": np.isfinite,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "logistic": scipy.special.expit, "erf": scipy.special.erf, "erfc": scipy.special.erfc,
    "one_minus_square": lambda x: 1 - x * x,
    "rsqrt": lambda x: 1 / np.sqrt(x), "select_n": lambda i, *each: np.choose(i.astype(int), each),
}  # fmt: skip
OTHERS = {
    "bitcast_convert_type": bitcast,
    "broadcast_in_dim": broadcast,
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "conv_general_dilated": convolution,
    "convert_element_type": cast,
    "dot_general": product,
    "dynamic_slice": dynamic_slice,
    "empty2": lambda *, dtype, **_: np.zeros((), dtype),
    "gather": gather,
    "scatter-add": scatter_add,
    "iota": lambda *, shape, **_: np.arange(*shape),
    "tile": lambda x, *, reps: np.tile(x, reps),
    "integer_pow": lambda x, *, y: x ** float(y),
    "jaxconv_fprop": layer_of_ours,
    "pad": lambda x, value, *, padding_config: pad(x, value, padding_config),
    "polynomial": lambda x, *factors, **_: sum(each * x**n for n, each in enumerate(factors)),
    "reduce_max": lambda x, *, axes, **_: x.max(tuple(axes)),
    "reduce_min": lambda x, *, axes, **_: x.min(tuple(axes)),
    "reduce_precision": lambda x, **_: x,  # JAX puts one that changes nothing before a residual.
    "reduce_sum": lambda x, *, axes, **_: x.sum(tuple(axes)),
    "reduce_window_max": functools.partial(pooling, np.max, -np.inf),
    "reduce_window_sum": functools.partial(pooling, np.sum, 0),
    "reshape": lambda x, *, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "rev": lambda x, *, dimensions: np.flip(x, tuple(dimensions)),
    "select_and_scatter_add": max_pool_gradient,
    "slice": sliced,
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, *, dimensions: x.squeeze(tuple(dimensions)),
    "stack": lambda *arrays, axis: np.stack(arrays, axis),
    "unstack": lambda x, *, axis: list(np.moveaxis(x, axis, 0)),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
}
ROUNDED = {"add", "add_any", "sub", "mul", "div", "conv_general_dilated", "dot_general"}


def makes_a_mask(eqn, masks_read):
    """XLA may take a product with a mask as a choice, also where the mask has been moved."""
    if eqn.primitive.name == "convert_element_type":
        return eqn.invars[0].aval.dtype == bool
    return bool(masks_read) and eqn.primitive.name in ("transpose", "reshape")


def is_whole(operand, eqn):
    return operand.aval.shape == eqn.outvars[0].aval.shape


class Oracle:
    """With `noise`, arithmetic is off by that share, to show how far rounding moves a result."""

    def __init__(self, noise=0.0):
        self._noise, self._rng = noise, np.random.default_rng(0)

    def __call__(self, jaxpr, *arrays):
        inner = getattr(jaxpr, "jaxpr", jaxpr)
        given = zip(
            (*inner.constvars, *inner.invars), (*getattr(jaxpr, "consts", ()), *arrays), strict=True
        )
        values = {variable: self._typed(array, variable) for variable, array in given}

        def read(atom):
            return self._typed(atom.val, atom) if isinstance(atom, Literal) else values[atom]

        masks = []
        with np.errstate(all="ignore"):
            for eqn in inner.eqns:
                results = self._results(eqn, list(map(read, eqn.invars)))
                factors = [each for each in eqn.invars if any(each is mask for mask in masks)]
                if makes_a_mask(eqn, factors):
                    masks += eqn.outvars
                elif factors and eqn.primitive.name == "mul" and is_whole(factors[0], eqn):
                    results = [np.where(read(factors[0]), results[0], 0)]
                for variable, result in zip(eqn.outvars, results, strict=True):
                    assert np.shape(result) == variable.aval.shape, eqn
                    values[variable] = self._typed(result, variable)
        return list(map(read, inner.outvars))

    @staticmethod
    def _typed(array, atom):
        """A rounding to 16 bits is one that the user wrote, so it stays."""
        dtype = atom.aval.dtype
        if not jnp.issubdtype(dtype, np.floating):
            return np.asarray(array).astype(dtype)
        return np.asarray(np.asarray(array).astype(dtype) if dtype.itemsize == 2 else array, float)

    def _results(self, eqn, operands):
        name, params = eqn.primitive.name, eqn.params
        if name == "scan":
            return self._scan(operands, **params)
        if name == "cond":
            return self(params["branches"][int(operands[0])], *operands[1:])
        if inner := params.get("jaxpr") or params.get("call_jaxpr"):
            return self(inner, *operands)
        result = (
            ELEMENTWISE[name](*operands)
            if name in ELEMENTWISE
            else OTHERS[name](*operands, **params)
        )
        if self._noise and name in ROUNDED and np.asarray(result).dtype == float:
            result = result * (1 + self._noise * self._rng.standard_normal(np.shape(result)))
        if self._noise and name == "reduce_sum" and eqn.outvars[0].aval.dtype.itemsize == 2:
            # XLA may round each partial sum, so the error grows with the number of terms.
            spread = (operands[0].size / np.size(result) / 2) ** 0.5 * self._noise
            result = result * (1 + spread * self._rng.standard_normal(np.shape(result)))
        return result if eqn.primitive.multiple_results else [result]

    def _scan(self, operands, *, jaxpr, length, reverse, **p):
        parts = p["ft_in"].unpack() if "ft_in" in p else None
        constants, carried = map(len, parts[:2]) if parts else (p["num_consts"], p["num_carry"])
        carry, turns = operands[constants:][:carried], {}
        for turn in range(length)[:: -1 if reverse else 1]:
            slices = (each[turn] for each in operands[constants + carried :])
            results = self(jaxpr, *operands[:constants], *carry, *slices)
            carry, turns[turn] = results[:carried], results[carried:]
        return [*carry, *map(np.stack, zip(*(turns[each] for each in range(length)), strict=True))]
