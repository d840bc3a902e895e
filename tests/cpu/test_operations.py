"""The kernels of normalisation against their `jax.numpy` forms, and what the handlers refuse."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import in_one_program

from jaxconv._core.affine import Affine, AffineGradient, Moments
from jaxconv._core.epilogue import ACTIVATIONS
from jaxconv._runtime import backends

# Ragged vectors, rows of several pixels, several bands, and enough work for threads.
SHAPES = [(1, 1, 1), (2, 7, 35), (3, 2, 96, 3), (2, 1100, 24), (1, 300, 600)]


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]


def assert_near(actual, expected, dtype, note):
    expected = np.asarray(expected, float)
    bound = max(float(jnp.finfo(dtype).eps), 1e-5) * np.abs(expected).max()
    np.testing.assert_allclose(np.asarray(actual, float), expected, 0, bound, err_msg=str(note))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_moments_lose_nothing_to_an_offset(isa, shape, dtype):
    (x,) = normal(shape)
    x = (x + (1000 if dtype == np.float32 else 10)).astype(dtype)
    for by_row, (moments,) in in_one_program(
        lambda by_row, x: Moments(by_row)(x), [False, True], x
    ):
        exact, axis = x.astype(float), -1 if by_row else -2
        assert_near(moments[..., 0, :], exact.sum(axis), np.float32, by_row)
        assert_near(moments[..., 1, :], exact.var(axis) * shape[axis], np.float32, by_row)


def test_an_infinite_sum_is_not_nan(isa):
    x = np.ones((1, 5, 2), np.float32)
    x[0, 0, 0] = np.inf
    assert Moments()(x)[0][0, 0].tolist() == [np.inf, 5]


@pytest.mark.sampled(7)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_affine_and_its_gradient(isa, shape, dtype):
    x, residual, dy = normal(shape, shape, shape, dtype=dtype)
    columns, rows = normal((*shape[:-2], 3, shape[-1]), (*shape[:-2], 2, shape[-2]))
    flags = itertools.cycle([(False, True), (True, False), (True, True), (False, False)])
    operations = [Affine(name, True, *next(flags)) for name in (None, "relu", "silu", "gelu_exact")]

    def run(operation, x, columns, rows, residual, dy):
        operands = x, columns, *[rows] * operation.has_rows, *[residual] * operation.has_residual
        gradient = AffineGradient(operation)
        ours = *operation(*operands), *gradient(*operands, dy)
        return ours, (*operation.reference(*operands), *gradient.reference(*operands, dy))

    for operation, pair in in_one_program(run, operations, x, columns, rows, residual, dy):
        for actual, expected in zip(*pair, strict=True):
            assert_near(actual, expected, expected.dtype, operation)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_jaxs_at_kinks_and_extremes(isa, name):
    z = np.float32([*np.linspace(-12, 12, 961), -1e9, -200, -88, 88, 200, 1e9, np.nan]).reshape(
        1, -1, 8
    )
    operands = z, np.float32([0, 1, 0]).repeat(8).reshape(1, 3, 8)
    y, pullback = jax.vjp(ACTIVATIONS[name], z)
    np.testing.assert_allclose(Affine(name)(*operands)[0], y, 2e-6, 2e-6)
    dz = AffineGradient(Affine(name))(*operands, np.ones_like(z))[-1]
    np.testing.assert_allclose(dz, pullback(np.ones_like(z))[0], 1e-5, 1e-5)


X, COLUMNS, POOLED = normal((2, 6, 4), (2, 3, 4), (2, 3, 4))
AFFINE = {"activation": "relu", "has_rows": False, "has_residual": False}
POOL = {
    name: np.array([n]) for name, n in (("window", 2), ("stride", 2), ("dilation", 1), ("pad", 0))
}


@pytest.mark.parametrize(
    ("name", "operands", "results", "attributes", "message"),
    [
        ("moments", [X], [COLUMNS], {"by_row": False}, "for each sample and channel"),
        ("moments", [X[0, 0]], [COLUMNS], {"by_row": True}, "pixels and channels"),
        ("moments", [X.astype(np.int8)], [COLUMNS], {"by_row": True}, "must be float32"),
        ("affine", [X, COLUMNS[:1]], [X], AFFINE, "for each sample and channel"),
        ("affine", [X, COLUMNS], [X[:1]], AFFINE, "shape and the type of x"),
        ("affine", [X, COLUMNS], [X], AFFINE | {"has_residual": True}, "operand is missing"),
        ("affine", [X, COLUMNS, X], [X], AFFINE, "more operands"),
        ("affine", [X, COLUMNS], [X], AFFINE | {"activation": "elu"}, "unknown activation"),
        (
            "affine_gradient",
            [X, COLUMNS, X],
            [COLUMNS],
            AFFINE | {"gives_dz": True},
            "result is missing",
        ),
        ("max_pool", [X], [POOLED[:1]], POOL, "same batch"),
        ("max_pool", [X], [POOLED[..., :2]], POOL, "groups must"),
        ("max_pool", [X], [POOLED], POOL | {"stride": np.array([0])}, "stride must be"),
        ("max_pool_gradient", [X, POOLED], [POOLED], POOL, "shape and the type of x"),
    ],
)
def test_invalid_calls_are_errors(name, operands, results, attributes, message):
    specs = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in results]
    call = jax.ffi.ffi_call(backends.CPU.target(name), specs)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"jaxconv: .*{message}"):
        jax.block_until_ready(call(*operands, **attributes))
