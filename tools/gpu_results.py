"""The file in which `make gpu-check` gathers its results, over any number of calls.

    {"wgmma_passed": digest, "cards": {card: {stage: result}}}

A result has `status`, `detail`, `seconds`, and the digests of the sources that it is about.
"""

import json
import statistics
import threading
from pathlib import Path
from typing import Any

import source_digest

Result = dict[str, Any]
PASSES = ("fprop", "dgrad", "wgrad")


class Record:
    def __init__(self, earlier: list[Path], file: Path, card: str) -> None:
        self.file, self.card = file, card
        self.digests = {
            "source": source_digest.of_everything(),
            "wgmma_source": source_digest.of_wgmma(),
        }
        self._lock = threading.Lock()
        self.cards: dict[str, dict[str, Result]] = {}
        for path in filter(Path.exists, earlier):
            for name, stages in json.loads(path.read_text()).get("cards", {}).items():
                self.cards[name] = self.cards.get(name, {}) | stages

    def current(self, stage: str) -> Result:
        """What is known of today's sources on this card; empty if nothing is."""
        result = self.cards.get(self.card, {}).get(stage, {})
        return result if result.get("source") == self.digests["source"] else {}

    def add(self, stage: str, result: Result) -> None:
        """Running out of time says nothing about the code, so it does not undo a verdict on it."""
        with self._lock:
            settled = self.current(stage).get("status") in ("passed", "failed")
            if result["status"] != "timed out" or not settled or "runs" in result:
                self.cards.setdefault(self.card, {})[stage] = result | self.digests
            document: dict[str, Any] = {"cards": self.cards}
            if self.wgmma_has_passed():
                document = {"wgmma_passed": self.digests["wgmma_source"]} | document
            draft = self.file.with_suffix(".draft")
            draft.write_text(json.dumps(document, indent=1) + "\n")
            draft.replace(self.file)

    def wgmma_has_passed(self) -> bool:
        """cmake/cuda.cmake lets "auto" pick wgmma if so. The emulator's word does not count."""

        def status(stages: dict[str, Result], name: str) -> str | None:
            result = stages.get(name, {})
            return (
                result["status"]
                if result.get("wgmma_source") == self.digests["wgmma_source"]
                else None
            )

        cards = [stages for name, stages in self.cards.items() if not name.startswith("emulated")]
        return all(status(stages, "wgmma") != "failed" for stages in cards) and any(
            status(stages, "wgmma") == status(stages, "tests") == "passed"
            and status(stages, "sanitizer") in ("passed", "unavailable")
            for stages in cards
        )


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


def table(card: str, results: dict[str, Result]) -> str:
    lines = [f"GPU: {card}"]
    for name, stage in results.items():
        lines.append(f"{name:<10}{stage['status']:<12}{stage['seconds']:4d} s  {stage['detail']}")
        lines += [
            f"  {dtype}, {line}"
            for dtype, run in stage.get("runs", {}).items()
            for line in speeds(run)
        ]
    return "\n".join(lines)
