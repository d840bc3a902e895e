"""The benchmark's table and its JSON form."""

import statistics
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import jax

from jaxconv._runtime import backends
from jaxconv._tools.bench.contenders import copy_bandwidth
from jaxconv._tools.bench.measure import Measurement
from jaxconv._tools.bench.timers import Timer


def setup(dtype: str, peers: Sequence[str], timer: Timer) -> dict[str, Any]:
    first = jax.devices()[0]
    backend = backends.for_device(first)
    device = backend.describe(first) if backend else first.device_kind
    versions = {name: version(name) for name in ("jaxconv", "jax", *peers)}
    described: dict[str, Any] = {"device": device, "dtype": dtype, "versions": versions}
    if jax.default_backend() == "gpu":
        described["copy_bytes_per_second"] = copy_bandwidth(timer)
    return described


def _rivals(peers: Sequence[str]) -> list[str]:
    return [*peers, "best"] if len(peers) > 1 else list(peers)


def header(described: dict[str, Any], peers: Sequence[str]) -> str:
    versions = ", ".join(f"{name} {number}" for name, number in described["versions"].items())
    columns = "".join(f"{name:>9}" for name in ("fprop", "dgrad", "wgrad", "GFLOP/s", "GB/s"))
    columns += "".join(f"{name:>10}" for name in peers)
    columns += "".join(f"{'vs ' + name:>10}" for name in _rivals(peers))
    return (
        f"{described['device']}; {described['dtype']}; {versions}\n"
        f"Milliseconds: jaxconv's for each pass, and each peer's for all three.\n\n"
        f"{'layer':<19}{columns}"
    )


def row(result: Measurement, peers: Sequence[str]) -> str:
    per_pass = result.total("jaxconv") / len(result.seconds["jaxconv"])
    return (
        f"{result.layer.name:<19}"
        + "".join(f"{1e3 * seconds:9.3f}" for seconds in result.seconds["jaxconv"].values()).ljust(
            27
        )
        + f"{result.layer.flops / per_pass / 1e9:9.0f}{result.bytes / per_pass / 1e9:9.1f}"
        + "".join(f"{1e3 * result.total(peer):10.2f}" for peer in peers)
        + "".join(f"{result.speedup(peer):9.2f}x" for peer in _rivals(peers))
        + "".join(
            f"\n  {name:<26}"
            + "".join(f"{each} {1e3 * seconds:.3f}  " for each, seconds in passes.items()).rstrip()
            for name, passes in result.candidates.items()
        )
    )


def means(results: Sequence[Measurement], peers: Sequence[str]) -> dict[str, dict[str, float]]:
    """Geometric means of the speed-ups, by family and then by peer."""
    families: dict[str, list[Measurement]] = {}
    for result in results:
        families.setdefault(result.layer.family, []).append(result)
    return {
        family: {
            peer: statistics.geometric_mean(each.speedup(peer) for each in members)
            for peer in _rivals(peers)
        }
        for family, members in (families | {"all": list(results)}).items()
    }


def summary(by_family: dict[str, dict[str, float]]) -> str:
    lines = [f"{'geometric mean':<19}" + "".join(f"{'vs ' + p:>10}" for p in by_family["all"])]
    for family, speedups in by_family.items():
        lines.append(f"{family:<19}" + "".join(f"{each:9.2f}x" for each in speedups.values()))
    return "\n".join(lines)


def as_json(
    described: dict[str, Any],
    results: Sequence[Measurement],
    failures: dict[str, str],
    peers: Sequence[str],
) -> dict[str, Any]:
    layers = [
        {
            "name": result.layer.name,
            "family": result.layer.family,
            "problem": result.layer.case.text,
            "kernel": result.layer.case.w[:-2],
            "seconds": result.seconds,
            "candidates": result.candidates,
            "choices": result.choices,
            "compile_seconds": result.compile_seconds,
            "timer": result.timer,
            "bytes_per_second": len(result.seconds["jaxconv"])
            * result.bytes
            / result.total("jaxconv"),
            "speedup": {peer: result.speedup(peer) for peer in _rivals(peers)},
        }
        for result in results
    ]
    return described | {
        "layers": layers,
        "failures": failures,
        "geometric_mean": means(results, peers) if results else {},
    }
