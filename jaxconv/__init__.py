"""Fast, exact convolutions for JAX.

The Flax layers are in `jaxconv.nnx` and `jaxconv.linen`, which load on first use.
"""

import importlib
import importlib.metadata
from types import ModuleType

from jaxconv import boolean
from jaxconv._accelerate import accelerate
from jaxconv._conv import conv, conv_transpose
from jaxconv._explain import Explanation, explain
from jaxconv._export import export_checks
from jaxconv._lax import conv_general_dilated
from jaxconv._passes import dgrad, fprop, wgrad
from jaxconv._tuning.autotune import Tuned, autotune, retune

__version__ = importlib.metadata.version("jaxconv")

__all__ = [
    "Explanation",
    "Tuned",
    "accelerate",
    "autotune",
    "boolean",
    "conv",
    "conv_general_dilated",
    "conv_transpose",
    "dgrad",
    "explain",
    "export_checks",
    "fprop",
    "retune",
    "wgrad",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("linen", "nnx"):
        return importlib.import_module(f"jaxconv.{name}")
    raise AttributeError(f"module 'jaxconv' has no attribute {name!r}")
