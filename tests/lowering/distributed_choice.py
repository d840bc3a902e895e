"""One of two processes that time differently. Takes an address and a rank."""

import json
import sys

import jax
import numpy as np
from checks import lowered

import jaxconv
from jaxconv._lowering.trials import trial

address, rank = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
trial._take_turns = lambda calls, *_: {key: [1.0] for key in calls} | {"xla": [0.5 + rank]}


def route(length):
    text = lowered(jaxconv.conv, np.ones((length, 4), np.float32), np.ones((3, 4, 4), np.float32))
    return "xla" if "stablehlo.convolution" in text else "ours"


routes = {"shared": [route(8), route(9)], "alone": route(20 + rank)}
jax.distributed.shutdown()
print(json.dumps(routes))
