"""fprop gives the moments of its result as it writes it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import check_moments, eligible_by_pass, lowered, task_of

from jaxconv._core import tallied
from jaxconv._tools.case import Case

PROBLEMS = {
    "one pixel": "3x1x1x40 o70",
    "regions of several samples": "9x5x5x24 k1 o300",
    "regions of a sample, and ragged columns": "2x47x51x8 k3 o37 p1",
    "several bands of a region": "1x700x3 o5",
    "slices and rounds": "2x7x7x700 k3 o48 p1",
    "groups": "2x21x19x48 k3 o36 g3 s2 p1",
    "depthwise, in blocks": "2x37x39x404 k3 g404 p1",
    "depthwise, in lines": "3x20x37x20 k3 g20 d2 p2",
    "depthwise with one tap": "2x9x9x20 g20",
    "batches of tiles that span samples": "7x18x22x32 k3 o40 p1",
    "dilated tiles of a volume": "2x7x9x13x16 k3 d1x2x2 p2",
    "a copied border": "2x9x40x2 k3 p1 reflect",
    "four axes": "2x3x3x4x5x2 k2",
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
@pytest.mark.parametrize("name", PROBLEMS)
def test_every_kernel(isa, name, dtype):
    text = PROBLEMS[name]
    check_moments(text, dtype, eligible_by_pass(Case.parse(text), dtype)["fprop"])


@pytest.mark.parametrize("text", ["4x40x40x16 o24", "4x40x40x16 g16"])
def test_an_offset_costs_no_digits(isa, text):
    x, w, _ = Case.parse(text).floats(np.dtype(np.float32))
    task = task_of("fprop", text)
    y, moments = tallied.bind(task, x + 1000, np.abs(w) + 0.5)
    np.testing.assert_allclose(moments[:, 1], np.asarray(y, float).var((1, 2)) * 1600, 1e-5)


def test_replicas_and_samples_have_their_own():
    text = "3x12x12x8 k3 o20"
    task, (x, w, _) = task_of("fprop", text), Case.parse(text).integers(np.float32)
    xs, ws = np.stack([x, -2 * x]), np.stack([w, 3 * w])
    for axes, arrays in {(0, None): (xs, w), (None, 0): (x, ws), (0, 0): (xs, ws)}.items():
        ours = jax.vmap(lambda *each: tallied.bind(task, *each), axes)
        assert lowered(ours, *arrays).count("@jaxconv_") == 1
        y, moments = ours(*arrays)
        np.testing.assert_allclose(moments, tallied.moments_of(task).reference(y)[0], 1e-5, 1e-3)


def test_the_sums_are_the_same_each_time():
    text = "4x56x56x32 o96"
    task, (x, w, _) = task_of("fprop", text), Case.parse(text).floats(np.dtype(np.float32))
    assert len({np.asarray(tallied.bind(task, x, w)[1]).tobytes() for _ in range(20)}) == 1
