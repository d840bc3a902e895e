"""Times inference at a large batch, with chains of layers and with every layer apart."""

import functools
from typing import Any
from unittest import mock

import jax
import numpy as np

import jaxconv
from jaxconv._rewrite import chain_costs
from jaxconv._runtime.clock import median_seconds
from jaxconv._tools.bench.models import in_flax
from jaxconv._tools.bench.models.networks import NETWORKS, Network


def served(network: Network) -> Any:
    shape = network.shape(2 * network.batch)
    images = jax.device_put(np.random.default_rng(0).standard_normal(shape, np.float32))
    function, shapes = in_flax.program(network, images, trains=False)
    frozen = jax.jit(functools.partial(function, in_flax.filled(shapes)))
    return functools.partial(frozen.lower(images).compile(), images)


if __name__ == "__main__":
    jaxconv.enable()
    for name, network in NETWORKS.items():
        with mock.patch.object(chain_costs, "traffic_cycles", return_value=0):
            unchained = served(network)
        apart, chained = median_seconds(unchained, served(network), rounds=9, repeat=1)
        times = f"{1e3 * chained:.1f} ms, {apart / chained:.2f}x"
        print(f"{name}, batch {2 * network.batch}: {times}", flush=True)
