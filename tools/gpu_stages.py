"""The stages of `make gpu-check`. Each takes a Setting and a deadline, and gives a result."""

import concurrent.futures
import contextlib
import copy
import csv
import dataclasses
import importlib.util
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpu_results import Record, Result, summary_of
from source_digest import ROOT

PYTHON = sys.executable
CHECKED = ["direct", "implicit_gemm", "depthwise", "mma", "masks", "clock"]
REFUSALS = ("Device not supported", "Failed to initialize", "Unable to initialize")


@dataclasses.dataclass(frozen=True)
class Setting:
    record: Record
    work: Path
    layers: Path
    capability: str  # as "90"
    emulated: bool

    @property
    def site(self) -> Path:
        return self.work / "site"

    def run(
        self,
        command: list[str],
        deadline: float,
        environment: dict[str, str] | None = None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> tuple[int | None, str]:
        """Returns the exit status, or None if the time ran out, and the output, which it logs."""
        search_path = os.pathsep.join(filter(None, [str(self.site), os.environ.get("PYTHONPATH")]))
        common = {"PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1", "JAX_PLATFORMS": "cuda,cpu"}
        if self.emulated:
            common |= {"JAX_PLATFORMS": "cpu", "JAXCONV_EMULATE": f"sm_{self.capability}"}
        with tempfile.TemporaryFile("w+", errors="replace") as stream:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=os.environ | common | (environment or {}),
                stdout=stream,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that its children can be ended with it
            )
            try:
                while (status := process.poll()) is None and time.monotonic() < deadline:
                    time.sleep(0.2)
                    meanwhile()
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            stream.seek(0)
            output = stream.read()
        with self.record.file.with_suffix(".log").open("a") as log:
            log.write(f"$ {' '.join(command)}\n{output}\n")
        return status, output

    @property
    def card_only(self) -> dict[str, str]:
        """For commands that would spend their time on the CPU too, or all its memory on one GPU."""
        platforms = "cpu" if self.emulated else "cuda"
        return {
            "JAX_PLATFORMS": platforms,
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "JAXCONV_AUTOTUNE": "off",
        }


def verdict(status: int | None, output: str) -> Result:
    word = {0: "passed", None: "timed out"}.get(status, "failed")
    return {"status": word, "detail": (output.strip().splitlines() or [""])[-1]}


def build(setting: Setting, deadline: float) -> Result:
    """For this card alone, and with wgmma trusted, as it will be once the results are committed."""
    shutil.rmtree(setting.site, ignore_errors=True)
    command = [
        PYTHON,
        "-m",
        "pip",
        "install",
        "--no-build-isolation",
        "--no-index",
        "--no-deps",
        ".",
    ]
    command += [f"--target={setting.site}", f"-Cbuild-dir={setting.work / 'cmake'}"]
    command += ["-Ccmake.define.JAXCONV_TRUST_WGMMA=ON"]
    switches = (
        {"JAXCONV_CUDA": "OFF", "JAXCONV_EMULATOR": "ON"}
        if setting.emulated
        else {"JAXCONV_CUDA": "ON"}
    )
    architectures = os.environ.get("CUDAARCHS", f"{setting.capability}-real")
    return verdict(*setting.run(command, deadline, switches | {"CUDAARCHS": architectures}))


def _check(setting: Setting, deadline: float, subjects: list[str]) -> Result:
    status, output = setting.run(
        [PYTHON, "-m", "jaxconv", "check", *subjects], deadline, setting.card_only
    )
    if "Nothing was checked" in output:
        return {"status": "unavailable", "detail": "this card has no such kernel"}
    rows = [
        line.split(maxsplit=3) for line in output.splitlines() if line.startswith(tuple(subjects))
    ]
    detail = "; ".join(" ".join(row[:3] if row[1] in ("ok", "absent") else row) for row in rows)
    return verdict(status, detail or output)


def wgmma(setting: Setting, deadline: float) -> Result:
    """Apart from the others, since "auto" depends on this verdict."""
    return _check(setting, deadline, ["wgmma"])


def check(setting: Setting, deadline: float) -> Result:
    return _check(setting, deadline, CHECKED)


def uncollectable() -> list[str]:
    """The test files that import a package which this machine lacks."""
    local = {"jaxconv"} | {each.stem for each in ROOT.glob("*/*.py")}
    return [
        file.name
        for file in sorted(ROOT.glob("tests/test_*.py"))
        if not all(
            map(
                importlib.util.find_spec,
                set(re.findall(r"^(?:import|from) (\w+)", file.read_text(), re.MULTILINE)) - local,
            )
        )
    ]


