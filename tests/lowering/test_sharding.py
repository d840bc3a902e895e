"""Several devices: a sharded batch stays where it is, and any other sharding is still right."""

import concurrent.futures
import functools
import re
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_exact, assert_trees_exact, integers, python
from jax import NamedSharding, P, lax
from jax.sharding import AxisType

import jaxconv

X = (8, 6, 6, 4)


def with_functions(params, x):
    y = jaxconv.conv(x, params[0], params[1], stride=2, padding=1, activation="relu")
    y = jaxconv.conv(y, params[2], groups=2, padding_mode="circular", residual=y)
    return jaxconv.conv_transpose(y, params[3], stride=2, groups=4)


def with_lax(params, x, conv=lax.conv_general_dilated):
    numbers = ("NHWC", "HWIO", "NHWC")
    y = conv(x, params[0], (2, 2), "SAME", dimension_numbers=numbers) + params[1]
    y = conv(y, params[2], (1, 1), "SAME", dimension_numbers=numbers, feature_group_count=2)
    return conv(y, params[3], (1, 1), [(1, 1)] * 2, (2, 2), None, numbers, feature_group_count=4)


MODELS = {
    "functions": with_functions,
    "vmap": jax.vmap(with_functions, (None, 0)),
    "drop_in": lambda params, x: with_lax(params, x, jaxconv.conv_general_dilated),
    "accelerate": jaxconv.accelerate(with_lax),
}
PARAMS = integers(0, (3, 3, 4, 8), 8, (3, 3, 4, 8), (2, 2, 2, 8))


def step_of(model):
    return jax.grad(lambda params, x: jnp.abs(model(params, x)).sum(), (0, 1))


def mesh_of(axis_type, **sizes):
    types = (axis_type,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=jax.devices("cpu"))


def assert_only_reduces_parameters(compiled):
    text = compiled.as_text()
    assert "jaxconv_wgrad" in text
    assert not re.search(r" (all-gather|all-to-all|collective-permute|convolution)\S*\(", text)
    reduced = "".join(re.findall(r"= (.*) all-reduce(?:-start)?\(", text))
    sizes = [
        np.prod(list(map(int, each.split(",")))) for each in re.findall(r"\[([\d,]+)\]", reduced)
    ]
    assert sorted(sizes) == sorted(each.size for each in PARAMS)


@pytest.mark.sampled(1, emulator=7)
@pytest.mark.parametrize("mode", ["auto", "auto_2d", "explicit", "shard_map", "partial_shard_map"])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("on", ["cpu", pytest.param("emulator", marks=pytest.mark.on_emulator)])
def test_a_sharded_batch_is_never_gathered(on, name, mode):
    model = MODELS[name]
    (x,) = integers(1, X)
    expected = jax.jit(step_of(model))(PARAMS, x)
    axis_type = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    two_axes = mode in ("auto_2d", "partial_shard_map")
    mesh = mesh_of(axis_type, data=2, other=2) if two_axes else mesh_of(axis_type, data=4)
    if "shard_map" in mode:
        specs = {"in_specs": (P(), P("data")), "out_specs": P("data")}
        model = jax.shard_map(model, mesh=mesh, axis_names={"data"}, **specs)
    with jax.set_mesh(mesh):
        arguments = jax.device_put(PARAMS, P()), jax.device_put(x, P("data"))
        compiled = jax.jit(step_of(model)).lower(*arguments).compile()
        gradients = compiled(*arguments)
    assert_trees_exact(gradients, expected)
    assert gradients[1].sharding.spec[0] == "data"
    assert_only_reduces_parameters(compiled)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("wrap", [jax.jit, lambda step: step], ids=["jit", "eager"])
