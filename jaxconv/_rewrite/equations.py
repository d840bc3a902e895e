"""Lists of equations: opening calls into them, tracing new ones, and putting them in order."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax import Array, lax

from jaxconv import _compat
from jaxconv._compat import Literal, Primitive, ShapedArray, Var, mlir
from jaxconv._core import marks, sharding
from jaxconv._core.problem import Shape, inverse, is_known
from jaxconv._core.view import View
from jaxconv._rewrite import known

Atom = Any  # a variable or a literal
Names = dict[Var, Atom]

# Changes nothing but a type. Our equations know no shardings, so this gives a result back the
# sharding that the user's type states, and JAX checks it when it traces a loop's body again.
RETYPE = Primitive("jaxconv_retype")
RETYPE.def_abstract_eval(lambda _, *, aval: aval)
mlir.register_lowering(RETYPE, lambda ctx, operand, *, aval: _compat.constrained(ctx, [operand]))

# Stands for JAX's own exp(-x^2), whose steps no program has. XLA gets those steps as they were.
GAUSSIAN = Primitive("jaxconv_gaussian")
GAUSSIAN.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(GAUSSIAN, mlir.lower_fun(_compat.gaussian, multiple_results=False))

IDENTITIES = frozenset({"copy", "name", "pvary", "reshard", "stop_gradient", RETYPE.name})
_MOVES = IDENTITIES | {"transpose", "reshape", "squeeze", "broadcast_in_dim"}
_IMPURE = {"rng_uniform", "optimization_barrier", "axis_index", "after_all", "create_token"}
_PURE = {each.name for each in vars(lax).values() if isinstance(each, Primitive)} - _IMPURE
_PURE |= {"add_any", "jaxconv_constant", GAUSSIAN.name, *IDENTITIES}


class Body(NamedTuple):
    """What each stage takes and gives. It prints as a jaxpr."""

    inputs: Sequence[Atom]
    eqns: Sequence[Any]
    outputs: Sequence[Atom]

    @classmethod
    def of(cls, jaxpr: Any) -> "Body":
        inner = _compat.open_form(jaxpr)
        return cls([*inner.constvars, *inner.invars], inner.eqns, inner.outvars)

    def with_equations(self, eqns: Sequence[Any]) -> "Body":
        return self._replace(eqns=eqns)

    def __str__(self) -> str:
        return str(_compat.jaxpr_of(variables(self.inputs), self.eqns, self.outputs))


def is_pure(eqn: Any) -> bool:
    """Whether it gives the same each time, and surely ends."""
    is_plain = not eqn.effects and not any(_compat.jaxprs_in_params(eqn.params))
    return is_plain and eqn.primitive.name in _PURE


def only_moves(eqn: Any) -> bool:
    """Whether its result has its operand's elements once each, in order unless it transposes."""
    # The gradient of adding an axis is a sum over that axis of 1.
    if (
        eqn.primitive.name not in _MOVES and eqn.primitive is not lax.reduce_sum_p
    ) or not _keeps_order(eqn):
        return False
    old, new = eqn.invars[0].aval, eqn.outvars[0].aval
    if eqn.primitive.name == "reshard":  # Where it sends values to other devices, that must stay.
        return bool(old.sharding.spec == new.sharding.spec)
    return bool(old.size == new.size)


def view_before(move: Any, view: View) -> View | None:
    """The view of the operand of a transpose or a reshape whose result has that one."""
    if move.primitive is lax.transpose_p:
        return view.transposed(inverse(move.params["permutation"]))
    return view.reshaped(move.invars[0].aval.shape)


def view_after(move: Any, view: View) -> View | None:
    """The view of the result of a transpose or a reshape whose operand has that one."""
    if move.primitive is lax.transpose_p:
        return view.transposed(move.params["permutation"])
    return view.reshaped(move.outvars[0].aval.shape)


