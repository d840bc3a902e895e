"""One contender on one network, in a process of its own, so that its peak memory is its own too.

It prints a line of JSON when it is ready, and one for each request that it reads.
"""

import importlib
import json
import os
import resource
import statistics
import sys
import time
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

import jaxconv
from jaxconv._runtime import backends, clock
from jaxconv._tools.bench.models import profile
from jaxconv._tools.bench.models.networks import NETWORKS
from jaxconv._tools.bench.models.step import Step

IN_JAX = ("jax", "jaxconv")
ON_A_CARD = "JAXCONV_BENCH_ON_A_CARD"  # A PyTorch worker cannot ask JAX, which would take the card.

_TURN_SECONDS = 0.3
_COMPARED_STEPS = 3
_SAMPLES = 257


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def _say(**answer: Any) -> None:
    print(json.dumps(answer), flush=True)


def _step(name: str, contender: str, mode: str, dtype: str, framework: Any) -> Step:
    network, trains, device = NETWORKS[name], mode == "training", jax.devices()[0]
    is_on_a_card = os.environ.get(ON_A_CARD) == "1"
    shape = network.shape(network.gpu_batch if is_on_a_card else network.batch if trains else 1)
    images = np.random.default_rng(0).standard_normal(shape, np.float32).astype(jnp.dtype(dtype))
    if contender in ("onnxruntime", "openvino"):
        return cast("Step", getattr(framework, f"{contender}_step")(network, images))
    if contender not in IN_JAX:
        build = framework.step_on_a_card if is_on_a_card else framework.step
        return cast("Step", build(network, images, trains, contender == "torch_compiled"))
    if is_on_a_card and not backends.runs_cuda(device):
        raise RuntimeError("JAX does not run on the card")
    if contender == "jaxconv":
        is_emulated = device.platform == "cpu" and backends.runs_cuda(device)
        jaxconv.enable(algorithm="native" if is_emulated else "auto")  # It would lose every trial.
    return cast("Step", framework.step(network, images, trains, is_frozen=mode == "serving"))


def _observed(step: Step, first: np.ndarray, trains: bool) -> dict[str, list[float]]:
    """What two contenders with the same weights should agree on."""
    if not trains:
        return {"results": first.astype(float).ravel()[:: -(-first.size // _SAMPLES)].tolist()}
    gradients = jax.tree.leaves(jax.device_get(step.momenta()))
    return {
        "gradient_norms": [float(np.linalg.norm(each.ravel())) for each in gradients],
        "results": [float(first), *(float(step.run()) for _ in range(_COMPARED_STEPS - 1))],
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


def _turn(step: Step) -> dict[str, float]:
    if os.environ.get(ON_A_CARD) == "1":  # The first steps also let XLA record its CUDA graphs.
        seconds, host = _queued(step, max(int(_TURN_SECONDS / _queued(step, 2)[0]), 2))
        return {"seconds": seconds, "host_seconds": host}
    (first,) = clock.host_seconds(step.run, 1)
    return {
        "seconds": statistics.median(
            clock.host_seconds(step.run, int(_TURN_SECONDS / first)) or [first]
        )
    }


def main(name: str, contender: str, mode: str, dtype: str) -> None:
    jaxconv.keep_memory()
    uses_flax = contender in IN_JAX
    framework = importlib.import_module(f"{__package__}.in_{'flax' if uses_flax else 'torch'}")
    imported, start = _peak_bytes(), time.perf_counter()
    step = _step(name, contender, mode, dtype, framework)
    first = step.run()
    seconds = time.perf_counter() - start
    observed = _observed(step, first, mode == "training") if uses_flax else {}
    _say(parameters=step.parameters, observed=observed, first_step_seconds=seconds)

    for request in sys.stdin:
        if request.strip() == "profile":
            _say(kinds=profile.seconds_by_kind(step))
        else:
            _say(**_turn(step), bytes=_peak_bytes() - imported)


if __name__ == "__main__":
    main(*sys.argv[1:])
