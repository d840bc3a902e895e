"""Times the gradient of two 3-D layers on a volume that four CPU devices share by its depth."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxconv
from jaxconv._runtime.clock import median_seconds

VOLUME, FILTERS = (1, 128, 64, 64, 8), (2, 3, 3, 3, 8, 8)


def loss(filters: Array, x: Array) -> Array:
    for w in filters:
        numbers = ("NDHWC", "DHWIO", "NDHWC")
        x = jnp.tanh(lax.conv_general_dilated(x, w, (1, 1, 1), "SAME", dimension_numbers=numbers))
    return x.sum()


def measure(name: str, function: Callable[..., Array], devices: int) -> None:
    mesh = jax.make_mesh((devices,), ("depth",), (AxisType.Auto,), devices=jax.devices()[:devices])
    filters, x = (jax.random.normal(jax.random.key(0), shape) / 8 for shape in (FILTERS, VOLUME))
    x = jax.device_put(x, NamedSharding(mesh, PartitionSpec(None, "depth")))
    step = jax.jit(jax.grad(function)).lower(filters, x).compile()
    memory = step.memory_analysis()
    assert memory is not None
    size = memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes
    (seconds,) = median_seconds(functools.partial(step, filters, x), rounds=5)
    gathers = str(step.as_text()).count(" all-gather(")
    print(
        f"{name}, {devices}: {1e3 * seconds:.0f} ms, {size / 2**20:.0f} MiB each, {gathers} gathers"
    )


if __name__ == "__main__":
    jaxconv.keep_memory()
    jax.config.update("jax_num_cpu_devices", 4)
    for count in (1, 4):
        measure("jaxconv", jaxconv.accelerate(loss), count)
        measure("lax", loss, count)