def spreads(eqn: Any) -> bool:
    """Whether it repeats an array along some axes."""
    if eqn.primitive is not lax.broadcast_in_dim_p or isinstance(eqn.invars[0], Literal):
        return False
    return _keeps_order(eqn) and not only_moves(eqn)


def aligned_operand(broadcast: Any) -> tuple[int, ...]:
    """The shape of its operand, with an axis of 1 for each that it adds."""
    axes = broadcast.params["broadcast_dimensions"]
    sizes = dict(zip(axes, broadcast.invars[0].aval.shape, strict=True))
    return tuple(sizes.get(axis, 1) for axis in range(broadcast.outvars[0].aval.ndim))


def unspread(atom: Atom, aligned: Shape, producers: Mapping[Var, Any]) -> tuple[Atom, Shape]:
    """The smallest array that broadcasts repeat to give this one.

    Both come with their shapes as they broadcast to an image, which differ only by axes of 1.
    """
    found = atom, aligned
    while (eqn := producer(atom, producers)) and (spreads(eqn) or only_moves(eqn)):
        shape, (atom,) = atom.aval.shape, eqn.invars
        if _long(shape) != _long(aligned):
            break
        if spreads(eqn):
            sizes = (size for size, n in zip(aligned_operand(eqn), shape, strict=True) if n > 1)
            aligned = tuple(next(sizes) if size > 1 else 1 for size in aligned)
            found = atom, aligned
        elif eqn.primitive is lax.transpose_p:
            break
    return found


def _long(shape: Shape) -> list[int]:
    return [size for size in shape if size > 1]


def _keeps_order(eqn: Any) -> bool:
    """A broadcast may also transpose its operand."""
    if eqn.primitive is not RETYPE and known.doubt(eqn):
        return False
    axes = list(eqn.params.get("broadcast_dimensions", ()))
    return has_known_shapes(eqn) and axes == sorted(axes)


def has_known_shapes(eqn: Any) -> bool:
    return all(_is_known(getattr(each.aval, "shape", ())) for each in (*eqn.invars, *eqn.outvars))


_is_known = functools.lru_cache(maxsize=1024)(is_known)


def plain_types(atoms: Iterable[Atom]) -> list[ShapedArray]:
    """Without their shardings, which our partitioner takes from XLA."""
    return [ShapedArray(each.aval.shape, each.aval.dtype) for each in atoms]


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [each for each in atoms if not isinstance(each, Literal)]


def renamed(atoms: Iterable[Atom], names: Mapping[Var, Atom]) -> list[Atom]:
    return [each if isinstance(each, Literal) else names.get(each, each) for each in atoms]


def with_inputs(eqn: Any, names: Mapping[Var, Atom]) -> Any:
    is_changed = any(each in names for each in variables(eqn.invars))
    return eqn.replace(invars=renamed(eqn.invars, names)) if is_changed else eqn


def inlined(
    body: Body, inputs: Sequence[Atom], caller: Any, is_ours: bool = False
) -> tuple[list[Any], list[Atom]]:
    """Its equations with new variables, under the caller's name and mark; and its outputs.

    Equal layers share a body that `is_ours`, so that also takes the caller's line of source.
    """
    names: Names = dict(zip(body.inputs, inputs, strict=True))
    eqns = []
    for eqn in body.eqns:
        operands, results = renamed(eqn.invars, names), [Var(each.aval) for each in eqn.outvars]
        names.update(zip(eqn.outvars, results, strict=True))
        ctx = (
            caller.ctx
            if marks.algorithm_in(caller.ctx) and not marks.algorithm_in(eqn.ctx)
            else eqn.ctx
        )
        source = caller.source_info if is_ours else _compat.named_within(eqn, caller)
        eqns.append(eqn.replace(invars=operands, outvars=results, source_info=source, ctx=ctx))
    return eqns, renamed(body.outputs, names)


def loop_body(eqn: Any) -> tuple[Any, list[Atom]] | None:
    """With the operands that are the same in every turn, if the loop can be given more of those."""
    # JAX names an effect on an input by that input's place.
    return None if eqn.effects else _compat.loop_body(eqn)


