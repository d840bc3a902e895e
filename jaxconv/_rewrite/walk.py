"""Rewrites a jaxpr and those inside it. One with nothing of ours in it keeps its equations."""

import functools
from collections.abc import Sequence
from typing import Any

from jax import lax

from jaxconv import _compat
from jaxconv._compat import ClosedJaxpr, Jaxpr
from jaxconv._core import marks
from jaxconv._core.operation import OPERATION
from jaxconv._core.primitives import PRIMITIVES
from jaxconv._core.problem import is_known
from jaxconv._rewrite import dense, equations, filters, folding, fusion, hoisting, table
from jaxconv._rewrite.equations import Atom, Names
from jaxconv._rewrite.setting import Setting
from jaxconv._rewrite.tails import attachment

_OURS = frozenset({*PRIMITIVES.values(), OPERATION})
_MAX_HELPER_EQUATIONS = 60


def rewritten(jaxpr: Any, setting: Setting, keeps_marks: bool = False) -> Any:
    return _Walk(keeps_marks).parameter(jaxpr, setting)


class _Walk:
    """A jaxpr that is called many times is looked at once."""

    def __init__(self, keeps_marks: bool) -> None:
        self._keeps_marks = keeps_marks
        self._jaxpr = functools.cache(self._rewrite)
        self._has_ours = functools.cache(self._find_ours)

    def parameter(self, value: Any, setting: Setting) -> Any:
        """Takes any parameter of an equation, and returns the same object if nothing changes."""
        if isinstance(value, tuple | list):
            items = [self.parameter(item, setting) for item in value]
            return getattr(value, "_make", type(value))(items) if _any_new(items, value) else value
        return self._jaxpr(value, setting) if isinstance(value, Jaxpr | ClosedJaxpr) else value

    def _rewrite(self, jaxpr: Any, setting: Setting) -> Any:
        eqns, outputs = jaxpr.eqns, _compat.open_form(jaxpr).outvars
        if fuses := setting.fuses and self._has_ours(jaxpr, setting):
            eqns, outputs = self._fused(eqns, outputs, setting)
        count = len(eqns)
        eqns = [new for each in eqns for new in self._hoisted(each, setting)]
        # What has left a loop may follow from constants.
        if setting.is_for_cpu and (fuses or len(eqns) > count):
            eqns = hoisting.with_constants(jaxpr, eqns, outputs, setting)
        is_same = not _any_new(eqns, jaxpr.eqns)
        return jaxpr if is_same else _compat.with_equations(jaxpr, eqns, outputs)

    def _hoisted(self, eqn: Any, setting: Setting) -> list[Any]:
        """The finished equation, after any that leave it if it is a loop."""
        finished, loop = self._finished(eqn, setting), _compat.loop_body(eqn)
        if loop is None or not (setting.fuses and setting.is_for_cpu):
            return [finished]
        may_gain = finished is not eqn or self._has_ours(loop[0], setting.inside(eqn))
        return hoisting.before_loop(finished, setting) if may_gain else [finished]

    def _find_ours(self, jaxpr: Any, setting: Setting) -> bool:
        """Among its own equations, and those of the calls that could be opened."""
        return any(
            _is_rerouted(eqn, setting)
            or (eqn.primitive in _OURS and bool(setting.algorithm or _has_marks(jaxpr)))
            or (
                (body := _compat.plain_body(eqn)) is not None
                and self._has_ours(body, setting.inside(eqn))
            )
            for eqn in jaxpr.eqns
        )

    def _fused(
        self, eqns: Sequence[Any], outputs: Sequence[Atom], setting: Setting
    ) -> tuple[list[Any], list[Atom]]:
        flat: list[Any] = []
        outputs = equations.renamed(outputs, self._flatten(eqns, setting, flat))
        rerouted = functools.partial(_is_rerouted, setting=setting)
        flat = folding.folded(equations.live(flat, outputs), outputs, setting, rerouted)
        ranks = dense.image_ranks(filter(rerouted, flat))
        # Between convolutions, a pooling takes their layout, so that the transposes cancel.
        keeps_planes = not any(
            e.primitive is lax.conv_general_dilated_p for e in filter(rerouted, flat)
        )

        expanded: list[Any] = []
        names: Names = {}
        for eqn in (equations.with_inputs(each, names) for each in flat):
            function = None
            if all(
                is_known(getattr(each.aval, "shape", ())) for each in (*eqn.invars, *eqn.outvars)
            ):
                function = (
                    table.REPLACEMENTS[eqn.primitive].function
                    if rerouted(eqn)
                    else dense.replacement(eqn, ranks if setting.is_for_cpu else set())
                )
            if function is None or not (algorithm := setting.algorithm_of(eqn)):
                expanded.append(eqn)
                continue
            call = functools.partial(
                function, algorithm=algorithm, keeps_planes=keeps_planes, **eqn.params
            )
            new, results = equations.traced(
                lambda *a, call=call: [call(*a)], eqn.invars, eqn.outvars, eqn
            )
            expanded += new
            names |= results
        outputs = equations.renamed(outputs, names)
        expanded = equations.live(expanded, outputs)
        if setting.is_for_cuda:
            return attachment.attached(expanded, outputs, setting, ranks)
        fused, outputs = fusion.fused(expanded, outputs, setting)
        return equations.live(filters.as_they_lie(fused, setting), outputs), outputs

    def _flatten(self, eqns: Sequence[Any], setting: Setting, flat: list[Any]) -> Names:
        """Appends them with their calls opened, and returns the new names of the calls' results."""
        names: Names = {}
        for eqn in (equations.with_inputs(each, names) for each in eqns):
            body = _compat.plain_body(eqn)
            if body is None or not (
                self._has_ours(body, setting.inside(eqn)) or _is_helper(eqn, body)
            ):
                flat.append(eqn)
                continue
            inner, results = equations.opened(_compat.open_form(body), eqn.invars, eqn)
            results = equations.renamed(results, self._flatten(inner, setting, flat))
            names.update(zip(eqn.outvars, results, strict=True))
        return names

    def _finished(self, eqn: Any, setting: Setting) -> Any:
        """With the jaxprs inside it rewritten, and without its mark."""
        if _is_rerouted(eqn, setting):
            params = {"stock": eqn.primitive, "algorithm": setting.algorithm_of(eqn)}
            eqn = eqn.replace(primitive=table.REROUTED, params=eqn.params | params)
        elif any(_compat.jaxprs_in_params(eqn.params)):
            inside = setting.inside(eqn)
            params = {name: self.parameter(value, inside) for name, value in eqn.params.items()}
            if _any_new(list(params.values()), list(eqn.params.values())):
                eqn = eqn.replace(params=params)
        is_done = self._keeps_marks or not marks.algorithm_in(eqn.ctx)
        return eqn if is_done else eqn.replace(ctx=_unmarked(eqn.ctx))


def _is_rerouted(eqn: Any, setting: Setting) -> bool:
    return eqn.primitive in table.REPLACEMENTS and not table.reason_to_stay(eqn, setting)


def _has_marks(jaxpr: Any) -> bool:
    return any(marks.algorithm_in(each.ctx) for each in jaxpr.eqns)


def _is_helper(eqn: Any, body: Any) -> bool:
    """Such as an activation, or `jnp.where`."""
    takes_image = any(getattr(each.aval, "ndim", 0) > 2 for each in eqn.invars)
    return takes_image and len(body.eqns) <= _MAX_HELPER_EQUATIONS


@functools.lru_cache(maxsize=64)
def _unmarked(context: Any) -> Any:
    with context.manager, marks.unmarked():
        return type(context)()


def _any_new(new: Sequence[Any], old: Sequence[Any]) -> bool:
    return len(new) != len(old) or any(a is not b for a, b in zip(new, old, strict=True))
