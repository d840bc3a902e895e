"""Layers in int8 that have no sum over channels pack neighbouring taps into their words."""

import numpy as np
import pytest
from checks import anything, assert_exact, one_pass

from jaxconv._tools.case import Case

pytestmark = pytest.mark.in_int8


def check(text, algorithm):
    """With every value of a byte, since a sign must not leak into its neighbour."""
    case = Case.parse(text)
    arrays = [anything(n, shape, np.int8) for n, shape in enumerate((case.x, case.w, case.y))]
    for name, expected in zip(("fprop", "dgrad"), case.expected(*arrays), strict=False):
        assert_exact(one_pass(name, case, *arrays, algorithm=algorithm), expected, np.int32, name)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "text",
    [
        "2x9x16x20 k3 g20 p1",
        "1x8x15x32 k5 g32 p2 flip",
        "1x9x14x16 k4x3 g16 p2,1",
        "1x9x14x16 k2x3 g16 p1",
        "1x12x13x17 k7 g17 p3",
        "1x11x29x16 k3 g16 s2 p1",
        "1x11x29x16 k3 g16 s2x1 d1x3 p4",
        "1x9x9x16 k21 g16 p10",
        "1x4x5x9x16 k3 g16 p1 circular",
        "1x9x300x1204 k3 g1204 p1",
        "2x45x16 k3 g16 p1",
        "2x45x24 k5 g24 s2 p4:0",
        "1x70x16 k31 g16 d2 p30",
    ],
)
def test_four_rows_of_a_depthwise_filter(isa, text):
    check(text, "depthwise/sliding")


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "text",
    [
        "1x9x50x1 k5 p2",
        "2x9x70x1 k3x4 o3 s2 p1 flip",
        "1x5x99x3 k2x7 g3 s1x3 p3",
        "1x5x60x2 k3 g2 d2 s2 p2",
        "1x900x1 k500 p20",
    ],
)
def test_pairs_of_taps_along_a_row(isa, text):
    check(text, "depthwise/rows")
