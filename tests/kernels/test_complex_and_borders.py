"""Complex numbers and padding modes."""

import jax
import numpy as np
import pytest
from checks import (
    assert_trees_exact,
    calls_in,
    check_exact,
    integers,
    lowered,
    task_of,
    three_passes,
    with_gradients,
)
from jax import lax

import jaxconv
from jaxconv._core.notation import notation
from jaxconv._tools.case import Case


@pytest.mark.sampled(1, emulator=4)
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("text", ["2x7x6x4 k3x2 o6 s2x1 p1 g2 flip", "1x40x5 k4 p2 g5 reflect"])
def test_complex_passes_are_exact_in_the_real_kernels(backend, x64, text, dtype):
    case = Case.parse(text)
    real, imaginary = case.integers(np.float64), integers(1, case.x, case.w, case.y)
    arrays = [(a + 1j * b).astype(dtype) for a, b in zip(real, imaginary, strict=True)]
    # Each pass is bilinear: (a + ib)(c + id) = ac - bd + i((a + b)(c + d) - ac - bd).
    parts = [case.expected(*each) for each in (real, imaginary, map(np.add, real, imaginary))]
    program = jax.jit(lambda *each: three_passes(case, *each, algorithm="native"))
    for result, ac, bd, both in zip(program(*arrays), *parts, strict=True):
        expected = (ac - bd + 1j * (both - ac - bd)).astype(dtype)
        np.testing.assert_array_equal(result, expected, strict=True)


def test_complex_gradients_are_laxs():
    x, w, bias, dy = (a + 1j * a[::-1] for a in integers(0, (2, 3, 9), (4, 3, 3), 4, (2, 4, 9)))

    def stock(x, w, bias):
        return lax.conv_general_dilated(x, w, (1,), "SAME") + bias[:, None]

    def ours(*arrays):
        return jaxconv.conv(*arrays, layout="channels_first")

    expected = with_gradients(stock, dy, x, w, bias)
    for function in (ours, jaxconv.accelerate(stock)):
        step = jax.jit(lambda *arrays, f=function: with_gradients(f, dy, *arrays))
        jax.tree.map(np.testing.assert_array_equal, step(x, w, bias), expected)
        assert calls_in(lowered(step, x, w, bias)).total() == 3
    assert jaxconv.explain(x, w, layout="channels_first").fprop.algorithm != "xla"


@pytest.mark.parametrize(
    "text",
    [
        "2x5x3 k4 p7:9 symmetric",
        "1x1x4x2 k3 s2 p2,-1:3 symmetric",
        "2x5x4x3 k3 o2 p2 circular,zeros",
        "1x3x4x5x2 k2 d2 p3,1:-1,2 reflect,symmetric,replicate",
    ],
)
def test_symmetric_and_a_mode_per_axis(text):
    check_exact(text, np.float32, ["auto"])
    assert Case.parse(notation(task_of("fprop", text))).geometry == Case.parse(text).geometry


def test_modes_are_checked():
    x, w = integers(0, (4, 4, 1), (3, 3, 1, 1))
    same = [jaxconv.conv(x, w, padding_mode=each) for each in ("reflect", ["reflect"] * 2)]
    assert_trees_exact(*same)
    with pytest.raises(ValueError, match="one for each of the 2 spatial axes"):
        jaxconv.conv(x, w, padding_mode=["reflect"])
    with pytest.raises(ValueError, match=r"padding_mode must be one of .* got 'wrap'"):
        jaxconv.conv(x, w, padding_mode=["reflect", "wrap"])


@pytest.mark.parametrize("text", ["k3 p1 circular", "k3 g32 p1 circular", "k3 p1 reflect"])
def test_the_cpu_kernels_read_borders_with_no_copy(text):
    case = Case.parse(f"4x32x32x32 {text}")
    program = lowered(lambda *arrays: three_passes(case, *arrays), *case.floats())
    assert "tensor<4x32x32x32xf32>" in program
    assert "tensor<4x34x34x32xf32>" not in program
