"""The `bench` command."""

import argparse
import importlib.util
import json
import os
import sys
import tempfile
from pathlib import Path

import jax
from tqdm import tqdm

from jaxconv._api.arguments import ALGORITHMS, KERNELS
from jaxconv._lowering.trials.trial import first_line
from jaxconv._runtime import store
from jaxconv._tools.bench import chart, cliffs, layers, report
from jaxconv._tools.bench.contenders import tune
from jaxconv._tools.bench.measure import measure
from jaxconv._tools.bench.models import command as models
from jaxconv._tools.bench.timers import Timer

# glibc must keep large blocks, or page faults swamp the memory-bound layers. It reads these when a
# process starts.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**32), "MALLOC_TRIM_THRESHOLD_": str(2**32)}
_ONLY_FOR_LAYERS = {
    "dtype": "float32",
    "algorithm": "auto",
    "autotune": False,
    "candidates": [],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        help="layers, families, or problems as `explain` writes them (default: all); or `models`, "
        "followed by any of their names, `training` or `inference`",
    )
    parser.add_argument(
        "--dtype", default="float32", choices=["float32", "bfloat16", "float16", "float64"]
    )
    parser.add_argument(
        "--peers", nargs="*", choices=list(models.PEERS), help="default: those that are installed"
    )
    parser.add_argument("--algorithm", default="auto", choices=ALGORITHMS)
    parser.add_argument("--autotune", action="store_true", help="tune each layer first")
    parser.add_argument(
        "--candidates",
        nargs="+",
        default=[],
        choices=KERNELS,
        metavar="ALGORITHM",
        help="also time 'native', and every kernel of these algorithms",
    )
    parser.add_argument("--rounds", type=int, default=5, help="turns per contender (default: 5)")
    parser.add_argument("--profile", action="store_true", help="for models: where the time goes")
    parser.add_argument(
        "--resume", action="store_true", help="for models: keep the results that --json has already"
    )
    parser.add_argument("--csv", type=Path, default=layers.DEFAULT_FILE, help="your own layers")
    parser.add_argument(
        "--random", type=int, metavar="N", help="list the worst of N random layers against lax"
    )
    parser.add_argument("--seed", type=int, default=0, help="for --random (default: 0)")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--chart", type=Path, help="also draw them, to an .svg or .png file")


def _torch_is_usable() -> bool:
    if not importlib.util.find_spec("torch"):
        return False
    import torch

    backend = jax.default_backend()
    return backend == "cpu" or (backend == "gpu" and torch.cuda.is_available())


def _peers(wanted: list[str] | None) -> list[str]:
    if wanted is None:
        return ["jax", "torch"] if _torch_is_usable() else ["jax"]
    if engines := [each for each in wanted if each not in ("jax", "torch")]:
        raise ValueError(f"--peers {engines[0]} is only for `bench models`")
    if "torch" in wanted and not _torch_is_usable():
        raise ValueError("--peers torch needs a PyTorch that runs on the device that JAX uses")
    return list(dict.fromkeys(wanted))


def _selected(path: Path, names: list[str]) -> list[layers.Layer]:
    listed = layers.read(path, gpu=jax.default_backend() == "gpu")
    known = dict.fromkeys([each.family for each in listed] + [each.name for each in listed])
    if not listed:
        raise ValueError(f"{path} lists no layers")
    problems = [name for name in names if name not in known and name[:1].isdigit()]
    if unknown := [name for name in names if name not in (*known, *problems)]:
        raise ValueError(
            f"no layer or family is named {unknown[0]!r}; there are: {', '.join(known)}"
        )
    chosen = [each for each in listed if not names or each.name in names or each.family in names]
    return chosen + list(map(layers.Layer.of_problem, problems))


def run(arguments: argparse.Namespace) -> None:
    if arguments.rounds < 1:
        raise ValueError(f"--rounds must be at least 1, got {arguments.rounds}")
    for option, path in (("--json", arguments.json), ("--chart", arguments.chart)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{option} must name a file in a folder that exists, got {path}")
    of_models = arguments.names[:1] == ["models"] and arguments.csv == layers.DEFAULT_FILE
    if not of_models and sys.platform == "linux" and not _MALLOC.keys() <= os.environ.keys():
        os.execve(sys.executable, sys.orig_argv, _MALLOC | dict(os.environ))
    # The user's winners neither change the figures nor gain any.
    with tempfile.TemporaryDirectory() as folder:
        os.environ[store.PATH_VARIABLE] = str(Path(folder, "autotune.json"))
        if arguments.random is not None:
            _run_random(arguments)
        else:
            (_run_models if of_models else _run)(arguments)


def _run_random(arguments: argparse.Namespace) -> None:
    if arguments.random < 1:
        raise ValueError(f"--random must be at least 1, got {arguments.random}")
    unused = _ONLY_FOR_LAYERS | {"names": [], "csv": layers.DEFAULT_FILE, "profile": False}
    unused["resume"] = False
    unused["chart"] = None
    for option, default in unused.items():
        if option != "algorithm" and getattr(arguments, option) != default:
            raise ValueError(f"--random draws its own layers and types, and takes no {option}")
    if arguments.peers not in (None, ["jax"]):
        raise ValueError("--random compares only with lax")
    cliffs.run(
        arguments.random, arguments.seed, arguments.algorithm, arguments.rounds, arguments.json
    )


def _run_models(arguments: argparse.Namespace) -> None:
    for option, default in _ONLY_FOR_LAYERS.items():
        if option != "dtype" and getattr(arguments, option) != default:
            raise ValueError(f"--{option} is not for `bench models`")
    models.run(arguments)


def _run(arguments: argparse.Namespace) -> None:
    if arguments.profile or arguments.resume:
        raise ValueError(
            f"--{'profile' if arguments.profile else 'resume'} is only for `bench models`"
        )
    if arguments.autotune and arguments.algorithm != "auto":
        raise ValueError("--autotune chooses the algorithm, so it cannot go with --algorithm")
    if arguments.dtype == "float64":
        jax.config.update("jax_enable_x64", True)
    selected = _selected(arguments.csv, arguments.names)
    peers = _peers(arguments.peers)
    if arguments.chart:
        chart.check(arguments.chart, peers)

    timer = Timer()
    described = report.setup(arguments.dtype, peers, timer)
    print(report.header(described, peers), flush=True)
    results, failures = [], {}
    for layer in tqdm(selected, unit="layer", leave=False, disable=None):
        try:
            if arguments.autotune:
                tune(layer, arguments.dtype)
            results.append(
                measure(
                    layer,
                    arguments.dtype,
                    peers,
                    arguments.algorithm,
                    arguments.rounds,
                    timer,
                    arguments.candidates,
                )
            )
            tqdm.write(report.row(results[-1], peers))
            if faults := results[-1].faults:
                failures[layer.name] = "; ".join(faults)
        except (RuntimeError, ValueError) as error:
            failures[layer.name] = first_line(error)
            tqdm.write(f"{layer.name:<19}failed: {failures[layer.name]}")
        sys.stdout.flush()  # after each layer, so that an interrupted run leaves its results
        if arguments.json:
            document = report.as_json(described, results, failures, peers)
            arguments.json.write_text(json.dumps(document, indent=1) + "\n")
    if peers and results:
        print(f"\n{report.summary(report.means(results, peers))}")
    if arguments.chart and results:
        chart.of_layers(arguments.chart, described, results)
    if failures:
        sys.exit("\n".join(f"error: {name}: {cause}" for name, cause in failures.items()))
