"""The stages of `make gpu-check` that time layers. They go on from where a call stopped."""

import contextlib
import copy
import csv
import itertools
import json
import time
from collections.abc import Callable
from typing import Any

import gpu_stages
from gpu_results import Result, summary_of
from gpu_setting import PYTHON, Setting, verdict


def by_turns(rows: list[dict[str, str]]) -> list[dict[str, str]]:
    """One layer of each family, then a second one of each, and so on."""
    families: dict[str, list[dict[str, str]]] = {}
    for row in rows:
        families.setdefault(row["family"], []).append(row)
    return [row for turn in itertools.zip_longest(*families.values()) for row in turn if row]


def _time_layers(
    setting: Setting, deadline: float, stage: str, options_by_run: dict[str, list[str]]
) -> Result:
    with setting.layers.open(newline="", encoding="utf-8-sig") as file:
        rows = by_turns(list(csv.DictReader(file)))
    earlier = copy.deepcopy(setting.record.current(stage).get("runs", {}))
    runs = {name: earlier.get(name, {"layers": {}, "failures": {}}) for name in options_by_run}
    for run in runs.values():  # what failed is tried again
        run["layers"] = {
            name: each for name, each in run["layers"].items() if name not in run["failures"]
        }
        run["failures"] = {}
    start = time.monotonic()

    def left(name: str) -> list[dict[str, str]]:
        return [
            row for row in rows if row["name"] not in runs[name]["layers"] | runs[name]["failures"]
        ]

    def result() -> Result:
        timed = sum(len(run["layers"]) for run in runs.values())
        status = "timed out" if any(map(left, runs)) else "passed"
        if any(run["failures"] for run in runs.values()):
            status = "failed"
        detail = f"{timed} of {len(rows) * len(runs)} layers; speed over lax"
        return {
            "status": status,
            "detail": detail,
            "seconds": round(time.monotonic() - start),
            "runs": runs,
        }

    while (unfinished := list(filter(left, runs))) and time.monotonic() < deadline:
        for index, name in enumerate(unfinished):
            share = (deadline - time.monotonic()) / (len(unfinished) - index)
            _run_bench(
                setting,
                time.monotonic() + share,
                left(name),
                options_by_run[name],
                runs[name],
                lambda: setting.record.add(stage, result()),
            )
    return result()


def _run_bench(
    setting: Setting,
    deadline: float,
    rows: list[dict[str, str]],
    options: list[str],
    run: dict[str, Any],
    save: Callable[[], None],
) -> None:
    listed, measured = setting.work / "layers.csv", setting.work / "bench.json"
    with listed.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    measured.unlink(missing_ok=True)
    failures: dict[str, str] = {}

    def collect() -> None:
        with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):  # it is being written
            document = json.loads(measured.read_text())
            failures.update(document["failures"])
            if new := [layer for layer in document["layers"] if layer["name"] not in run["layers"]]:
                run["layers"] |= {layer["name"]: summary_of(layer) for layer in new}
                run["failures"] |= {
                    name: failures[name] for name in failures.keys() & run["layers"]
                }
                run.update(
                    {key: document.get(key) for key in ("versions", "copy_bytes_per_second")}
                )
                save()

    command = [PYTHON, "-m", "jaxconv", "bench", *options, f"--csv={listed}", f"--json={measured}"]
    status, output = setting.run(
        [*command, "--rounds=1", "--peers", "jax"], deadline, {"JAXCONV_AUTOTUNE": "on"}, collect
    )
    collect()
    # A fault on the card fails every later layer too, so only the first one is blamed.
    missing = next((row["name"] for row in rows if row["name"] not in run["layers"]), None)
    if missing and (status is not None or missing in failures):
        run["failures"][missing] = failures.get(missing) or verdict(status, output)["detail"]
        save()


def bench(setting: Setting, deadline: float) -> Result:
    """A wgmma that faults would end every layer, so one that has failed is left out."""
    timed = [
        "implicit_gemm",
        "depthwise",
        "mma",
        *["wgmma"] * (not gpu_stages.wgmma_failed(setting)),
    ]
    runs = {
        dtype: [f"--dtype={dtype}", "--candidates", *timed] for dtype in ("bfloat16", "float32")
    }
    return _time_layers(setting, deadline, "bench", runs)


def autotune(setting: Setting, deadline: float) -> Result:
    return _time_layers(
        setting, deadline, "autotune", {"bfloat16": ["--dtype=bfloat16", "--autotune"]}
    )
