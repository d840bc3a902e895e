"""Indices past 32 bits. The emulator runs only the last blocks, which hold the far corner."""

import jax.numpy as jnp
import numpy as np
import pytest
from checks import EMULATOR, assert_exact, assert_right, eligible_by_pass, one_pass

import jaxconv
from jaxconv._tools.case import Case

SIDE = 32800  # with 2 channels, more than 2**31 elements in one sample


def corner_of_ones():
    x = np.zeros((1, SIDE, SIDE, 2), np.float16)
    x[0, -3:, -3:] = 1
    return jnp.asarray(x)


def check_far_corner(algorithms):
    x, w = corner_of_ones(), jnp.ones((3, 3, 1, 2), np.float16)
    for algorithm in algorithms:
        for function in (jaxconv.conv, jaxconv.conv_transpose):
            y = np.asarray(function(x, w, padding=1, groups=2, algorithm=algorithm))
            assert_exact(y[0, -1, -2:], [[6, 6], [4, 4]], note=algorithm)
            del y


@pytest.mark.on_emulator
def test_the_last_blocks_of_a_sample_beyond_32_bits():
    EMULATOR.module.set_options(last_blocks=4)
    check_far_corner(["depthwise", "implicit_gemm", "mma"])


@pytest.mark.on_emulator
def test_the_last_blocks_of_a_huge_implicit_matrix():
    EMULATOR.module.set_options(last_blocks=1)
    x, w = jnp.ones((1, 1100, 1100, 1)), jnp.ones((64, 64, 1, 1))
    for algorithm in ("depthwise", "implicit_gemm", "mma"):
        assert jaxconv.conv(x, w, padding="VALID", algorithm=algorithm)[0, -1, -1, 0] == 4096


@pytest.mark.long
def test_wgrad_reaches_beyond_32_bits(backend):
    x, dy = corner_of_ones(), jnp.ones((1, 1, 1, 2), np.float16)
    options = {"padding": [(3 - SIDE, 0)] * 2, "groups": 2}
    for algorithm in jaxconv.explain(x, jnp.ones((3, 3, 1, 2), x.dtype), **options).wgrad.able[:-1]:
        dw = jaxconv.wgrad(x, dy, (3, 3, 1, 2), algorithm=algorithm, **options)
        assert_right(algorithm, dw, np.ones(dw.shape), np.float16)


@pytest.mark.long
def test_a_whole_implicit_matrix_beyond_32_bits():
    case = Case.parse("1x1100x1100x1 k64 pVALID")
    arrays = [jnp.ones(shape) for shape in (case.x, case.w, case.y)]
    overlaps = np.convolve(np.ones(1037), np.ones(64))
    expected = (4096, np.outer(overlaps, overlaps)[..., None], 1037**2)
    for (name, able), wanted in zip(eligible_by_pass(case).items(), expected, strict=True):
        for algorithm in able[1:]:
            result = one_pass(name, case, *arrays, algorithm=algorithm)
            assert_exact(result, np.broadcast_to(wanted, result.shape), note=algorithm)


@pytest.mark.long
def test_a_whole_sample_beyond_32_bits():
    check_far_corner(["auto", "depthwise/groups", "im2col"])
