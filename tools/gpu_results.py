"""The file in which `make gpu-check` gathers its results, over any number of calls.

    {"cards": {card: {stage: result}}}

A result has `status`, `detail`, `seconds`, and `source`, a digest of the code that it is about.
"""

import hashlib
import json
import statistics
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
FLOOR = 0.98  # of stock JAX's speed, for a whole model

Result = dict[str, Any]
PASSES = ("fprop", "dgrad", "wgrad")


def source_digest() -> str:
    """Tells the results from which a call may go on from those of other code."""
    files = [*filter(Path.is_file, ROOT.glob("cpp/**/*")), *ROOT.glob("jaxconv/**/*.py")]
    return hashlib.sha256(b"".join(each.read_bytes() for each in sorted(files))).hexdigest()


class Record:
    def __init__(self, earlier: list[Path], file: Path, card: str) -> None:
        self.file, self.card = file, card
        self.source = source_digest()
        self._lock = threading.Lock()
        self.cards: dict[str, dict[str, Result]] = {}
        for path in filter(Path.exists, earlier):
            for name, stages in json.loads(path.read_text()).get("cards", {}).items():
                self.cards[name] = self.cards.get(name, {}) | stages

    def current(self, stage: str) -> Result:
        """What is known of today's sources on this card; empty if nothing is."""
        result = self.cards.get(self.card, {}).get(stage, {})
        return result if result.get("source") == self.source else {}

    def add(self, stage: str, result: Result) -> None:
        """Running out of time says nothing about the code, so it does not undo a verdict on it."""
        with self._lock:
            settled = self.current(stage).get("status") in ("passed", "failed")
            if result["status"] != "timed out" or not settled or result.keys() & {"runs", "cases"}:
                self.cards.setdefault(self.card, {})[stage] = result | {"source": self.source}
            draft = self.file.with_suffix(".draft")
            draft.write_text(json.dumps({"cards": self.cards}, indent=1) + "\n")
            draft.replace(self.file)


def summary_of(layer: dict[str, Any]) -> dict[str, Any]:
    """One layer of the benchmark's JSON, in few enough lines to commit."""

    def microseconds(passes: dict[str, float]) -> str:
        return " ".join(f"{1e6 * passes[name]:.1f}" if name in passes else "-" for name in PASSES)

    times = layer["seconds"] | layer["candidates"]
    return {
        "family": layer["family"],
        "timer": layer["timer"],
        "choices": " ".join(layer["choices"][name] for name in PASSES),
        "compile_seconds": " ".join(f"{layer['compile_seconds'][name]:.2f}" for name in PASSES),
        "bytes_per_second": round(layer["bytes_per_second"]),
        "microseconds": {name: microseconds(passes) for name, passes in times.items()},
    }


def speedup(layer: dict[str, Any], contender: str) -> float:
    totals = {
        name: sum(map(float, layer["microseconds"][name].split())) for name in ("jax", contender)
    }
    return totals["jax"] / totals[contender]


def speeds(run: dict[str, Any]) -> list[str]:
    """Over lax, as geometric means."""
    layers = run["layers"]
    families: dict[str, list[str]] = {}
    for name, layer in layers.items():
        families.setdefault(layer["family"], []).append(name)
    lines = [f"failed: {name}: {cause}" for name, cause in run["failures"].items()]
    for label, contender in (("auto", "jaxconv"), ("native", "native")):
        ratios = {
            name: speedup(layer, contender)
            for name, layer in layers.items()
            if contender in layer["microseconds"]
        }
        if ratios:
            means = [
                f"{family} {statistics.geometric_mean(ratios[name] for name in names):.2f}x"
                for family, names in (families | {"all": list(layers)}).items()
            ]
            worst = min(ratios, key=ratios.__getitem__)
            lines.append(
                f"{label}: {', '.join(means)}; the worst is {worst} at {ratios[worst]:.2f}x"
            )
    if (bandwidth := run.get("copy_bytes_per_second")) and "depthwise" in families:
        shares = (
            f"{name} {layers[name]['bytes_per_second'] / bandwidth:.0%}"
            for name in families["depthwise"]
        )
        lines.append(f"of copy bandwidth: {', '.join(shares)}")
    if queued := sum(layer["timer"] == "queue" for layer in layers.values()):
        lines.append(
            f"{queued} of {len(layers)} layers were timed as queued calls: the profiler failed"
        )
    return lines


def model_speedups(cases: dict[str, Any], peer: str) -> dict[str, float]:
    return {
        case: found["seconds"][peer] / found["seconds"]["jaxconv"]
        for case, found in cases.items()
        if {peer, "jaxconv"} <= found.get("seconds", {}).keys()
    }


def model_lines(cases: dict[str, Any]) -> list[str]:
    def entries(case: str, found: dict[str, Any]) -> Iterator[str]:
        for name, seconds in found.get("seconds", {}).items():
            ratio = model_speedups(cases, name).get(case) if name != "jaxconv" else None
            words = (
                f"{name} {1e3 * seconds:.2f} ms, first {found['first_step_seconds'][name]:.0f} s"
            )
            words += f", ours {ratio:.2f}x" if ratio else ""
            yield words + ", held up by the host" * (found["host_seconds"][name] > 0.9 * seconds)
        yield from (f"{key}: {cause}" for key, cause in found.items() if key.startswith("failure"))

    return [f"{case}: {'; '.join(entries(case, found))}" for case, found in cases.items()]


def table(card: str, results: dict[str, Result]) -> str:
    lines = [f"GPU: {card}"]
    for name, stage in results.items():
        lines.append(f"{name:<10}{stage['status']:<12}{stage['seconds']:4d} s  {stage['detail']}")
        lines += [
            f"  {dtype}, {line}"
            for dtype, run in stage.get("runs", {}).items()
            for line in speeds(run)
        ]
        lines += [f"  {line}" for line in model_lines(stage.get("cases", {}))]
    return "\n".join(lines)
