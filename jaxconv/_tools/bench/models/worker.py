"""One contender on one network, in a process of its own, so that its peak memory is its own too.

It prints a line of JSON when it is ready, and one for each request that it reads.
"""

import importlib
import json
import resource
import statistics
import sys
import time
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxconv
from jaxconv._runtime import clock
from jaxconv._tools.bench.models import profile
from jaxconv._tools.bench.models.networks import NETWORKS

_TURN_SECONDS = 0.3


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def _say(**answer: Any) -> None:
    print(json.dumps(answer), flush=True)


def main(name: str, contender: str, mode: str, dtype: str) -> None:
    jaxconv.keep_memory()
    uses_flax, trains = contender in ("jaxconv", "jax"), mode == "training"
    framework = importlib.import_module(f"{__package__}.in_{'flax' if uses_flax else 'torch'}")
    imported = _peak_bytes()

    network = NETWORKS[name]
    shape = network.shape(network.batch if trains else 1)
    images = np.random.default_rng(0).standard_normal(shape, np.float32).astype(jnp.dtype(dtype))
    if contender == "jaxconv":
        jaxconv.enable()
    start = time.perf_counter()
    if contender in ("onnxruntime", "openvino"):
        step = getattr(framework, f"{contender}_step")(network, images)
    elif uses_flax:
        step = framework.step(network, images, trains, is_frozen=mode == "serving")
    else:
        step = framework.step(network, images, trains)
    norm = float(np.linalg.norm(step.run().astype(float)))
    _say(parameters=step.parameters, norm=norm, first_step_seconds=time.perf_counter() - start)

    for request in sys.stdin:
        if request.strip() == "profile":
            _say(kinds=profile.seconds_by_kind(step))
            continue
        (first,) = clock.host_seconds(step.run, 1)
        times = clock.host_seconds(step.run, int(_TURN_SECONDS / first)) or [first]
        _say(seconds=statistics.median(times), bytes=_peak_bytes() - imported)


if __name__ == "__main__":
    main(*sys.argv[1:])
