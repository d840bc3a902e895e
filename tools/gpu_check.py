"""Checks jaxconv on a GPU machine, offline, with the Python and the packages that it has.

After the build, the stages that time nothing run side by side, and then the models and the layers
are timed. Each also runs alone. The last one, autotune, runs only by name.
"""

import argparse
import concurrent.futures
import os
import subprocess
import sys
import time
from pathlib import Path

import gpu_bench
import gpu_models
import gpu_stages
from gpu_results import ROOT, Record, Result, table
from gpu_setting import Setting

SIDE_BY_SIDE = ["wgmma", "check", "tests", "sanitizer", "demo"]
TIMED = {"models": gpu_models.models, "bench": gpu_bench.bench, "autotune": gpu_bench.autotune}
STAGES = ["build", *SIDE_BY_SIDE, *TIMED]
TIMED_SHARE = 0.25  # of the time, which earlier stages must leave to the timed ones
COMMITTED = ROOT / "benchmarks" / "gpu-check.json"


def find_card() -> tuple[str, str] | None:
    """Its name with the driver's version, and its compute capability."""
    query = [
        "nvidia-smi",
        "--query-gpu=name,driver_version,compute_cap",
        "--format=csv,noheader",
        "--id=0",
    ]
    try:
        name, _, capability = subprocess.check_output(query, text=True, timeout=30).rpartition(",")
    except (OSError, subprocess.SubprocessError):
        return None
    return name, capability.strip().replace(".", "")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "stages", nargs="*", help=f"any of {', '.join(STAGES)} (default: all but autotune)"
    )
    parser.add_argument(
        "--results", type=Path, help="default: gpu-check.json in $OUT, or else in benchmarks"
    )
    parser.add_argument("--seconds", type=float, default=540, help="for all stages (default: 540)")
    parser.add_argument("--layers", type=Path, default=ROOT / "jaxconv/_tools/bench/layers.csv")
    parser.add_argument("--models", nargs="+", default=gpu_models.MODELS, choices=gpu_models.MODELS)
    parser.add_argument("--work", type=Path, default=ROOT / "build" / "gpu-check")
    parser.add_argument("--emulate", action="store_true", help="rehearse in the emulator, as sm_90")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"stages are {', '.join(STAGES)}; got {', '.join(sorted(unknown))}")
    return arguments


def run_stage(name: str, setting: Setting, deadline: float) -> Result:
    start = time.monotonic()
    stage = TIMED.get(name) or getattr(gpu_stages, name)
    result = stage(setting, deadline) | {"seconds": round(time.monotonic() - start)}
    setting.record.add(name, result)
    print(f"{name}: {result['status']}", flush=True)
    return result


def run_stages(wanted: list[str], setting: Setting, seconds: float) -> dict[str, Result]:
    results: dict[str, Result] = {}
    end = time.monotonic() + seconds
    early_end = end - TIMED_SHARE * seconds * any(name in wanted for name in TIMED)
    stamp, source = setting.site / "built_from", setting.record.source
    if "build" in wanted or not stamp.exists() or stamp.read_text() != source:
        results["build"] = run_stage("build", setting, early_end)
        if results["build"]["status"] != "passed":
            return results
        stamp.write_text(source)
    with concurrent.futures.ThreadPoolExecutor(len(SIDE_BY_SIDE)) as pool:
        running = {
            name: pool.submit(run_stage, name, setting, early_end)
            for name in SIDE_BY_SIDE
            if name in wanted
        }
    results |= {name: each.result() for name, each in running.items()}
    for name in TIMED:
        if name in wanted:
            results[name] = run_stage(name, setting, end)
    return results


def main() -> None:
    arguments = parse_arguments()
    card = ("emulated sm_90", "90") if arguments.emulate else find_card()
    if card is None and arguments.stages != ["build"]:
        sys.exit("nvidia-smi finds no GPU. Only the build stage runs without one.")
    name, capability = card or ("none", "90")

    # $OUT may be all that a remote job keeps, and it starts empty.
    file = arguments.results or Path(os.environ.get("OUT") or COMMITTED.parent, COMMITTED.name)
    record = Record([file] if arguments.results else [COMMITTED, file], file, name)
    work, layers = arguments.work.resolve(), arguments.layers.resolve()
    setting = Setting(record, work, layers, arguments.models, capability, arguments.emulate)
    for folder in (setting.work, file.parent):
        folder.mkdir(parents=True, exist_ok=True)

    wanted = arguments.stages or [each for each in STAGES if each != "autotune"]
    results = run_stages(wanted, setting, arguments.seconds)
    print(f"\nResults are in {file}, and the output in {file.with_suffix('.log')}.\n")
    print(table(name, results))
    sys.exit(any(result["status"] in ("failed", "timed out") for result in results.values()))


if __name__ == "__main__":
    main()
