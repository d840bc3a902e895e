"""Draws the benchmark's speed-ups."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxconv._tools.bench.measure import Measurement


def draw(path: Path, described: dict[str, Any], results: Sequence[Measurement]) -> None:
    """One bar per layer, from 1x to its speed-up over the best peer. The suffix is the format."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.2 + 0.2 * len(results)), layout="constrained")
    axes = figure.subplots()
    for family in dict.fromkeys(each.layer.family for each in results):
        rows = [row for row, each in enumerate(results) if each.layer.family == family]
        speedups = [results[row].speedup("best") for row in rows]
        bars = axes.barh(rows, [each - 1 for each in speedups], left=1, label=family)
        axes.bar_label(bars, [f"{each:.2f}" for each in speedups], padding=2, fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(results)), [each.layer.name for each in results], fontsize=8)
    axes.set_ylim(len(results) - 0.3, -0.7)
    axes.use_sticky_edges = False
    axes.margins(x=0.1)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Speed-up of fprop + dgrad + wgrad over the best peer")
    axes.set_title(f"{described['device']}; {described['dtype']}", fontsize=10)
    axes.legend(fontsize=8, loc="upper right")
    # An SVG's text stays text, and its ids do not change from run to run.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxconv"}):
        figure.savefig(path, metadata={"Date": None})
