"""What users stored with a release opens whole, and gives the same results."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.extend.mlir
import numpy as np
import pytest
from checks import assert_exact, calls_in, integers
from record import GEOMETRY, PROBLEM, PROGRAMS

import jaxconv
from jaxconv._lowering.trials import winners
from jaxconv._runtime import backends, store
from jaxconv._tools import reference
from jaxconv._tools.case import Case

RELEASES = [each.parent for each in Path(__file__).parent.glob("*/autotune.json")]
CASE = Case.parse(PROBLEM)
every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda each: each.name)


def fprop(x, w):
    return reference.fprop(x, w, CASE.geometry)


def fused(x, w, bias):
    return np.maximum(fprop(x, w) + bias, 0)


EXPECTED = {
    "fprop": fprop,
    "dgrad": lambda y, w: reference.dgrad(y, w, CASE.x, CASE.geometry),
    "wgrad": lambda x, y: reference.wgrad(x, y, CASE.w, CASE.geometry),
    "bias_and_relu": fused,
    "alpha_and_beta": lambda x, w, c: 2 * fprop(x, w) - 3 * c,
    "mapped_filters": lambda *arrays: np.stack(list(map(fused, *arrays))),
    "mask": lambda x, w: (x > 0) ^ (w[0, 0, :, 0] > 0),
    "symbolic_batch": fused,
}


def for_the_emulator(program):
    text = program.mlir_module().replace("_v1(", "_v1_emulated(")
    module = jax.extend.mlir.serialize_portable_artifact(text, "1.10.0")
    return dataclasses.replace(program, platforms=("cpu",), mlir_module_serialized=module)


@every_release
@pytest.mark.parametrize("name", PROGRAMS)
def test_exported_programs_run(backend, release, name):
    platform = "cpu" if backend.backend == "cpu" else "cuda"
    program = jax.export.deserialize(bytearray((release / f"{name}.{platform}.jax").read_bytes()))
    assert calls_in(program.mlir_module()).total() == 1
    if backend.backend == "emulator":
        program = for_the_emulator(program)
    _, *shapes = PROGRAMS[name]
    arrays = integers(0, *((5, *CASE.x[1:]) if isinstance(s, str) else s for s in shapes))
    assert_exact(program.call(*arrays), EXPECTED[name](*arrays))


@every_release
def test_a_file_of_winners_is_read_used_and_kept(release, autotune_file, monkeypatch):
    autotune_file.parent.mkdir(parents=True)
    autotune_file.write_bytes((release / "autotune.json").read_bytes())
    stored = store.winners()
    assert len(stored) == len(json.loads(autotune_file.read_text())["winners"]) * 3
    store.remember(store.Key("another device", "build", "problem"), store.Winner("direct", 1))
    assert store.winners().items() > stored.items()

    # As on the machine and the build that measured them.
    device, build, _ = next(iter(stored))
    monkeypatch.setattr(backends.CPU, "describe", lambda _: device)
    monkeypatch.setattr(winners, "_build", lambda _: build)
    explanation = jaxconv.explain(*CASE.integers()[:2], **GEOMETRY)
    for key, winner in stored.items():
        choice = getattr(explanation, key.problem.split()[0])
        assert "autotune measured" in choice.reason
        assert winner.algorithm in (choice.algorithm, f"{choice.algorithm}/{choice.variant}")
