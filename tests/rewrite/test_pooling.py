"""Rerouted pooling gives lax's values and gradients, to the bit."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_trees_exact, integers, lowered
from jax import lax

from jaxconv import accelerate, export_checks
from jaxconv._core.problem import permuted

# x's shape, the window, the strides and the padding.
GEOMETRIES = [
    ((2, 9, 8, 115), (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)]),
    ((1, 70, 40, 48), (1, 3, 2, 1), (1, 1, 2, 1), "SAME"),
    ((3, 16, 7, 9), (1, 1, 2, 2), (1, 1, 2, 2), "VALID"),
    ((2, 23, 3), (1, 2, 1), (1, 5, 1), "VALID"),
    ((17, 11), (1, 4), (1, 1), [(0, 0), (5, 2)]),
    ((2, 2, 5, 6, 4, 16), (1, 1, 2, 3, 2, 1), (1, 1, 1, 2, 3, 1), "SAME"),
    ((2, 6, 5, 7, 8), (1, 3, 1, 2, 1), (1, 2, 1, 1, 1), "SAME"),
    ((2, 3, 9, 75), (1, 1, 3, 3), (1, 1, 2, 2), "SAME"),
    ((3, 4, 5, 41), (1, 2, 2, 4), (1, 1, 2, 3), [(0, 0), (0, 0), (1, 0), (6, 7)]),
    ((2, 5, 14, 14), (1, 1, 14, 14), (1, 1, 14, 14), "VALID"),
    ((2, 6, 7, 5), (1, 6, 7, 1), (1, 1, 1, 1), "VALID"),
    ((2, 6, 9, 5), (1, 2, 3, 1), (1, 2, 3, 1), "VALID"),
    ((2, 5, 37, 3), (1, 2, 5, 1), (1, 1, 1, 1), [(0, 0), (1, 0), (3, 1), (0, 0)]),
    ((2, 3, 90), (1, 1, 19), (1, 1, 17), "SAME"),
    ((1, 4, 20), (1, 7, 1), (1, 1, 1), "SAME"),
]


def pool(kind, geometry, **options):
    start, combine = {"max": (-np.inf, lax.max), "sum": (0.0, lax.add), "min": (np.inf, lax.min)}[
        kind
    ]
    return lambda x: lax.reduce_window(x, start, combine, *geometry[1:], **options)


def with_gradient(function):
    def run(x):
        y, pullback = jax.vjp(function, x)
        return y, *pullback(jnp.asarray(*integers(1, y.shape), y.dtype))

    return run


def kernels_in(function, x):
    text = lowered(function, x)
    return set(
        re.findall(r"@jaxconv_(?:fused_)?(\w+)_v", text)
        + re.findall(r"stablehlo.(reduce_window|select_and)", text)
    )


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=lambda each: str(each[0]))
@pytest.mark.parametrize("kind", ["max", "sum"])
def test_values_and_gradients_with_many_ties(kind, geometry):
    function, (x,) = pool(kind, geometry), integers(0, geometry[0])
    expected = jax.jit(with_gradient(function))(x)
    outside, inside = with_gradient(accelerate(function)), accelerate(with_gradient(function))
    for ours in (outside, inside):
        assert_trees_exact(jax.jit(ours)(x), expected)
        assert kernels_in(ours, x) <= (
            {"max_pool", "max_pool_gradient"} if kind == "max" else {"fprop", "dgrad"}
        )


def with_a_tail(function, axis):
    """The gradient goes through a mask, and is then summed along that axis and the others."""

    def run(x, mask):
        dx = with_gradient(function)(x)[1]
        dz = jnp.where(mask > 0, dx, 0)
        others = tuple(each for each in range(x.ndim) if each != axis % x.ndim)
        return dz, dz.sum(others, np.float32), dz.sum(axis, np.float32)

    return run


# Each has enough values for several threads, and the last two for prefetching.
WITH_TAILS = [
    ((17, 19, 18, 35), (1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
    ((1, 70, 40, 48), (1, 3, 2, 1), (1, 1, 2, 1), "SAME"),
    ((17, 23, 21, 16), (1, 2, 2, 1), (1, 5, 3, 1), "VALID"),
    ((17, 9, 30, 16), (1, 2, 2, 1), (1, 2, 2, 1), [(0, 0), (5, 7), (0, 0), (0, 0)]),
    ((17, 7, 6, 5, 24), (1, 3, 3, 2, 1), (1, 2, 1, 2, 1), [(0, 0), (4, 4), (3, 3), (0, 1), (0, 0)]),
    ((300, 4, 4, 16), (1, 2, 2, 1), (1, 2, 2, 1), "VALID"),
    ((17, 500, 12), (1, 4, 1), (1, 3, 1), "SAME"),
    ((17, 24, 24, 64), (1, 2, 2, 1), (1, 2, 2, 1), "VALID"),
    ((4, 96, 96, 64), (1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
]


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("geometry", WITH_TAILS, ids=lambda each: str(each[0]))
def test_a_gradient_runs_the_arithmetic_after_it(geometry, dtype):
    function = with_a_tail(pool("max", geometry), -1)
    arrays = [each.astype(dtype) for each in integers(0, geometry[0], geometry[0])]
    assert_trees_exact(jax.jit(accelerate(function))(*arrays), jax.jit(function)(*arrays))
    assert "jaxconv_fused_max_pool_gradient" in lowered(accelerate(function), *arrays)


def test_an_exported_gradient_has_no_tail():
    geometry = WITH_TAILS[0]
    function, arrays = with_a_tail(pool("max", geometry), -1), integers(0, *[geometry[0]] * 2)
    exported = jax.export.export(jax.jit(accelerate(function)), disabled_checks=export_checks())
    program = exported(*arrays)
    assert_trees_exact(program.call(*arrays), jax.jit(function)(*arrays))
    assert "jaxconv_max_pool_gradient" in program.mlir_module()


def test_a_gradient_of_planes_has_no_tail():
    geometry = GEOMETRIES[7]
    function, arrays = with_a_tail(pool("max", geometry), 1), integers(0, *[geometry[0]] * 2)
    assert_trees_exact(jax.jit(accelerate(function))(*arrays), jax.jit(function)(*arrays))
    assert "jaxconv_max_pool_gradient" in lowered(accelerate(function), *arrays)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
@pytest.mark.parametrize(
    "geometry", GEOMETRIES[:5] + GEOMETRIES[7:9] + GEOMETRIES[-3:], ids=lambda each: str(each[0])
)
def test_nan_and_infinity(isa, geometry, dtype):
    values = [np.nan, -np.inf, -np.inf, -np.inf, np.inf, 0, 1]
    x = np.random.default_rng(0).choice(values, geometry[0]).astype(dtype)
    function = pool("max", geometry)
    results = (jax.jit(with_gradient(each))(x) for each in (accelerate(function), function))
    assert_trees_exact(*results)


@pytest.mark.parametrize("kind", ["max", "sum"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2), (0, 3, 2, 1)])
def test_dilated_windows_and_crops(kind, order):
    axes = (2, 12, 11, 5), (1, 3, 2, 1), (1, 2, 1, 1), [(0, 0), (-1, 2), (3, -2), (0, 0)]
    *geometry, dilation = (permuted(each, order) for each in (*axes, (1, 2, 3, 1)))
    function, (x,) = pool(kind, geometry, window_dilation=dilation), integers(0, geometry[0])
    assert_trees_exact(accelerate(function)(x), function(x))
    assert "reduce_window" not in kernels_in(accelerate(function), x)


@pytest.mark.parametrize("gaps", [(1, 2, 1), (2, 3, 1), (1, 1, 2)])
def test_sums_of_a_dilated_input(gaps):
    function, (x,) = pool("sum", GEOMETRIES[3], base_dilation=gaps), integers(0, GEOMETRIES[3][0])
    assert_trees_exact(accelerate(function)(x), function(x))


def test_planes_are_not_transposed():
    function, (x,) = with_gradient(pool("max", GEOMETRIES[2])), integers(0, GEOMETRIES[2][0])
    assert "transpose" not in lowered(accelerate(function), x)


LEFT_TO_LAX = {
    "integers": (
        lambda x: lax.reduce_window(x.astype(int), 0, lax.add, (1, 2, 1), (1, 1, 1), "SAME")
    ),
    "minima": with_gradient(pool("min", GEOMETRIES[3])),
    "one_channel": lambda x: pool("max", GEOMETRIES[3])(x[..., :1]),
    "every_axis": pool("max", (None, (2, 2, 2), (1, 1, 1), "VALID")),
    "dilated_input": pool("max", GEOMETRIES[3], base_dilation=(1, 2, 1)),
    "cumulative": pool("sum", (None, (1, 23, 1), (1, 1, 1), [(0, 0), (22, 0), (0, 0)])),
    "empty": pool("max", (None, (1, 30, 1), (1, 1, 1), "VALID")),
}


@pytest.mark.parametrize("name", LEFT_TO_LAX)
def test_what_has_no_kernel_stays_in_lax(name):
    function, (x,) = LEFT_TO_LAX[name], integers(0, GEOMETRIES[3][0])
    assert_trees_exact(jax.jit(accelerate(function))(x), function(x))
    assert kernels_in(accelerate(function), x) == kernels_in(function, x)


def test_transformations():
    function, (x,) = pool("max", GEOMETRIES[3]), integers(0, GEOMETRIES[3][0])

    def squares(f):
        return lambda x: jnp.square(f(x)).sum()

    for transform in (
        lambda f: lambda x: jax.jvp(f, (x,), (x[::-1],)),
        lambda f: jax.grad(squares(jax.grad(squares(f)))),
        lambda f: lambda x: jax.vmap(with_gradient(f), 2)(jnp.stack([x, -x], 2)),
        functools.partial(jax.jit, inline=False),
    ):
        assert_trees_exact(jax.jit(transform(accelerate(function)))(x), transform(function)(x))
