"""Types, long sums and non-finite values."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import REPRESENTATIVE
from checks import (
    assert_exact,
    eligible_by_pass,
    integers,
    one_pass,
    own_algorithms,
    relative_error,
    three_passes,
)

import jaxconv
from jaxconv._tools.case import Case


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("x_type", "w_type", "out_dtype", "result_type"),
    [
        (jnp.bfloat16, np.float32, None, np.float32),
        (jnp.bfloat16, np.float16, None, np.float32),
        (np.int8, np.float16, None, np.float16),
        (np.float32, np.float64, None, np.float64),
        (np.int8, np.int8, None, np.int32),
        (np.int8, np.int8, np.float32, np.float32),
        (np.float32, np.float32, jnp.bfloat16, jnp.bfloat16),
        (np.float32, np.float32, np.float64, np.float64),
        (jnp.bfloat16, jnp.bfloat16, np.float16, np.float16),
    ],
)
def test_result_types(backend, x_type, w_type, out_dtype, result_type):
    case = Case.parse("2x9x40 k5 o3")
    x, w, dy = map(np.abs, case.integers())
    y = jaxconv.conv(x.astype(x_type), w.astype(w_type), out_dtype=out_dtype, **case.options)
    assert_exact(y, case.expected(x, w, dy)[0], result_type)


@pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_every_16_bit_value_converts_exactly(target, dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
    values = values[~((np.abs(values) < 2.0**-120) & (values != 0))]  # XLA flushes subnormals
    finite = np.sort(values[np.isfinite(values)]).astype(np.float64)
    ties = np.append((finite[1:] + finite[:-1]) / 2, 1.5 * finite[-1] - finite[-2] / 2)
    ties = ties.astype(np.float32)
    to_round = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    for algorithm in ("direct", "depthwise"):
        options = {"groups": 20, "algorithm": algorithm}
        x, w = np.resize(values, (1, 3300, 20)).astype(dtype), np.ones((1, 1, 20), dtype)
        assert_exact(jaxconv.conv(x, w, out_dtype=np.float32, **options), x.astype(np.float32))

        bias = np.resize(to_round, (13200, 20))
        add = jax.vmap(functools.partial(jaxconv.conv, np.zeros((1, 20), dtype), w, **options))
        assert_exact(add(bias)[:, 0], bias, dtype)


@pytest.mark.parametrize("text", ["1x3000000x1", "1x400000x1 k400000"])
def test_long_sums_stay_accurate(backend, text):
    case = Case.parse(text)
    x, w, dy = (np.full(shape, 0.1, np.float32) for shape in (case.x, case.w, case.y))
    # On CUDA only the direct kernels keep several levels of sums, and the promise is 1e-3.
    bounds = dict.fromkeys(own_algorithms(case), 1e-5)
    if backend.backend != "cpu":
        bounds = {"direct": 1e-5, "auto": 1e-3}
    for algorithm, bound in bounds.items():
        if case.w[0] == 1:
            total = jaxconv.wgrad(x, dy, case.w, algorithm=algorithm, **case.options)
        else:
            total = jaxconv.fprop(x, w, algorithm=algorithm, **case.options)
        expected = np.full(total.shape, x.size * float(x.flat[0]) ** 2)
        assert relative_error(total, expected) < bound, algorithm


@pytest.mark.sampled(7)
@pytest.mark.parametrize(
    "text",
    [
        "2x6x6x112 k3 o16",
        "1x5x5x1000 o24",
        "2x40x40x16 k31 g16",
        "1x60x60x1 k31",
        "40x40x40x8 k19 g8",
        "64x64x64x2 o8",
    ],
)
def test_equal_terms_stay_accurate(isa, text):
    """Their rounding errors cannot cancel, so they are the worst case for a running sum."""
    case = Case.parse(text)
    constants = np.linspace(0.6, 1.4, 6, dtype=np.float32)
    ones = [np.ones(shape, np.float32) for shape in (case.x, case.w, case.y)]
    for (name, able), counts in zip(
        eligible_by_pass(case).items(), case.expected(*ones), strict=True
    ):
        for algorithm, value in itertools.product(able[1:], constants):
            result = one_pass(name, case, *(value * each for each in ones), algorithm=algorithm)
            assert relative_error(result, float(value) ** 2 * counts) < 1e-5, (algorithm, name)


@pytest.mark.parametrize("text", ["2x28x28x64 k3 p0", "1x10x12x12x32 k3 p1,0,0"])
def test_the_error_is_bounded_by_the_terms_where_they_cancel(isa, text):
    case = Case.parse(text)
    x, w, dy = case.floats()
    x, w = x + 1000, w - w.mean(tuple(range(case.rank)))
    exact, terms = (case.expected(a, b, dy)[0] for a, b in ((x, w), (np.abs(x), np.abs(w))))
    for algorithm in eligible_by_pass(case)["fprop"][1:]:
        y = jaxconv.fprop(x, w, algorithm=algorithm, **case.options)
        assert (np.abs(y - exact) < 1e-5 * terms).all(), algorithm


@pytest.mark.sampled(3)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("text", [each for each in REPRESENTATIVE if each.startswith("2x")])
def test_a_non_finite_value_reaches_exactly_its_windows(target, text, poison):
    case = Case.parse(text)
    x, w, dy = case.integers()
    x[0, -1, -1, -1] = dy[1, 0, 0, 0] = poison
    with np.errstate(invalid="ignore"):
        y, dx, dw = (np.isfinite(each) for each in case.expected(x, w, dy))
    for algorithm in own_algorithms(case):
        results = [np.isfinite(each) for each in three_passes(case, x, w, dy, algorithm=algorithm)]
        np.testing.assert_array_equal(results[0], y)
        np.testing.assert_array_equal(results[1], dx)
        assert not results[2][~dw].any()  # more may be: dy also meets the zeros of x's padding


@pytest.mark.parametrize(
    "text", ["1x9x9x40 k3 o2 p1:-2", "1x6x22x2 k3 p1:-2", "1x6x12x16 k3 g16 s2"]
)
def test_a_nan_outside_every_window_reaches_nothing(target, text):
    case = Case.parse(text)
    x, w, dy = case.integers()
    x[0, -1] = x[0, :, -1] = np.nan
    for name, able in eligible_by_pass(case).items():
        for algorithm in able:
            assert np.isfinite(one_pass(name, case, x, w, dy, algorithm=algorithm)).all(), algorithm


@pytest.mark.parametrize("activation", ["relu", "silu", "gelu"])
@pytest.mark.parametrize("channels", [3, 64])
def test_activations_keep_nan(target, activation, channels):
    x, w = np.full((1, 9, channels), np.nan, np.float32), np.ones((1, channels, channels))
    for algorithm in own_algorithms(Case.parse(f"1x9x{channels}")):
        assert np.isnan(jaxconv.conv(x, w, activation=activation, algorithm=algorithm)).all()


def test_int8_sums_wrap_as_in_lax(backend):
    x = np.full((1, 1, 140000), -128, np.int8)
    assert jaxconv.conv(x, x.reshape(1, -1, 1)).item() == 140000 * 128**2 - 2**32


@pytest.mark.uses_lax
@pytest.mark.parametrize("dtype", [np.int32, np.uint8, jnp.float8_e4m3fn])
def test_other_types_go_to_lax(dtype):
    result_type = np.int32 if dtype == np.uint8 else dtype
    case = Case.parse("1x7x2 k2 o4 g2 s2 p1:-1")
    arrays = [np.abs(each) for each in integers(0, case.x, case.w, case.y)]
    results = three_passes(case, *(each.astype(dtype) for each in arrays))
    for result, expected in zip(results, case.expected(*arrays), strict=True):
        assert result.dtype == result_type
        np.testing.assert_array_equal(result, expected.astype(result_type))
