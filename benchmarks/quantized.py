"""Times int8 inference beside the float32 kernel that does the same multiplications."""

import functools
import statistics

import jax
import numpy as np

import jaxconv
from jaxconv._runtime.clock import median_seconds
from jaxconv._tools.bench import layers
from jaxconv._tools.case import Case

FAMILIES = ("dense3x3", "pointwise", "strided")


def speedups(case: Case) -> list[float]:
    """Of int32 sums, and of results that are scaled to int8."""
    plain = functools.partial(jaxconv.conv, algorithm="implicit_gemm", **case.options)
    options = {name: case.options[name] for name in ("stride", "padding")}
    scaled = functools.partial(jaxconv.quantized_conv, scale=0.01, out_dtype=np.int8, **options)
    floats, integers = (jax.device_put(each[:2]) for each in (case.floats(), case.integers("int8")))
    contenders = [(plain, floats), (plain, integers), (scaled, integers)]
    calls = [functools.partial(jax.jit(function), *arrays) for function, arrays in contenders]
    in_floats, *in_integers = median_seconds(*calls, rounds=7, repeat=3)
    return [in_floats / each for each in in_integers]


if __name__ == "__main__":
    jaxconv.keep_memory()
    listed = layers.read(layers.DEFAULT_FILE, gpu=False)
    rows = {each.name: speedups(each.case) for each in listed if each.family in FAMILIES}
    columns = zip(*rows.values(), strict=True)
    rows["geometric mean"] = [statistics.geometric_mean(each) for each in columns]
    for name, (sums, scaled) in rows.items():
        print(f"{name}: conv {sums:.2f}x, quantized_conv {scaled:.2f}x")
