"""`jaxconv.boolean` against NumPy."""

import jax
import numpy as np
import pytest
from checks import calls_in, lowered

import jaxconv
from jaxconv import boolean
from jaxconv._runtime import backends

BINARY = ["logical_and", "logical_or", "logical_xor"]


def masks(*shapes):
    rng = np.random.default_rng(0)
    return [np.asarray(rng.random(shape) < 0.5) for shape in shapes]


def assert_same(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)


@pytest.mark.parametrize(
    "shapes",
    [
        ((), ()),
        ((37,), ()),
        ((1, 1), (1,)),
        ((5, 33), (5, 33)),
        ((5, 1), (70,)),
        ((2, 1, 3, 1, 4), (5, 1, 6, 4)),
        ((3, 4, 1, 1, 5), (1, 1, 6, 7, 5)),
        ((0, 3), (1, 3)),
        ((701, 1), (1, 303)),
        ((1_100_001,), (1_100_001,)),
    ],
    ids=str,
)
def test_broadcasting(backend, shapes):
    x, y = masks(*shapes)
    assert_same(boolean.logical_not(x), np.logical_not(x))
    for name in BINARY:
        assert_same(getattr(boolean, name)(x, y), getattr(np, name)(x, y))
        assert_same(getattr(boolean, name)(y, x), getattr(np, name)(y, x))


def test_anything_but_zero_is_true(backend):
    x = np.array([0, -0.0, 0.5, np.nan, -np.inf])
    assert_same(boolean.logical_and(x, [[256], [0]]), np.logical_and(x, [[256], [0]]))
    assert_same(boolean.logical_not(np.array([1j, 0])), [False, True])
    assert_same(boolean.logical_xor(True, False), True)


@pytest.mark.parametrize("levels", [[(0, 0)], [(1, None)], [(None, 0)], [(0, None), (1, 0)]])
def test_vmap(backend, levels):
    x, y = masks((4, 4, 3), (4, 1))
    ours, theirs = boolean.logical_xor, jax.numpy.logical_xor
    for in_axes in levels:
        ours, theirs = jax.vmap(ours, in_axes), jax.vmap(theirs, in_axes)
    assert_same(jax.jit(ours)(x, y), theirs(x, y))
    assert calls_in(lowered(ours, x, y, platform="cpu")) == {"logical": 1}


@pytest.mark.parametrize(
    "platform", ["cpu", pytest.param("cuda", marks=pytest.mark.needs("cuda_build"))]
)
def test_broadcasts_are_not_materialised(platform):
    text = lowered(boolean.logical_or, *masks((50, 1), (1, 60)), platform=platform)
    (call,) = (line for line in text.splitlines() if "custom_call" in line)
    assert "(tensor<50x1xi1>, tensor<1x60xi1>) -> tensor<50x60xi1>" in call


def test_other_platforms_get_lax():
    assert "stablehlo.or" in lowered(boolean.logical_or, *masks(3, 3), platform="tpu")


def test_a_mask_may_select_inside_a_gradient():
    def total(x):
        return jax.numpy.where(boolean.logical_and(x, x < 2), x, 0).sum()

    assert jax.grad(total)(np.arange(3.0)).tolist() == [0, 1, 0]


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_masks(axis_type):
    x, y = masks((8, 3), (3,))
    mesh = jax.make_mesh((4,), ("batch",), (axis_type,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        sharded = jax.device_put(x, jax.P("batch"))
        assert_same(boolean.logical_or(sharded, y), x | y)
        mapped = jax.shard_map(
            boolean.logical_or, in_specs=(jax.P("batch"), jax.P()), out_specs=jax.P("batch")
        )
        assert_same(mapped(sharded, y), x | y)


def test_export():
    x, y = masks((4, 1), (3,))
    export = jax.export.export(
        jax.jit(boolean.logical_and), disabled_checks=jaxconv.export_checks()
    )
    assert_same(export(x, y).call(x, y), x & y)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"broadcast together, got shapes \[\(2,\), \(3,\)\]"):
        boolean.logical_and(*masks(2, 3))
    with pytest.raises(TypeError, match="y must be an array"):
        boolean.logical_or([True], None)


@pytest.mark.parametrize(
    ("operands", "function", "message"),
    [
        (masks(3, 3), "nand", "must be not, and, or or xor"),
        (masks(3, 3), "not", "one operand"),
        (masks(3), "and", "the others two"),
        (masks(3, 2), "and", "must broadcast"),
        (masks(3, ()), "and", "result's rank"),
        ([np.ones(3, np.uint8)], "not", "type bool"),
        (masks(3), 7, "attribute 'function'"),
    ],
)
def test_the_handler_checks_its_call(backend, operands, function, message):
    native = backends.for_platform("cuda" if backend.backend == "gpu" else "cpu")
    call = jax.ffi.ffi_call(native.target("logical"), jax.ShapeDtypeStruct((3,), bool))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"jaxconv: .*{message}"):
        np.asarray(call(*operands, function=function))
