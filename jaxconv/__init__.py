"""Fast, exact convolutions for JAX.

The Flax layers are in `jaxconv.nnx` and `jaxconv.linen`, which load on first use.
"""

import importlib
import importlib.metadata
from types import ModuleType

from jaxconv import boolean
from jaxconv._api.causal import causal_conv
from jaxconv._api.checkpoint import convs_saveable
from jaxconv._api.conv import conv, conv_transpose
from jaxconv._api.export import export_checks
from jaxconv._api.passes import dgrad, fprop, wgrad
from jaxconv._api.quantized import quantized_conv
from jaxconv._rewrite.accelerate import accelerate
from jaxconv._rewrite.drop_in import conv_general_dilated
from jaxconv._rewrite.hook import disable, enable
from jaxconv._runtime.memory import keep_memory
from jaxconv._tools.autotune import Tuned, autotune, retune
from jaxconv._tools.bench.own_layers import benchmark
from jaxconv._tools.compare import Comparison, compare
from jaxconv._tools.explain import Explanation, explain
from jaxconv._tools.profile import Profile, profile
from jaxconv._tools.report import Report, report

__version__ = importlib.metadata.version("jaxconv")

__all__ = [
    "Comparison",
    "Explanation",
    "Profile",
    "Report",
    "Tuned",
    "accelerate",
    "autotune",
    "benchmark",
    "boolean",
    "causal_conv",
    "compare",
    "conv",
    "conv_general_dilated",
    "conv_transpose",
    "convs_saveable",
    "dgrad",
    "disable",
    "enable",
    "explain",
    "export_checks",
    "fprop",
    "keep_memory",
    "profile",
    "quantized_conv",
    "report",
    "retune",
    "wgrad",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("linen", "nnx"):
        return importlib.import_module(f"jaxconv.{name}")
    raise AttributeError(f"module 'jaxconv' has no attribute {name!r}")
