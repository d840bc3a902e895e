"""`explain`: what would run for a convolution, from the planners that the handlers use."""

import dataclasses
import functools
from typing import Any

import jax

from jaxconv import _coverage, _devices, _native
from jaxconv._arguments import flag
from jaxconv._conv import conv, conv_transpose
from jaxconv._operands import as_array
from jaxconv._primitives import PRIMITIVES
from jaxconv._problem import Pass
from jaxconv._routing import Basis, Purpose, route
from jaxconv._task import Task


@dataclasses.dataclass(frozen=True)
class Choice:
    """How one pass runs."""

    algorithm: str
    reason: str
    able: tuple[str, ...]  # the values of `algorithm` that could run it
    plan: str = ""
    scratch_bytes: int = 0
    variant: str = ""

    def __str__(self) -> str:
        plan = f" ({self.plan})" if self.plan else ""
        return f"{self.algorithm}, because {self.reason}{plan}"


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """The choice for each pass. A transposed convolution runs dgrad forwards."""

    device: str
    fprop: Choice
    dgrad: Choice
    wgrad: Choice

    def __repr__(self) -> str:
        lines = [f"  {pass_.name}: {getattr(self, pass_.name)}" for pass_ in Pass]
        return "\n".join([f"On {self.device}:", *lines])


def explain(
    x: Any, w: Any, bias: Any = None, *, transposed: bool = False, **options: Any
) -> Explanation:
    """Says which algorithm runs each pass of `conv(x, w, bias, **options)`, and why.

    Nothing is computed, so the arrays may be `jax.ShapeDtypeStruct`s. The answer is for x's
    device, or else for the default one. `transposed=True` explains `conv_transpose`.

    Example:
        >>> explain(jnp.ones((8, 32, 32, 64)), jnp.ones((3, 3, 1, 64)), groups=64).wgrad.able[0]
        'direct'
    """
    function = conv_transpose if flag("transposed", transposed) else conv
    arrays = [
        value if isinstance(value, jax.ShapeDtypeStruct) else as_array(name, value)
        for name, value in {"x": x, "w": w, "bias": bias}.items()
        if name != "bias" or value is not None
    ]
    options["forward_mode"] = True
    traced = jax.make_jaxpr(functools.partial(function, **options))(*arrays)
    forward = Pass.dgrad if transposed else Pass.fprop
    call = next(each for each in traced.jaxpr.eqns if each.primitive is PRIMITIVES[forward])
    a: Any = call.invars[0].aval
    b: Any = call.invars[1].aval
    task = Task.of(
        forward, call.params["problem"], a.dtype, a.shape, b.shape, call.params["epilogue"]
    )

    device = _devices.device_of(arrays[0])
    sharding = None if isinstance(arrays[0], jax.core.Tracer) else arrays[0].sharding
    devices = sharding.num_devices if sharding else 1
    choices = [
        _choice(task if each is forward else task.plain(each), device, devices) for each in Pass
    ]
    backend = _native.for_platform(_devices.platform(device))
    return Explanation(_devices.describe(backend, device), *choices)


def _choice(task: Task, device: Any, devices: int) -> Choice:
    platform = _devices.platform(device)
    decided = route(task, platform, Purpose.inspect, devices, device)
    backend = _native.for_platform(platform)
    if backend is None or decided.basis is Basis.uncovered:
        return Choice("xla", decided.reason, ("xla",))

    able = _coverage.able(task, backend, device)
    names = (*(each.full_name for each in able), "xla")
    if decided.algorithm == "xla":
        return Choice("xla", decided.reason, names)

    chosen = _coverage.planned(task, backend, device, decided.algorithm)
    reasons = [decided.reason]
    if decided.basis is Basis.planned:
        others = [e.cycles for e in able if e.automatic and e.algorithm != chosen.algorithm]
        estimate = "no other kernel can run this"
        if others:
            ratio = min(others) / max(chosen.cycles, 1)
            estimate = f"the next best is estimated to take {ratio:.1f}x as long"
        reasons.insert(0, estimate)
    reason = "; ".join(filter(None, reasons))
    return Choice(
        chosen.algorithm, reason, names, chosen.plan, chosen.scratch_bytes, chosen.variant
    )
