"""Times narrow layers in both layouts, and with the transposes that other kernels need."""

import dataclasses

import jaxconv
from jaxconv._tools.bench.layers import Layer
from jaxconv._tools.bench.measure import measure
from jaxconv._tools.bench.timers import Timer
from jaxconv._tools.case import Case

PROBLEMS = [
    "8x56x56x144 k3 p1 g144",
    "8x112x112x96 k3 s2 p1 g96",
    "8x28x28x192 k7 p3 g192",
    "8x28x28x256 k3 p1 g32",
    "2x2048x1536 k4 p3 g1536",
    "1x512x512x3",
]


def row(text: str, timer: Timer) -> str:

    last = Layer(text, "narrow", Case.parse(text))
    first = dataclasses.replace(last, channels_first=True)
    transposing = "depthwise/sliding" if last.case.geometry.groups > 1 else "im2col"
    runs = (first, "auto"), (first, transposing), (last, "auto")
    results = (measure(layer, "float32", [], algorithm, 7, timer) for layer, algorithm in runs)
    return f"{text:<28}" + "".join(f"{1e3 * each.total('jaxconv'):12.1f}" for each in results)


if __name__ == "__main__":
    jaxconv.keep_memory()
    print(f"{'Three passes, in ms':<28}{'first':>12}{'transposed':>12}{'last':>12}")
    for each in PROBLEMS:
        print(row(each, Timer()), flush=True)
