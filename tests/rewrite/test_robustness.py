"""Long programs, odd types and the user's settings do not break a program, and nor do our bugs."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import lowered
from jax import lax
from programs import assert_close, assert_like_stock, conv, enabled, kernels_in, normal

import jaxconv
from jaxconv._lowering.decision import Purpose
from jaxconv._rewrite import equations, fused, opening, walk
from jaxconv._rewrite.groups import assembly, flow, programs, region
from jaxconv._rewrite.heads import folding
from jaxconv._rewrite.invariants import BrokenInvariantError
from jaxconv._rewrite.setting import Setting

pytestmark = pytest.mark.uses_lax  # The limits in choice.py hold, as they do for a user.

X, W = normal(0, (2, 16, 16, 8), (3, 3, 8, 8))
WIDE_X, WIDE_W = normal(0, (1, 16, 16, 64), (3, 3, 64, 64))


@pytest.mark.needs("cuda_build")
@pytest.mark.parametrize("function", [jaxconv.conv, jaxconv.accelerate(conv)])
def test_an_export_for_several_platforms(function):
    export = jax.export.export(
        jax.jit(function), platforms=("cpu", "cuda"), disabled_checks=jaxconv.export_checks()
    )
    exported = export(X, W)
    assert "jaxconv_fprop" in exported.mlir_module()
    assert_close(exported.call(X, W), conv(X, W))


@pytest.mark.parametrize(
    "step",
    [jnp.sin, lambda y: y.swapaxes(0, 3), lambda y: jnp.where(y > 0, -y, 1), jnp.ceil],
    ids=["sin", "transposes", "choices", "ceil"],
)
def test_a_thousand_steps(backend, step):
    def program(x, w):
        y = conv(x, w)
        for _ in range(1000):
            y = step(y)
        return y, y.sum((1, 2))

    assert_like_stock(program, X.round(), W.round(), tolerance=1e-4)


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint4, np.int8, jnp.float8_e4m3fn, np.bool_])
def test_constant_weights_of_any_type(dtype):
    w = jnp.asarray(abs(WIDE_W) * 2).astype(dtype)
    assert_like_stock(program := lambda x: conv(x, w.astype(np.float32) / 7), WIDE_X)
    assert "is_prepared = true" in lowered(enabled(program), WIDE_X)


@pytest.mark.parametrize("place", ["another device", "pinned_host"])
def test_constant_weights_in_any_place(place):
    device = jax.devices("cpu")[place == "another device"]
    kind = "device" if place == "another device" else place
    w = jax.device_put(WIDE_W, jax.sharding.make_single_device_sharding(device, memory_kind=kind))
    assert_like_stock(lambda x: conv(x, jax.device_put(w, jax.memory.Space.Device) * 2), WIDE_X)


SETTINGS = {
    "debug_infs": lambda: jax.debug_infs(True),
    "debug_nans": lambda: jax.debug_nans(True),
    "another default device": lambda: jax.default_device(jax.devices("cpu")[2]),
    "x64": lambda: jax.enable_x64(True),
    "no transfers": lambda: jax.transfer_guard_device_to_device("disallow"),
    "no rank promotion": lambda: jax.numpy_rank_promotion("raise"),
    "no type promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "checks": lambda: jax.enable_checks(True),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_the_users_settings_do_not_reach_the_constants(name):
    mask = jnp.asarray(np.arange(64) % 2, np.float32).reshape(1, 1, 1, 64)

    def program(x):
        y = conv(x, WIDE_W / 24)
        return jax.nn.softmax(y + jnp.log(mask)), jnp.where(mask > 0, y * (mask / mask), 0)

    with SETTINGS[name]():
        assert_like_stock(program, WIDE_X)
        assert "is_prepared = true" in lowered(enabled(program), WIDE_X)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("is_constant", [False, True])
def test_float64_inside_a_function_that_is_jitted_without_it(is_constant, devices):
    def program(x, w):
        with jax.enable_x64(True):
            wide = (each.astype(np.float64) for each in (x, WIDE_W if is_constant else w))
            return (conv(*wide) / 3).astype(np.float32)

    mesh = jax.make_mesh((devices,), ("data",), (jax.sharding.AxisType.Auto,))
    x = jax.device_put(jnp.tile(WIDE_X, (2, 1, 1, 1)), jax.NamedSharding(mesh, jax.P("data")))
    assert_like_stock(program, x, WIDE_W)
    assert "@jaxconv" in lowered(enabled(program), x, WIDE_W)


def test_arrays_in_the_hosts_memory_stay_with_xla():
    def program(x, w):
        return lax.scan(lambda x, _: (jnp.tanh(conv(x, w)), None), x, length=2)[0]

    host = jax.sharding.make_single_device_sharding(
        jax.devices("cpu")[0], memory_kind="pinned_host"
    )
    arrays = jax.device_put((WIDE_X, WIDE_W / 24), host)
    assert_like_stock(program, *arrays)
    (row,) = jaxconv.report(enabled(program), *arrays).rows
    assert (row.runs, "device's memory" in row.reason) == ("lax", True)


@pytest.mark.parametrize("primitive", [lax.conv_general_dilated_p, lax.pad_p, lax.tanh_p])
def test_an_equation_with_an_unknown_parameter_is_left_alone(primitive):
    def program(x, w):
        return jnp.tanh(conv(jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), w, "VALID"))

    jaxpr = jax.make_jaxpr(program)(X, W).jaxpr
    body = opening.opened(equations.Body.of(jaxpr))
    eqns = [
        each.replace(params=each.params | {"novelty": 1}) if each.primitive is primitive else each
        for each in body.eqns
    ]
    changed = jaxpr.replace(eqns=eqns, outvars=list(body.outputs))
    rewritten = walk.rewritten(changed, Setting("auto", ("cpu",), Purpose.inspect))
    assert [e.primitive for e in rewritten.eqns if "novelty" in e.params] == [primitive]


def two_layers(x, w):
    y = jnp.tanh(conv(jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), w, "VALID"))
    return jax.nn.relu(conv(y, w) + 1)


@contextlib.contextmanager
def broken(monkeypatch, owner, name, warning):
    """Makes the first call of that function in each rewrite fail."""
    real, calls = getattr(owner, name), []

    def failing(*args, **kwargs):
        calls.append(args)
        return 1 / 0 if len(calls) == 1 else real(*args, **kwargs)

    monkeypatch.setattr(owner, name, failing)
    monkeypatch.setenv("JAXCONV_STRICT", "0")
    with pytest.warns(UserWarning, match=f"jaxconv failed to {warning}.*ZeroDivisionError"):
        yield


@pytest.mark.parametrize(
    ("owner", "name", "warning", "left"),
    [
        (folding, "folded", "take this operation", {"fused_fprop": 1}),
        (region, "Region", "build a fusion group", {"fprop": 1, "fused_fprop": 1}),
        (assembly.Assembly, "run", "write out a kernel", {"fused_fprop": 1}),
        (flow.Flow, "_channels_last_passes", "run the stage 'groups'", {"fprop": 2}),
    ],
)
def test_a_bug_costs_only_its_own_part(monkeypatch, owner, name, warning, left):
    with broken(monkeypatch, owner, name, warning):
        compiled = enabled(two_layers).lower(X, W)
    assert_close(compiled.compile()(X, W), two_layers(X, W))
    with broken(monkeypatch, owner, name, warning):
        kernels = kernels_in(enabled(two_layers), X, W)
    # With AVX-512, the activation of a layer in lax is a program.
    assert {name: count for name, count in kernels.items() if name != "program"} == left
    with broken(monkeypatch, owner, name, warning):
        rows = jaxconv.report(enabled(two_layers), X, W).rows
    assert [warning in each.reason for each in rows if each.runs == "lax"] == [True]
    assert kernels_in(enabled(two_layers), X, W) == {"fused_fprop": 2}


def test_groups_that_need_each_other_cost_only_one_of_them(monkeypatch):
    calls = programs.Programs.calls

    def entangled(*arguments):
        first, second = calls(*arguments)
        return [first, second.replace(invars=[*second.outvars, *second.invars[1:]])]

    monkeypatch.setattr(programs.Programs, "calls", entangled)
    monkeypatch.setenv("JAXCONV_STRICT", "0")
    with pytest.warns(UserWarning, match="failed to order a fusion group"):
        assert kernels_in(enabled(two_layers), X, W) == {"fused_fprop": 1, "fprop": 1}


def test_in_the_tests_a_fall_back_is_an_error(monkeypatch):
    monkeypatch.setattr(region, "Region", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        enabled(two_layers).lower(X, W)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda eqns: [e.replace(params=dict(e.params)) for e in eqns], "was edited"),
        (lambda eqns: eqns[::-1], "reads what is not defined"),
        (lambda eqns: eqns + eqns[-1:], "defines a value again"),
        (lambda eqns: eqns[:-1], "a result is not defined"),
    ],
)
def test_the_checker_stops_a_stage_that_breaks_a_rule(monkeypatch, damage, message):
    in_place = fused.in_place
    monkeypatch.setattr(fused, "in_place", lambda *args: damage(in_place(*args)))
    with pytest.raises(BrokenInvariantError, match=f"after heads, .*{message}"):
        enabled(two_layers).lower(X, W)
