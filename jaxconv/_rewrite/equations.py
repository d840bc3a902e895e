"""Lists of equations: opening calls into them, tracing new ones, and putting them in order."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax import Array

from jaxconv import _compat
from jaxconv._compat import Literal, Primitive, ShapedArray, Var, mlir
from jaxconv._core import marks

Atom = Any  # a variable or a literal
Names = dict[Var, Atom]

# Changes nothing but a type. Our equations know no shardings, but JAX checks the types of those
# around them when it traces a loop's body again.
RETYPE = Primitive("jaxconv_retype")
RETYPE.def_abstract_eval(lambda _, *, aval: aval)
mlir.register_lowering(RETYPE, lambda _, operand, *, aval: [operand])

IDENTITIES = frozenset({"copy", "name", "pvary", "stop_gradient", RETYPE.name})


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [each for each in atoms if not isinstance(each, Literal)]


def renamed(atoms: Iterable[Atom], names: Mapping[Var, Atom]) -> list[Atom]:
    return [each if isinstance(each, Literal) else names.get(each, each) for each in atoms]


def with_inputs(eqn: Any, names: Mapping[Var, Atom]) -> Any:
    is_changed = any(each in names for each in variables(eqn.invars))
    return eqn.replace(invars=renamed(eqn.invars, names)) if is_changed else eqn


def opened(jaxpr: Any, inputs: Sequence[Atom], caller: Any) -> tuple[list[Any], list[Atom]]:
    """Its equations with new variables, under the caller's name and mark; and its outputs."""
    names: Names = dict(zip(jaxpr.invars, inputs, strict=True))
    eqns = []
    for eqn in jaxpr.eqns:
        operands, results = renamed(eqn.invars, names), [Var(each.aval) for each in eqn.outvars]
        names.update(zip(eqn.outvars, results, strict=True))
        ctx = (
            caller.ctx
            if marks.algorithm_in(caller.ctx) and not marks.algorithm_in(eqn.ctx)
            else eqn.ctx
        )
        source = _compat.named_within(eqn, caller)
        eqns.append(eqn.replace(invars=operands, outvars=results, source_info=source, ctx=ctx))
    return eqns, renamed(jaxpr.outvars, names)


def traced(
    function: Callable[..., Sequence[Array]],
    inputs: Sequence[Atom],
    outputs: Sequence[Var],
    like: Any,
) -> tuple[list[Any], Names]:
    """The equations that compute `outputs` anew, in the place of `like`; and their new names."""

    def is_plain(aval: Any) -> bool:
        return not any(aval.sharding.spec.partitions) and not aval.manual_axis_type.varying

    def plainly(*operands: Array) -> list[Array]:
        results = function(
            *(
                each if is_plain(atom.aval) else RETYPE.bind(each, aval=jax.typeof(each))
                for each, atom in zip(operands, inputs, strict=True)
            )
        )
        return [
            each if is_plain(old.aval) else RETYPE.bind(each, aval=old.aval)
            for each, old in zip(results, outputs, strict=True)
        ]

    with _compat.context_of(like), marks.unmarked():
        specs = (ShapedArray(each.aval.shape, each.aval.dtype) for each in inputs)
        closed = jax.make_jaxpr(plainly)(*specs)
    assert not closed.consts
    eqns, results = opened(closed.jaxpr, inputs, like)
    return eqns, dict(zip(outputs, results, strict=True))


def constant(atom: Atom, producers: Mapping[Var, Any]) -> float | None:
    """The one value that all of its elements have, if the program shows that."""
    if isinstance(atom, Literal):
        dtype = cast("ShapedArray", atom.aval).dtype
        is_number = np.ndim(atom.val) == 0 and dtype.kind != "c"
        return float(np.asarray(atom.val).astype(dtype)) if is_number else None
    eqn = producers.get(atom)
    if eqn is None or eqn.primitive.name not in (
        "broadcast_in_dim",
        "convert_element_type",
        *IDENTITIES,
    ):
        return None
    value, dtype = constant(eqn.invars[0], producers), atom.aval.dtype
    if value is None or dtype == eqn.invars[0].aval.dtype:
        return value
    if not jax.numpy.issubdtype(dtype, np.floating):
        return None
    with np.errstate(over="ignore"):
        return float(np.float64(value).astype(dtype))


def producer(atom: Atom, producers: Mapping[Var, Any]) -> Any:
    return None if isinstance(atom, Literal) else producers.get(atom)


def producers_in(eqns: Iterable[Any]) -> dict[Var, Any]:
    return {each: eqn for eqn in eqns for each in eqn.outvars}


def live(eqns: Sequence[Any], outputs: Sequence[Atom]) -> list[Any]:
    """Those that the outputs or an effect need, in their order as far as their inputs allow.

    Raises LookupError if there is no such order.
    """
    producers = producers_in(eqns)
    needs = {
        id(eqn): [producers[v] for v in variables(eqn.invars) if v in producers] for eqn in eqns
    }
    effects = [eqn for eqn in eqns if eqn.effects]
    for earlier, later in itertools.pairwise(effects):
        needs[id(later)].append(earlier)

    waiting = [*effects, *(producers[v] for v in variables(outputs) if v in producers)]
    needed = set()
    while waiting:
        if id(eqn := waiting.pop()) not in needed:
            needed.add(id(eqn))
            waiting += needs[id(eqn)]

    ordered: dict[int, Any] = {}
    for first in (eqn for eqn in eqns if id(eqn) in needed):
        path = [first]
        while path:
            missing = next((each for each in needs[id(path[-1])] if id(each) not in ordered), None)
            if missing is None:
                ordered[id(path[-1])] = path[-1]
                path.pop()
            elif len(path) > len(eqns):
                raise LookupError("the equations depend on each other")
            else:
                path.append(missing)
    return list(ordered.values())
