"""What users stored with a release opens whole, and gives the same results."""

import dataclasses
import json
import re
from pathlib import Path

import jax
import jax.extend.mlir
import numpy as np
import pytest
from checks import assert_exact, assert_trees_close, calls_in, integers
from record import BLOCKS, GEOMETRY, PROBLEM, PROGRAMS, WITHOUT_GRADIENTS, with_gradients

import jaxconv
from jaxconv._lowering.trials import winners
from jaxconv._runtime import backends, store
from jaxconv._tools import reference
from jaxconv._tools.case import Case

RELEASES = [each.parent for each in Path(__file__).parent.glob("*/autotune.json")]
NEVER_EXPORTED = (
    "cached_fprop",
    "cached_wgrad",
    "fused_wgrad",
    "fused_max_pool_gradient",
    "concatenate",
    "filled_fprop",
    "centred_fprop",
    "threads",
    "prepare",
)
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
    text = re.sub(r"(@jaxconv_\w+_v\d)\(", r"\1_emulated(", program.mlir_module())
    module = jax.extend.mlir.serialize_portable_artifact(text, "1.10.0")
    return dataclasses.replace(program, platforms=("cpu",), mlir_module_serialized=module)


def stored(release, name, backend="cpu"):
    platform = "cpu" if backend == "cpu" else "cuda"
    program = jax.export.deserialize(bytearray((release / f"{name}.{platform}.jax").read_bytes()))
    return for_the_emulator(program) if backend == "emulator" else program


@every_release
@pytest.mark.parametrize("name", PROGRAMS)
def test_exported_programs_run(backend, release, name):
    program = stored(release, name, backend.backend)
    assert calls_in(program.mlir_module()).total() == 1
    _, *shapes = PROGRAMS[name]
    arrays = integers(0, *((5, *CASE.x[1:]) if isinstance(s, str) else s for s in shapes))
    assert_exact(program.call(*arrays), EXPECTED[name](*arrays))


def check_block(release, name, backend="cpu"):
    stock, _, shapes = BLOCKS[name]
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    expected = jax.jit(stock if name in WITHOUT_GRADIENTS else with_gradients(stock))(*arrays)
    assert_trees_close(stored(release, name, backend).call(*arrays), expected)


STORED_BLOCKS = [
    pytest.param(release, name, id=f"{release.name}-{name}")
    for release in RELEASES
    for name in BLOCKS
    if (release / f"{name}.cpu.jax").exists()
]


@pytest.mark.parametrize(("release", "name"), STORED_BLOCKS)
def test_exported_blocks_run(release, name):
    check_block(release, name)


@pytest.mark.parametrize("release", ["50ac071", "b2e5523"])
def test_exported_streams_run(backend, release):
    check_block(Path(__file__).parent / release, "causal", backend.backend)


def test_the_stored_programs_name_every_operation_that_an_export_can():
    release = Path(__file__).parent / "b2e5523"
    text = "".join(stored(release, name).mlir_module() for name in BLOCKS)
    # MLIR prints a short array as a list, and a long one as its bytes.
    codes = [json.loads(each) for each in re.findall(r"code = dense<(\[.*?\])>", text)]
    codes += [
        np.frombuffer(bytes.fromhex(e), "<i8") for e in re.findall(r'code = dense<"0x(\w+)', text)
    ]
    named = {backends.CPU.module.operations[n] for code in codes for n in code[::6]}
    assert set(backends.CPU.module.operations) - named == {"activate", "pull_back"}


def test_the_stored_programs_name_every_target_and_option_that_an_export_can():
    files = Path(__file__).parent.glob("*/*.cpu.jax")
    text = "".join(stored(each.parent, each.name.split(".")[0]).mlir_module() for each in files)
    offered = {backends.CPU.target(*key) for key in backends.CPU.module.handlers}
    assert offered - set(re.findall(r"@(jaxconv_\w+)", text)) == {
        f"jaxconv_{name}_v1" for name in NEVER_EXPORTED
    }
    for option in ("channels_first", "transposed_filter", "has_rows", "has_residual", "has_ids"):
        assert f"{option} = true" in text
    assert 'addends = "scale bias residual"' in text


@every_release
def test_a_file_of_winners_is_read_used_and_kept(release, autotune_file, monkeypatch):
    autotune_file.parent.mkdir(parents=True)
    autotune_file.write_bytes((release / "autotune.json").read_bytes())
    kept = store.winners()
    assert len(kept) == len(json.loads(autotune_file.read_text())["winners"]) * 3
    store.remember(store.Key("another device", "build", "problem"), store.Winner("direct", 1))
    assert store.winners().items() > kept.items()

    # As on the machine and the build that measured them.
    device, build, _ = next(iter(kept))
    monkeypatch.setattr(backends.CPU, "describe", lambda _: device)
    monkeypatch.setattr(winners, "_build", lambda _: build)
    explanation = jaxconv.explain(*CASE.integers()[:2], **GEOMETRY)
    for key, winner in kept.items():
        choice = getattr(explanation, key.problem.split()[0])
        assert "autotune measured" in choice.reason
        assert winner.algorithm in (choice.algorithm, f"{choice.algorithm}/{choice.variant}")
