"""Sharded pixels exchange halos, and sharded channels stay where they are."""

import collections
import re

import jax
import numpy as np
import pytest
from checks import assert_trees_close, assert_trees_exact, integers, output_of
from flax import linen
from jax import NamedSharding, P, lax
from jax.sharding import AxisType
from programs import step_of
from test_sharding import mesh_of

import jaxconv

NUMBERS = ("NHWC", "HWIO", "NHWC")
MODES = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)


def collectives(compiled):
    kinds = "all-gather|all-reduce|all-to-all|collective-permute"
    return collections.Counter(re.findall(rf" ({kinds})(?:-start)?\(", compiled.as_text()))


def run_sharded(function, arrays, specs, mesh):
    """Returns the results, and the collectives that they took."""
    with jax.set_mesh(mesh):
        placed = [jax.device_put(each, spec) for each, spec in zip(arrays, specs, strict=True)]
        compiled = jax.jit(function).lower(*placed).compile()
        return compiled(*placed), collectives(compiled)


@pytest.mark.sampled(7, emulator=31)
@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize("on", ["cpu", pytest.param("emulator", marks=pytest.mark.on_emulator)])
def test_any_geometry_exchanges_halos(on, seed):
    rng = np.random.default_rng(seed)

    def draw(*choices):
        return tuple(map(int, rng.choice(choices, 2)))

    groups, mode = (
        int(rng.choice([1, 2, 4])),
        ["zeros", "circular", "reflect", "replicate"][seed % 4],
    )
    options = {
        "stride": draw(1, 1, 2, 3),
        "dilation": draw(1, 1, 2),
        "padding": list(zip(draw(-1, 0, 1, 5), draw(2, 3, 4), strict=True)),
        "padding_mode": mode,
        "groups": groups,
        "activation": "relu",
    }
    layer = jaxconv.conv_transpose if seed % 5 == 0 and mode == "zeros" else jaxconv.conv
    arrays = integers(seed, (2, *draw(8, 12, 20), 4), (*draw(1, 2, 3, 5), 4 // groups, 4), 4)
    step = step_of(lambda *each: layer(*each, **options))
    spec = [P(None, ("a", "b")), P(None, "b", "a"), P("a", None, "b"), P(None, "a")][seed // 4 % 4]
    mesh = mesh_of(AxisType.Auto, a=2, b=2)
    results, seen = run_sharded(step, arrays, (spec, P(), P()), mesh)
    assert_trees_exact(results, jax.jit(step)(*arrays))
    if all(size % 4 == 0 for size in results[0].shape[1:3]):  # else JAX gathers what it returns
        assert not seen["all-gather"]


def stock(x, w, stride=1, groups=1):
    return lax.conv_general_dilated(x, w, (stride,) * 2, "SAME", None, None, NUMBERS, groups)


LAYERS = {
    "pixels": ({}, P(None, "a", "b"), P()),
    "strided_pixels": ({"stride": 2}, P("b", "a"), P()),
    "depthwise_channels": ({"groups": 8}, P(None, None, None, "a"), P(None, None, None, "a")),
    "output_channels": ({}, P("a"), P(None, None, None, "b")),
    "input_channels": ({}, P(None, None, None, "a"), P(None, None, "a")),
    "groups": ({"groups": 2}, P(None, "b", None, "a"), P(None, None, None, "a")),
    "sharded_filter": ({}, P("a"), P(None, None, None, "a")),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("inside", [False, True], ids=["grad_outside", "grad_inside"])
def test_rerouting_gathers_no_more_than_lax(inside, name):
    options, *specs = LAYERS[name]
    arrays = integers(0, (4, 16, 8, 8), (3, 3, 8 // options.get("groups", 1), 8))
    mesh = mesh_of(AxisType.Auto, a=2, b=2)

    def layer(x, w):
        return stock(x, w, **options)

    ours = jaxconv.accelerate(step_of(layer)) if inside else step_of(jaxconv.accelerate(layer))
    results, seen = run_sharded(ours, arrays, specs, mesh)
    expected, in_lax = run_sharded(step_of(layer), arrays, specs, mesh)
    assert_trees_exact(results, jax.jit(step_of(layer))(*arrays))
    assert seen["all-gather"] <= in_lax["all-gather"]
    assert results[0].sharding.is_equivalent_to(expected[0].sharding, 4)


@MODES
@pytest.mark.parametrize("name", ["depthwise_channels", "output_channels"])
def test_sharded_channels_need_no_collective_forwards(name, axis_type):
    options, *specs = LAYERS[name]
    arrays = integers(0, (4, 16, 8, 8), (3, 3, 8 // options.get("groups", 1), 8))
    mesh = mesh_of(axis_type, a=2, b=2)
    y, seen = run_sharded(lambda x, w: jaxconv.conv(x, w, **options), arrays, specs, mesh)
    assert_trees_exact(y, stock(*arrays, **options))
    assert (seen, y.sharding.spec[3]) == ({}, specs[1][3])


@MODES
def test_a_volume_stays_sharded(axis_type):
    arrays = integers(0, (1, 16, 4, 4, 2), (3, 3, 3, 2, 2))
    step = step_of(lambda x, w: jaxconv.conv(x, w, stride=2, padding_mode="circular"))
    results, seen = run_sharded(step, arrays, (P(None, "a"), P()), mesh_of(axis_type, a=4))
    assert_trees_exact(results, jax.jit(step)(*arrays))
    assert seen.keys() == {"collective-permute", "all-reduce"}
    assert [each.sharding.spec[1] for each in results[:2]] == ["a", "a"]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("spec", [P(None, "a", "b"), P("a", None, None, "b")], ids=str)
@pytest.mark.parametrize("norm", [linen.BatchNorm(False), linen.GroupNorm(2), linen.LayerNorm()])
def test_a_fused_block_gathers_no_more_than_lax(norm, spec):
    def pool(x):
        return linen.avg_pool(linen.max_pool(x, (3, 3), (2, 2), "SAME"), (2, 2), (2, 2))

    model = linen.Sequential([linen.Conv(8, (3, 3), use_bias=False), norm, linen.silu, pool])
    x = jax.random.normal(jax.random.key(0), (2, 16, 8, 4))
    variables = model.init(jax.random.key(0), x)

    def loss(params, x):
        return (model.apply(variables | {"params": params}, x, mutable=True)[0] ** 3).sum()

    arguments, mesh = ((variables["params"], x), (P(), spec)), mesh_of(AxisType.Auto, a=2, b=2)
    results, seen = run_sharded(jax.grad(jaxconv.accelerate(loss), (0, 1)), *arguments, mesh)
    expected, in_lax = run_sharded(jax.grad(loss, (0, 1)), *arguments, mesh)
    assert_trees_close(results, expected)
    assert seen["all-gather"] <= in_lax["all-gather"]


def test_a_sharded_time_axis_stays_causal():
    x, w = np.ones((4, 1024, 64), np.float32), np.ones((3, 64, 64), np.float32)
    x[:, 514] = np.nan
    placed = jax.device_put(x, NamedSharding(mesh_of(AxisType.Auto, a=4), P(None, "a")))
    y = jax.jit(lambda x: jaxconv.conv(x, w, padding="CAUSAL"))(placed)
    assert (np.asarray(y)[:, 2:514] == 192).all()


def test_a_sharded_program_hits_the_persistent_cache(tmp_path):
    code = """
import jax, jax.numpy as jnp, jaxconv
jax.monitoring.register_event_listener(lambda event, **_: "cache_hits" in event and print("hit"))
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "a"), jax.P(None, "a"))
x = jax.ShapeDtypeStruct((1, 8, 2), "float32", sharding=sharding)
jax.jit(jaxconv.conv).lower(x, jax.ShapeDtypeStruct((3, 2, 2), "float32")).compile()
"""
    environment = {
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert [output_of("-c", code, **environment) for _ in range(2)] == ["", "hit\n"]
