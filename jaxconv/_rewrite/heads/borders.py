"""Makes a padding that wraps, reflects or repeats the convolution's own border, in all passes."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxconv._core.problem import Pads, permuted, window
from jaxconv._lowering.padding_modes import NUMPY_MODES
from jaxconv._rewrite import log
from jaxconv._rewrite.heads import convolution, places
from jaxconv._rewrite.heads.folding import Folded, Neighbours
from jaxconv._rewrite.heads.moves import Moves
from jaxconv._rewrite.heads.places import Places

_MOST_AXES = 3  # The kernels read no borders at a higher rank.
_MOST_TRIES = 8


class _Border(NamedTuple):
    mode: str
    low: int
    high: int


def folded(conv: Folded, near: Neighbours, moves: Moves) -> Folded | None:
    (x, w), y, params = conv.inputs, conv.result, conv.params
    if x.aval.ndim - 2 > _MOST_AXES or 0 in (x.aval.size, w.aval.size, y.aval.size):
        return None
    lhs_spec, _, out_spec = params["dimension_numbers"]
    if set(params["lhs_dilation"]) == {1}:
        has_zeros = [max(pair) > 0 for pair in params["padding"]]
        if found := _first(places.sources(x, near, moves), lhs_spec, has_zeros):
            log.note(log.Rule.border)
            own = _parameters(params, found[1], 1) | {"is_gradient": False}
            return _if_it_is_the_same_pass(conv, Folded([found[0], w], params | own, y))
    is_wgrad = convolution.is_wgrad(w.aval.shape, y.aval.shape, params)
    if is_wgrad or set(params["window_strides"]) != {1}:
        return None
    # The layer whose gradient it is has zeros wherever a window of this one is cut short.
    extents = map(
        window, permuted(w.aval.shape, params["dimension_numbers"][1][2:]), params["rhs_dilation"]
    )
    has_zeros = [min(pair) < n - 1 for pair, n in zip(params["padding"], extents, strict=True)]
    if found := _first(reversed(list(places.totals(y, near, moves))), out_spec, has_zeros):
        log.note(log.Rule.border_gradient)
        own = _parameters(params, found[1], -1) | {"is_gradient": True}
        return _if_it_is_the_same_pass(conv, Folded(conv.inputs, params | own, found[0]))
    return None


def _if_it_is_the_same_pass(before: Folded, after: Folded) -> Folded | None:
    """A convolution with few results counts as a filter's gradient."""
    kinds = {
        convolution.is_wgrad(each.inputs[1].aval.shape, each.result.aval.shape, each.params)
        for each in (before, after)
    }
    return after if len(kinds) == 1 else None


def _parameters(params: dict[str, Any], borders: Sequence[_Border], sign: int) -> dict[str, Any]:
    padding: Pads = tuple(
        (low + sign * each.low, high + sign * each.high)
        for (low, high), each in zip(params["padding"], borders, strict=True)
    )
    return {"padding": padding, "padding_mode": tuple(each.mode for each in borders)}


def _first(
    candidates: Iterable[tuple[Any, Places]], spec: Sequence[int], has_zeros: Sequence[bool]
) -> tuple[Any, list[_Border]] | None:
    """An axis can have a border or zeros, but not both."""
    for array, found in candidates:
        borders = list(map(_border, permuted(tuple(found), spec), permuted(array.aval.shape, spec)))
        if borders[:2] != [_Border("zeros", 0, 0)] * 2:
            continue
        pairs = zip(borders[2:], has_zeros, strict=True)
        spatial = [each for each, zeros in pairs if each and not (zeros and each.mode != "zeros")]
        if len(spatial) == len(has_zeros):
            return array, spatial
    return None


def _border(found: np.ndarray, size: int) -> _Border | None:
    """The padding of an axis of that size that has those places."""
    own, spare = np.arange(size), len(found) - size
    starts = np.flatnonzero(found[: max(spare + 1, 0)] == 0)
    # A repeated edge has many zeros, of which the axis starts with the last.
    for low in starts[::-1][:_MOST_TRIES].tolist():
        widths = low, spare - low
        if np.array_equal(found, np.pad(own, widths, constant_values=places.NOWHERE)):
            return _Border("zeros", *widths)
        for mode, name in NUMPY_MODES.items():
            if np.array_equal(found, np.pad(own, widths, name)):
                return _Border(mode, *widths)
    return None
