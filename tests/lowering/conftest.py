"""For trials in the emulator, by a clock of the test's own."""

import math

import jax
import numpy as np
import pytest

from jaxconv._lowering.trials import first_compile, trial


@pytest.fixture
def measuring(autotune_file, monkeypatch):
    monkeypatch.setenv("JAXCONV_AUTOTUNE", "on")
    monkeypatch.setattr(first_compile, "_failures", {})
    monkeypatch.setattr(first_compile, "_QUIET_SECONDS", math.inf)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def clock(monkeypatch):
    """Gives XLA its seconds, and our last candidate one. Returns each trial's candidates."""

    def set_clock(xla, one_more_pass=0.25):
        def take_turns(calls, *_):
            if trial.ONE_MORE_PASS in calls:
                return {trial.ONE_MORE_PASS: [one_more_pass]}
            trials.append(list(calls))
            own = [name for name in calls if name != "xla"]
            return (
                {key: [2.0] for key in own}
                | {key: [1.0] for key in own[-1:]}
                | {"xla": np.ravel(xla)}
            )

        trials = []
        monkeypatch.setattr(trial, "_take_turns", take_turns)
        return trials

    return set_clock