def tests(setting: Setting, deadline: float) -> Result:
    backend = "emulator" if setting.emulated else "gpu"
    command = [
        PYTHON,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        f"--require={backend}",
        "-m",
        f"on_{backend} and not long",
    ]
    command += ["-Wignore::DeprecationWarning"]  # the machine's packages are not ours to choose
    command += [f"--ignore=tests/{name}" for name in uncollectable()]
    if importlib.util.find_spec("xdist"):
        command.append(f"-n{max((os.cpu_count() or 1) * 3 // 4, 1)}")
    result = verdict(*setting.run(command, deadline))
    if left_out := uncollectable():
        result["detail"] += f"; left out for want of a package: {', '.join(left_out)}"
    return result


def sanitizer_verdict(status: int | None, output: str) -> Result:
    if status is None:
        return {"status": "timed out", "detail": "it did not finish"}
    if refusal := next((each for each in REFUSALS if each in output), None):
        return {"status": "unavailable", "detail": f"compute-sanitizer said: {refusal}"}
    if status == 0 and "SUMMARY" not in output:
        return {"status": "unavailable", "detail": "compute-sanitizer printed no summary"}
    if '"status": "WRONG"' in output:
        return {"status": "failed", "detail": "a result was wrong"}
    return verdict(status, output)


def sanitizer(setting: Setting, deadline: float) -> Result:
    if not shutil.which("compute-sanitizer"):
        return {"status": "unavailable", "detail": "compute-sanitizer is not on PATH"}

    def sanitize(tool: str, subject: str) -> Result:
        options = ["--error-exitcode=86", "--report-api-errors=no", "--kernel-name=kns=jaxconv"]
        worker = [PYTHON, "-m", "jaxconv._check.worker", subject, "--types", "bfloat16"]
        # Without XLA's pool each array is its own allocation, so an overrun leaves it.
        environment = setting.card_only | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
        result = sanitizer_verdict(
            *setting.run(
                ["compute-sanitizer", f"--tool={tool}", *options, *worker], deadline, environment
            )
        )
        return result | {"detail": f"{tool} of {subject}: {result['detail']}"}

    jobs = list(itertools.product(("memcheck", "racecheck"), ("wgmma", "mma", "depthwise")))
    with concurrent.futures.ThreadPoolExecutor(len(jobs)) as pool:
        results = list(pool.map(lambda job: sanitize(*job), jobs))
    worst = min(
        results,
        key=lambda each: ("failed", "timed out", "unavailable", "passed").index(each["status"]),
    )
    return worst | {"detail": "memcheck and racecheck"} if worst["status"] == "passed" else worst


def demo(setting: Setting, deadline: float) -> Result:
    """With no trials, so that every pass runs in our kernels."""
    if not all(map(importlib.util.find_spec, ("flax", "optax", "skimage", "tqdm"))):
        return {"status": "unavailable", "detail": "it needs flax, optax, scikit-image and tqdm"}
    command = [PYTHON, "examples/denoise.py", f"--picture={setting.work / 'denoised.png'}"]
    status, output = setting.run(command, deadline, setting.card_only)
    if status == 0 and (psnr := re.search(r"(\S+) dB noisy, (\S+) dB denoised", output)):
        return verdict(0 if float(psnr[2]) > float(psnr[1]) + 5 else 1, psnr[0])
    return verdict(1 if status == 0 else status, output)


def by_turns(rows: list[dict[str, str]]) -> list[dict[str, str]]:
    """One layer of each family, then a second one of each, and so on."""
    families: dict[str, list[dict[str, str]]] = {}
    for row in rows:
        families.setdefault(row["family"], []).append(row)
    return [row for turn in itertools.zip_longest(*families.values()) for row in turn if row]


def _time_layers(
    setting: Setting, deadline: float, stage: str, options_by_run: dict[str, list[str]]
) -> Result:
    """Goes on from where an earlier call stopped, and tries its failures again."""
    with setting.layers.open(newline="", encoding="utf-8-sig") as file:
        rows = by_turns(list(csv.DictReader(file)))
    earlier = copy.deepcopy(setting.record.current(stage).get("runs", {}))
    runs = {name: earlier.get(name, {"layers": {}}) | {"failures": {}} for name in options_by_run}
    start = time.monotonic()

    def left(name: str) -> list[dict[str, str]]:
        return [
            row for row in rows if row["name"] not in runs[name]["layers"] | runs[name]["failures"]
        ]

    def result() -> Result:
        timed = sum(len(run["layers"]) for run in runs.values())
        status = (
            "failed"
            if any(run["failures"] for run in runs.values())
            else "timed out"
            if any(map(left, runs))
            else "passed"
        )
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
                run.update(
                    {
                        key: document[key]
                        for key in ("versions", "copy_bytes_per_second")
                        if key in document
                    }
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
    runs = {dtype: [f"--dtype={dtype}", "--candidates"] for dtype in ("bfloat16", "float32")}
    return _time_layers(setting, deadline, "bench", runs)


def autotune(setting: Setting, deadline: float) -> Result:
    return _time_layers(
        setting, deadline, "autotune", {"bfloat16": ["--dtype=bfloat16", "--autotune"]}
    )
