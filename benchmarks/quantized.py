"""Times narrow types beside float32: single layers, and models that Qwix has quantised."""

import functools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import qwix

import jaxconv
from jaxconv._runtime.clock import median_seconds
from jaxconv._tools.bench import layers
from jaxconv._tools.bench.models import in_flax
from jaxconv._tools.bench.models.networks import NETWORKS, Network
from jaxconv._tools.case import Case

FAMILIES = ("dense3x3", "pointwise", "strided", "few_channels", "depthwise")
FORMS = ("bfloat16", "int8", "rescaled to int8", "uint8 with zero points")
MODELS = ("resnet18", "resnet50", "mobilenet_v2")


def speedups(case: Case) -> list[float]:
    """Of fprop, in each of the forms."""
    plain = functools.partial(jaxconv.conv, **case.options)
    scaled = functools.partial(jaxconv.quantized_conv, scale=0.01, **case.options)
    to_int8 = functools.partial(scaled, out_dtype=np.int8)
    to_uint8 = functools.partial(scaled, out_dtype=np.uint8, x_zero_point=3, out_zero_point=3)
    x, w, _ = case.integers("int8")
    contenders = [
        (plain, case.floats()[:2]),
        (plain, case.floats(jnp.bfloat16)[:2]),
        (plain, (x, w)),
        (to_int8, (x, w)),
        (to_uint8, (x.view(np.uint8), w)),
    ]
    calls = [functools.partial(jax.jit(f), *jax.device_put(arrays)) for f, arrays in contenders]
    in_float32, *others = median_seconds(*calls, rounds=9, repeat=5)
    return [in_float32 / each for each in others]


def model_seconds(network: Network) -> list[float]:
    """In float32 and in int8, at batch 1 and with constant weights."""
    image = jax.device_put(np.random.default_rng(0).standard_normal(network.shape(1), np.float32))
    in_floats, shapes = in_flax.program(network, image, trains=False)
    weights = in_flax.filled(shapes)
    rules = [qwix.QuantizationRule(weight_qtype="int8", act_qtype="int8")]
    model = qwix.quantize_model(in_flax.Model(network, trains=False), qwix.PtqProvider(rules))
    wanted = jax.eval_shape(model.init, jax.random.key(0), image)["params"]
    bytes_ = jax.jit(lambda params: qwix.quantize_params(params, wanted))(weights["params"])
    frozen = (
        functools.partial(in_floats, weights),
        functools.partial(model.apply, weights | {"params": bytes_}),
    )
    calls = (functools.partial(jax.jit(each), image) for each in frozen)
    return median_seconds(*calls, rounds=15, repeat=5)


if __name__ == "__main__":
    jaxconv.enable()
    listed = layers.read(layers.DEFAULT_FILE, gpu=False)
    for family in FAMILIES:
        rows = [speedups(each.case) for each in listed if each.family == family]
        for name, column in zip(FORMS, zip(*rows, strict=True), strict=True):
            mean = statistics.geometric_mean(column)
            print(f"{family}, {name}: {mean:.2f}x, from {min(column):.2f} to {max(column):.2f}")
    for name in MODELS:
        floats, integers = model_seconds(NETWORKS[name])
        print(
            f"{name}: {1e3 * integers:.1f} ms against {1e3 * floats:.1f}, {floats / integers:.2f}x"
        )
