"""Every algorithm, on every back end and instruction set, against the oracle."""

import jax.numpy as jnp
import numpy as np
import pytest
from cases import BLOCKED, CHANNELS, CUDA_TILED, GEOMETRY, REPRESENTATIVE
from checks import (
    FLOAT_TYPES,
    assert_exact,
    check_exact,
    own_algorithms,
    relative_error,
    three_passes,
)
from hard_cases import FAULTS

from jaxconv._tools.case import Case

HARD = [text for texts in FAULTS.values() for text in texts]
TYPES = [*FLOAT_TYPES, np.int8]


@pytest.mark.sampled(1, emulator=5)
@pytest.mark.parametrize("text", GEOMETRY + CHANNELS)
def test_small_integers_are_exact(target, text):
    if target.variant == "sm_90":  # the GEMMs' other tiles are those of sm_80
        check_exact(text, jnp.bfloat16, leave_out=["implicit_gemm", "mma/128", "mma/64"])
        check_exact(text, np.float32, leave_out=["direct", "implicit_gemm", "mma", "depthwise"])
    else:
        check_exact(text, np.float32)
    if target.backend == "gpu" or target.variant in ("avx512", "wide"):  # for wgmma, and for pairs
        check_exact(text, jnp.bfloat16)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("text", BLOCKED)
def test_blocked_problems_are_exact(isa, text):
    for dtype in [np.float32, jnp.bfloat16][: 1 + (isa.variant in ("avx512", "wide"))]:
        check_exact(text, dtype, leave_out=["direct"])


@pytest.mark.sampled(5)
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float64])
@pytest.mark.parametrize("text", CUDA_TILED)
def test_tiled_problems_are_exact(backend, text, dtype):
    check_exact(text, dtype)


@pytest.mark.sampled(3, emulator=5)
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", TYPES[1:])
@pytest.mark.parametrize("text", REPRESENTATIVE)
def test_every_type_is_exact(target, text, dtype):
    check_exact(text, dtype)


@pytest.mark.sampled(2)
@pytest.mark.uses_lax
@pytest.mark.parametrize("text", [each for each in GEOMETRY + HARD if "000000" not in each])
def test_the_lax_fallback_is_exact(text):
    check_exact(text, np.float32, ["xla"])


@pytest.mark.sampled(9)
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("text", REPRESENTATIVE)
def test_random_floats_are_rounded_once(target, text, dtype):
    case = Case.parse(text)
    arrays = case.floats(dtype)
    expected = case.expected(*arrays)
    accumulator, bound = (np.float64, 1e-14) if dtype == np.float64 else (np.float32, 1e-6)
    for algorithm in own_algorithms(case, dtype, precision="highest"):
        options = {"algorithm": algorithm, "precision": "highest"}
        sums = three_passes(case, *arrays, out_dtype=accumulator, **options)
        results = three_passes(case, *arrays, **options)
        for unrounded, result, wanted in zip(sums, results, expected, strict=True):
            assert relative_error(unrounded, wanted) < bound, algorithm
            assert_exact(result, unrounded, dtype, algorithm)


@pytest.mark.long
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("text", GEOMETRY + CHANNELS + HARD + CUDA_TILED)
def test_every_case_in_every_type(target, text, dtype):
    check_exact(text, dtype)
