"""`explain`: what would run for a convolution, from the planners that the handlers use."""

import dataclasses
from typing import Any

import jax

from jaxconv._api.arguments import flag
from jaxconv._api.arrays import as_array
from jaxconv._api.conv import conv, conv_transpose
from jaxconv._compat import Tracer
from jaxconv._core.notation import notation
from jaxconv._core.primitives import PRIMITIVES
from jaxconv._core.problem import Pass
from jaxconv._core.task import Task
from jaxconv._lowering import coverage
from jaxconv._lowering.decision import Basis, Purpose, Route
from jaxconv._lowering.fft import gain
from jaxconv._lowering.routing import route
from jaxconv._runtime import backends, devices


@dataclasses.dataclass(frozen=True)
class Choice:
    """How one pass runs.

    Attributes:
        algorithm: The name of what runs it.
        reason: Why that was chosen.
        able: The values of `algorithm` that could run it.
        plan: How the kernel cuts up the work.
        scratch_bytes: The memory that it needs beyond its arrays.
        variant: The kernel within the algorithm, if there are several.
    """

    algorithm: str
    reason: str
    able: tuple[str, ...]
    plan: str = ""
    scratch_bytes: int = 0
    variant: str = ""

    def __str__(self) -> str:
        plan = f" ({self.plan})" if self.plan else ""
        return f"{self.algorithm}, because {self.reason}{plan}"


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """The choice for each pass. A transposed convolution runs dgrad forwards.

    Attributes:
        device: The device that this is for.
        fprop: The forward pass.
        dgrad: The gradient in x.
        wgrad: The gradient in w.
        problem: The convolution in one line, as `python -m jaxconv check` and `bench` take it.
    """

    device: str
    fprop: Choice
    dgrad: Choice
    wgrad: Choice
    problem: str = ""

    def __repr__(self) -> str:
        lines = [f"  {pass_.name}: {getattr(self, pass_.name)}" for pass_ in Pass]
        return "\n".join([f"On {self.device}, for {self.problem!r}:", *lines])


def explain(
    x: Any, w: Any, bias: Any = None, *, transposed: bool = False, **options: Any
) -> Explanation:
    """Says which algorithm runs each pass of `conv(x, w, bias, **options)`, and why.

    Nothing is computed, so the arrays may be `jax.ShapeDtypeStruct`s. The answer is for x's
    device, or else for the default one. `transposed=True` explains `conv_transpose`.

    Examples:
        >>> explain(jnp.ones((8, 32, 32, 64)), jnp.ones((3, 3, 1, 64)), groups=64).wgrad.able[0]
        'direct'
    """
    function = conv_transpose if flag("transposed", transposed) else conv
    given = {"bias": bias, "residual": options.pop("residual", None)}
    arrays = {
        name: value if isinstance(value, jax.ShapeDtypeStruct) else as_array(name, value)
        for name, value in ({"x": x, "w": w} | given).items()
        if value is not None or name not in given
    }
    options["forward_mode"] = True
    traced = jax.make_jaxpr(lambda arrays: function(**arrays, **options))(arrays)
    task = next(e.params["task"] for e in traced.jaxpr.eqns if e.primitive in PRIMITIVES.values())

    x = arrays["x"]
    device = devices.device_of(x)
    sharding = None if isinstance(x, Tracer) else getattr(x, "sharding", None)
    count = sharding.num_devices if sharding else 1
    tasks = (task if each is task.pass_ else task.plain(each) for each in Pass)
    fprop, dgrad, wgrad = (choice(each, device, count) for each in tasks)
    backend = backends.for_device(device)
    name = backend.describe(device) if backend else device.device_kind
    return Explanation(name, fprop, dgrad, wgrad, notation(task))


def choice(task: Task, device: Any, device_count: int) -> Choice:
    decided = route(task, devices.platform(device), Purpose.inspect, device_count, device)
    return described(task, decided, device)


def described(task: Task, decided: Route, device: Any) -> Choice:
    if (backend := decided.backend) is None:
        return Choice(
            decided.algorithm, decided.reason, (*dict.fromkeys([decided.algorithm, "xla"]),)
        )

    eligible = coverage.eligible(task, backend, device)
    names = (*(each.full_name for each in eligible), "xla")
    if decided.algorithm == "xla":
        return Choice("xla", decided.reason, names)

    chosen = coverage.planned(task, backend, device, decided.algorithm)
    others = [each for each in eligible if each.automatic and each.algorithm != chosen.algorithm]
    second = min(others, key=lambda each: each.cycles, default=None)
    reasons = [decided.reason]
    if decided.basis is Basis.planned:
        estimate = "no other kernel can run this"
        if second:
            ratio = second.cycles / max(chosen.cycles, 1)
            estimate = f"the next best is estimated to take {ratio:.1f}x as long"
        reasons.insert(0, estimate)
    if second and chosen.algorithm == "winograd" and decided.basis is not Basis.asked:
        exact = "operands of integers" if task.pass_ is Pass.wgrad else "a masked or integer filter"
        reasons.append(f"{second.algorithm} takes over for {exact}")
    if decided.basis is not Basis.asked:
        reasons.append(gain.remark(task, backend, device))
    reason = "; ".join(filter(None, reasons))
    return Choice(
        chosen.algorithm, reason, names, chosen.plan, chosen.scratch_bytes, chosen.variant
    )
