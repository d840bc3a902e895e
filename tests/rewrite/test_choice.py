"""Work that XLA runs faster stays in lax, and `report` says why."""

import jax
import jax.numpy as jnp
import jax.scipy.signal
import numpy as np
import pytest
from checks import lowered
from jax import lax
from programs import conv, kernels_in

from jaxconv import accelerate, report

pytestmark = pytest.mark.uses_lax


def repeated(step):
    return lambda u, *rest: lax.scan(lambda u, _: (u + step(u, *rest), None), u, length=9)[0]


def stencil(u, w):
    return jax.scipy.signal.convolve(u, w, "same", method="direct")


def pooled(u):
    return lax.reduce_window(u, -np.inf, lax.max, (3, 1), (1, 1), "SAME")


def whole_image(x):
    return lax.reduce_window(x, 0.0, lax.add, (1, 28, 28, 1), (1, 1, 1, 1), "VALID")


def ones(shapes):
    return [jnp.ones(shape) for shape in shapes]


@pytest.mark.parametrize(
    ("function", "shapes", "reason"),
    [
        (repeated(stencil), [(64,), (3,)], "so small a loop"),
        (repeated(stencil), [(65536,), (3,)], "fuses it with its neighbours"),
        (repeated(stencil), [(32, 32), (3, 3)], "fuses it with its neighbours"),
        (repeated(pooled), [(200, 4)], "fuses it with its neighbours"),
        (whole_image, [(4, 28, 28, 128)], "the whole image"),
        (jax.grad(lambda x: whole_image(x).sum()), [(4, 28, 28, 128)], "a broadcast"),
        (stencil, [(30,), (3,)], "less time than a call"),
        (conv, [(4, 64, 64, 3), (1, 1, 3, 3)], "so few channels"),
    ],
)
def test_what_stays(function, shapes, reason):
    arrays = ones(shapes)
    assert lowered(accelerate(function), *arrays) == lowered(function, *arrays)
    row = report(accelerate(function), *arrays).rows[-1]
    assert row.runs == "lax"
    assert reason in row.reason
    assert kernels_in(accelerate(function, algorithm="native"), *arrays)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (stencil, [(32, 32), (3, 3)]),
        (repeated(stencil), [(24, 24, 24), (3, 3, 3)]),
        (repeated(stencil), [(4096,), (64,)]),
        (repeated(conv), [(1, 32, 32, 1), (3, 3, 1, 1)]),
        (repeated(pooled), [(4000, 8)]),
        (conv, [(4, 64, 64, 3), (1, 1, 3, 16)]),
    ],
)
def test_what_is_ours(function, shapes):
    assert kernels_in(accelerate(function), *ones(shapes))


@pytest.mark.parametrize(("size", "operation"), [(3, "fprop"), (32, "fprop + 1 sum")])
def test_a_few_values_are_not_summed_in_a_tail(size, operation):
    mean = accelerate(lambda x, w: conv(x, w).mean((1, 2)))
    (row,) = report(mean, *ones([(2, size, size, 16), (3, 3, 16, 16)])).rows
    assert row.operation == operation


def test_an_axis_too_long_for_our_kernels_stays():
    signal, taps = jax.ShapeDtypeStruct((1, 2**31, 1), np.float32), jnp.ones((3, 1, 1))
    (row,) = report(accelerate(conv, algorithm="native"), signal, taps).rows
    assert (row.runs, row.reason) == ("lax", "an extent is over 2147483647")
