"""Compiles programs for an H100 that is only described."""

import functools
import importlib.metadata
from typing import Any

import jax
import jaxlib

from jaxconv._compat import described_device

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
def device() -> Any:
    """Raises ValueError, with the remedy, if XLA's compiler for GPUs is not installed."""
    missing = [
        f"'{name}=={version}'"
        for name, version in _PACKAGES.items()
        if not list(importlib.metadata.distributions(name=name))
    ]
    if missing:
        raise ValueError(f"compiling for a GPU needs `pip install --no-deps {' '.join(missing)}`")
    jax.devices()  # which loads the plugin
    return described_device("h100", _DESCRIPTION)


def options() -> dict[str, Any]:
    """For `compile`. cuDNN's own tuning would need a card."""
    toolkit = importlib.metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13")
    return {"xla_gpu_cuda_data_dir": str(toolkit), "xla_gpu_autotune_level": 0}


def compiled(jitted: Any, *arguments: Any) -> Any:
    """The arguments need only shapes and types."""
    sharding = jax.sharding.make_single_device_sharding(device())
    placed = jax.tree.map(
        lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=sharding), arguments
    )
    return jitted.lower(*placed).compile(options())
