"""Winograd's promises, which are bounds where every other algorithm is exact."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import (
    PASSES,
    assert_within_winograd_bound,
    candidates_for,
    relative_error,
    three_passes,
)

import jaxconv
from jaxconv._runtime import backends
from jaxconv._tools import reference
from jaxconv._tools.case import Case

LAYERS = [
    "2x28x28x64 k3 p1",
    "1x8x8x1100 k3 o40 p1",
    "1x7x7x40 k3 o1100 p1",
    "1x8x12x12x48 k3 p1",
    "2x33x33x32 k3 d6 p6",
    "2x900x80 k3 o48 p1",
    "40x60x60x8 k3 p1",
    "5x30x30x200 k3 o160 p1",
    # Every length of strand, cut from long filters and from strides.
    "1x8x8x300 k5 o40 p2",
    "2x21x19x64 k7 p3",
    "1x24x24x140 k9 o32 p4",
    "2x300x140 k31 d2 p30",
    "4x17x16x128 k4 o40 s2 p1",
    "2x23x22x24 k3 s2 p1 flip",
    "2x300x64 k16 s8 p4",
    "1x8x12x12x48 k3x5x5 p1",
    "1x8x9x9x16 k2x3x3 s2x1x1 p0,1,1",
    "2x16x16x32 k4 s2 p1 circular",
]

DATA = {
    "normal": lambda x, w, dy: (x, w, dy),
    "rectified": lambda x, w, dy: (np.maximum(x, 0), w, dy),
    "positive": lambda *arrays: map(np.abs, arrays),
    "constant": lambda *arrays: (np.full_like(each, 0.7) for each in arrays),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("text", LAYERS)
def test_the_error_bound(text, data):
    case = Case.parse(text)
    arrays = list(DATA[data](*case.floats()))
    results = three_passes(case, *arrays, algorithm="winograd")
    for result, expected in zip(results, case.expected(*arrays), strict=True):
        assert relative_error(result, expected) < 1e-5
        assert_within_winograd_bound(result, expected, np.float32)


def test_the_layers_reach_every_tile_and_both_ways_of_sharing():
    hardware = backends.CPU.hardware(jax.devices("cpu")[0])
    tiles, sharings = set(), set()
    for text, name in itertools.product(LAYERS, PASSES):
        facts = candidates_for(backends.CPU, name, text, hardware)[-1].facts
        tiles |= {facts["tile_height"], facts["tile_width"]}
        sharings.add((name, facts["shares_tiles"]))
    assert (tiles, len(sharings)) == ({1, 2, 3, 4}, 6)


@pytest.mark.parametrize(
    ("text", "shares_tiles"), [("1x14x14x512 k3 p1", True), ("4x56x56x64 k3 p1", False)]
)
def test_threads_duplicate_what_is_a_small_part_of_the_work(text, shares_tiles):
    few, many = (candidates_for(backends.CPU, "fprop", text, [n])[-1].facts for n in (2, 64))
    assert (few["shares_tiles"], few["duplicates"], many["duplicates"]) == (
        shares_tiles,
        True,
        False,
    )
    case = Case.parse(text)
    x, w, _ = case.floats()
    result = jaxconv.conv(x, w, algorithm="winograd")
    assert_within_winograd_bound(result, reference.fprop(x, w, case.geometry), np.float32)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1x8x8x8 k2 s2", "windows that overlap"),
        ("1x8x8x8 k3x1 s2", "as many taps as its stride"),
        ("1x9x9x8 k3 s2 d2", "no dilation"),
        ("1x20x20x8 k11", "too large"),
        ("1x8x8x8x8 k4 p1:2", "too large"),
    ],
)
def test_a_refusal_names_its_cause(text, cause):
    case = Case.parse(text)
    with pytest.raises(ValueError, match=cause):
        jaxconv.conv(*case.floats()[:2], algorithm="winograd", **case.options)


@pytest.mark.usefixtures("x64")
def test_auto_uses_it_only_where_it_may():
    def algorithm(dtype, **options):
        x, w = (
            jax.ShapeDtypeStruct(shape, dtype) for shape in [(8, 28, 28, 128), (3, 3, 128, 128)]
        )
        explanation = jaxconv.explain(x, w, **options)
        (name,) = {
            each.algorithm for each in (explanation.fprop, explanation.dgrad, explanation.wgrad)
        }
        return name

    assert algorithm(np.float32) == algorithm(np.float64, algorithm="winograd") == "winograd"
    assert "winograd" not in (
        algorithm(np.float64),
        algorithm(np.int8),
        algorithm(np.float32, precision="highest"),
    )
    with pytest.raises(ValueError, match="highest precision rules it out"):
        algorithm(np.float32, precision="highest", algorithm="winograd")


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("dtype", "precision"), [(np.float64, None), (np.float32, "highest")])
def test_the_handler_too_leaves_it_out(dtype, precision):
    case = Case.parse("2x28x28x64 k3 p1")
    arrays = [each / 4 for each in case.integers(dtype)]  # whole numbers would rule it out anyway
    results = three_passes(case, *arrays, precision=precision)
    for result, expected in zip(results, case.expected(*arrays), strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "text", ["2x9x10x12 k3 o42 g2 p1", "1x5x6x140 k3 o150 p1", "1x11x14x20 k5x4 s2 p1"]
)
def test_the_epilogue(isa, text, dtype):
    case = Case.parse(text)
    x, w, dy = arrays = case.integers(dtype)
    y, dx, dw = case.expected(*arrays)
    options = case.options | {"algorithm": "winograd"}
    bias = np.arange(case.y[-1], dtype=np.float32) - 9
    result = jaxconv.conv(x, w, bias, activation="relu", **options)
    assert_within_winograd_bound(result, reference.activate("relu", y + bias), dtype)
    options |= {"alpha": 2, "beta": -3}
    for result, sums, c in (
        (jaxconv.fprop(x, w, c=dy, **options), y, dy),
        (jaxconv.dgrad(dy, w, case.x, c=x, **options), dx, x),
        (jaxconv.wgrad(x, dy, case.w, c=w, **options), dw, w),
    ):
        assert_within_winograd_bound(result, 2 * sums - 3 * c.astype(np.float64), dtype)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_non_finite_value_reaches_just_its_windows(isa, poison):
    case = Case.parse("2x20x20x16 k3 g2 p1")
    for place in range(8, 12):
        x, w, dy = case.integers()
        x[0, place, place, 0] = dy[0, place, place, 0] = poison
        with np.errstate(invalid="ignore"):
            y, dx, dw = case.expected(x, w, dy)
        results = three_passes(case, x, w, dy, algorithm="winograd")
        for result, wanted in zip(results[:2], (y, dx), strict=True):
            np.testing.assert_allclose(result, wanted, rtol=0, atol=1e-3)
        assert not np.isfinite(results[2])[~np.isfinite(dw)].any()


@pytest.mark.parametrize("text", ["1x12x12x16 k4 s2 p0:-1", "1x15x15x16 k5 s3", "1x40x16 k7 p0:-2"])
def test_a_pixel_outside_all_windows_is_not_read(text):
    case = Case.parse(text)
    x, w, dy = case.integers()
    y, _, dw = case.expected(x, w, dy)
    x[:, -1] = np.nan
    results = three_passes(case, x, w, dy, algorithm="winograd")
    assert_within_winograd_bound(results[0], y, np.float32)
    assert_within_winograd_bound(results[2], dw, np.float32)
