"""On a GPU, what the first compilation of a pass measures and chooses. The emulator stands in for
the card, and the clock is the test's own.
"""

import collections
import concurrent.futures
import functools
import json
import re
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import (
    EMULATOR,
    assert_exact,
    calls_in,
    channels_first,
    integers,
    lowered,
    python,
    spoil,
)

import jaxconv
from jaxconv._lowering import custom_call, rules
from jaxconv._lowering import xla as xla_route
from jaxconv._lowering.decision import Basis, Route
from jaxconv._lowering.trials import trial
from jaxconv._rewrite import hook
from jaxconv._runtime import backends, store
from jaxconv._tools.bench.models import in_flax, networks
from jaxconv._tools.case import Case

pytestmark = [pytest.mark.on_emulator, pytest.mark.uses_lax, pytest.mark.usefixtures("measuring")]

CASE = Case.parse("2x6x7x8 k2x3 o16 s2 p1")
X, W, DY = CASE.integers()
conv = functools.partial(jaxconv.conv, **CASE.options)
DEPTHWISE = Case.parse("64x56x56x128 k3 g128 p1")


def route_of(function, *args):
    text = lowered(lambda *arrays: function(*arrays), *args)
    return "xla" if "stablehlo.convolution" in text else re.search(r'algorithm = "(.*?)"', text)[1]


def rerouted(case):
    def stock(x, w):
        numbers = ("NHWC", "HWIO", "NHWC")
        options = {"dimension_numbers": numbers, "feature_group_count": case.geometry.groups}
        return jax.lax.conv_general_dilated(
            x, w, case.geometry.stride, case.geometry.pads, **options
        )

    return jaxconv.accelerate(stock)


def shapes_of(case):
    return [jax.ShapeDtypeStruct(shape, np.float32) for shape in (case.x, case.w)]


def reason(**options):
    return jaxconv.explain(X, W, **CASE.options, **options).fprop.reason


@pytest.mark.parametrize(
    ("xla", "ours_wins"),
    [(1.03, True), (1.01, False), (0.9, False), ([1.1, 1.1, 9], True), ([1.0, 1.1, 1.2], False)],
)
def test_ours_runs_if_it_wins_by_more_than_the_noise(clock, capfd, xla, ours_wins):
    trials = clock(xla)
    assert "will be timed" in reason()
    assert not trials
    route = route_of(conv, X, W)
    ((*_, fastest, _),) = trials
    assert route == (fastest if ours_wins else "xla")
    assert route_of(functools.partial(conv, algorithm="native"), X, W) == fastest
    assert "measured" in reason()
    assert len(trials) == 1
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("xla", "fprop_wins"), [(1.2, False), (1.3, True)])
@pytest.mark.parametrize("fuses_dgrad", [False, True])
def test_a_pass_that_xla_fuses_must_also_win_one_more(
    clock, monkeypatch, xla, fprop_wins, fuses_dgrad
):
    monkeypatch.setattr("jaxconv._compat.XLA_FUSES_DGRAD", fuses_dgrad)
    clock(xla, one_more_pass=0.25)
    lowered(lambda x, w: (*jax.vjp(rerouted(CASE), x, w)[1](DY), rerouted(CASE)(x, w)), X, W)
    won = {key.problem.split()[0]: each.algorithm != "xla" for key, each in store.winners().items()}
    assert won == {"fprop": fprop_wins, "dgrad": fprop_wins or not fuses_dgrad, "wgrad": True}
    assert route_of(conv, X, W) != "xla"


def test_wgmma_runs_only_where_a_trial_has_checked_it(clock, monkeypatch):
    EMULATOR.emulate("sm_90")
    large = jax.ShapeDtypeStruct((128, 28, 28, 256), jnp.bfloat16)
    assert jaxconv.explain(large, large.update(shape=(3, 3, 256, 256))).fprop.algorithm == "mma"
    trials = clock(xla=3.0)
    route_of(jaxconv.conv, *Case.parse("2x16x16x64 k3 p1").integers(jnp.bfloat16)[:2])
    assert any(name.startswith("wgmma") for name in trials[0])


def test_a_pass_is_timed_in_the_layout_that_the_program_has(monkeypatch):
    shapes = []

    def take_turns(calls, *_):
        shapes.extend([each.shape for each in call.args] for call in calls.values())
        return {key: [1.0] for key in calls} | {"xla": [3.0]}

    monkeypatch.setattr(trial, "_take_turns", take_turns)
    x, w = channels_first("x", X), channels_first("w", W)
    assert_exact(conv(x, w, layout="channels_first"), channels_first("y", conv(X, W)))
    assert {tuple(each) for each in shapes} == {(x.shape, w.shape), (X.shape, W.shape)}
    assert sorted("channels_first" in key.problem for key in store.winners()) == [False, True]


