"""`make gpu-check`: its verdicts, and a rehearsal of it in the emulator."""

import json
import os
import sys

import gpu_bench
import gpu_models
import gpu_results
import gpu_stages
import pytest
from checks import python
from gpu_setting import Setting

from jaxconv._tools.bench import layers
from jaxconv._tools.bench.models.networks import FAMILIES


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


def test_verdicts_outlast_later_calls_but_not_later_sources(tmp_path, monkeypatch):
    committed, fresh = tmp_path / "committed.json", tmp_path / "fresh.json"
    recorded(committed, {"tests": "passed"})
    results = recorded(fresh, {"tests": "timed out"}, earlier=[committed])
    assert results["cards"]["Test card"]["tests"]["status"] == "passed"
    assert list(recorded(fresh, {"tests": "failed"}, card="Other")["cards"]) == [
        "Test card",
        "Other",
    ]

    monkeypatch.setattr(gpu_results, "source_digest", lambda: "edited")
    assert gpu_results.Record([committed], committed, "Test card").current("tests") == {}


def test_every_model_meets_stock_jax_before_any_meets_pytorch():
    jobs = gpu_models.jobs(gpu_models.MODELS, has_torch=True)
    assert sorted(gpu_models.MODELS) == sorted(FAMILIES["classic"])
    assert len(set(jobs)) == 6 * 2 * 2 * 3
    assert {(case[2], peer) for case, peer in jobs[:12]} == {("bfloat16", "jax")}


def test_the_models_go_on_from_where_a_call_stopped_and_must_keep_up_with_stock(
    tmp_path, monkeypatch
):
    def call(answers):
        def measure(_setting, _deadline, job, earlier):
            for name in ("jax", "jaxconv"):
                if name not in earlier.setdefault("seconds", {}):
                    asked.append((*job[0][1:], name))
                    if not answers:
                        return earlier, False
                    facts = {"seconds": answers.pop(0) / 1e3, "host_seconds": 0.00195}
                    for key, value in (facts | {"first_step_seconds": 9}).items():
                        earlier.setdefault(key, {})[name] = value
            return earlier, True

        asked = []
        monkeypatch.setattr(gpu_models, "_measure", measure)
        record = gpu_results.Record([tmp_path / "results.json"], tmp_path / "results.json", "Card")
        result = gpu_models.models(Setting(record, tmp_path, tmp_path, ["vgg"], "90", False), 0)
        return asked, result

    assert call([3, 2, 1])[1]["status"] == "timed out"
    asked, result = call([1.03])
    assert asked[0] == ("inference", "bfloat16", "jaxconv")  # Stock's half of the pair was kept.
    assert result["status"] == "failed"
    assert gpu_results.model_lines(result["cases"])[0] == (
        "vgg training bfloat16: jax 3.00 ms, first 9 s, ours 1.50x; "
        "jaxconv 2.00 ms, first 9 s, held up by the host"
    )


def test_a_trial_that_throws_or_drops_one_of_our_kernels_fails_its_model():
    won = {"subject": "a", "winner": "mma/64x64", "dropped": {"xla": "it failed"}}
    lost = {"subject": "b", "winner": "xla", "dropped": {}}
    assert gpu_models.verdict_on_trials([won, lost]) == {"trials": 2, "trials_won": 1}
    for fault in ({"failure": "it threw"}, {"dropped": {"wgmma/64x64": "it threw"}}):
        found = gpu_models.verdict_on_trials([won, lost | fault])
        assert found["failure"] == "1 faults in trials; b: it threw"


def test_subjects_whose_packages_are_missing_are_named(monkeypatch):
    assert gpu_stages.uncollectable() == []
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name != "hypothesis")
    assert gpu_stages.uncollectable() == [
        "tests/cpu/test_outliers.py",
        "tests/kernels/test_properties.py",
    ]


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
    os._exit(0)
if "gpu_check.py" in words:
    import gpu_models
    gpu_models.jobs = lambda *_: [
        (("vgg", "training", "bfloat16"), "jax"),
        (("vgg", "inference", "float32"), "jax"),
    ]
if "models.worker" in words:
    from jaxconv._tools.bench.models import networks
    layer = lambda nn, x, width: nn.conv(x, width, 3, 2, bias=True)
    tiny = lambda nn, x: layer(nn, nn.activate("relu", layer(nn, x, 8)), 4)
    networks.NETWORKS["vgg"] = networks.NETWORKS["vgg"]._replace(apply=tiny, gpu_batch=4)
    if "float32" in words and "MENDED" not in os.environ:
        from jaxconv._lowering.generated.work import Work
        run = Work.call
        Work.call = lambda *arguments: [1.02 * each for each in run(*arguments)]
if "denoise.py" in words:
    print("20.0 dB noisy, 21.0 dB denoised", flush=True)
    os._exit(0)
if "check.worker" in words:
    from jaxconv._tools.check import calls, generated
    calls.PROBLEMS = generated.PROBLEMS = dict.fromkeys(["1x9x8 k2 p1 g8", "1x9x8 k2 p1"], "relu")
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
    assert statuses == passed | dict.fromkeys(["sanitizer", "demo", "models", "bench"], "failed"), (
        run.stdout
    )
    assert run.returncode == 1
    assert "timed as queued calls" in run.stdout
    trained, served = stages["models"]["cases"].values()
    assert {"generated_fprop", "generated_dgrad", "wgrad"} <= trained["profile"].keys()
    assert "its results are 4.0e-02 off" in served["failure"]
    assert list(served["seconds"]) == ["jax"]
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

    # A later call goes on with the models and the layers, and without a wgmma that has failed.
    run, later, statuses = rehearse("wgmma", "models", "bench", MENDED="1", BROKEN_WGMMA="1")
    assert [statuses[name] for name in ("wgmma", "models", "bench", "check")] == [
        "failed",
        "passed",
        "passed",
        "passed",
    ]
    assert later["models"]["cases"]["vgg training bfloat16"] == trained
    assert later["bench"]["runs"]["bfloat16"] == whole
    timed = later["bench"]["runs"]["float32"]["layers"]["dense"]["microseconds"]
    assert ("mma/64x64" in timed, "wgmma/64x64" in timed) == (True, False)
