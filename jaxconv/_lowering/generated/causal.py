"""The causal filter's kernels, compiled for their taps and their activation."""

from collections.abc import Sequence
from typing import Any

from jaxconv._core.causal import Causal, CausalGradient
from jaxconv._core.operation import Operation
from jaxconv._lowering.generated import source
from jaxconv._lowering.generated.code import Code, refusal
from jaxconv._runtime.backend import Backend


def code(backend: Backend, operation: Operation, operands: Sequence[Any]) -> Code | None:
    """None if only a prebuilt kernel can run it."""
    causal = operation.of if isinstance(operation, CausalGradient) else operation
    if not isinstance(causal, Causal) or not backend.is_cuda or refusal(backend):
        return None
    x, weights, *_ = operands
    steps, channels = x.shape[-2:][:: -1 if causal.channels_first else 1]
    sizes = {"steps": steps, "channels": channels, "taps": weights.shape[-2] - 1}
    kind = {"dtype": x.dtype.name, "is_gradient": causal is not operation}
    instance = source.Instance(*backend.module.causal_instance(sizes | kind | causal.attributes()))
    if not instance.kernel:
        return None
    name = f"jaxconv_{operation.target}_{x.dtype.name}_{sizes['taps']}_taps_{causal.activation}"
    return Code(backend, instance, "", (source.Entry(name.lower(), "run(params)"),))
