"""No value spreads beyond its windows, at the sizes where "auto" runs Winograd."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage
from checks import one_pass, task_of
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxconv
from jaxconv._lowering import coverage
from jaxconv._runtime import backends
from jaxconv._tools import reference
from jaxconv._tools.case import Case

IMAGE = Case.parse("1x32x32x64 k3 p1")
LAYERS = [
    IMAGE.text,
    "1x14x13x192 k3 o144 p1",
    "2x23x22x64 k5 o72 p2",
    "2x32x40x128 k4 o152 s2 p1",
    "1x8x12x12x40 k3 p1",
    "2x700x136 k7 o100 p3",
    "1x30x30x128 k3 g2 d2 p2 circular",
]


def sums(name, case, source, w):
    with np.errstate(all="ignore"):
        if name == "fprop":
            return reference.fprop(source, w, case.geometry)
        return reference.dgrad(source, w, case.x, case.geometry)


def window_maxima(name, case, source):
    """For each result, rounded down to a power of two: the sums count the pixels at each level."""
    groups = case.geometry.groups
    sizes = np.nan_to_num(np.abs(source), posinf=0).reshape(*source.shape[:-1], groups, -1).max(-1)
    levels = np.where(sizes > 0, np.ldexp(0.5, np.frexp(sizes)[1]), 0)
    shape, ones = (*case.x[:-1], groups), np.ones((*case.w[:-2], 1, groups))
    maxima = 0
    for level in np.unique(levels):
        holds = (levels == level).astype(float)
        if name == "fprop":
            count = reference.fprop(holds, ones, case.geometry)
        else:
            count = reference.dgrad(holds, ones, shape, case.geometry)
        maxima = np.where(count > 0, level, maxima)
    return np.repeat(maxima, (case.y if name == "fprop" else case.x)[-1] // groups, -1)


@functools.cache
def program(name, text, algorithm):
    case = Case.parse(text)

    def run(source, w):
        x = jax.ShapeDtypeStruct(case.x, source.dtype) if name == "dgrad" else source
        wide = np.float64 if source.dtype == np.float64 else np.float32
        return one_pass(name, case, x, w, source, algorithm=algorithm, out_dtype=wide)

    return jax.jit(run)


def assert_within_own_window(name, case, source, w, algorithm="auto"):
    result = np.asarray(program(name, case.text, algorithm)(source, w), float)
    share = 1e-13 if source.dtype == np.float64 else 1e-5
    source, w = source.astype(float), w.astype(float)
    expected = sums(name, case, source, w)
    weights = (
        sums(name, case, np.ones(source.shape), np.abs(w)).reshape(-1, result.shape[-1]).max(0)
    )
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(result[~is_finite], expected[~is_finite])
    bound = share * window_maxima(name, case, source) * weights
    errors = np.abs(result[is_finite] - expected[is_finite])
    assert (errors <= bound[is_finite]).all(), np.nanmax(errors / (bound[is_finite] + 1e-300))


@pytest.mark.parametrize("text", LAYERS)
@pytest.mark.parametrize("name", ["fprop", "dgrad"])
def test_these_layers_pick_it(name, text):
    assert coverage.planned(task_of(name, text), backends.CPU).algorithm == "winograd"


@pytest.mark.parametrize("value", [-9999, 1e20, 3e37, np.inf, np.nan])
@pytest.mark.parametrize("name", ["fprop", "dgrad"])
def test_one_hot_pixel(isa, name, value):
    x, w, _ = IMAGE.floats()
    x[0, 5, 5, : 1 if value == 3e37 else None] = value
    assert_within_own_window(name, IMAGE, x, w / 24)


def assert_within_weighted_window(name, case, source, w, result):
    """A window's size weighs the largest magnitude of each of its channels by its own weights."""
    sizes = scipy.ndimage.maximum_filter(np.abs(source), (1, 3, 3, 1), mode="constant")
    weights = np.abs(w.astype(float)).sum((0, 1))
    bound = 1e-5 * sizes.astype(float) @ (weights if name == "fprop" else weights.T)
    errors = np.abs(result - sums(name, case, source.astype(float), w.astype(float)))
    assert (errors <= bound).all(), (errors / bound).max()


@pytest.mark.parametrize("outlier", [-9999, 300, 1e5])
@pytest.mark.parametrize("outputs", [slice(None), slice(5, 6)], ids=["all outputs", "one output"])
@pytest.mark.parametrize("large", [1, 20])
@pytest.mark.parametrize("text", [IMAGE.text, "1x14x13x192 k3 o144 p1", "3x12x12x272 k3 p1"])
@pytest.mark.parametrize("name", ["fprop", "dgrad"])
def test_a_large_channel_with_small_weights_hides_nothing(name, text, large, outputs, outlier):
    case = Case.parse(text)
    x, w, dy = case.floats()
    source, by_source = (x, w) if name == "fprop" else (dy, w.swapaxes(2, 3))
    source[..., :large] += 1e5
    by_source[:, :, :large, outputs] *= 1e-5
    source[0, 5, 5, large] = source[0, 9, 2, -1] = outlier
    assert_within_weighted_window(name, case, source, w, program(name, text, "auto")(source, w))


