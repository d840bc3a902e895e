"""Takes the pads, crops, reversals and transposes around a head into its description."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from jaxconv._compat import Var
from jaxconv._core.problem import Pads, window
from jaxconv._rewrite import equations, known, log
from jaxconv._rewrite.equations import Atom, Body
from jaxconv._rewrite.heads import convolution


class Folded(NamedTuple):
    """It has the parameters of lax's primitive, but only ever runs as a kernel of ours."""

    inputs: Sequence[Atom]
    params: dict[str, Any]
    result: Var
    function: Callable[..., Array] | None = None  # which takes any parameters of our own
    saves_products: bool = False  # so that it is faster than the user's equations in XLA too

    @classmethod
    def of(cls, eqn: Any) -> "Folded":
        return cls(eqn.invars, eqn.params, eqn.outvars[0])

    @property
    def signature(self) -> tuple[list[Any], Any, dict[str, Any]]:
        *operands, result = equations.plain_types([*self.inputs, self.result])
        return operands, result, self.params


class Neighbours:
    def __init__(self, body: Body) -> None:
        self.producers = equations.producers_in(body.eqns)
        self.users = equations.users_in(body.eqns)
        self.primitives = {each.primitive for each in body.eqns}
        self._outputs = set(equations.variables(body.outputs))

    def producer(self, atom: Atom) -> Any:
        return equations.producer(atom, self.producers)

    def seal(self, result: Var) -> None:
        """A call gives that value, so no later one may read what it was made from."""
        self.producers.pop(result)

    def sole_user(self, value: Var) -> Any:
        users = self.users[value]
        return users[0] if len(users) == 1 and value not in self._outputs else None

    def is_read(self, value: Var) -> bool:
        return bool(self.users[value]) or value in self._outputs

    def changes(self, eqn: Any) -> np.ndarray | None:
        """The zeros that it puts before, after and between the elements of each axis.

        Where it cuts elements off, those numbers are negative. It is None for any other equation.
        """
        if not known.is_a(eqn, lax.slice_p, lax.pad_p) or not equations.has_known_shapes(eqn):
            return None
        if eqn.primitive is lax.pad_p and equations.constant(eqn.invars[1], self.producers) != 0:
            return None
        return widths(eqn)


def widths(eqn: Any) -> np.ndarray | None:
    """Of a pad, or of a slice that has no strides."""
    if eqn.primitive is lax.pad_p:
        config = eqn.params["padding_config"]
    elif set(eqn.params["strides"] or ()) <= {1}:
        starts, ends = eqn.params["start_indices"], eqn.params["limit_indices"]
        axes = zip(starts, ends, eqn.invars[0].aval.shape, strict=True)
        config = [(-start, end - size, 0) for start, end, size in axes]
    else:
        return None
    is_known = all(hasattr(number, "__index__") for axis in config for number in axis)
    return np.array(config, np.int64).reshape(-1, 3) if is_known else None


def folded(eqn: Any, near: Neighbours, refusal: Callable[..., str | None]) -> Folded:
    """A step is taken only if our kernels can still run what it gives."""
    found = Folded.of(eqn)
    for rule, step in _STEPS.get(eqn.primitive, ()):
        while (more := step(found, near)) and not refusal(*more.signature):
            found = more
            log.note(rule)
    return found


def _pixel_changes(changes: np.ndarray | None, spec: Sequence[int]) -> np.ndarray | None:
    """Those at the ends of the spatial axes, if there are no others."""
    if changes is None or changes[:, 2].any() or changes[list(spec[:2])].any():
        return None
    return changes[list(spec[2:]), :2]


def _padding_with(conv: Folded, changes: np.ndarray, steps: Sequence[int]) -> Pads:
    pads = np.array(conv.params["padding"]).reshape(-1, 2) + changes * np.array(steps)[:, None]
    return tuple(map(tuple, pads.tolist()))


def _after_pad(conv: Folded, near: Neighbours) -> Folded | None:
    pad = near.producer(conv.inputs[0])
    changes = _pixel_changes(near.changes(pad), conv.params["dimension_numbers"].lhs_spec)
    if changes is None or (changes < 0).any() or not changes.any() or 0 in pad.invars[0].aval.shape:
        return None
    padding = _padding_with(conv, changes, conv.params["lhs_dilation"])
    return Folded([pad.invars[0], conv.inputs[1]], conv.params | {"padding": padding}, conv.result)


def _before_crop(conv: Folded, near: Neighbours) -> Folded | None:
    crop, specs = near.sole_user(conv.result), conv.params["dimension_numbers"]
    changes = _pixel_changes(near.changes(crop), specs.out_spec)
    if changes is None or (changes > 0).any() or 0 in crop.outvars[0].aval.shape:
        return None
    padding = _padding_with(conv, changes, conv.params["window_strides"])
    sizes = (conv.inputs[0].aval.shape[axis] for axis in specs.lhs_spec[2:])
    extents = map(window, sizes, conv.params["lhs_dilation"])
    if any(
        extent + min(*pair, sum(pair)) < 1 for extent, pair in zip(extents, padding, strict=True)
    ):
        return None  # The windows that are left would hold no pixel.
    return Folded(conv.inputs, conv.params | {"padding": padding}, crop.outvars[0])


def _after_reversal(conv: Folded, near: Neighbours) -> Folded | None:
    """JAX reverses the filter for an input's gradient, and our kernels can read it backwards."""
    reversal, taps = near.producer(conv.inputs[1]), conv.params["dimension_numbers"].rhs_spec[2:]
    if not known.is_a(reversal, lax.rev_p) or set(reversal.params["dimensions"]) != set(taps):
        return None
    if not convolution.can_flip(*conv.signature):
        return None
    params = conv.params | {"flip": not conv.params.get("flip")}
    return Folded([conv.inputs[0], *reversal.invars], params, conv.result)


def _after_gaps(pool: Folded, near: Neighbours) -> Folded | None:
    """JAX writes the gradient of a sum over windows as such a sum of dy, with zeros put in."""
    changes = near.changes(pad := near.producer(pool.inputs[0]))
    if changes is None or (changes < 0).any() or not changes.any():
        return None
    if set(pool.params["base_dilation"]) != {1}:
        return None
    padding = tuple(map(tuple, (changes[:, :2] + pool.params["padding"]).tolist()))
    gaps = tuple((changes[:, 2] + 1).tolist())
    params = pool.params | {"padding": padding, "base_dilation": gaps}
    return Folded(pad.invars[:1], params, pool.result)


def _before_transpose(product: Folded, near: Neighbours) -> Folded | None:
    """JAX computes the transpose of a dense layer's gradient, and then transposes that."""
    (left, right), _ = product.params["dimension_numbers"]
    transpose = near.sole_user(product.result)
    if product.result.aval.ndim != 2 or left != right or not known.is_a(transpose, lax.transpose_p):
        return None
    is_swap = tuple(transpose.params["permutation"]) == (1, 0)
    return Folded(product.inputs[::-1], product.params, transpose.outvars[0]) if is_swap else None


# The reversal comes last, since a crop can make a convolution count as a filter's gradient.
_STEPS: dict[Any, list[tuple[log.Rule, Callable[..., Folded | None]]]] = {
    lax.conv_general_dilated_p: [
        (log.Rule.pad, _after_pad),
        (log.Rule.crop, _before_crop),
        (log.Rule.flip, _after_reversal),
    ],
    lax.reduce_window_sum_p: [(log.Rule.gaps, _after_gaps)],
    lax.dot_general_p: [(log.Rule.swapped, _before_transpose)],
}
