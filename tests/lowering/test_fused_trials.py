"""On a GPU, a generated kernel is checked against XLA's program and timed beside it."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from blocks import block
from checks import EMULATOR, integers, lowered
from jax import lax
from programs import conv, kernels_in, with_gradients

import jaxconv
from jaxconv import accelerate
from jaxconv._lowering.generated.work import Work
from jaxconv._lowering.trials import first_compile, rig, trial
from jaxconv._runtime import store

pytestmark = [pytest.mark.on_emulator, pytest.mark.uses_lax, pytest.mark.usefixtures("measuring")]

ARRAYS = integers(0, (2, 5, 6, 8), (3, 3, 8, 8), 8)


def layer(x, w, bias):
    return jax.nn.silu(conv(x, w) + bias)


@pytest.fixture
def fastest(monkeypatch):
    """Makes one side win. Returns the candidates of the trials that have a tail."""

    def set_winner(side):
        def take_turns(calls, *_):
            trials.extend([list(calls)] * ("apart" in calls))
            kinds = {name: name if name in ("xla", "apart") else "ours" for name in calls}
            free = trial.ONE_MORE_PASS
            return {name: [(name != free) * (2.0 - (kinds[name] == side))] for name in calls}

        trials = []
        monkeypatch.setattr(trial, "_take_turns", take_turns)
        return trials

    return set_winner


def test_equal_regions_are_tried_once_and_the_winner_runs(fastest):
    trials = fastest("ours")

    def twice(x, w, bias):
        return layer(layer(x, w, bias), w, bias)

    assert kernels_in(accelerate(twice), *ARRAYS) == {"generated_fprop": 2}
    assert [key.problem.split()[0] for key in store.winners()] == ["fprop", "fused"]
    plain, _ = store.winners().values()
    assert trials == [[plain.native or plain.algorithm, "apart", "xla"]]
    assert all("measured" in row.reason for row in jaxconv.report(accelerate(twice), *ARRAYS).rows)


@pytest.mark.parametrize("side", ["xla", "apart"])
def test_a_tail_that_loses_leaves_the_equations_as_they_were(fastest, side):
    fastest(side)
    assert "generated" not in lowered(accelerate(layer), *ARRAYS)
    assert "faster apart" in jaxconv.report(accelerate(layer), *ARRAYS).rows[-1].reason


def test_xlas_side_is_the_users_own_equations(fastest, monkeypatch):
    fastest("ours")
    texts, lower = {}, rig.Rig.lowered

    def noting(self, name):
        texts[str(self.subject).split()[0], name] = (program := lower(self, name)).as_text()
        return program

    monkeypatch.setattr(rig.Rig, "lowered", noting)
    arrays = [each.astype(jnp.bfloat16) for each in ARRAYS]
    lowered(accelerate(layer), *arrays)
    assert "stablehlo.convolution" in texts["fused", "xla"]
    assert "f32" not in texts["fused", "xla"]


def test_no_tail_runs_that_no_trial_has_seen(monkeypatch):
    monkeypatch.setenv("JAXCONV_AUTOTUNE", "off")
    assert not kernels_in(accelerate(layer), *ARRAYS)
    assert kernels_in(accelerate(layer, algorithm="native"), *ARRAYS) == {"generated_fprop": 1}


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_every_kind_of_region_passes_its_check(fastest, dtype):
    fastest("ours")
    steps = "conv", "group", "relu", "pool", "biased", "gelu", "conv"
    function, *arguments = block(*steps, shape=(2, 6, 6, 8), dtype=dtype)
    kernels = kernels_in(accelerate(with_gradients(function)), *arguments)
    assert {name: n for name, n in kernels.items() if re.match("generated_[fdm]", name)} == {
        "generated_fprop": 2,
        "generated_dgrad": 1,
        "generated_max_pool_gradient": 1,
    }


def test_so_do_channels_first_and_a_dense_layer(fastest):
    fastest("ours")

    def ported(x, w, bias):
        y = lax.conv(x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), (1, 1), "SAME")
        y = jax.nn.relu(y + x.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)
        return jax.nn.relu(conv(y, w) @ w[0, 0] + bias)

    assert kernels_in(accelerate(ported), *ARRAYS)["generated_fprop"] == 2
    assert sum("fused" in key.problem for key in store.winners()) == 2


def test_a_program_that_is_not_finite_on_random_data_passes_its_check(fastest):
    fastest("ours")

    def function(x, w, bias):
        z = jnp.log(conv(x, w) / bias)
        return z, z > 0

    assert kernels_in(accelerate(function), *ARRAYS) == {"generated_fprop": 1}


def test_a_sharded_program_is_tried_at_one_devices_share(fastest):
    fastest("ours")
    mesh = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    x = jax.device_put(ARRAYS[0], jax.NamedSharding(mesh, jax.P("a")))
    assert "generated_fprop" in jax.jit(accelerate(layer)).lower(x, *ARRAYS[1:]).compile().as_text()
    assert all("x=1x5x6x8" in key.problem for key in store.winners())


@pytest.mark.parametrize(
    ("lead", "transposes", "ours"),
    [(0.5, None, 1), (0.5, 0.05, 1), (0.5, 0.6, 0), (5.0, 0.6, 1), (5.0, 3.0, 0), (7.0, 3.0, 7)],
)
def test_layouts_are_chosen_for_the_whole_program(monkeypatch, lead, transposes, ours):
    """We win the first layer by `lead`, and lose each of the other six by one second."""

    def take_turns(calls, *_):
        if trial.ONE_MORE_PASS in calls:
            return {trial.ONE_MORE_PASS: [0.0]}
        xla = 10 + lead if calls["xla"].args[1].shape[0] == 3 else 9
        times = {"xla": [xla], trial.XLA_IN_OUR_LAYOUT: [xla + (transposes or 0)]}
        return {name: times.get(name, [10.0]) for name in calls}

    def network(x, w, _):
        x = conv(x, w)
        for _ in range(6):
            x = conv(x, w[:2])
        return x

    monkeypatch.setattr(trial, "_take_turns", take_turns)
    monkeypatch.setattr(rig.Rig, "changes_the_layout", lambda *_: transposes is not None)
    assert kernels_in(accelerate(network), *ARRAYS)["fprop"] == ours


def test_an_operand_that_a_model_has_cold_takes_turns_with_its_copies(monkeypatch):
    seen = []

    def take_turns(calls, *_):
        for _ in range(5):
            calls.get("xla", lambda: None)()
        return {name: [1.0] for name in calls}

    def call(self, program, operands):
        return functools.partial(lambda *each: seen.append(each) or program(*each), *operands)

    monkeypatch.setattr(trial, "_take_turns", take_turns)
    monkeypatch.setattr(rig.Rig, "call", call)
    monkeypatch.setattr(rig, "_LEAST_COLD", 0)
    monkeypatch.setattr(rig, "_BEYOND_L2", 3 * ARRAYS[1].nbytes)
    lowered(jaxconv.conv, *ARRAYS[:2])
    places = [{each[i].unsafe_buffer_pointer() for each in seen[-5:]} for i in range(2)]
    assert list(map(len, places)) == [1, 3]


@pytest.mark.parametrize(("architecture", "asks_xla"), [("sm_90", False), ("sm_80", True)])
def test_a_layer_that_is_far_ahead_never_waits_for_xla(
    fastest, monkeypatch, architecture, asks_xla
):
    def mamba(x, w):
        numbers = ("NWC", "WIO", "NWC")
        return jax.nn.silu(lax.conv_general_dilated(x, w, (1,), [(3, 0)], None, None, numbers, 8))

    fastest("ours")
    EMULATOR.emulate(architecture)
    names, lower = set(), rig.Rig.lowered
    monkeypatch.setattr(rig.Rig, "lowered", lambda self, name: names.add(name) or lower(self, name))
    assert kernels_in(accelerate(mamba), *integers(0, (2, 40, 8), (4, 1, 8))) == {
        "generated_fprop": 1
    }
    assert ("xla" in names) == asks_xla


def test_a_causal_filter_runs_its_generated_kernel_once_that_has_won(fastest, monkeypatch):
    fastest("ours")
    layer = functools.partial(jaxconv.causal_conv, groups=8, activation="silu")
    arrays = integers(0, (2, 40, 8), (4, 1, 8))
    kernels = kernels_in(with_gradients(layer), *arrays)
    assert kernels == {"generated_causal": 1, "generated_causal_gradient": 1}
    monkeypatch.setenv("JAXCONV_AUTOTUNE", "off")
    assert kernels_in(layer, arrays[0][:1], arrays[1]) == {"causal": 1}


@pytest.mark.parametrize("index", [0, 1], ids=["the result", "the sums"])
def test_a_wrong_tail_is_dropped(fastest, monkeypatch, index):
    fastest("ours")
    call = Work.call

    def spoiled(*arguments):
        results = call(*arguments)
        results[index] = results[index].at[(0,) * results[index].ndim].add(4)
        return results

    def summed(*arrays):
        return (y := layer(*arrays)), y.sum((0, 1, 2))

    monkeypatch.setattr(Work, "call", spoiled)
    with pytest.warns(UserWarning, match="dropped .* for fused fprop .* from XLA's result"):
        assert "generated" not in lowered(accelerate(summed), *ARRAYS)


def test_slow_trials_show_their_progress_ever_more_rarely(monkeypatch, capsys):
    monkeypatch.setattr(first_compile, "_QUIET_SECONDS", 5)
    progress = first_compile._Progress()
    for _ in range(40):
        progress.add(1)
    counts = [int(line.split()[2]) for line in capsys.readouterr().err.splitlines()]
    assert counts == [5, 10, 15, 23, 35]
