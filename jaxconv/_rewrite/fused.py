"""A call of ours, in the place of some of the user's equations, which it keeps."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from jax import Array

from jaxconv._compat import Primitive, Var
from jaxconv._core.operation import OPERATION, Operation
from jaxconv._core.primitives import PRIMITIVES
from jaxconv._core.problem import Pads, Pass
from jaxconv._core.task import Task
from jaxconv._core.view import View
from jaxconv._lowering.decision import Route
from jaxconv._rewrite import equations
from jaxconv._rewrite.equations import Atom, Body


class Original(NamedTuple):
    """The user's own equations for a call's results, from its operands."""

    inputs: Sequence[Atom]
    eqns: Sequence[Any]
    outputs: Sequence[Var]

    @classmethod
    def between(
        cls, inputs: Sequence[Atom], outputs: Sequence[Var], producers: Mapping[Var, Any]
    ) -> "Original":
        given, found = set(equations.variables(inputs)), {}
        waiting = list(outputs)
        while waiting:
            value = waiting.pop()
            if value not in given and id(eqn := producers[value]) not in found:
                found[id(eqn)] = eqn
                waiting += equations.variables(eqn.invars)
        return cls(inputs, equations.live(list(found.values()), outputs), outputs)

    def run(self, *operands: Array) -> list[Array]:
        return equations.evaluated(Body(*self), operands)


@dataclasses.dataclass(frozen=True, eq=False)
class Head:
    """A convolution or a pooling, as a function of the user's arrays that runs one kernel."""

    function: Callable[..., Array]
    extension: Pads = ()  # padding that the user's program adds or cuts apart from the convolution
    # The traced function. Where types or sizes are not plain, only the lowering can trace it.
    body: Body | None = None
    saves_products: bool = False  # so that cuDNN should run it too, and not the user's equations
    needs_a_program: bool = False  # without which the user's equation runs

    @functools.cached_property
    def kernel(self) -> Any:
        """The equation of the body that does the work. An empty convolution has none."""
        return next(filter(is_kernel, self.body.eqns), None) if self.body else None

    @functools.cached_property
    def work(self) -> Task | Operation | None:
        if self.kernel is None or self.kernel.primitive is OPERATION:
            return self.kernel and self.kernel.params["operation"]
        task: Task = self.kernel.params["task"]
        if not self.extension or task.pass_ is Pass.wgrad:
            return task
        # Cutting the result of dgrad pads the convolution whose gradient it is.
        sign = 1 if task.pass_ is Pass.fprop else -1
        extension = tuple((sign * low, sign * high) for low, high in self.extension)
        return dataclasses.replace(
            task, problem=dataclasses.replace(task.problem, extension=extension)
        )

    @functools.cached_property
    def view(self) -> View | None:
        """How the user's result holds the kernel's image, if it is that image and no more."""
        work = self.work
        if self.body is None or work is None or getattr(work, "pass_", None) is Pass.wgrad:
            return None
        (value,) = self.kernel.outvars
        rank = work.problem.rank if isinstance(work, Task) else work.rank
        view: View | None = View.of_image(value.aval.shape, rank)
        for eqn in self.body.eqns:
            if view and any(each is value for each in eqn.invars):
                view = equations.view_after(eqn, view) if equations.only_moves(eqn) else None
                value = eqn.outvars[0]
        return view if value is self.body.outputs[0] else None

    def operands(self, *arrays: Array) -> list[Array]:
        """Those of the kernel, from the user's."""
        assert self.body is not None
        inputs, eqns, _ = self.body
        needed = self.kernel.invars
        return equations.evaluated(Body(inputs, equations.live(eqns, needed), needed), arrays)


def is_kernel(eqn: Any) -> bool:
    return eqn.primitive is OPERATION or eqn.primitive in PRIMITIVES.values()


class Arithmetic(Protocol):
    """A fusion group, as one back end runs it."""

    def run(self, route: Route, *operands: Array) -> list[Array]:
        """The call's results, by one kernel that also runs any head."""


@dataclasses.dataclass(frozen=True, eq=False)
class Fused:
    head: Head | None
    program: Arithmetic | None
    route: Route | None  # A head that gets no program has its route from the last stage.
    original: Original

    def equation(self, like: Any, operands: Sequence[Atom] | None = None) -> Any:
        """It defines the user's own variables, so nothing that reads them has to change."""
        inputs, _, outputs = self.original
        fields = {"invars": list(operands or inputs), "outvars": list(outputs)}
        return like.replace(primitive=FUSED, params={"call": self}, **fields)

    @property
    def description(self) -> str:
        counts = collections.Counter(each.primitive.name for each in self.original.eqns)
        return ", ".join(f"{n} {name}" if n > 1 else name for name, n in counts.items())

    def __str__(self) -> str:
        return f"<{self.description}>"


FUSED = Primitive("jaxconv_fused")
FUSED.multiple_results = True
FUSED.def_abstract_eval(lambda *_, call: [each.aval for each in call.original.outputs])


def call_of(eqn: Any) -> Fused | None:
    return eqn.params["call"] if eqn is not None and eqn.primitive is FUSED else None


def head_in(eqn: Any) -> Head | None:
    call = call_of(eqn)
    return call.head if call else None


def written_for(eqn: Any) -> Sequence[Any]:
    call = call_of(eqn)
    return call.original.eqns if call else [eqn]


def as_written(eqns: Sequence[Any]) -> list[Any]:
    """With the user's own equations in the place of each call."""
    return [each for eqn in eqns for each in written_for(eqn)]


def in_place(eqns: Sequence[Any], calls: Sequence[Any], outputs: Sequence[Atom]) -> list[Any]:
    """Each of the calls stands where the first of its results was computed.

    Raises LookupError if the calls then depend on each other.
    """
    producers = equations.producers_in(calls)
    chosen = (next((producers[v] for v in e.outvars if v in producers), e) for e in eqns)
    return equations.live(list({id(each): each for each in chosen}.values()), outputs)