STREAM = [*integers(0, (2, 300, 8), (4, 1, 8)), np.arange(600).reshape(2, 300) // 7]


def stream_and_gradients(x, w, ids):
    def loss(x, w):
        return jaxconv.causal_conv(x, w, segment_ids=ids, groups=8, activation="relu")[0].sum()

    return jax.value_and_grad(loss, (0, 1))(x, w)


@pytest.mark.parametrize(("xla", "calls"), [(3.0, 2), (1.0, 0)])
def test_the_causal_kernels_are_timed_too(clock, xla, calls):
    trials = clock(xla)
    assert lowered(stream_and_gradients, *STREAM).count("@jaxconv_causal") == calls
    assert trials == [[f"generated_{each}", each, "xla"] for each in ("causal", "causal_gradient")]
    assert all(
        "measured" in row.reason for row in jaxconv.report(stream_and_gradients, *STREAM).rows
    )


@pytest.mark.parametrize("index", range(3), ids=["dx", "dw", "dstate"])
def test_a_wrong_causal_kernel_is_dropped(clock, monkeypatch, index):
    clock(xla=3.0)
    run = custom_call.operation

    def spoiled(*arguments):
        results = run(*arguments)
        if len(results) == 3:
            results[index] = results[index].at[(0,) * results[index].ndim].add(4)
        return results

    monkeypatch.setattr(custom_call, "operation", spoiled)
    with pytest.warns(
        UserWarning, match="dropped (generated_)?causal_gradient .* from XLA's result"
    ):
        assert lowered(stream_and_gradients, *STREAM).count("@jaxconv_causal") == 1


def test_an_unchanged_flax_resnet_trains_on_the_cuda_kernels_as_in_stock_jax():
    def resnet(nn, x):
        def branch(x, width, stride):
            x = nn.activate("relu", nn.batch_norm(nn.conv(x, width, 3, stride)))
            return nn.batch_norm(nn.conv(x, width, 3))

        return networks._resnet(nn, x, (1, 1), branch)

    def losses():
        images = np.random.default_rng(0).standard_normal((2, 16, 16, 3), np.float32)
        step = in_flax.step(networks.Network(resnet, 2, 16, 2), images, trains=True)
        return step.program, [float(step.run()) for _ in range(4)]

    _, stock = losses()
    with pytest.MonkeyPatch.context() as patch, hook.rerouting("native"):
        patch.setenv("JAXCONV_AUTOTUNE", "off")
        program, ours = losses()
    calls = re.findall(r'custom_call_target="jaxconv_(\w+)_v\d_emulated', program)
    assert collections.Counter(calls) == {
        "generated_fprop": 6,
        "generated_dgrad": 4,
        "dgrad": 1,
        "wgrad": 6,
        "generated_max_pool_gradient": 1,
    }
    np.testing.assert_allclose(ours, stock, rtol=0, atol=(stock[0] - stock[-1]) / 20)  # in TF32


def test_it_works_inside_any_transformation_and_context(clock):
    trials = clock(xla=3.0)

    def loss(w):
        return jax.vmap(lambda x: conv(x, w, np.ones(16), activation="relu").sum())(X).sum()

    with jax.transfer_guard_device_to_host("disallow"), jax.numpy_rank_promotion("raise"):
        jax.grad(loss)(jnp.asarray(W))
    assert len(trials) == 2
    assert sum(key.problem.endswith("bias relu") for key in store.winners()) == 1


def test_a_device_times_its_own_share_of_the_batch(clock):
    clock(xla=3.0)
    mesh = jax.make_mesh(
        (2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))
    assert_exact(jax.jit(conv)(x, W), CASE.expected(X, W, DY)[0])
    (key,) = store.winners()
    assert "x=1x6x7x8" in key.problem
    assert "measured" in jaxconv.explain(x, W, **CASE.options).fprop.reason


def test_how_a_route_was_found_does_not_show_in_a_sharded_program(clock, monkeypatch):
    """Or the processes of a job would miss each other's programs in the persistent cache."""
    mesh = jax.make_mesh(
        (2,), ("a",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("a")))

    def program(algorithm, basis, reason):
        monkeypatch.setattr(rules, "route", lambda *_: Route(EMULATOR, algorithm, basis, reason))
        return lowered(lambda x: conv(x, W), x)

    measured = program("mma", Basis.measured, "at 12 us")
    assert (
        measured == program("mma", Basis.measured, "at 13 us") == program("mma", Basis.agreed, "")
    )
    assert measured not in (program("direct", Basis.agreed, ""), program("mma", Basis.asked, ""))


def test_a_wrong_kernel_is_dropped_however_fast(clock, monkeypatch):
    trials = clock(xla=3.0)
    route_of(conv, X, W)
    store.path().unlink()
    wrong = trials[0][-2]
    spoil(monkeypatch, wrong)
    with pytest.warns(UserWarning, match=f"dropped {wrong} .* from XLA's result"):
        assert_exact(conv(X, W), CASE.expected(X, W, DY)[0])
    assert trials[1] == [name for name in trials[0] if name != wrong]


def test_if_all_are_wrong_xla_runs_and_native_raises(clock, monkeypatch):
    clock(xla=3.0)
    spoil(monkeypatch, "direct", "implicit_gemm", "mma", "depthwise")
    with pytest.warns(UserWarning, match="dropped"):
        assert route_of(conv, X, W) == "xla"
    with pytest.raises(ValueError, match="every kernel that was tried gave a wrong result"):
        conv(X, W, algorithm="native")


def test_our_kernels_are_not_blamed_for_xlas_rounding(clock, monkeypatch):
    run = xla_route.run

    def coarse(task, *rest):
        return run(task, *rest) * (
            1 if task.problem.precision == jax.lax.Precision.HIGHEST else 1.01
        )

    monkeypatch.setattr(xla_route, "run", coarse)
    clock(xla=3.0)
    assert route_of(conv, X, W) not in ("xla", "auto")


def switch_off(monkeypatch):
    monkeypatch.setenv("JAXCONV_AUTOTUNE", "OFF")


def fill_the_memory(monkeypatch):
    class FullDevice:
        def memory_stats(self):
            return {"bytes_limit": 2**36, "bytes_in_use": 2**36 - 1000}

    monkeypatch.setattr(EMULATOR, "first_device", FullDevice)


def break_the_trial(monkeypatch):
    monkeypatch.setattr(trial, "run", lambda *_: {}["no luck"])


@pytest.mark.parametrize(
    ("hinder", "cause"),
    [
        (switch_off, "JAXCONV_AUTOTUNE is off"),
        (fill_the_memory, "too little free memory"),
        (break_the_trial, "its trial failed: 'no luck'"),
    ],
)
def test_without_a_measurement_compilation_goes_on(monkeypatch, hinder, cause):
    hinder(monkeypatch)
    assert route_of(conv, X, W) == "auto"
    assert route_of(rerouted(CASE), X, W) == "xla"
    assert route_of(rerouted(DEPTHWISE), *shapes_of(DEPTHWISE)) == "auto"
    assert re.search(f"{cause}; .* stays in XLA", reason())
    assert not store.winners()


def test_the_log_has_every_candidates_time_and_every_failure(clock, monkeypatch, tmp_path):
    monkeypatch.setenv("JAXCONV_TRIAL_LOG", str(log := tmp_path / "trials.jsonl"))
    trials = clock(xla=3.0)
    winner = route_of(conv, X, W)
    break_the_trial(monkeypatch)
    route_of(conv, X[:1], W)
    first, second = map(json.loads, log.read_text().splitlines())
    assert (first["winner"], set(first["microseconds"])) == (winner, set(*trials))
    assert (first["microseconds"]["xla"], second["failure"]) == (3e6, "'no luck'")


def test_stored_winners_apply_with_the_switch_off(clock, monkeypatch):
    clock(xla=0.5)
    assert route_of(conv, X, W) == "xla"
    switch_off(monkeypatch)
    assert route_of(conv, X, W) == "xla"


def test_an_export_measures_nothing(clock):
    trials = clock(xla=0.5)

    def exported(function, case):
        export = jax.export.export(jax.jit(function), disabled_checks=jaxconv.export_checks())
        return export(*shapes_of(case)).mlir_module()

    assert (
        calls_in(exported(conv, CASE))
        == calls_in(exported(rerouted(DEPTHWISE), DEPTHWISE))
        == {"fprop": 1}
    )
    assert "stablehlo.convolution" in exported(rerouted(CASE), CASE)
    assert not trials


def test_the_cpu_keeps_its_cost_model(clock):
    trials = clock(xla=0.5)
    backends.serve("cpu", backends.CPU)
    assert route_of(conv, X, W) == route_of(rerouted(CASE), X, W) == "auto"
    assert not trials


def test_a_misspelt_switch_is_refused(monkeypatch):
    monkeypatch.setenv("JAXCONV_AUTOTUNE", "of")
    with pytest.raises(ValueError, match="JAXCONV_AUTOTUNE must be on or off, got 'of'"):
        conv(X, W)


def test_processes_whose_clocks_disagree_choose_alike(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def process(rank):
        switches = {"JAXCONV_EMULATE": "sm_80", "JAXCONV_AUTOTUNE": "on"}
        own_file = {"JAXCONV_AUTOTUNE_FILE": str(tmp_path / f"{rank}.json")}
        run = python(
            "tests/lowering/distributed_choice.py",
            address,
            rank,
            PYTHONPATH=".:tests/support",
            **switches,
            **own_file,
        )
        assert run.returncode == 0, run.stderr
        return json.loads(run.stdout.splitlines()[-1])

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first, second = pool.map(process, range(2))
    assert first["shared"] == second["shared"]
    assert (first["alone"], second["alone"]) == ("xla", "ours")
