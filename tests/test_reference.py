"""The oracle itself, against sums small enough to do by hand."""

import numpy as np
import pytest
import reference
from cases import GEOMETRY, Case


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", [21, 32, 43]),
        ("flip", [12, 23, 34]),
        ("s2", [21, 43]),
        ("d2", [31, 42]),
        ("p1:-1", [10, 21, 32]),
        ("p2:-3 circular", [43, 14]),
        ("p2:-3 reflect", [23, 12]),
        ("p-3:2 replicate", [44, 44]),
    ],
)
def test_known_values(words, expected):
    geometry = Case.parse(f"1x4x1 k2 {words}").geometry
    x, w = np.reshape([1, 2, 3, 4], (1, 4, 1)), np.reshape([1, 10], (2, 1, 1))
    assert reference.fprop(x, w, geometry).ravel().tolist() == expected


def test_groups_keep_apart():
    x, w = np.array([[1, 2, 3, 4]]), np.array([[1, 100], [10, 1000]])
    assert reference.fprop(x, w, Case.parse("1x4 o2 g2").geometry).tolist() == [[21, 4300]]


@pytest.mark.parametrize("text", GEOMETRY)
def test_the_passes_are_adjoint(text):
    case = Case.parse(text)
    x, w, dy = case.integers(np.float64)
    y, dx, dw = case.expected(x, w, dy)
    assert np.vdot(y, dy) == np.vdot(x, dx) == np.vdot(w, dw)
