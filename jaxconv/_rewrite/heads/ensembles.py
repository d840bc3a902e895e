"""Finds the convolutions that `vmap` over models has made.

JAX gives each model a group of the channels, and moves the models to the front for most other work.
The CPU's kernels can keep them in front, as replicas. Then nothing is transposed between layers,
and each model's channels are a whole row, which a program can sum.
"""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from jaxconv._compat import Var
from jaxconv._core.problem import permuted
from jaxconv._rewrite import choice, equations, known, log
from jaxconv._rewrite.equations import Atom
from jaxconv._rewrite.heads import convolution
from jaxconv._rewrite.heads.folding import Folded, Neighbours
from jaxconv._rewrite.setting import Setting


class _Mapped(NamedTuple):
    array: Atom
    axis: int | None  # which holds the models. They share an array that has none.


class _Layer(NamedTuple):
    models: int
    x: _Mapped
    w: _Mapped
    result: Var  # with the models before the channels


class Ensembles:
    def __init__(self, eqns: Sequence[Any], near: Neighbours, setting: Setting) -> None:
        """`eqns` are the heads that are ours."""
        found = {id(eqn): layer for eqn in eqns if (layer := _layer(eqn, near))}
        by_count = collections.defaultdict(list)
        for eqn in eqns:
            if id(eqn) in found and found[id(eqn)].x.axis is not None:
                by_count[found[id(eqn)].models].append(eqn)
        # All layers of one ensemble take one form, or transposes would stand between them.
        counts = {n for n, own in by_count.items() if _replicates(n, own, setting)}
        self._replicated = {key: layer for key, layer in found.items() if layer.models in counts}
        self._grouped = {
            (n, e.invars[0].aval.size) for n in by_count.keys() - counts for e in by_count[n]
        }

    def folded(self, eqn: Any, conv: Folded) -> Folded | None:
        if layer := self._replicated.get(id(eqn)):
            log.note(log.Rule.replicas)
            x = conv.inputs[0] if layer.x.axis is None else layer.x.array
            params = conv.params | {"mapped_axes": (layer.x.axis, layer.w.axis)}
            return Folded([x, layer.w.array], params, layer.result, _replicated)
        return None

    def interleaved(self, eqn: Any, conv: Folded) -> Folded:
        """A filter's gradient takes the layout of its own layer."""
        if (conv.params["feature_group_count"], eqn.invars[0].aval.size) in self._grouped:
            log.note(log.Rule.interleaved)
            return conv._replace(params=conv.params | {"interleaves": True})
        return conv


def _replicated(x: Array, w: Array, *, mapped_axes: Any, **params: Any) -> Array:
    if mapped_axes[0] is not None:
        params["feature_group_count"] //= w.shape[mapped_axes[1]]
    one: Any = functools.partial(convolution.convolve, **params)
    return jax.vmap(one, mapped_axes, params["dimension_numbers"].out_spec[1])(x, w)


def _replicates(models: int, layers: Sequence[Any], setting: Setting) -> bool:
    """A tail on CUDA has only one replica."""
    is_native = setting.algorithm_of(layers[0]) == "native"
    return setting.is_for_cpu and setting.fuses and (is_native or choice.replicates(models, layers))


def _layer(eqn: Any, near: Neighbours) -> _Layer | None:
    if eqn.primitive is not lax.conv_general_dilated_p or not equations.has_known_shapes(eqn):
        return None
    (x, w), (y,), params = eqn.invars, eqn.outvars, eqn.params
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    split = near.sole_user(y)
    if not known.is_a(split, lax.reshape_p) or params["batch_group_count"] > 1:
        return None
    (result,), axis = split.outvars, out_spec[1]
    if _merged(result.aval.shape, axis) != y.aval.shape or 0 in (x.aval.size, y.aval.size):
        return None
    models, groups = result.aval.shape[axis], params["feature_group_count"]
    if models == 1 or convolution.is_wgrad(w.aval.shape, y.aval.shape, params):
        return None
    images = _mapped(x, lhs_spec[1], models, near) if groups % models == 0 else None
    if groups == 1 and x.aval.size * models <= y.aval.size:
        images = _Mapped(x, None)  # Repeating it costs less than transposing the result.
    filters = _mapped(w, rhs_spec[0], models, near)
    return _Layer(models, images, filters, result) if images and filters else None


def _mapped(operand: Atom, axis: int, models: int, near: Neighbours) -> _Mapped | None:
    """The array whose models a reshape has merged into that axis of the operand."""
    merge = near.producer(operand)
    if merge is None or merge.primitive is not lax.reshape_p or known.doubt(merge, "dimensions"):
        return None
    (source,) = merge.invars
    order = list(merge.params["dimensions"] or range(source.aval.ndim))
    shape = permuted(source.aval.shape, order)
    if _merged(shape, axis) != operand.aval.shape or shape[axis] != models:
        return None
    moved = order.pop(axis)
    return _Mapped(source, moved) if order == sorted(order) else None


def _merged(shape: Sequence[int], axis: int) -> tuple[int, ...] | None:
    """With that axis and the next as one."""
    if len(shape) < axis + 2:
        return None
    return *shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :]
