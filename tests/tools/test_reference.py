"""The oracle, against sums small enough to do by hand, and the notation of problems."""

import numpy as np
import pytest
from cases import GEOMETRY
from checks import task_of

from jaxconv._core.notation import notation
from jaxconv._tools import reference
from jaxconv._tools.case import Case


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


@pytest.mark.parametrize("text", GEOMETRY)
def test_a_problem_is_written_as_it_is_read(text):
    case, again = Case.parse(text), Case.parse(notation(task_of("dgrad", text)))
    assert (again.x, again.w, again.y, again.geometry) == (case.x, case.w, case.y, case.geometry)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not enough values"),
        ("8", "needs a batch and channels"),
        ("1x8x8x4 k3x3x3", "one for each of 2 axes"),
        ("1x8x4 s0", "at least 1"),
        ("1x8x4 g3", "must divide"),
        ("1x8x4 pFULL", "'FULL'"),
        ("1x8x4 wrap", "no word starts with 'w'"),
    ],
)
def test_a_bad_problem_is_refused(text, cause):
    with pytest.raises(ValueError, match=f"is not a problem such as .*{cause}"):
        Case.parse(text)
