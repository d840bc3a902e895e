"""The multiplications in a compiled program's convolutions and matrix products."""

import math
import re
from collections.abc import Sequence

from jaxconv._core.problem import Shape
from jaxconv._tools.count.traffic import INSTRUCTION

# Where a pass has its y and its w, among its first two operands and its result.
_PLACES = {
    r"convForward|convBiasActivationForward|jaxconv_\w*fprop": (2, 1),
    r"convBackwardInput|jaxconv_\w*dgrad": (0, 1),
    r"convBackwardFilter|jaxconv_\w*wgrad": (1, 2),
}


def of(text: str) -> int:
    """Those with the padding count too, and those that Winograd would save."""
    shapes: dict[str, Shape] = {}
    total = 0
    for name, result, operation, operands, rest in INSTRUCTION.findall(text):
        first = re.search(r"\[([\d,]*)\]", result)
        shapes[name] = tuple(map(int, re.findall(r"\d+", first[1]))) if first else ()
        if operation in ("dot", "convolution", "custom-call"):
            arrays = [shapes[each] for each in (*re.findall(r"%([\w.-]+)", operands)[:2], name)]
            total += _of_one(operation, arrays, rest)
    return total


def _of_one(operation: str, arrays: Sequence[Shape], attributes: str) -> int:
    if summed := re.search(r'lhs_contracting_dim\w*"?[=:][{\[]([^}\]]*)', attributes):
        terms = (arrays[0][int(axis)] for axis in re.findall(r"\d+", summed[1]))
        return math.prod(arrays[-1]) * math.prod(terms)
    if "convolution_kind=dgrad" in attributes:  # It is written with zeros between dy's pixels.
        channels = arrays[0][attributes.split("dim_labels=")[1].index("f")]
        return math.prod(arrays[0]) * math.prod(arrays[1]) // channels
    target = re.search(r'custom_call_target="(.*?)"', attributes)
    kind = "convForward" if operation == "convolution" else target[1] if target else ""
    for pattern, (y, w) in _PLACES.items():
        if re.search(pattern, kind):
            labels = re.search(r"dim_labels=\w+_(\w+)->", attributes)
            outputs = arrays[w][labels[1].index("o") if labels else -1]
            return math.prod(arrays[y]) * math.prod(arrays[w]) // outputs
    return 0