@pytest.mark.parametrize(
    ("x_spec", "w_spec"),
    [
        (P("data"), P(None, None, None, "model")),
        (P(None, "data", "model"), P()),
        (P(None, None, None, "model"), P(None, None, "data")),
    ],
    ids=str,
)
def test_other_shardings_are_right(x_spec, w_spec, wrap, axis_type):
    (x,) = integers(1, X)
    step = step_of(with_functions)
    expected = jax.jit(step)(PARAMS, x)
    with jax.set_mesh(mesh_of(axis_type, data=2, model=2)):
        params = [jax.device_put(each, w_spec if each.ndim > 1 else P()) for each in PARAMS]
        assert_trees_exact(wrap(step)(params, jax.device_put(x, x_spec)), expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_the_epilogue_of_wgrad_applies_once_after_the_shards_are_added(axis_type):
    x, dy, c = integers(0, (8, 99, 2), (8, 99, 3), (3, 2, 3), dtype=jnp.bfloat16)
    x, dy = np.abs(x), np.abs(dy)
    update = jax.jit(lambda x, dy, c: jaxconv.wgrad(x, dy, c.shape, alpha=3, beta=64, c=c))
    sharding = NamedSharding(mesh_of(axis_type, data=4), P("data"))
    assert_trees_exact(update(*jax.device_put((x, dy), sharding), c), update(x, dy, c))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_per_example_gradients_need_no_communication(axis_type):
    (x,) = integers(1, X)
    step = jax.jit(jax.vmap(step_of(with_functions), (None, 0)))
    expected = step(PARAMS, x)
    with jax.set_mesh(mesh_of(axis_type, data=4)):
        x = jax.device_put(x, P("data"))
        assert not re.search(r" all-\S*\(", step.lower(PARAMS, x).compile().as_text())
        assert_trees_exact(step(PARAMS, x), expected)


def test_accelerate_reaches_into_shard_map():
    (x,) = integers(1, X)
    mesh = mesh_of(AxisType.Auto, data=4)
    model = jax.shard_map(with_lax, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
    expected = step_of(with_lax)(PARAMS, x)
    x = jax.device_put(x, NamedSharding(mesh, P("data")))
    for step in (step_of(jaxconv.accelerate(model)), jaxconv.accelerate(step_of(model))):
        assert_only_reduces_parameters(jax.jit(step).lower(PARAMS, x).compile())
        assert_trees_exact(jax.jit(step)(PARAMS, x), expected)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", MODELS)
def test_a_shard_map_needs_no_jit(name):
    (x,) = integers(1, X)
    specs = {"in_specs": (P(), P("data")), "out_specs": P("data")}
    model = jax.shard_map(MODELS[name], mesh=mesh_of(AxisType.Auto, data=2), **specs)
    assert_exact(model(PARAMS, x), MODELS[name](PARAMS, x))
    assert_trees_exact(step_of(model)(PARAMS, x), step_of(MODELS[name])(PARAMS, x))


def test_out_sharding():
    x, w = integers(0, (8, 4, 9), (4, 4, 3))
    expected = lax.conv_general_dilated(x, w, (1,), "SAME")
    with jax.set_mesh(mesh_of(AxisType.Explicit, data=2, model=2)):
        x, w = jax.device_put(x, P("data")), jax.device_put(w, P("model"))
        y = jaxconv.conv_general_dilated(x, w, (1,), "SAME", out_sharding=P("data", "model"))
    assert jax.typeof(y).sharding.spec == P("data", "model", None)
    assert_trees_exact(y, expected)


def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    worker = functools.partial(
        python, "tests/lowering/distributed_step.py", address, PYTHONPATH=".:tests/support"
    )
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for result in pool.map(worker, range(2)):
            assert result.stdout.endswith("same gradients\n"), result.stderr


REDUCIBLE = {
    "conv": lambda x, w, bias: jaxconv.conv(x, w, bias, groups=4, activation="relu"),
    "forward_mode": lambda x, w, bias: jaxconv.conv(x, w, bias, groups=4, forward_mode=True),
    "transposed": lambda x, w, bias: jaxconv.conv_transpose(x, w, bias, groups=4, stride=2),
    "causal": lambda x, w, bias: jaxconv.causal_conv(x, w, bias, groups=4)[0],
}


@pytest.mark.parametrize("is_manual", [False, True], ids=["explicit", "shard_map"])
@pytest.mark.parametrize("function", REDUCIBLE.values(), ids=REDUCIBLE)
def test_reduced_parameters_have_unreduced_gradients(function, is_manual):
    arrays = integers(0, (4, 9, 4), (3, 1, 4), (4,))
    specs = jax.P("d"), jax.P(reduced={"d"}), jax.P(reduced={"d"})

    def gradients(function, *arrays):
        return jax.jit(jax.grad(lambda *each: function(*each).sum(), (0, 1, 2)))(*arrays)

    expected = gradients(function, *arrays)
    with jax.set_mesh(jax.make_mesh((2,), ("d",), devices=jax.devices("cpu")[:2])):
        if is_manual:
            function = jax.shard_map(function, in_specs=specs, out_specs=specs[0])
        found = gradients(function, *map(jax.device_put, arrays, specs))
        assert [jax.typeof(each).sharding.spec.unreduced for each in found[1:]] == [{"d"}] * 2
        for each, wanted in zip(found, expected, strict=True):
            assert_exact(jax.reshard(each, jax.P()), wanted)
