"""`make gpu-check`: its verdicts, and a rehearsal of it in the emulator."""

import json
import os
import shutil
import sys

import gpu_bench
import gpu_results
import gpu_stages
import pytest
import source_digest
from checks import ROOT, python

from jaxconv._tools.bench import layers


@pytest.mark.parametrize(
    ("status", "output", "expected"),
    [
        (0, "6 passed\n========= ERROR SUMMARY: 0 errors", "passed"),
        (86, "6 passed\n========= ERROR SUMMARY: 2 errors", "failed"),
        (1, "1 failed\n========= ERROR SUMMARY: 0 errors", "failed"),
        (0, '{"status": "WRONG"}\n========= ERROR SUMMARY: 0 errors', "failed"),
        (
            0,
            "========= Error: Device not supported\n========= ERROR SUMMARY: 1 error",
            "unavailable",
        ),
        (0, "6 passed", "unavailable"),
        (None, "", "timed out"),
        (None, "Failed to initialize", "timed out"),
    ],
)
def test_sanitizer_verdicts(status, output, expected):
    assert gpu_stages.sanitizer_verdict(status, output)["status"] == expected


def recorded(file, statuses, card="Test card", earlier=()):
    record = gpu_results.Record([*earlier, file], file, card)
    for stage, status in statuses.items():
        record.add(stage, {"status": status})
    return json.loads(file.read_text())


ALL_PASSED = {"wgmma": "passed", "tests": "passed", "sanitizer": "passed"}


@pytest.mark.parametrize(
    ("statuses", "trusted"),
    [
        (ALL_PASSED, True),
        (ALL_PASSED | {"sanitizer": "unavailable"}, True),
        (ALL_PASSED | {"sanitizer": "failed"}, False),
        (ALL_PASSED | {"sanitizer": "timed out"}, False),
        (ALL_PASSED | {"wgmma": "unavailable"}, False),
        (ALL_PASSED | {"tests": "timed out"}, False),
        ({"wgmma": "passed", "tests": "passed"}, False),
    ],
)
def test_wgmma_is_trusted_only_after_it_has_run_and_passed(tmp_path, statuses, trusted):
    assert ("wgmma_passed" in recorded(tmp_path / "results.json", statuses)) == trusted


def test_verdicts_outlast_later_calls_but_not_later_sources(tmp_path, monkeypatch):
    committed, fresh = tmp_path / "committed.json", tmp_path / "fresh.json"
    recorded(committed, ALL_PASSED)
    assert "wgmma_passed" in recorded(
        fresh, {"build": "passed", "tests": "timed out"}, earlier=[committed]
    )
    results = recorded(fresh, {"wgmma": "unavailable"}, card="Older card")
    assert (list(results["cards"]), "wgmma_passed" in results) == (
        ["Test card", "Older card"],
        True,
    )
    assert "wgmma_passed" not in recorded(fresh, {"wgmma": "failed"}, card="Another card")

    monkeypatch.setattr(source_digest, "of_wgmma", lambda: "edited")
    assert "wgmma_passed" not in recorded(committed, {"build": "passed"})


@pytest.mark.parametrize(
    ("file", "addition", "counts"),
    [
        ("cuda/algorithms/wgmma/wgmma.cu", "int more;", True),
        ("cuda/kernels/hopper.cuh", "int more;", True),
        ("cuda/kernels/phase.cuh", "int more;", True),
        ("cuda/algorithms/wgmma/tensor_map.cc", "int more;", True),
        ("cuda/kernels/hopper.cuh", "\n  // A remark.", False),
        ("cuda/algorithms/direct/direct.cu", "int more;", False),
    ],
)
def test_wgmmas_digest_covers_what_it_includes(tmp_path, file, addition, counts):
    shutil.copytree(ROOT / "cpp", tmp_path / "cpp")
    with (tmp_path / "cpp" / file).open("a") as source:
        source.write(addition)
    assert (source_digest.of_wgmma(tmp_path) != source_digest.of_wgmma()) == counts


def test_subjects_whose_packages_are_missing_are_named(monkeypatch):
    assert gpu_stages.uncollectable() == []
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name != "hypothesis")
    assert gpu_stages.uncollectable() == ["tests/kernels/test_properties.py"]


def test_every_family_is_timed_before_any_is_twice():
    rows = [vars(layer) for layer in layers.read(layers.DEFAULT_FILE, gpu=True)]
    families = {row["family"] for row in rows}
    ordered = gpu_bench.by_turns(rows)
    assert {row["family"] for row in ordered[: len(families)]} == families
    assert sorted(row["name"] for row in ordered) == sorted(row["name"] for row in rows)


