"""Finds the padding of a convolution that cannot be folded into it, but makes it causal.

The kernels keep later pixels from rounding earlier results only where the padding is off centre.
So they must also hear of a pad or a crop that lies behind a reshape, a cast or a bias.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxconv._compat import Var
from jaxconv._core.problem import Pads, Shape, permuted, window
from jaxconv._rewrite import equations, known, log
from jaxconv._rewrite.equations import Atom
from jaxconv._rewrite.heads import folding
from jaxconv._rewrite.heads.folding import Folded, Neighbours

_MAX_STEPS = 32  # equations that are looked at, in each direction

Widths = tuple[int, int]


def extension(conv: Folded, near: Neighbours) -> Pads:
    """What that padding adds to each spatial axis. It is empty if all of it is centred."""
    if near.primitives.isdisjoint((lax.pad_p, lax.concatenate_p, lax.slice_p)):
        return ()
    params, (x, w) = conv.params, conv.inputs
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    found = []
    for i, (low, high) in enumerate(params["padding"]):
        reach = window(w.aval.shape[rhs_spec[2 + i]], params["rhs_dilation"][i]) - 1
        added = np.multiply(_padded(x, lhs_spec[2 + i], near), params["lhs_dilation"][i])
        if low + high + added.sum() > reach:  # Only such a layer has results to spare.
            cut = _cropped(conv.result, out_spec[2 + i], near)
            added += np.multiply(cut, params["window_strides"][i])
        found.append(tuple(added.tolist()) if added[0] != added[1] else (0, 0))
    if not any(map(any, found)):
        return ()
    log.note(log.Rule.off_centre)
    return tuple(found)


def _padded(image: Atom, axis: int, near: Neighbours) -> Widths:
    """What pads and concatenations have added to that axis, with any values."""
    low = high = 0
    for _ in range(_MAX_STEPS):
        eqn = near.producer(image)
        if eqn is None or not eqn.invars or not equations.has_known_shapes(eqn):
            break
        source = max(eqn.invars, key=lambda each: getattr(each.aval, "size", 0))
        if known.is_a(eqn, lax.pad_p) and (widths := folding.widths(eqn)) is not None:
            low, high = low + max(widths[axis, 0], 0), high + max(widths[axis, 1], 0)
        elif known.is_a(eqn, lax.concatenate_p):
            sizes = [
                each.aval.shape[axis] * (eqn.params["dimension"] == axis) for each in eqn.invars
            ]
            place = sizes.index(max(sizes))
            low, high = low + sum(sizes[:place]), high + sum(sizes[place + 1 :])
        elif (before := _same_axis(eqn, image, source, axis)) is not None:
            axis = before
        else:
            break
        image = source
    return int(low), int(high)


def _cropped(image: Var, axis: int, near: Neighbours) -> Widths:
    """What the first crop that keeps most of that axis cuts off, as negative numbers."""
    waiting = [(image, axis)]
    for _ in range(_MAX_STEPS):
        if not waiting:
            break
        image, axis = waiting.pop(0)
        for eqn in near.users[image]:
            if (changes := near.changes(eqn)) is not None and changes[axis].any():
                low, high = np.minimum(changes[axis, :2], 0).tolist()
                if low + high < 0 < image.aval.shape[axis] + 2 * (low + high):
                    return low, high
            elif changes is not None:
                waiting.append((eqn.outvars[0], axis))
            elif (
                eqn.outvars and (after := _same_axis(eqn, image, eqn.outvars[0], axis)) is not None
            ):
                waiting.append((eqn.outvars[0], after))
    return 0, 0


def _same_axis(eqn: Any, own: Atom, other: Atom, axis: int) -> int | None:
    """Where the array on the equation's other side has that axis, if it keeps it whole."""
    if not equations.is_pure(eqn) or not equations.has_known_shapes(eqn):
        return None
    if eqn.primitive is lax.transpose_p:
        order: Sequence[int] = eqn.params["permutation"]
        return order[axis] if own is eqn.outvars[0] else order.index(axis)
    old, new = own.aval.shape, getattr(other.aval, "shape", ())
    if eqn.primitive is lax.reshape_p and (order := eqn.params["dimensions"]):
        # Under vmap, JAX transposes and reshapes an operand in one step.
        if own is eqn.invars[0]:
            return _after_reshape(permuted(old, order), new, order.index(axis))
        place = _after_reshape(old, permuted(new, order), axis)
        return None if place is None else order[place]
    if not equations.only_moves(eqn):
        is_mixing = eqn.primitive in (lax.conv_general_dilated_p, lax.rev_p)
        return axis if len(old) == len(new) and old[axis] == new[axis] and not is_mixing else None
    return _after_reshape(old, new, axis)


def _after_reshape(old: Shape, new: Shape, axis: int) -> int | None:
    place = math.prod(old[:axis]), old[axis]
    return next((i for i, n in enumerate(new) if (math.prod(new[:i]), n) == place), None)
