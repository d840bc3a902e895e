"""Keeps the identities by which stock JAX avoids a NaN or an overflow.

XLA's simplifier turns `log(exp(a))` into `a`, for example, and so gives a number where the steps
would not. Which of those identities hold changes between releases. So we apply none of them, and
leave both steps to XLA, which must see them together. The exception is the product with a mask,
which is too common for that.
"""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv._compat import Literal, Var
from jaxconv._rewrite import equations, known, log
from jaxconv._rewrite.equations import Atom

_PRODUCTS = ("mul", "square", "integer_pow", "pow")


class Form(enum.Flag):
    """What the simplifier sees in a value."""

    none = 0
    exponential = enum.auto()
    power = enum.auto()
    square = enum.auto()
    quotient = enum.auto()
    truth = enum.auto()  # a boolean as a number
    enlarged = enum.auto()  # by a constant factor that may make it overflow
    not_negative = enum.auto()


class _Origin(NamedTuple):
    form: Form = Form.none
    sources: Sequence[Atom] = ()  # the operands that hand their form on to it


class Identities:
    """`left_to_xla` has the ids of equations, and `masks` the boolean factor of some products."""

    def __init__(self, eqns: Sequence[Any], variable: set[Var]) -> None:
        """`variable` are the program's inputs that are not constants."""
        self.left_to_xla: set[int] = set()
        self.masks: dict[int, Var] = {}
        self._producers: Mapping[Var, Any] = equations.producers_in(eqns)
        self._origins: dict[Var, _Origin] = {}
        self._variable = set(variable)
        for eqn in eqns:
            if not self._variable.isdisjoint(equations.variables(eqn.invars)):
                self._variable.update(eqn.outvars)
            if equations.is_pure(eqn) and len(eqn.outvars) == 1 and eqn.invars:
                self._visit(eqn)

    def _visit(self, eqn: Any) -> None:
        forms = [self._form(each, eqn) for each in eqn.invars]
        numbers = [equations.constant(each, self._producers) for each in eqn.invars]
        origin = _Origin(_own_form(eqn, numbers))
        if (passed := _passed_on(eqn, numbers)) is not None:
            origin = _Origin(origin.form | forms[passed], [eqn.invars[passed]])
        elif mask := self._mask_of(eqn):
            self.masks[id(eqn)] = mask
            self._leave(mask)  # If XLA multiplies after all, it must see the conversion.
        elif simplified := _simplified(eqn, forms, numbers):
            log.note(log.Rule.identity)
            self.left_to_xla.add(id(eqn))
            for operand, form in zip(eqn.invars, forms, strict=True):
                if form & simplified:
                    self._leave(operand)
            # A product or a quotient of exponentials is one again.
            origin = _Origin(origin.form | (simplified & Form.exponential))
        self._origins[eqn.outvars[0]] = origin

    def _form(self, atom: Atom, user: Any) -> Form:
        """A broadcast hides what its operand is."""
        if isinstance(atom, Literal) or atom not in self._origins:
            return Form.none
        return (
            self._origins[atom].form if atom.aval.size == user.outvars[0].aval.size else Form.none
        )

    def _leave(self, value: Var) -> None:
        waiting = [value]
        while waiting:
            each = waiting.pop()
            if id(self._producers[each]) not in self.left_to_xla:
                self.left_to_xla.add(id(self._producers[each]))
                waiting += [v for v in self._origins[each].sources if v in self._origins]

    def _mask_of(self, eqn: Any) -> Var | None:
        """The factor that XLA surely takes as a choice. It would fold a constant one first."""
        if not known.is_a(eqn, lax.mul_p) or eqn.outvars[0].aval.dtype != np.float32:
            return None
        for factor in equations.variables(eqn.invars):
            cast: Any = self._producers.get(factor)
            if known.is_a(cast, lax.convert_element_type_p) and factor in self._variable:
                is_whole = factor.aval.shape == eqn.outvars[0].aval.shape
                if is_whole and cast.invars[0].aval.dtype == np.bool_:
                    return factor
        return None


def _own_form(eqn: Any, numbers: Sequence[float | None]) -> Form:
    name, dtype = eqn.primitive.name, eqn.outvars[0].aval.dtype
    if not jnp.issubdtype(dtype, np.floating):
        is_truth = name == "convert_element_type" and eqn.invars[0].aval.dtype == np.bool_
        return Form.truth if is_truth else Form.none
    limit = float(jnp.finfo(dtype).max) ** 0.125
    exponent = 2 if name == "square" or _is_self_product(eqn) else eqn.params.get("y")
    if exponent is not None:
        if exponent < 0:
            return Form.quotient
        return Form.square | Form.not_negative if exponent % 2 == 0 else Form.none
    factors = [abs(each) for each in numbers if each is not None]
    match name:
        case "exp" | "exp2":
            return Form.exponential | Form.not_negative
        case "pow":
            return Form.power
        case "abs":
            return Form.not_negative
        case "max" if any(each is not None and each >= 0 for each in numbers):
            return Form.not_negative
        case "convert_element_type" if eqn.invars[0].aval.dtype == np.bool_:
            return Form.truth
        case "div" if numbers[1] is None:
            return Form.quotient
        case "div" if factors[-1] * limit < 1:
            return Form.enlarged
        case "mul" if max(factors, default=0) > limit:
            return Form.enlarged
    return Form.none


def _passed_on(eqn: Any, numbers: Sequence[float | None]) -> int | None:
    """The operand that may take the result's place before XLA simplifies its users."""
    name = eqn.primitive.name
    if name in ("convert_element_type", "abs", "neg") or equations.only_moves(eqn):
        return 0
    if name == "integer_pow" and eqn.params["y"] == 1:
        return 0
    neutral = {"mul": 1, "div": 1, "add": 0, "add_any": 0, "sub": 0}.get(name)
    if neutral is None or neutral not in numbers:
        return None
    return 0 if numbers[1] == neutral else 1 if name not in ("div", "sub") else None


def _simplified(eqn: Any, forms: Sequence[Form], numbers: Sequence[float | None]) -> Form:
    """Those forms of its operands that XLA may combine with it."""
    name, first, last = eqn.primitive.name, forms[0], forms[-1]
    if name == "div" or (name == "integer_pow" and eqn.params["y"] < 0):
        if numbers[-1] is not None:
            return first & Form.enlarged
        dividend = first & (Form.quotient | Form.truth | Form.enlarged)
        return dividend | (last & (Form.quotient | Form.exponential | Form.power))
    if name in _PRODUCTS:
        exponentials = first & (first if name == "pow" else last) & Form.exponential
        return exponentials | ((first | last) & (Form.truth | Form.enlarged))
    if name in ("ge", "gt", "le", "lt"):
        form, limit = (first, numbers[1]) if name[0] == "g" else (last, numbers[0])
        holds = limit is not None and (limit < 0 or (limit == 0 and name[1] == "e"))
        return form & Form.not_negative if holds else Form.none
    inner = {"log": Form.exponential | Form.power, "sqrt": Form.square, "rsqrt": Form.quotient}
    return first & inner.get(name, Form.none)


def _is_self_product(eqn: Any) -> bool:
    return eqn.primitive is lax.mul_p and eqn.invars[0] is eqn.invars[1]
