"""On a GPU, a kernel with its tail is checked against XLA's program and timed beside it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from blocks import block
from checks import integers, lowered
from jax import lax
from programs import conv, kernels_in, with_gradients

import jaxconv
from jaxconv import accelerate
from jaxconv._lowering import tails
from jaxconv._lowering.trials import first_compile, trial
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

    assert kernels_in(accelerate(twice), *ARRAYS) == {"tailed_fprop": 2}
    assert len(trials) == len(store.winners()) == 1
    assert all("measured" in row.reason for row in jaxconv.report(accelerate(twice), *ARRAYS).rows)


@pytest.mark.parametrize("side", ["xla", "apart"])
def test_a_tail_that_loses_leaves_the_equations_as_they_were(fastest, side):
    fastest(side)
    assert "tailed" not in lowered(accelerate(layer), *ARRAYS)


def test_no_tail_runs_that_no_trial_has_seen(monkeypatch):
    monkeypatch.setenv("JAXCONV_AUTOTUNE", "off")
    assert not kernels_in(accelerate(layer), *ARRAYS)
    assert kernels_in(accelerate(layer, algorithm="native"), *ARRAYS) == {"tailed_fprop": 1}


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_every_kind_of_region_passes_its_check(fastest, dtype):
    fastest("ours")
    steps = "conv", "group", "relu", "pool", "biased", "gelu", "conv"
    function, *arguments = block(*steps, shape=(2, 6, 6, 8), dtype=dtype)
    kernels = kernels_in(accelerate(with_gradients(function)), *arguments)
    assert {name: n for name, n in kernels.items() if "tailed" in name} == {
        "tailed_fprop": 2,
        "tailed_dgrad": 1,
        "tailed_max_pool_gradient": 1,
    }


def test_so_do_channels_first_and_a_dense_layer(fastest):
    fastest("ours")

    def ported(x, w, bias):
        y = lax.conv(x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), (1, 1), "SAME")
        y = jax.nn.relu(y + x.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)
        return jax.nn.relu(conv(y, w) @ w[0, 0] + bias)

    assert kernels_in(accelerate(ported), *ARRAYS)["tailed_fprop"] == 2
    problems = " ".join(key.problem for key in store.winners())
    assert "channels_first" in problems
    assert "tailed product" in problems


@pytest.mark.parametrize("index", [0, 1], ids=["the result", "the sums"])
def test_a_wrong_tail_is_dropped(fastest, monkeypatch, index):
    fastest("ours")
    call = tails.call

    def spoiled(*arguments):
        results = call(*arguments)
        results[index] = results[index].at[(0,) * results[index].ndim].add(4)
        return results

    def summed(*arrays):
        return (y := layer(*arrays)), y.sum((0, 1, 2))

    monkeypatch.setattr(tails, "call", spoiled)
    with pytest.warns(UserWarning, match="dropped .* for tailed fprop .* from XLA's result"):
        assert "tailed" not in lowered(accelerate(summed), *ARRAYS)


def test_slow_trials_show_their_progress_ever_more_rarely(monkeypatch, capsys):
    monkeypatch.setattr(first_compile, "_QUIET_SECONDS", 5)
    progress = first_compile._Progress()
    for _ in range(40):
        progress.add(1)
    counts = [int(line.split()[2]) for line in capsys.readouterr().err.splitlines()]
    assert counts == [5, 10, 15, 23, 35]