# Every Python of the rehearsal starts with this. The emulator is built already.
PLANTS = """
import os, sys
words = " ".join(sys.orig_argv)
if "-m pip install" in words:
    os.makedirs(words.split("--target=")[1].split()[0])
    print(words.split()[-1], flush=True)
    os._exit(0)
if "denoise.py" in words:
    print("20.0 dB noisy, 21.0 dB denoised", flush=True)
    os._exit(0)
if "check.worker" in words:
    from jaxconv._tools.check import calls
    calls.PROBLEMS = dict.fromkeys(["1x9x8 k2 p1 g8", "1x9x8 k2 p1"], "relu")
    calls.TYPES = ("bfloat16",)
    if words.endswith("wgmma") and "BROKEN_WGMMA" in os.environ:
        os.abort()
if "jaxconv bench" in words and "MALLOC_TRIM_THRESHOLD_" in os.environ:
    from jaxconv._tools.bench import measure
    check = measure._warm_up_and_check
    def planted(layer, dtype, own, others):
        if (layer.name, dtype) == ("crashes", "float32") and "MENDED" not in os.environ:
            os.abort()
        wrong = "mma/64x64" if dtype == "float32" and "MENDED" not in os.environ else None
        faults = {each: "is wrong" for each in others if each.contender == wrong}
        return check(layer, dtype, own, others) | faults
    measure._warm_up_and_check = planted
"""
LAYERS = ["dense,one,1,1,4,8,8,2,1,0,1,1,0", "crashes,two,1,1,4,4,4,2,1,0,1,4,0"]


@pytest.mark.needs("emulator")
def test_a_rehearsal_keeps_what_it_learns_whatever_fails(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(PLANTS)
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text('#!/bin/sh\necho "========= ERROR SUMMARY: 1 error"\nexit 86\n')
    sanitizer.chmod(0o755)
    header = layers.DEFAULT_FILE.read_text().splitlines()[0]
    (tmp_path / "layers.csv").write_text("\n".join([header, *LAYERS]))

    def rehearse(*arguments, **environment):
        run = python(
            *("tools/gpu_check.py", "--emulate", f"--work={tmp_path / 'work'}"),
            *(f"--layers={tmp_path / 'layers.csv'}", *arguments),
            OUT=str(tmp_path / "out"),
            PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
            PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]),
            PYTEST_ADDOPTS="tests/ffi/test_handlers.py -k test_a_valid_call",
            **environment,
        )
        results = json.loads((tmp_path / "out" / "gpu-check.json").read_text())
        stages = results["cards"]["emulated sm_90"]
        return run, stages, {name: stage["status"] for name, stage in stages.items()}

    run, stages, statuses = rehearse()
    passed = dict.fromkeys(["build", "wgmma", "check", "tests"], "passed")
    assert statuses == passed | dict.fromkeys(["sanitizer", "demo", "bench"], "failed"), run.stdout
    assert run.returncode == 1
    assert "timed as queued calls" in run.stdout
    whole, broken = stages["bench"]["runs"].values()
    assert (list(whole["layers"]), list(broken["layers"]), list(broken["failures"])) == (
        ["dense", "crashes"],
        ["dense"],
        ["dense", "crashes"],
    )
    assert {"jaxconv", "jax", "native", "wgmma/128x256", "mma/halo"} <= whole["layers"]["dense"][
        "microseconds"
    ].keys()

    # A sanitizer that never ends has not passed.
    sanitizer.write_text("#!/bin/sh\nexec sleep 600\n")
    run, *_ = rehearse("sanitizer", "--seconds=1")
    assert run.returncode == 1
    assert "sanitizer timed out" in run.stdout

    # A later call goes on with the benchmark, and without a wgmma that has failed.
    run, later, statuses = rehearse("wgmma", "bench", MENDED="1", BROKEN_WGMMA="1")
    assert [statuses[name] for name in ("wgmma", "bench", "check")] == [
        "failed",
        "passed",
        "passed",
    ]
    assert [each["build"]["detail"][-3:] for each in (stages, later)] == ["=ON", "OFF"]
    assert later["bench"]["runs"]["bfloat16"] == whole
    timed = later["bench"]["runs"]["float32"]["layers"]["dense"]["microseconds"]
    assert ("mma/64x64" in timed, "wgmma/64x64" in timed) == (True, False)
