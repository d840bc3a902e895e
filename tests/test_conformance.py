"""Every algorithm, on every back end and instruction set, against the oracle."""

import jax.numpy as jnp
import numpy as np
import pytest
from cases import BLOCKED, CHANNELS, GEOMETRY, GRID_LIMITS, REPRESENTATIVE, Case, random_case
from checks import FLOAT_TYPES, assert_exact, own_algorithms, relative_error, three_passes

import jaxconv

TYPES = [*FLOAT_TYPES, np.int8]
PASSES = ("fprop", "dgrad", "wgrad")


def check_exact(text, dtype, algorithms=None):
    case = Case.parse(text)
    arrays = case.integers(dtype)
    expected = case.expected(*arrays)
    result_type = np.int32 if dtype == np.int8 else dtype
    for algorithm in algorithms or own_algorithms(case, dtype):
        results = three_passes(case, *arrays, algorithm=algorithm)
        for name, result, wanted in zip(PASSES, results, expected, strict=True):
            assert_exact(result, wanted, result_type, f"{algorithm} {name}")


@pytest.mark.parametrize("text", GEOMETRY + CHANNELS)
def test_small_integers_are_exact(target, text):
    check_exact(text, np.float32)


@pytest.mark.parametrize("text", BLOCKED)
def test_blocked_problems_are_exact(isa, text):
    case = Case.parse(text)
    tuned = [name for name in own_algorithms(case) if name != "direct"]
    check_exact(text, np.float32, tuned)


@pytest.mark.parametrize("text", GRID_LIMITS)
def test_long_axes_are_exact(backend, text):
    check_exact(text, np.float32)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", TYPES[1:])
@pytest.mark.parametrize("text", REPRESENTATIVE)
def test_every_type_is_exact(target, text, dtype):
    check_exact(text, dtype)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("seed", range(12))
def test_random_problems_are_exact(target, seed):
    check_exact(random_case(seed), TYPES[seed % len(TYPES)])


@pytest.mark.uses_lax
@pytest.mark.parametrize("text", [each for each in GEOMETRY if "000000" not in each])
def test_the_lax_fallback_is_exact(text):
    check_exact(text, np.float32, ["xla"])


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("text", REPRESENTATIVE)
def test_random_floats_are_rounded_once(target, text, dtype):
    case = Case.parse(text)
    arrays = case.floats(dtype)
    expected = case.expected(*arrays)
    accumulator, bound = (np.float64, 1e-14) if dtype == np.float64 else (np.float32, 1e-6)
    for algorithm in own_algorithms(case, dtype):
        options = {"algorithm": algorithm, "precision": "highest"}
        sums = three_passes(case, *arrays, out_dtype=accumulator, **options)
        results = three_passes(case, *arrays, **options)
        for unrounded, result, wanted in zip(sums, results, expected, strict=True):
            assert relative_error(unrounded, wanted) < bound, algorithm
            assert_exact(result, unrounded, dtype, algorithm)


@pytest.mark.long
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("text", GEOMETRY + CHANNELS + BLOCKED)
def test_every_case_in_every_type(target, text, dtype):
    check_exact(text, dtype)


@pytest.mark.long
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("seed", range(12, 600))
def test_many_random_problems(target, seed):
    check_exact(random_case(seed), TYPES[seed % len(TYPES)])


@pytest.mark.long
def test_offsets_beyond_32_bits(backend):
    if backend.backend == "emulator":
        text = "1x32800x32800x2 k3 s4100 p-4098:1 g2"  # few outputs, but still the far corner
    else:
        text = "1x32800x32800x2 k3 p1 g2"
    case = Case.parse(text)
    x = jnp.pad(jnp.ones((1, 3, 3, 2), np.float16), [(0, 0), (32797, 0), (32797, 0), (0, 0)])
    y = jaxconv.conv(x, jnp.ones(case.w, np.float16), **case.options)
    assert_exact(y[0, -1, -1], [4, 4])
    assert_exact(y[0, 0, 0], [0, 0])
