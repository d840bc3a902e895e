"""The stage of `make gpu-check` that times whole models. It goes on from where a call stopped."""

import copy
import importlib.util
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpu_results import FLOOR, Result, model_speedups
from gpu_setting import PYTHON, Setting, verdict

# The most telling first: pointwise layers with normalisation, depthwise ones, and then dense ones.
MODELS = ["resnet50", "mobilenet_v2", "resnet18", "vgg", "unet", "convnext"]
IN_JAX = ("jax", "jaxconv")  # stock first, since ours is compared with it

# The model, the mode and the type; and the contenders that belong in one call.
Job = tuple[tuple[str, str, str], tuple[str, ...]]


def jobs(models: list[str], has_torch: bool) -> list[Job]:
    """Compiling takes most of the time, and PyTorch's compiler the longest."""
    eager, compiled = [("torch",)] * has_torch, [("torch_compiled",)] * has_torch
    sweeps: list[tuple[str, Sequence[tuple[str, ...]]]] = [
        ("bfloat16", [IN_JAX]),
        ("bfloat16", eager),
        ("float32", [IN_JAX, *eager]),
        ("bfloat16", compiled),
        ("float32", compiled),
    ]
    return [
        ((name, mode, dtype), contenders)
        for dtype, groups in sweeps
        for name in models
        for mode in ("training", "inference")
        for contenders in groups
    ]


def _measure(
    setting: Setting, deadline: float, case: tuple[str, str, str], contender: str
) -> dict[str, Any] | None:
    """None if the time ran out."""
    winners = setting.work / "winners.json"
    winners.unlink(missing_ok=True)  # so that the first step has all of its trials
    command = [PYTHON, "tools/gpu_step.py", contender, *case, str(setting.work / "stock.json")]
    log = setting.record.file.with_suffix(".trials.jsonl")
    earlier = len(_trials_in(log))
    environment = {
        "JAXCONV_TRIAL_LOG": str(log),
        "JAXCONV_AUTOTUNE": "off" if setting.emulated else "on",
        "JAXCONV_AUTOTUNE_FILE": str(winners),
        "JAX_ENABLE_COMPILATION_CACHE": "false",
    }
    if contender not in IN_JAX:
        environment["JAX_PLATFORMS"] = "cpu"  # or JAX would take the card's memory
    status, output = setting.run(command + ["--emulated"] * setting.emulated, deadline, environment)
    if status is None:
        return None
    answers = [line for line in output.splitlines() if line.startswith('{"')]
    if status or not answers:
        return {"failure": verdict(status, output)["detail"] or f"it ended with status {status}"}
    return dict(json.loads(answers[-1])) | verdict_on_trials(_trials_in(log)[earlier:])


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

    def entries(job: Job) -> list[dict[str, Any] | None]:
        return [cases.get(" ".join(job[0]), {}).get(each) for each in job[1]]

    def result() -> Result:
        done = [job for job in wanted if any(entries(job))]
        ours = (each.get(name, {}) for each in cases.values() for name in IN_JAX)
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
    failed = [job for job in wanted if any(each and "failure" in each for each in entries(job))]
    for case, contenders in [job for job in wanted if not any(entries(job))] + failed:
        found: dict[str, Any] = {}
        for contender in contenders:
            if (answer := _measure(setting, deadline, case, contender)) is None:
                return result()
            found[contender] = answer
            if "failure" in answer:
                break
        cases.setdefault(" ".join(case), {}).update(found)
        setting.record.add("models", result())
    return result()
