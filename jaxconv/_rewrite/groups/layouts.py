"""Chooses between our layout and XLA's for a whole GPU program.

XLA holds the images of some convolutions with their channels first: those in 3-D, and before Hopper
those in float32. Wherever such a layer meets a kernel of ours, an image is transposed. So each
layer's own winner need not be the best for the program.
"""

import dataclasses
from typing import Any

import jax

from jaxconv._core.task import Task
from jaxconv._lowering.decision import Basis, Route
from jaxconv._lowering.routing import route
from jaxconv._rewrite.equations import Body
from jaxconv._rewrite.fused import Head, call_of, head_in
from jaxconv._rewrite.setting import Setting

_TO_XLA = "XLA holds this program's images in another layout, and transposes would cost the gain"
_TO_US = "XLA is faster only in another layout than that of the kernels around it"


class Layouts:
    """Of a program whose fusion groups have had their trials."""

    def __init__(self, grouped: Body, setting: Setting) -> None:
        self._routes: dict[Head, Route] = {}
        if jax.distributed.is_initialized():  # Its processes agree on routes, and not on times.
            return
        for call in filter(None, map(call_of, grouped.eqns)):
            if (head := call.head) and isinstance(head.work, Task) and not head.needs_a_program:
                platform, purpose = setting.platforms[0], setting.purpose
                decided = call.route or route(head.work, platform, purpose, setting.devices)
                if decided.winner and decided.winner.lead is not None:
                    self._routes[head] = decided

    @property
    def is_ours_faster(self) -> bool:
        """With each layer on its faster side, where XLA pays for its transposes."""
        gains = [max(_lead(each), -_transposes(each)) for each in self._routes.values()]
        return not gains or sum(gains) > 0

    def in_ours(self, grouped: Body) -> Body:
        """We also take the layers that XLA wins by less than its transposes."""

        def taken(decided: Route) -> Route | None:
            native = decided.winner and decided.winner.native
            if native and _lead(decided) > -_transposes(decided):
                return Route(decided.backend, native, Basis.measured, _TO_US)
            return None

        return self._rerouted(grouped, taken)

    def in_xlas(self, body: Body) -> Body:
        """It takes the program from before its groups."""
        return self._rerouted(body, lambda old: Route(old.backend, "xla", Basis.planned, _TO_XLA))

    def _rerouted(self, body: Body, change: Any) -> Body:
        def changed(eqn: Any) -> Any:
            head = head_in(eqn)
            if head is None or head not in self._routes or not (new := change(self._routes[head])):
                return eqn
            return eqn.replace(params={"call": dataclasses.replace(eqn.params["call"], route=new)})

        return body.with_equations(list(map(changed, body.eqns)))


def _lead(decided: Route) -> float:
    return (decided.winner and decided.winner.lead) or 0


def _transposes(decided: Route) -> float:
    return (decided.winner and decided.winner.transposes) or 0
