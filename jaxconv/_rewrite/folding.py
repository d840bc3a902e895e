"""Identities that hold for every value, and that save a copy or a stored array."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxconv._core.problem import Pads, is_known
from jaxconv._rewrite import convolution, equations
from jaxconv._rewrite.equations import Atom
from jaxconv._rewrite.setting import Setting

Producers = Mapping[Any, Any]


def folded(
    eqns: Sequence[Any], outputs: Sequence[Atom], setting: Setting, is_ours: Callable[[Any], bool]
) -> list[Any]:
    """A pad before a convolution and a crop after it become its padding."""
    inputs = (each for eqn in eqns for each in eqn.invars)
    uses = collections.Counter(equations.variables((*inputs, *outputs)))
    producers: dict[Any, Any] = {}
    rectified: dict[Any, Any] = {}  # the maxima, by their first operands

    def is_convolution(eqn: Any) -> bool:
        return eqn is not None and eqn.primitive is lax.conv_general_dilated_p and is_ours(eqn)

    def follows_a_convolution(atom: Atom) -> bool:
        """With nothing but additions between them, and no other use for the convolution."""
        source = equations.producer(atom, producers)
        while source is not None and source.primitive is lax.add_p:
            if sum(uses[each] for each in equations.variables(source.invars[:1])) != 1:
                return False
            source = equations.producer(source.invars[0], producers)
        return is_convolution(source)

    result = []
    for eqn in eqns:
        if is_convolution(eqn):
            eqn = _after_reversal(_after_pad(eqn, producers), producers)
        elif eqn.primitive is lax.reduce_window_sum_p and is_ours(eqn):
            eqn = next(filter(is_ours, _after_gaps(eqn, producers)), eqn)
        elif eqn.primitive is lax.eq_p and setting.algorithm_of(eqn):
            eqn = _without_extremum(eqn, producers)
        elif eqn.primitive is lax.max_p and follows_a_convolution(eqn.invars[0]):
            rectified[eqn.invars[0]] = eqn
        elif eqn.primitive is lax.gt_p and setting.algorithm_of(eqn):
            eqn = _after_maximum(eqn, equations.producer(eqn.invars[0], rectified), producers)
        elif eqn.primitive in (lax.slice_p, lax.pad_p):
            source = equations.producer(eqn.invars[0], producers)
            if is_convolution(source) and uses[eqn.invars[0]] == 1:
                eqn = _before_crop(source, eqn, producers) or eqn
        result.append(eqn)
        producers.update(dict.fromkeys(eqn.outvars, eqn))
    return equations.live(result, outputs)


def _changes(eqn: Any, spec: Sequence[int], producers: Producers) -> Pads | None:
    """The zeros that it adds along the spatial axes, or the pixels that it cuts, if that is all."""
    if eqn.primitive is lax.slice_p and set(eqn.params["strides"] or ()) <= {1}:
        ends = zip(eqn.params["limit_indices"], eqn.invars[0].aval.shape, strict=True)
        config = [
            (-start, end - size, 0)
            for start, (end, size) in zip(eqn.params["start_indices"], ends, strict=True)
        ]
    elif eqn.primitive is lax.pad_p and equations.constant(eqn.invars[1], producers) == 0:
        config = eqn.params["padding_config"]
    else:
        return None
    numbers = [each for axis in config for each in axis]
    if not is_known(eqn.invars[0].aval.shape) or not all(hasattr(n, "__index__") for n in numbers):
        return None
    is_plain = not any(gap for _, _, gap in config) and not any(config[spec[0]] + config[spec[1]])
    return tuple((int(config[i][0]), int(config[i][1])) for i in spec[2:]) if is_plain else None


def _with_more_padding(conv: Any, changes: Pads, steps: Sequence[int]) -> dict[str, Any]:
    axes = zip(conv.params["padding"], changes, steps, strict=True)
    pads = tuple((a + step * low, b + step * high) for (a, b), (low, high), step in axes)
    return dict(conv.params, padding=pads)


def _after_pad(conv: Any, producers: Producers) -> Any:
    pad, steps = equations.producer(conv.invars[0], producers), conv.params["lhs_dilation"]
    changes = pad and _changes(pad, conv.params["dimension_numbers"].lhs_spec, producers)
    if not changes or min(map(min, changes)) < 0 or 0 in pad.invars[0].aval.shape:
        return conv
    params = _with_more_padding(conv, changes, steps)
    return conv.replace(invars=[pad.invars[0], conv.invars[1]], params=params)


def _after_gaps(pool: Any, producers: Producers) -> Iterator[Any]:
    """JAX writes the gradient of a sum over windows as such a sum of dy, with zeros put in."""
    pad = equations.producer(pool.invars[0], producers)
    if pad is None or pad.primitive is not lax.pad_p or set(pool.params["base_dilation"]) != {1}:
        return
    if equations.constant(pad.invars[1], producers) == 0 and is_known(pad.invars[0].aval.shape):
        config = np.array(pad.params["padding_config"])
        pads = tuple(map(tuple, (config[:, :2] + pool.params["padding"]).tolist()))
        params = dict(pool.params, padding=pads, base_dilation=tuple((config[:, 2] + 1).tolist()))
        if config.min() >= 0:
            yield pool.replace(invars=pad.invars[:1], params=params)


def _after_reversal(conv: Any, producers: Producers) -> Any:
    """JAX reverses the filter for an input's gradient, and our kernels can read it backwards."""
    reversal, taps = (
        equations.producer(conv.invars[1], producers),
        conv.params["dimension_numbers"].rhs_spec[2:],
    )
    if (
        reversal is None
        or reversal.primitive is not lax.rev_p
        or set(reversal.params["dimensions"]) != set(taps)
    ):
        return conv
    operands = [each.aval for each in conv.invars]
    if not convolution.can_flip(operands, conv.outvars[0].aval, conv.params):
        return conv
    return conv.replace(
        invars=[conv.invars[0], *reversal.invars], params=dict(conv.params, flip=True)
    )


