"""Has the contenders take turns at each network, and prints the tables."""

import argparse
import contextlib
import importlib.util
import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from jaxconv._runtime import backends
from jaxconv._tools.bench import chart
from jaxconv._tools.bench.models.networks import CPU_MODES, FAMILIES, chosen

WORKER = [sys.executable, "-m", f"{__package__}.worker"]
ENGINES = ("onnxruntime", "openvino")  # They only serve, and only float32 is compared.
PEERS = {"jax": ["flax"], "torch": ["torch"], **{each: ["torch", "onnx", each] for each in ENGINES}}

_TITLES = {
    "jax": "stock Flax",
    "torch": "PyTorch",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
}
# What keep_memory does for XLA, for the other frameworks: glibc gives nothing back.
_KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
_PAUSE_SECONDS = 0.1  # lets the last contender's threads stop spinning
_ENOUGH_SECONDS = 5.0  # a slow contender stops taking turns once it has had this long


def _missing(peer: str) -> list[str]:
    return [package for package in PEERS[peer] if not importlib.util.find_spec(package)]


def _ask(worker: Any, request: str | None = None) -> dict[str, Any]:
    if request:
        print(request, file=worker.stdin, flush=True)
    if not (answer := worker.stdout.readline()):
        raise ChildProcessError(f"the run of {' '.join(worker.args[-4:-1])} failed; see above")
    return dict(json.loads(answer))


def _check_alike(name: str, dtype: str, facts: dict[str, dict[str, Any]]) -> None:
    """PyTorch has weights of its own, so only its size is compared."""
    ours = facts["jaxconv"]
    if len({each["parameters"] for each in facts.values()}) > 1:
        raise ValueError(f"{name} has another number of parameters in each framework: {facts}")
    tolerance = 1e-3 if dtype == "float32" else 3e-2
    if not math.isclose(ours["norm"], facts.get("jax", ours)["norm"], rel_tol=tolerance):
        raise ValueError(f"{name} gives another result under enable: {facts}")


def measure(
    name: str,
    mode: str,
    peers: Sequence[str],
    rounds: int,
    profiles: bool,
    dtype: str = "float32",
) -> dict[str, Any]:
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    pipes["env"] = os.environ | {"JAX_PLATFORMS": "cpu"}
    with contextlib.ExitStack() as stack:
        workers: dict[str, Any] = {
            each: stack.enter_context(subprocess.Popen([*WORKER, name, each, mode, dtype], **pipes))
            for each in ("jaxconv", "jax")
            if each in ("jaxconv", *peers)
        }
        facts = {each: _ask(worker) for each, worker in workers.items()}
        for peer in (each for each in peers if each not in workers):  # alone: it times its formats
            pipes["env"] |= _KEEP_MEMORY
            workers[peer] = stack.enter_context(
                subprocess.Popen([*WORKER, name, peer, mode, dtype], **pipes)
            )
            facts[peer] = _ask(workers[peer])
        _check_alike(name, dtype, facts)

        turns: dict[str, list[dict[str, Any]]] = {each: [] for each in workers}
        for _ in range(rounds):
            for each, own in turns.items():
                if len(own) < 2 or sum(turn["seconds"] for turn in own) < _ENOUGH_SECONDS:
                    time.sleep(_PAUSE_SECONDS)
                    own.append(_ask(workers[each], "turn"))
        return {
            "seconds": {
                each: statistics.median(t["seconds"] for t in own) for each, own in turns.items()
            },
            "first_step_seconds": {each: own["first_step_seconds"] for each, own in facts.items()},
            "peak_bytes": {each: own[-1]["bytes"] for each, own in turns.items()},
            "profile": _ask(workers["jaxconv"], "profile")["kinds"] if profiles else {},
        }


def _speedup(result: dict[str, Any], peer: str) -> float:
    return float(result["seconds"][peer] / result["seconds"]["jaxconv"])


def _row(name: str, result: dict[str, Any], peers: Sequence[str]) -> str:
    row = f"{name:<16}" + "".join(f"{1e3 * each:13.1f}" for each in result["seconds"].values())
    row += "".join(f"{_speedup(result, peer):15.2f}x" for peer in peers)
    row += "   " + ", ".join(f"{each / 2**20:.0f}" for each in result["peak_bytes"].values())
    total = sum(result["profile"].values())
    shown = ((kind, each) for kind, each in result["profile"].items() if each > total / 200)
    return "\n".join([row, *(f"{1e3 * each:29.1f}  {kind}" for kind, each in shown)])


def _over_the_best_peer(results: dict[str, Any], peers: Sequence[str]) -> str:
    best = {name: min(_speedup(own, each) for each in peers) for name, own in results.items()}
    worst, mean = min(best, key=best.__getitem__), statistics.geometric_mean(best.values())
    return f"Over each model's best peer: {mean:.2f}x, and at worst {best[worst]:.2f}x ({worst})."


def run(arguments: argparse.Namespace) -> None:
    names, modes = chosen("models", arguments.names[1:], known_modes=CPU_MODES)
    wanted = (
        [each for each in PEERS if not _missing(each)]
        if arguments.peers is None
        else arguments.peers
    )
    if missing := [package for peer in ("jax", *wanted) for package in _missing(peer)]:
        raise ValueError(f"bench models needs `pip install {' '.join(dict.fromkeys(missing))}`")
    if arguments.dtype not in ("float32", "bfloat16"):
        raise ValueError(f"models run in float32 or bfloat16, got --dtype {arguments.dtype}")
    if arguments.dtype != "float32":
        wanted = [each for each in wanted if each not in ENGINES]
    if arguments.chart:
        chart.check(arguments.chart, wanted)

    speedups = {}
    versions = {each: version(each) for each in ("jaxconv", "jax", "flax", *wanted)}
    document: dict[str, Any] = {"device": backends.CPU.describe(), "versions": versions}
    print(f"{document['device']}; {arguments.dtype}; {', '.join(map(' '.join, versions.items()))}")
    print("Milliseconds per step. Every contender keeps its memory.")
    for mode in modes:
        peers = [
            each for each in PEERS if each in wanted and (each not in ENGINES or mode != "training")
        ]
        columns = "".join(f"{each:>13}" for each in ("jaxconv", *peers))
        ratios = "".join(f"{'vs ' + each:>16}" for each in peers)
        print(f"\n{mode:<16}{columns}{ratios}   peak MiB")
        results = document[mode] = {}
        for name in names:
            results[name] = measure(
                name, mode, peers, arguments.rounds, arguments.profile, arguments.dtype
            )
            print(_row(name, results[name], peers), flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps(document, indent=1) + "\n")
        speedups[mode] = {
            _TITLES[peer]: {name: _speedup(each, peer) for name, each in results.items()}
            for peer in peers
        }
        for family, members in FAMILIES.items():
            if shown := [name for name in members if name in results]:
                means = (
                    statistics.geometric_mean(each[name] for name in shown)
                    for each in speedups[mode].values()
                )
                title = f"geometric mean, {family}"
                print(f"{title:<{16 + len(columns)}}" + "".join(f"{each:15.2f}x" for each in means))
        if len(peers) > 1:
            print(_over_the_best_peer(results, peers))
    if arguments.chart:
        setting = f"{arguments.dtype} on {document['device']}"
        chart.of_models(arguments.chart, setting, speedups)