def before_loop(loop: Any, part: Body, body: Body) -> list[Any]:
    """That part of its body, and then the loop with the rest, which takes the part's outputs."""
    _, operands = loop_body(loop) or (None, [])
    outside, results = inlined(part, operands, loop)
    names = {each: Var(each.aval) for each in part.outputs}
    outputs = renamed(body.outputs, names)
    inside = live([with_inputs(each, names) for each in body.eqns], outputs)
    return [
        *outside,
        _compat.with_loop_constants(loop, results, list(names.values()), inside, outputs),
    ]


def evaluated(body: Body, arrays: Sequence[Array]) -> list[Array]:
    """An input that is a literal, or that came before, has no use for its array."""
    given: Names = {}
    for atom, array in zip(body.inputs, arrays, strict=True):
        if not isinstance(atom, Literal):
            given.setdefault(atom, array)
    jaxpr = _compat.jaxpr_of(list(given), list(map(unmarked, body.eqns)), body.outputs)
    return _compat.evaluate(jaxpr, given.values())


def traced(
    function: Callable[..., Sequence[Array]],
    inputs: Sequence[Atom],
    outputs: Sequence[Var],
    like: Any,
) -> Body:
    """A function of ours from values like the `inputs` to values like the `outputs`."""

    def is_plain(aval: Any) -> bool:
        return not aval.sharding.mesh.explicit_axes and not aval.manual_axis_type.varying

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

    types = _compat.keeping_types(each.aval for each in (*inputs, *outputs))
    with _compat.context_of(like), sharding.automatic(), marks.unmarked(), types:
        closed = jax.make_jaxpr(plainly)(*plain_types(inputs))
    assert not closed.consts
    return Body.of(closed)


def constant(atom: Atom, producers: Mapping[Var, Any]) -> float | None:
    """The one value that all of its elements have, if the program shows that."""
    types = []
    while (eqn := producer(atom, producers)) is not None:
        is_copy = eqn.primitive.name in ("convert_element_type", *_MOVES)
        if not is_copy or len(eqn.invars) > 1:
            return None
        types.append(atom.aval.dtype)
        atom = eqn.invars[0]
    if not isinstance(atom, Literal) or np.ndim(atom.val) != 0:
        return None
    source = cast("ShapedArray", atom.aval).dtype
    casts = [each for each in types if each != source]
    if source.kind == "c" or not all(jax.numpy.issubdtype(each, np.floating) for each in casts):
        return None
    value = np.asarray(atom.val).astype(source)
    with np.errstate(over="ignore"):
        for each in reversed(types):
            value = value.astype(each)
    return float(value)


def unmarked(eqn: Any) -> Any:
    return eqn.replace(ctx=_without_mark(eqn.ctx)) if marks.algorithm_in(eqn.ctx) else eqn


@functools.lru_cache(maxsize=64)
def _without_mark(context: Any) -> Any:
    with context.manager, marks.unmarked():
        return type(context)()


def producer(atom: Atom, producers: Mapping[Var, Any]) -> Any:
    return None if isinstance(atom, Literal) else producers.get(atom)


def joined_parts(value: Atom, producers: Mapping[Var, Any]) -> list[Atom]:
    """The arrays that it is joined from, through any number of concatenations."""
    parts, left, seen = [], [value], set()
    while left:
        source = producer(part := left.pop(), producers)
        if not known.is_a(source, lax.concatenate_p):
            parts.append(part)
        elif id(source) not in seen:
            seen.add(id(source))
            left += source.invars
    return parts


def producers_in(eqns: Iterable[Any]) -> dict[Var, Any]:
    return {each: eqn for eqn in eqns for each in eqn.outvars}


def users_in(eqns: Iterable[Any]) -> dict[Var, list[Any]]:
    """An equation that reads a value twice is listed twice."""
    users = collections.defaultdict(list)
    for eqn in eqns:
        for each in variables(eqn.invars):
            users[each].append(eqn)
    return users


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
