"""Has the contenders take turns at each network, and prints the tables."""

import argparse
import importlib.util
import json
import statistics
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jaxconv._tools.bench import chart
from jaxconv._tools.bench.models import contest
from jaxconv._tools.bench.models.networks import CPU_MODES, FAMILIES, MODES, chosen

ENGINES = ("onnxruntime", "openvino")  # They only serve, and only float32 on the CPU is compared.
PEERS = {"jax": ["flax"], "torch": ["torch"], "torch_compiled": ["torch"]}
PEERS |= {each: ["torch", "onnx", each] for each in ENGINES}

_DESCRIBE = """
import jax, json
from jaxconv._runtime import backends
device = jax.devices()[0]
backend = backends.for_device(device)
name = backend.describe(device) if backend else device.device_kind
print(json.dumps([name, backends.runs_cuda(device)]))
"""
_TITLES = {
    "jax": "stock Flax",
    "torch": "PyTorch",
    "torch_compiled": "torch.compile",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
}


def _missing(peer: str) -> list[str]:
    return [package for package in PEERS[peer] if not importlib.util.find_spec(package)]


def _device() -> tuple[str, bool]:
    """JAX's default, and whether it is a GPU. Asking in this process would hold the card."""
    name, is_a_card = json.loads(subprocess.check_output([sys.executable, "-c", _DESCRIBE]))
    return name, is_a_card


def _earlier(file: Path | None, document: dict[str, Any]) -> dict[str, Any]:
    """The results that `--resume` goes on from."""
    if not file:
        raise ValueError("--resume goes on with the results in the file that --json names")
    if not file.exists():
        return document
    try:
        found = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"--resume cannot read {file}: {error}") from None
    if not isinstance(found, dict) or any(
        found.get(n, document[n]) != document[n] for n in ("device", "dtype")
    ):
        raise ValueError(f"--resume needs results in {document['dtype']} from {document['device']}")
    return found | document


def _speedup(result: dict[str, Any], peer: str) -> float:
    return float(result["seconds"][peer] / result["seconds"]["jaxconv"])


def _row(name: str, result: dict[str, Any], peers: Sequence[str]) -> str:
    row = f"{name:<16}" + "".join(
        f"{1e3 * result['seconds'][each]:15.2f}" for each in ("jaxconv", *peers)
    )
    row += "".join(f"{_speedup(result, peer):15.2f}x" for peer in peers)
    row += "   " + ", ".join(
        f"{each / 2**20:.0f}" for each in map(result["peak_bytes"].get, ("jaxconv", *peers))
    )
    total = sum((kinds := result.get("profile", {})).values())
    shown = ((kind, each) for kind, each in kinds.items() if each > total / 200)
    return "\n".join([row, *(f"{1e3 * each:29.1f}  {kind}" for kind, each in shown)])


def _over_the_best_peer(results: dict[str, Any], peers: Sequence[str]) -> str:
    best = {name: min(_speedup(own, each) for each in peers) for name, own in results.items()}
    worst, mean = min(best, key=best.__getitem__), statistics.geometric_mean(best.values())
    return f"Over each model's best peer: {mean:.2f}x, and at worst {best[worst]:.2f}x ({worst})."


def run(arguments: argparse.Namespace) -> None:
    device, on_a_card = _device()
    names, modes = chosen(
        "models", arguments.names[1:], known_modes=MODES if on_a_card else CPU_MODES
    )
    usual = [each for each in PEERS if not _missing(each) and each != "torch_compiled"]
    wanted = usual if arguments.peers is None else arguments.peers
    if missing := [package for peer in ("jax", *wanted) for package in _missing(peer)]:
        raise ValueError(f"bench models needs `pip install {' '.join(dict.fromkeys(missing))}`")
    if arguments.dtype not in ("float32", "bfloat16"):
        raise ValueError(f"models run in float32 or bfloat16, got --dtype {arguments.dtype}")
    if arguments.dtype != "float32" or on_a_card:
        wanted = [each for each in wanted if each not in ENGINES]
    if arguments.chart:
        chart.check(arguments.chart, wanted)

    speedups = {}
    packages = ("jaxconv", "jax", "flax", *(each.partition("_")[0] for each in wanted))
    versions = {each: version(each) for each in packages}
    document: dict[str, Any] = {"device": device, "dtype": arguments.dtype, "versions": versions}
    document = _earlier(arguments.json, document) if arguments.resume else document

    def save() -> None:
        if arguments.json:
            arguments.json.write_text(json.dumps(document, indent=1) + "\n")

    print(f"{device}; {arguments.dtype}; {', '.join(map(' '.join, versions.items()))}")
    print("Milliseconds per step. Every contender keeps its memory, of which the host's is shown.")
    for mode in modes:
        peers = [
            each for each in PEERS if each in wanted and (each not in ENGINES or mode != "training")
        ]
        columns = "".join(f"{each:>15}" for each in ("jaxconv", *peers))
        ratios = "".join(f"{'vs ' + each:>16}" for each in peers)
        print(f"\n{mode:<16}{columns}{ratios}   peak MiB")
        results = {}
        for name in names:
            result = results[name] = document.setdefault(mode, {}).setdefault(name, {})
            job = name, mode, arguments.dtype, peers, arguments.rounds, arguments.profile
            if on_a_card:
                for _ in contest.on_a_card(*job, result):
                    save()
            elif not {"jaxconv", *peers} <= result.get("seconds", {}).keys():
                result.update(contest.on_the_cpu(*job))
                save()
            print(_row(name, result, peers), flush=True)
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