def test_nor_does_it_with_a_prepared_filter(isa):
    x, w, _ = IMAGE.floats()
    x[..., 0], w[:, :, 0], x[0, 5, 5, 1] = 1e5, 1e-6, -9999
    served = jaxconv.accelerate(lambda x: jaxconv.conv(x, w))
    (row,) = jaxconv.report(served, x).rows
    assert (row.operation, row.runs) == ("prepared fprop", "winograd")
    assert_within_weighted_window("fprop", IMAGE, x, w, jax.jit(served)(x))


def test_ordinary_data_take_no_plain_sums():
    x, w, _ = IMAGE.floats()
    fast, plain = (program("fprop", IMAGE.text, each) for each in ("auto", "implicit_gemm"))
    for image in (x, np.maximum(x, 0)):
        assert (fast(image, w) != plain(image, w)).any(-1).all()
        assert (fast(image, w) == program("fprop", IMAGE.text, "winograd")(image, w)).all()


@pytest.mark.parametrize("weight", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["fprop", "dgrad"])
def test_a_weight_that_is_not_finite_shows_on_blank_ground(name, weight):
    x, w, _ = IMAGE.floats()
    w[1, 1, 3, 3] = weight
    result = program(name, IMAGE.text, "auto")(0 * x, w)
    assert np.isnan(result[..., 3]).all()
    assert not np.delete(result, 3, -1).any()


@pytest.mark.parametrize("others", [1e20, 1e-30, np.nan, 0, "spiky"])
@pytest.mark.parametrize("name", ["fprop", "dgrad"])
def test_a_samples_bits_do_not_depend_on_the_others(name, others):
    case = Case.parse("32x14x14x32 k3 p1")
    assert coverage.planned(task_of(name, case.text), backends.CPU).algorithm == "winograd"
    x, w, _ = case.floats()
    x[0, 3, 3] = 1e4
    changed = x.copy()
    changed[1:] *= np.exp(9 * x[1:, ..., :1]) if others == "spiky" else others
    run = program(name, case.text, "auto")
    assert np.asarray(run(changed, w))[0].tobytes() == np.asarray(run(x, w))[0].tobytes()


def test_a_cropped_border_of_nan_does_not_come_back():
    x, w, _ = IMAGE.floats()
    bordered = np.pad(x[:, 1:-1, 1:-1], [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=np.nan)
    inside, expected = (jaxconv.conv(each, w)[:, 2:-2, 2:-2] for each in (bordered, x))
    np.testing.assert_allclose(inside, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_plain_sums_pass_through_the_whole_epilogue():
    x, w, residual = IMAGE.floats()
    x[0, ::9, ::7] = 1e6
    bias = np.arange(64, dtype=np.float32)
    found, expected = (
        jaxconv.conv(x, w, bias, residual=residual, activation="relu", algorithm=name)
        for name in ("winograd", "direct")
    )
    assert (np.abs(found - expected) <= 1e-4 * window_maxima("fprop", IMAGE, x) * 24).all()


FILTERS = {
    "normal": lambda w: w,
    "positive": np.abs,
    "near the identity": lambda w: 1e-4 * w + (w == w.max(tuple(range(w.ndim - 1)))),
    "one huge weight": lambda w: np.where(w == w.max(), 1e4, w),
}


def spoiled(rng, shape, dtype, pattern, reach):
    """Ordinary values, scaled pixel by pixel. `reach` is a share of the type's range."""
    limits, pixels = jnp.finfo(dtype), (*shape[:-1], 1)
    # The products must not overflow, nor be flushed to zero. float16's are float32.
    below, above = (12, 4) if dtype == np.float16 else (limits.bits // 2 + 16, 32)
    lowest, highest = limits.minexp + below, limits.maxexp - above
    low = rng.uniform(lowest, highest)
    high = low + reach * (highest - low)
    along = np.indices(pixels)[1:-1].sum(0)
    is_high = {
        "hot pixels": rng.random(pixels) < 0.01,
        "dense hot pixels": rng.random(pixels) < 0.08,
        "stripes": along % 11 < 4,
        "an edge": along > along.mean(),
        "a ramp": np.floor(4 * along / along.max() * 3) / 12,
    }[pattern]
    values = rng.standard_normal(shape) if rng.random() < 0.5 else np.full(shape, 0.99)
    values *= 2.0 ** (low + is_high * (high - low))
    for special in (0, np.nan, np.inf):
        values = np.where(rng.random(pixels) < rng.choice([0, 0, 0.003]), special, values)
    return values.astype(dtype)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("examples", [12, pytest.param(300, marks=pytest.mark.long)])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16, np.float64])
def test_a_result_goes_by_its_own_window_whatever_lies_outside(dtype, examples):
    @settings(max_examples=examples, deadline=None, database=None, derandomize=True)
    @given(st.integers(0, 2**32))
    def check(seed):
        rng = np.random.default_rng(seed)
        case, name = Case.parse(rng.choice(LAYERS)), rng.choice(["fprop", "dgrad"])
        pattern = rng.choice(["hot pixels", "dense hot pixels", "stripes", "an edge", "a ramp"])
        shape = case.x if name == "fprop" else case.y
        source = spoiled(rng, shape, dtype, pattern, rng.choice([0.01, 0.02, 0.1, 1]))
        w = FILTERS[rng.choice(list(FILTERS))](rng.standard_normal(case.w)).astype(dtype)
        algorithm = "winograd" if dtype == np.float64 else rng.choice(["auto", "winograd"])
        assert_within_own_window(str(name), case, source, w, str(algorithm))

    check()