def _before_crop(conv: Any, crop: Any, producers: Producers) -> Any:
    changes = _changes(crop, conv.params["dimension_numbers"].out_spec, producers)
    if not changes or max(map(max, changes)) > 0 or 0 in crop.outvars[0].aval.shape:
        return None
    params = _with_more_padding(conv, changes, conv.params["window_strides"])
    operands = [each.aval for each in conv.invars]
    if params.get("flip") and not convolution.can_flip(operands, crop.outvars[0].aval, params):
        return None
    return conv.replace(outvars=crop.outvars, params=params)


def _after_maximum(eqn: Any, maximum: Any, producers: Producers) -> Any:
    """a > c is max(a, c) > c. The maximum is stored anyway, so ReLU's derivative needs no mask."""
    if maximum is None or maximum.outvars[0].aval != eqn.invars[0].aval:
        return eqn
    limit, floor = (equations.constant(each.invars[1], producers) for each in (eqn, maximum))
    is_same = limit is not None and limit == floor
    return eqn.replace(invars=[*maximum.outvars, eqn.invars[1]]) if is_same else eqn


def _without_extremum(eqn: Any, producers: Producers) -> Any:
    """The derivative of `maximum` asks whether a == max(a, b), which is a >= b."""
    a, result = eqn.invars
    extremum = equations.producer(result, producers)
    if extremum is None or extremum.primitive not in (lax.max_p, lax.min_p):
        return eqn
    if result.aval.dtype.kind == "c" or result.aval.shape != eqn.outvars[0].aval.shape:
        return eqn
    value = equations.constant(a, producers)
    for own, other in (extremum.invars, extremum.invars[::-1]):
        is_equal = value is not None and value == equations.constant(own, producers)
        if own is a or is_equal:
            primitive = lax.ge_p if extremum.primitive is lax.max_p else lax.le_p
            return eqn.replace(primitive=primitive, invars=[own, other])
    return eqn
