"""Draws the benchmarks' speed-ups. The file's suffix is the format."""

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxconv._tools.bench.measure import Measurement


def check(path: Path, peers: Sequence[str]) -> None:
    """Before anything is timed."""
    if path.suffix not in (".svg", ".png"):
        raise ValueError(f"--chart must end in .svg or .png, got {path}")
    if not peers:
        raise ValueError("--chart draws speed-ups, so it needs a peer")
    if not importlib.util.find_spec("matplotlib"):
        raise ValueError("--chart needs `pip install matplotlib`")


def of_layers(path: Path, described: dict[str, Any], results: Sequence[Measurement]) -> None:
    figure = _figure(1.2 + 0.2 * len(results))
    axes = figure.subplots()
    for family in dict.fromkeys(each.layer.family for each in results):
        rows = [row for row, each in enumerate(results) if each.layer.family == family]
        _bars(axes, rows, [results[row].speedup("best") for row in rows], label=family)
    _frame(axes, [each.layer.name for each in results])
    axes.set_xlabel("Speed-up of fprop + dgrad + wgrad over the best peer")
    axes.set_title(f"{described['device']}; {described['dtype']}", fontsize=10)
    axes.legend(fontsize=8, loc="upper right")
    _save(figure, path)


def of_models(
    path: Path, setting: str, speedups: Mapping[str, Mapping[str, Mapping[str, float]]]
) -> None:
    """`speedups` is by mode, then by peer, then by model."""
    bars = max(sum(map(len, peers.values())) for peers in speedups.values())
    figure = _figure(1.2 + 0.14 * bars)
    panels = figure.subplots(1, len(speedups), sharey=True, squeeze=False)[0]
    handles = {}
    for axes, (mode, peers) in zip(panels, speedups.items(), strict=True):
        height = 0.8 / max(len(peers), 1)
        for index, (peer, models) in enumerate(peers.items()):
            rows = [row - 0.4 + (index + 0.5) * height for row in range(len(models))]
            handles[peer] = _bars(axes, rows, [*models.values()], height=height, color=f"C{index}")
        _frame(axes, list(next(iter(peers.values()), ())))
        axes.set_title(mode.capitalize(), fontsize=10)
    labels = [f"over {peer}" for peer in handles]
    figure.legend(handles.values(), labels, loc="outside lower center", ncols=3, fontsize=8)
    figure.suptitle(f"jaxconv's speed-up in {setting}", fontsize=10)
    _save(figure, path)


def _figure(height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(8, height), layout="constrained")


def _bars(axes: Any, rows: Sequence[float], speedups: Sequence[float], **style: Any) -> Any:
    """Each starts at 1x, so a loss points the other way."""
    bars = axes.barh(rows, [each - 1 for each in speedups], left=1, **style)
    axes.bar_label(bars, [f"{each:.2f}" for each in speedups], padding=2, fontsize=8)
    return bars


def _frame(axes: Any, names: Sequence[str]) -> None:
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(names)), names, fontsize=8)
    axes.set_ylim(len(names) - 0.3, -0.7)
    axes.use_sticky_edges = False
    axes.margins(x=0.25)
    axes.axvline(1, color="black", linewidth=0.8)


def _save(figure: Any, path: Path) -> None:
    import matplotlib

    # An SVG's text stays text, and its ids do not change from run to run.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxconv"}):
        figure.savefig(path, metadata={"Date": None})
