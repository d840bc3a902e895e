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


def sums(window, strides):
    return lambda x: lax.reduce_window(x, 0.0, lax.add, window, strides, "VALID")


def lags(x, y):
    return jnp.correlate(x, y, "valid")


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
        (conv, [(9, 64, 64, 16), (1, 1, 16, 15)], "so few channels"),
        (conv, [(4, 64, 64, 16), (1, 1, 16, 7)], "so few channels"),
        (conv, [(4, 64, 64, 3), (1, 1, 3, 8)], "so few channels"),
        (sums((1, 3, 1, 1), (1, 3, 1, 1)), [(8, 30, 30, 16)], "so few pixels"),
        (conv, [(2, 8, 8, 12), (1, 1, 12, 12)], "less time than a call"),
        (repeated(conv), [(1, 1, 1, 512), (1, 1, 512, 512)], "fuses it with its neighbours"),
        (lags, [(2000,), (1990,)], "a few windows"),
        (jax.grad(lambda x, y: lags(x, y).sum()), [(2000,), (1990,)], "a few windows"),
        (jax.grad(lambda x, y: lags(x, y).sum(), 1), [(2000,), (1990,)], "a few windows"),
        (lags, [(2000,), (2,)], "two weights"),
        (pooled, [(200, 4)], "less time than a call"),
        (sums((1, 3, 1), (1, 1, 1)), [(8, 500, 16)], "short windows"),
        (sums((1, 1, 7), (1, 1, 1)), [(8, 100, 20)], "few or far apart"),
        (sums((1, 1, 20), (1, 1, 20)), [(8, 16, 500)], "few or far apart"),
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
        (conv, [(9, 64, 64, 16), (1, 1, 16, 16)]),
        (conv, [(9, 64, 64, 17), (1, 1, 17, 9)]),
        (conv, [(8, 64, 64, 16), (1, 1, 16, 15)]),
        (conv, [(8, 64, 64, 4), (1, 1, 4, 8)]),
        (conv, [(1, 1, 1, 512), (1, 1, 512, 512)]),
        (repeated(conv), [(1, 8, 8, 64), (1, 1, 64, 64)]),
        (lags, [(2000,), (1000,)]),
        (sums((1, 2, 2, 1), (1, 2, 2, 1)), [(8, 32, 32, 16)]),
        (sums((1, 3, 3, 1), (1, 1, 1, 1)), [(8, 32, 32, 16)]),
    ],
)
def test_what_is_ours(function, shapes):
    assert kernels_in(accelerate(function), *ones(shapes))


@pytest.mark.parametrize(("size", "operation"), [(3, "fprop"), (32, "fprop + 1 sum")])
def test_a_few_values_are_not_summed_in_a_tail(size, operation):
    mean = accelerate(lambda x, w: conv(x, w).mean((1, 2)))
    (row,) = report(mean, *ones([(2, size, size, 16), (3, 3, 16, 16)])).rows
    assert row.operation == operation


@pytest.mark.parametrize(("channels", "is_ours"), [(4, False), (64, True)])
def test_a_few_channels_are_not_summed_alone(channels, is_ours):
    norms = accelerate(lambda x, w: jnp.square(conv(x, w)[::-1]).sum(-1))
    listed = report(norms, *ones([(2, 32, 32, 4), (3, 3, 4, channels)])).rows
    assert any("sum" in each.operation for each in listed) == is_ours


def test_an_axis_too_long_for_our_kernels_stays():
    signal, taps = jax.ShapeDtypeStruct((1, 2**31, 1), np.float32), jnp.ones((3, 1, 1))
    (row,) = report(accelerate(conv, algorithm="native"), signal, taps).rows
    assert (row.runs, row.reason) == ("lax", "an extent is over 2147483647")


@pytest.mark.uses_lax
@pytest.mark.parametrize("devices", [1, 2])
def test_no_grouped_layer_is_left_for_xla_to_partition(devices):
    def layer(x):
        return lax.conv_general_dilated(x, x[0, :, None, :3], (1,), "SAME", feature_group_count=4)

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:devices], "a")
    x = jax.device_put(np.ones((2, 4, 4), np.float32), jax.NamedSharding(mesh, jax.P("a")))
    text = jax.jit(accelerate(layer)).lower(x).as_text()
    assert ("stablehlo.convolution" in text) == (devices == 1)
