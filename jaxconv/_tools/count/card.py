"""Compiles programs for H100s that are only described."""

import functools
import importlib.metadata
import os
from typing import Any

import jax
import jaxlib

from jaxconv._compat import described_devices

NAME = "NVIDIA H100 80GB HBM3"

_DESCRIPTION = f"""
gpu_device_info {{
  cuda_compute_capability {{ major: 9 }}
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  l2_cache_size: 52428800  device_memory_size: 84942979072  memory_bandwidth: 3352320000000
}}
platform_name: "CUDA"  device_description_str: "{NAME}"
runtime_version {{ major: 13 }}  dnn_version_info {{ major: 9 minor: 12 }}
"""
_PACKAGES = {
    "jax-cuda13-plugin": jaxlib.__version__,
    "jax-cuda13-pjrt": jaxlib.__version__,
    "nvidia-cuda-nvcc": "13.0.*",
    "nvidia-nvvm": "13.0.*",
    "nvidia-nvjitlink": "13.0.*",
    "nvidia-cuda-runtime": "13.0.*",
}


@functools.cache
def devices(count: int) -> list[Any]:
    """Raises ValueError, with the remedy, if XLA's compiler for GPUs is not installed."""
    missing = [
        f"'{name}=={version}'"
        for name, version in _PACKAGES.items()
        if not list(importlib.metadata.distributions(name=name))
    ]
    if missing:
        raise ValueError(f"compiling for a GPU needs `pip install --no-deps {' '.join(missing)}`")
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")  # Compiling needs no cuDNN.
    jax.devices()  # which loads the plugin
    return described_devices("h100", _DESCRIPTION, count)


def options() -> dict[str, Any]:
    """For `compile`. cuDNN's own tuning would need a card."""
    toolkit = importlib.metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13")
    return {"xla_gpu_cuda_data_dir": str(toolkit), "xla_gpu_autotune_level": 0}


def compiled(jitted: Any, *arguments: Any, cards: int = 1) -> Any:
    """The arguments need only shapes and types. The cards share the last one by its first axis."""
    mesh = jax.sharding.Mesh(devices(cards), "batch")

    def placed(tree: Any, spec: Any) -> Any:
        sharding = jax.NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), tree
        )

    *others, batch = arguments
    lowered = jitted.lower(*placed(others, jax.P()), placed(batch, jax.P("batch")))
    return lowered.compile(options())
