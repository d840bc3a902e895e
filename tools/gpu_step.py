"""One contender on one model, alone on the card. The last line that it prints is JSON."""

import argparse
import collections
import json
import re
import statistics
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxconv
from jaxconv._lowering.trials.trial import first_line
from jaxconv._runtime import backends
from jaxconv._tools.bench.models import profile
from jaxconv._tools.bench.models.networks import NETWORKS
from jaxconv._tools.bench.models.step import Step

# How far ours may be from stock's, as a relative L2 error. Both round to 16 bits or to TF32 in
# every layer. A deep network's gradients amplify that, so only their norms are compared.
TOLERANCES = {
    "bfloat16": {"results": 0.05, "gradient_norms": 0.15},
    "float32": {"results": 0.01, "gradient_norms": 0.05},
}
_COMPARED_STEPS = 3
_TURNS = 5
_SHOWN_KERNELS = 15


def _step(arguments: argparse.Namespace) -> Step:
    network, trains = NETWORKS[arguments.name], arguments.mode == "training"
    shape = network.shape(8, 64) if arguments.emulated else network.shape(network.gpu_batch)
    images = np.random.default_rng(0).standard_normal(shape, np.float32)
    images = images.astype(jnp.dtype(arguments.dtype))
    if arguments.contender in ("jax", "jaxconv"):
        from jaxconv._tools.bench.models import in_flax

        if arguments.contender == "jaxconv":  # the emulator would lose every trial
            jaxconv.enable(algorithm="native" if arguments.emulated else "auto")
        return in_flax.step(network, images, trains)

    import torch

    from jaxconv._tools.bench.models import in_torch

    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")  # TF32, which JAX has by default
    device, compiles = "cpu" if arguments.emulated else "cuda", arguments.contender != "torch"
    return in_torch.step_in(network, images, trains, torch.channels_last, device, compiles)


def _observed(step: Step, first: np.ndarray, trains: bool) -> dict[str, list[float]]:
    if not trains:
        return {"results": first.astype(float).ravel()[:: -(-first.size // 4099)].tolist()}
    gradients = jax.tree.leaves(jax.device_get(step.momenta()))
    return {
        "gradient_norms": [float(np.linalg.norm(each.ravel())) for each in gradients],
        "results": [float(first), *(float(step.run()) for _ in range(_COMPARED_STEPS - 1))],
    }


def distances(ours: dict[str, list[float]], stock: dict[str, list[float]]) -> dict[str, float]:
    return {
        name: float(np.linalg.norm(np.subtract(ours[name], values)) / np.linalg.norm(values))
        for name, values in stock.items()
    }


def _queued(step: Step, count: int) -> tuple[float, float]:
    """The seconds of one step in a queue, and those that the host takes to queue the first."""
    start = time.perf_counter()
    last = step.enqueue()
    host = time.perf_counter() - start
    for _ in range(count - 1):
        last = step.enqueue()
    step.wait(last)
    return (time.perf_counter() - start) / count, host


def _times(step: Step, turns: int, turn_seconds: float) -> dict[str, float]:
    _queued(step, 2)  # XLA records its CUDA graphs on the first runs
    count = max(int(turn_seconds / _queued(step, 2)[0]), 2)
    seconds, host = zip(*(_queued(step, count) for _ in range(turns)), strict=True)
    return {
        "ms": round(1e3 * statistics.median(seconds), 3),
        "spread": round(max(seconds) / min(seconds) - 1, 3),
        "host_ms": round(1e3 * statistics.median(host), 3),
    }


def _kernels(step: Step) -> dict[str, Any]:
    """The profiler turns CUDA graphs off, so it comes last."""
    targets = r'custom_call_target="(jaxconv_\w+?(?=_v\d)|__cudnn\$conv\w+)'
    found: dict[str, Any] = {"calls": collections.Counter(re.findall(targets, step.program or ""))}
    try:
        kinds = list(profile.seconds_by_kind(step).items())
    except Exception as error:  # the times are worth keeping without it
        return found | {"kernel_ms": {}, "profile_error": first_line(error)}
    kinds[_SHOWN_KERNELS:] = [("others", sum(each for _, each in kinds[_SHOWN_KERNELS:]))]
    return found | {"kernel_ms": {kind: round(1e3 * seconds, 3) for kind, seconds in kinds}}


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    uses_jax = arguments.contender in ("jax", "jaxconv")
    if uses_jax and not backends.runs_cuda(jax.devices()[0]):
        return {"failure": "JAX does not run on the card"}
    start = time.perf_counter()
    step = _step(arguments)
    first = step.wait(step.enqueue())
    found: dict[str, Any] = {
        "version": version("jax" if uses_jax else "torch"),
        "first_step_seconds": round(time.perf_counter() - start, 1),
    }
    if uses_jax:
        observed = _observed(step, np.asarray(first), arguments.mode == "training")
        if arguments.contender == "jax":
            arguments.stock.write_text(json.dumps(observed))
        else:
            found["distances"] = distances(observed, json.loads(arguments.stock.read_text()))
            for name, distance in found["distances"].items():
                if not distance <= TOLERANCES[arguments.dtype][name]:
                    found["failure"] = f"its {name} are {distance:.1e} from stock JAX's"
    found |= _times(step, *((1, 0.0) if arguments.emulated else (_TURNS, 0.3)))
    return found | _kernels(step) if uses_jax else found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("contender", "name", "mode", "dtype"):
        parser.add_argument(name)
    parser.add_argument("stock", type=Path, help="where stock JAX's results are kept")
    parser.add_argument("--emulated", action="store_true")
    print(json.dumps(measure(parser.parse_args())))


if __name__ == "__main__":
    main()
