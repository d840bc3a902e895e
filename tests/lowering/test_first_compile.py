"""On a GPU, what the first compilation of a pass measures and chooses. The emulator stands in for
the card, and the clock is the test's own.
"""

import concurrent.futures
import functools
import json
import re
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import EMULATOR, assert_exact, calls_in, lowered, python, spoil

import jaxconv
from jaxconv._lowering import xla as xla_route
from jaxconv._lowering.trials import first_compile, trial
from jaxconv._runtime import backends, store
from jaxconv._tools.case import Case

pytestmark = [pytest.mark.on_emulator, pytest.mark.uses_lax]

CASE = Case.parse("2x6x7x8 k2x3 o16 s2 p1")
X, W, DY = CASE.integers()
conv = functools.partial(jaxconv.conv, **CASE.options)
DEPTHWISE = Case.parse("64x56x56x128 k3 g128 p1")


@pytest.fixture(autouse=True)
def _measuring(autotune_file, monkeypatch):
    monkeypatch.setenv("JAXCONV_AUTOTUNE", "on")
    monkeypatch.setattr(first_compile, "_failures", {})
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def clock(monkeypatch):
    """Gives XLA and our last candidate their seconds. Returns a list of each trial's candidates."""

    def set_clock(xla, last=1.0):
        def take_turns(calls, *_):
            trials.append(list(calls))
            own = [name for name in calls if name != "xla"]
            return dict.fromkeys(own, 2.0) | dict.fromkeys(own[-1:], last) | {"xla": xla}

        trials = []
        monkeypatch.setattr(trial, "_take_turns", take_turns)
        return trials

    return set_clock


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
    ("xla", "ours_wins"), [(3.0, True), (1.0, True), (0.995, True), (0.9, False)]
)
def test_the_fastest_runs_and_ours_wins_ties(clock, capfd, xla, ours_wins):
    trials = clock(xla)
    assert "will be timed" in reason()
    assert not trials
    routes = [route_of(each, X, W) for each in (conv, rerouted(CASE))]
    ((*_, fastest, _),) = trials
    assert routes == [fastest if ours_wins else "xla"] * 2
    assert route_of(functools.partial(conv, algorithm="native"), X, W) == fastest
    assert "measured" in reason()
    assert len(trials) == 1
    assert capfd.readouterr() == ("", "")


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
