"""Computes a part of a program while it is compiled, and puts the results in that part's place."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxconv import _compat
from jaxconv._compat import Primitive, ShapedArray, Var, mlir
from jaxconv._rewrite import equations
from jaxconv._rewrite.equations import Body
from jaxconv._runtime import backends
from jaxconv._runtime.forms import Form

Values = Mapping[Var, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Held:
    array: Any  # of NumPy or of JAX
    form: Form | None = None  # whose digest it is


def _lower(ctx: Any, *, held: Held) -> list[Any]:
    if held.form:
        ctx.module_context.add_keepalive(held.form)
    return [mlir.ir_constant(held.array)]


CONSTANT = Primitive("jaxconv_constant")
CONSTANT.def_abstract_eval(lambda *, held: ShapedArray(held.array.shape, held.array.dtype))
mlir.register_lowering(CONSTANT, _lower, cacheable=False)


def of(jaxpr: Any) -> Values:
    """The arrays that it closes over, as far as this process can read them."""
    given = zip(_compat.open_form(jaxpr).constvars, getattr(jaxpr, "consts", ()), strict=False)
    return {value: array for value, array in given if _compat.is_readable(array)}


def may_compute(part: Body) -> bool:
    """Its types must not name a mesh, since it runs on one device by itself."""
    return all(each.aval.sharding.mesh.empty for eqn in part.eqns for each in eqn.outvars)


def computed(part: Body, given: Values) -> list[np.ndarray]:
    """Its outputs, from those values and from the constants among its equations."""
    held = {e.outvars[0]: e.params["held"].array for e in part.eqns if e.primitive is CONSTANT}
    eqns = [equations.unmarked(each) for each in part.eqns if each.primitive is not CONSTANT]
    values = {**given, **held}
    read = equations.variables([*(v for each in eqns for v in each.invars), *part.outputs])
    sources = [each for each in dict.fromkeys(read) if each in values]
    jaxpr = _compat.jaxpr_of(sources, eqns, part.outputs)
    return _compat.evaluate_now(jaxpr, [values[v] for v in sources], backends.CPU.first_device())


def equation(value: Var, held: Held, like: Any) -> Any:
    return like.replace(primitive=CONSTANT, invars=[], outvars=[value], params={"held": held})


def in_place(body: Body, results: Mapping[Var, Held]) -> Body:
    producers, names, eqns = equations.producers_in(body.eqns), {}, []
    for old, held in results.items():
        names[old] = Var(old.aval.update(shape=held.array.shape))
        eqns.append(equation(names[old], held, producers[old]))
    eqns += (equations.with_inputs(each, names) for each in body.eqns)
    outputs = equations.renamed(body.outputs, names)
    return Body(body.inputs, equations.live(eqns, outputs), outputs)
