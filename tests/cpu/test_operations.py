"""Each operation of a program over its whole range, and what the handlers refuse."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from checks import in_one_program, integers

from jaxconv._core.epilogue import ACTIVATIONS
from jaxconv._core.program import Instruction, Program
from jaxconv._core.view import View
from jaxconv._lowering import custom_call
from jaxconv._runtime import backends

FLOAT32 = np.dtype(np.float32)
ROOTS = np.pi / 2 * np.geomspace(1, 6e5, 400).round()
SIZES = np.float32([0, *np.geomspace(1e-30, 3e38, 1500), *np.linspace(0, 90, 1801), *ROOTS, np.inf])
VALUES = np.float32([*SIZES, *-SIZES, np.nan, 1 + 2**-23, 1 - 2**-24])[None, :, None]

FUNCTIONS = {
    "abs": np.abs,
    "round": np.rint,
    "to_bfloat16": lambda x: x.astype(jnp.bfloat16),
    "to_float16": lambda x: x.astype(np.float16),
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "logistic": scipy.special.expit,
    "erf": scipy.special.erf,
    "erfc": scipy.special.erfc,
    "sin": np.sin,
    "cos": np.cos,
}


def program_of(shape, code, operands, *types):
    results = tuple((shape, each) for each in types)
    return Program(View.of_image(shape, 1), tuple(code), (shape,) * operands, results)


def applied(op, *operands, immediate=0):
    count, shape = len(operands), operands[0].shape
    code = (
        *(Instruction("load", i) for i in range(count)),
        Instruction(op, immediate, tuple(range(count))),
        Instruction("store", count, (count,)),
    )
    return custom_call.program(program_of(shape, code, count, FLOAT32), *operands)[0]


def test_functions_over_their_whole_range(isa):
    for op, result in in_one_program(applied, list(FUNCTIONS), VALUES):
        with np.errstate(all="ignore"):
            expected = FUNCTIONS[op](VALUES.astype(float)).astype(np.float32)
        # erfc's exponent is a square, whose rounding it magnifies. XLA flushes what is below 1e-38.
        np.testing.assert_allclose(
            result, expected, 6e-6 if op == "erfc" else 1e-6, 3e-38, True, op
        )


@pytest.mark.parametrize("channels", [1024, 1027], ids=["in place", "through a copy"])
def test_bfloat16_is_read_and_rounded_exactly(isa, channels):
    shape, narrow = (1, 320, channels), np.dtype(jnp.bfloat16)
    every = np.resize(np.arange(2**16, dtype=np.uint16), shape).view(narrow)
    long_nan = np.uint32(0x7FFFFFFF).view(np.float32)
    factors = np.resize(np.float32([1, 1.5, 1 + 2**-8, -3.1, long_nan]), shape)
    code = (
        Instruction("load", 0),
        Instruction("load", 1),
        Instruction("mul", 0, (0, 1)),
        Instruction("to_bfloat16", 0, (2,)),
        Instruction("sub", 0, (3, 0)),
        *(Instruction("store", 2 + i, (value,)) for i, value in enumerate((2, 3, 4))),
    )
    program = program_of(shape, code, 2, *[narrow] * 3)
    results = jax.jit(lambda *arrays: custom_call.program(program, *arrays))(every, factors)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        product = (wide * factors).astype(narrow)
        difference = (product.astype(np.float32) - wide).astype(narrow)
        is_kept = ~(np.abs(wide) < 1e-30)  # XLA flushes what is below 1e-38
    for result, expected in zip(results, (product, product, difference), strict=True):
        np.testing.assert_array_equal(np.float32(result)[is_kept], np.float32(expected)[is_kept])


def test_max_and_min_keep_a_nan_on_either_side(isa):
    a, b = (each.reshape(1, -1, 1) for each in np.meshgrid(*2 * [np.float32([np.nan, -1, np.inf])]))
    for op, result in in_one_program(applied, ["max", "min"], a, b):
        np.testing.assert_array_equal(result, getattr(np, f"{op}imum")(a, b))


@pytest.mark.parametrize(("number", "name"), list(enumerate(ACTIVATIONS, 1)))
def test_activations_are_jaxs_at_kinks_and_extremes(isa, number, name):
    z = np.float32([*np.linspace(-12, 12, 961), -1e9, -200, -88, 88, 200, 1e9, np.nan])[None, None]
    y, pullback = jax.vjp(ACTIVATIONS[name], z)

    @jax.jit
    def both(z):
        ones = jnp.ones_like(z)
        return applied("activate", z, immediate=number), applied(
            "pull_back", z, ones, immediate=number
        )

    value, slope = both(z)
    np.testing.assert_allclose(value, y, 2e-6, 2e-6)
    np.testing.assert_allclose(slope, pullback(np.ones_like(z))[0], 1e-5, 1e-5)


X, COLUMNS, POOLED = (np.ones(shape, np.float32) for shape in [(2, 6, 4), (2, 3, 4), (2, 3, 4)])
AFFINE = {"activation": "relu", "has_rows": False, "has_residual": False}
POOL = {
    name: np.array([n]) for name, n in (("window", 2), ("stride", 2), ("dilation", 1), ("pad", 0))
}


def program(*code, domain=X.shape):
    attributes = program_of(domain, (Instruction(*each) for each in code), 0).attributes()
    return {name: np.int64(value) for name, value in (attributes | {"domain": domain}).items()}


COPY = ("load", 0), ("store", 1, (0,))
FUSED_POOL = "fused_max_pool_gradient"


@pytest.mark.parametrize(
    ("name", "operands", "results", "attributes", "message"),
    [
        ("program", [X], [COLUMNS], program(*COPY), "broadcast to its domain"),
        ("program", [X[0]], [X], program(*COPY), "three axes"),
        ("program", [X], [X], program(*COPY, domain=(2, 0, 4)), "three sizes"),
        ("program", [X], [X[:, :1]], program(*COPY), "a result of its shape"),
        ("program", [X], [X], program(("load", 0), ("store", 0, (0,))), "a result of its shape"),
        ("program", [X], [X], program(("load", 2)), "does not exist"),
        ("program", [X], [X], program(("exp", 0, (0,))), "an earlier instruction"),
        ("program", [X], [X], program(*COPY, ("exp", 0, (1,))), "must have a value"),
        ("program", [X], [X], program(COPY[0], ("activate", 9, (0,))), "activation is unknown"),
        ("program", [np.int8(X[:, :1])], [X], program(*COPY), "broadcasts must be float32"),
        ("program", [X[:, :1]], [X[:1]], program(COPY[0]), "must fill its domain"),
        ("program", [X], [X], program() | {"code": np.full(6, 99)}, "instruction is unknown"),
        ("moments", [X], [COLUMNS], {"by_row": False}, "for each sample and channel"),
        ("moments", [X[0, 0]], [COLUMNS], {"by_row": True}, "pixels and channels"),
        ("moments", [X.astype(np.int8)], [COLUMNS], {"by_row": True}, "must be float32"),
        ("affine", [X, COLUMNS[:1]], [X], AFFINE, "for each sample and channel"),
        ("affine", [X, COLUMNS], [X[:1]], AFFINE, "shape and the type of x"),
        ("affine", [X, COLUMNS], [X], AFFINE | {"has_residual": True}, "operand is missing"),
        ("affine", [X, COLUMNS, X], [X], AFFINE, "more operands"),
        ("affine", [X, COLUMNS], [X], AFFINE | {"activation": "elu"}, "unknown activation"),
        ("affine_gradient", [X, COLUMNS, X], [COLUMNS], AFFINE | {"gives_dz": True}, "more op"),
        ("concatenate", [X, X], [X], {}, "channels of all parts"),
        ("concatenate", [X[0]], [X], {}, "type and pixels"),
        ("concatenate", [X[None]], [np.stack([X, X])], {}, "type and pixels"),
        ("concatenate", [X[:, :4]], [X], {}, "must divide"),
        ("concatenate", [X[:0]], [X], {}, "must divide"),
        ("concatenate", [np.int8(X[..., :3])], [np.int8(X[..., :3])], {}, "whole words"),
        ("concatenate", [X[:0]], [X[0, 0, 0]], {}, "channels and pixels"),
        ("max_pool", [X], [POOLED[:1]], POOL, "same batch"),
        ("max_pool", [X], [POOLED[..., :2]], POOL, "groups must"),
        ("max_pool", [X], [POOLED], POOL | {"stride": np.array([0])}, "stride must be"),
        ("max_pool_gradient", [X, POOLED], [POOLED], POOL, "shape and the type of x"),
        (FUSED_POOL, [X, POOLED], [X], POOL | program(domain=(2, 6, 2)), "the pass's result"),
        (FUSED_POOL, [X, POOLED], [X], POOL | program(domain=(4, 3, 4)), "whole images"),
        (FUSED_POOL, [X, POOLED], [X], POOL | program(("load", 1)), "does not exist"),
    ],
)
def test_invalid_calls_are_errors(name, operands, results, attributes, message):
    specs = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in results]
    call = jax.ffi.ffi_call(backends.CPU.target(name), specs)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"jaxconv: .*{message}"):
        jax.block_until_ready(call(*operands, **attributes))


def test_more_values_and_arrays_than_there_are_registers(isa):
    count, shape = 24, (2, 333, 8)
    arrays = integers(0, *[shape] * count)
    code = [Instruction("load", i) for i in range(count)]
    code += [Instruction("mul", 0, (i, (i + 1) % count)) for i in range(count)]
    code.append(Instruction("sub", 0, (0, 1)))
    for product in reversed(range(count, 2 * count)):
        code.append(Instruction("sub", 0, (product, len(code) - 1)))
    code.append(Instruction("store", count, (len(code) - 1,)))
    whole = program_of(shape, code, count, FLOAT32)

    expected = arrays[0] - arrays[1]
    for i in reversed(range(count)):
        expected = arrays[i] * arrays[(i + 1) % count] - expected
    (result,) = jax.jit(lambda *each: custom_call.program(whole, *each))(*arrays)
    np.testing.assert_array_equal(result, expected)
