"""The stages of `make gpu-check` that give verdicts. Each takes a Setting and a deadline."""

import concurrent.futures
import importlib.util
import itertools
import os
import re
import shutil
from pathlib import Path

from gpu_results import ROOT, Result
from gpu_setting import PYTHON, Setting, verdict

CHECKED = ["direct", "implicit_gemm", "depthwise", "mma", "causal", "pooling", "masks", "clock"]
SANITIZED = ["wgmma", "mma", "depthwise", "pooling", "causal"]
REFUSALS = ("Device not supported", "Failed to initialize", "Unable to initialize")


def wgmma_failed(setting: Setting) -> bool:
    return setting.record.current("wgmma").get("status") in ("failed", "timed out")


def build(setting: Setting, deadline: float) -> Result:
    """For this card alone."""
    shutil.rmtree(setting.site, ignore_errors=True)
    command = [
        PYTHON,
        *["-m", "pip", "install", "--no-build-isolation", "--no-index", "--no-deps", "."],
    ]
    command += [f"--target={setting.site}", f"-Cbuild-dir={setting.work / 'cmake'}"]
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
    """Apart from the others, so that the benchmark can leave it out if it fails."""
    return _check(setting, deadline, ["wgmma"])


def check(setting: Setting, deadline: float) -> Result:
    return _check(setting, deadline, CHECKED)


def uncollectable() -> list[str]:
    """The test files that import a package which this machine lacks."""
    local = {"jaxconv"} | {
        each.stem
        for folder in ("examples", "tests", "tools")
        for each in (ROOT / folder).rglob("*.py")
    }

    def imports(file: Path) -> set[str]:
        return set(re.findall(r"^(?:import|from) (\w+)", file.read_text(), re.MULTILINE)) - local

    files = sorted(ROOT.glob("tests/*/test_*.py"))
    return [
        str(file.relative_to(ROOT))
        for file in files
        if not all(map(importlib.util.find_spec, imports(file)))
    ]


def tests(setting: Setting, deadline: float) -> Result:
    backend = "emulator" if setting.emulated else "gpu"
    command = [PYTHON, "-m", "pytest", "-q", "--tb=short", "-pno:benchmark", f"--require={backend}"]
    command += ["-m", f"on_{backend} and not long"]
    command += ["-Wignore::DeprecationWarning"]  # the machine's packages are not ours to choose
    command += [f"--ignore={name}" for name in uncollectable()]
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
        worker = [PYTHON, "-m", "jaxconv._tools.check.worker", subject, "--types", "bfloat16"]
        # Without XLA's pool each array is its own allocation, so an overrun leaves it.
        environment = setting.card_only | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
        result = sanitizer_verdict(
            *setting.run(
                ["compute-sanitizer", f"--tool={tool}", *options, *worker], deadline, environment
            )
        )
        return result | {"detail": f"{tool} of {subject}: {result['detail']}"}

    jobs = list(itertools.product(("memcheck", "racecheck"), SANITIZED))
    with concurrent.futures.ThreadPoolExecutor(len(jobs)) as pool:
        results = list(pool.map(lambda job: sanitize(*job), jobs))
    worst = min(
        results,
        key=lambda each: ("failed", "timed out", "unavailable", "passed").index(each["status"]),
    )
    return worst | {"detail": "memcheck and racecheck"} if worst["status"] == "passed" else worst


def demo(setting: Setting, deadline: float) -> Result:
    """As a user would run it, with the trials at first compile."""
    if not all(map(importlib.util.find_spec, ("flax", "optax", "skimage", "tqdm"))):
        return {"status": "unavailable", "detail": "it needs flax, optax, scikit-image and tqdm"}
    command = [PYTHON, "examples/denoise.py", f"--picture={setting.work / 'denoised.png'}"]
    status, output = setting.run(command, deadline, setting.card_only | {"JAXCONV_AUTOTUNE": "on"})
    if status == 0 and (psnr := re.search(r"(\S+) dB noisy, (\S+) dB denoised", output)):
        return verdict(0 if float(psnr[2]) > float(psnr[1]) + 5 else 1, psnr[0])
    return verdict(1 if status == 0 else status, output)
