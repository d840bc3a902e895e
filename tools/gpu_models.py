"""The stage of `make gpu-check` that times whole models. It goes on from where a call stopped."""

import copy
import importlib.util
import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpu_results import FLOOR, Result, model_speedups
from gpu_setting import PYTHON, Setting, verdict

# The most telling first: pointwise layers with normalisation, depthwise ones, and then dense ones.
MODELS = ["resnet50", "mobilenet_v2", "resnet18", "vgg", "unet", "convnext"]
_SHOWN_KERNELS = 15

# The model, the mode and the type; and the peer.
Job = tuple[tuple[str, str, str], str]


def jobs(models: list[str], has_torch: bool) -> list[Job]:
    """Compiling takes most of the time, and PyTorch's compiler the longest."""
    eager, compiled = ["torch"] * has_torch, ["torch_compiled"] * has_torch
    sweeps = [
        ("bfloat16", ["jax"]),
        ("bfloat16", eager),
        ("float32", ["jax", *eager]),
        ("bfloat16", compiled),
        ("float32", compiled),
    ]
    return [
        ((name, mode, dtype), peer)
        for dtype, peers in sweeps
        for name in models
        for mode in ("training", "inference")
        for peer in peers
    ]


def _measure(setting: Setting, deadline: float, job: Job, earlier: Result) -> tuple[Result, bool]:
    """What `bench models` adds to the earlier result, and whether it has ended in time."""
    (name, mode, dtype), peer = job
    file, log = setting.work / "model.json", setting.record.file.with_suffix(".trials.jsonl")
    file.write_text(json.dumps({mode: {name: earlier}}))
    command = [PYTHON, "-m", "jaxconv", "bench", "models", name, mode, f"--dtype={dtype}"]
    command += ["--peers", peer, "--profile", "--resume", f"--json={file}"]
    environment = {
        "JAXCONV_TRIAL_LOG": str(log),
        "JAXCONV_AUTOTUNE": "off" if setting.emulated else "on",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "XDG_CACHE_HOME": tempfile.mkdtemp(dir=setting.work),  # so the first step compiles it all
    }
    known = len(_trials_in(log))
    status, output = setting.run(command + ["--rounds=1"] * setting.emulated, deadline, environment)
    found = json.loads(file.read_text())[mode][name] | verdict_on_trials(_trials_in(log)[known:])
    for key in found.keys() & {"profile", "stocks_profile"}:
        found[key] = dict(list(found[key].items())[:_SHOWN_KERNELS])
    if status:
        cause = verdict(status, output)["detail"] or f"it ended with status {status}"
        found["failure" if peer == "jax" else f"failure of {peer}"] = cause
    return found, status is not None


def _trials_in(log: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, log.read_text().splitlines())) if log.exists() else []


def verdict_on_trials(trials: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """A program falls back to XLA where a trial fails, so its time alone would hide that."""
    if not trials:
        return {}
    faults = [
        f"{each['subject']}: {cause}"
        for each in trials
        for name, cause in {"trial": each.get("failure"), **each.get("dropped", {})}.items()
        if cause and name != "xla"
    ]
    won = sum(each.get("winner", "xla") != "xla" for each in trials)
    failure = {"failure": f"{len(faults)} faults in trials; {faults[0]}"} if faults else {}
    return {"trials": len(trials), "trials_won": won} | failure


def models(setting: Setting, deadline: float) -> Result:
    cases = copy.deepcopy(setting.record.current("models").get("cases", {}))
    wanted = jobs(setting.models, bool(importlib.util.find_spec("torch")))
    start = time.monotonic()

    def has_failed(job: Job) -> bool:
        key = "failure" if job[1] == "jax" else f"failure of {job[1]}"
        return key in cases.get(" ".join(job[0]), {})

    def is_done(job: Job) -> bool:
        seconds = cases.get(" ".join(job[0]), {}).get("seconds", {})
        return has_failed(job) or {"jaxconv", job[1]} <= seconds.keys()

    def result() -> Result:
        done, ours = list(filter(is_done, wanted)), cases.values()
        slowest = min(model_speedups(cases, "jax").values(), default=1)
        status = "passed" if done == wanted else "timed out"
        if any("failure" in each for each in ours) or (slowest < FLOOR and not setting.emulated):
            status = "failed"
        return {
            "status": status,
            "detail": f"{len(done)} of {len(wanted)} runs; none may be under {FLOOR}x stock JAX",
            "seconds": round(time.monotonic() - start),
            "cases": cases,
        }

    if not importlib.util.find_spec("flax"):
        return {"status": "unavailable", "detail": "it needs flax"}
    # What has failed is tried again, but after everything that has not been tried at all.
    for job in [job for job in wanted if not is_done(job)] + list(filter(has_failed, wanted)):
        (case, peer), key = job, " ".join(job[0])
        if peer != "jax" and has_failed((case, "jax")):
            continue
        earlier = {} if peer == "jax" and has_failed(job) else cases.get(key, {})
        earlier.pop(f"failure of {peer}", None)
        cases[key], has_ended = _measure(setting, deadline, job, earlier)
        setting.record.add("models", result())
        if not has_ended:
            break
    return result()
