"""Lists the kernels that the benchmark's models launch on the CPU under `enable`.

A change that is meant to change no program gives the same list as the commit before it.
"""

import collections
import re
import sys

import jax

import jaxconv
from jaxconv._tools.bench.models import in_flax
from jaxconv._tools.bench.models.networks import NETWORKS
from jaxconv._tools.count import traffic


def lines(name: str, trains: bool) -> list[str]:
    """Equal kernels share a line. One of ours also has the length of its program."""
    network = NETWORKS[name]
    images = jax.ShapeDtypeStruct(network.shape(network.batch if trains else 1), "float32")
    function, state = in_flax.program(network, images, trains)
    text = function.lower(state, images).compile().as_text()
    counts: collections.Counter[str] = collections.Counter()
    for instruction, launch in traffic.by_name(text.split("\nENTRY")[1]).items():
        steps = re.findall(r"\d+_(?:step|sum|peak)", instruction)
        counts[" ".join([launch.kind, *steps, f"{launch.bytes} bytes"])] += 1
    mode = "training" if trains else "inference"
    return [f"{name} {mode}: {count} of {kernel}" for kernel, count in sorted(counts.items())]


if __name__ == "__main__":
    jaxconv.enable()
    for each in sys.argv[1:] or NETWORKS:
        print(*lines(each, trains=True), *lines(each, trains=False), sep="\n")
