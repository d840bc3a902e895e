"""The kernels that a compiled program launches, and the bytes that they read and write."""

import math
import re
from typing import Any, NamedTuple

_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "after-all"}
_CONTROL_FLOW = {"while", "conditional", "call"}
INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\((.*?)\)(.*)", re.MULTILINE)
_COMPUTATION = re.compile(r"^%(\S+) .*\{\n((?: .*\n)*)", re.MULTILINE)
_FUSED_CONVOLUTION = "__cudnn$conv_fusion"  # From JAX 0.12.2, XLA makes these in place of calls.


class Launch(NamedTuple):
    kind: str  # a custom call's target, or XLA's name for the operation
    result: str  # as HLO writes its type
    bytes: int  # of each operand and result, once
    origin: str = ""  # the scopes and the primitive that JAX made it for

    @property
    def is_control_flow(self) -> bool:
        return self.kind in _CONTROL_FLOW

    @property
    def is_ours(self) -> bool:
        return self.kind.startswith("jaxconv_")

    @property
    def is_convolution(self) -> bool:
        return bool(re.match(r"__cudnn\$conv|jaxconv_(generated_)?(fprop|dgrad|wgrad)", self.kind))


class Traffic(NamedTuple):
    launches: list[Launch]
    temporary_bytes: int

    @property
    def bytes(self) -> int:
        return sum(each.bytes for each in self.launches)


def of(compiled: Any) -> Traffic:
    return Traffic(launches(compiled.as_text()), compiled.memory_analysis().temp_size_in_bytes)


def launches(text: str) -> list[Launch]:
    """In order. A library's call counts as one, and its workspace as nothing."""
    computations, entry = text.split("\nENTRY")
    convolving = {
        name for name, body in _COMPUTATION.findall(computations) if "convolution_kind=" in body
    }
    called = dict(re.findall(r"%(\S+) = .* fusion\(.*calls=%([\w.-]+)", entry))
    found = [
        each._replace(kind=_FUSED_CONVOLUTION) if called.get(name) in convolving else each
        for name, each in by_name(entry).items()
    ]
    if nested := [each.kind for each in found if each.is_control_flow]:
        raise ValueError(f"the kernels inside a {nested[0]} cannot be counted")
    return found


def by_name(text: str) -> dict[str, Launch]:
    """Every instruction that does something, in any of the computations."""
    sizes: dict[str, int] = {}
    found = {}
    for name, result, operation, operands, rest in INSTRUCTION.findall(text):
        target = re.search(r'custom_call_target="(.*?)"', rest)
        sizes[name] = _bytes(re.sub(r", [su]8\[[\d,]*\]\S*\)$", ")", result) if target else result)
        if operation not in _FREE:
            read = sum(sizes[each] for each in set(re.findall(r"%([\w.-]+)", operands)))
            source = re.search(r'op_name="(.*?)"', rest)
            kind, origin = target[1] if target else operation, source[1] if source else ""
            found[name] = Launch(kind, result, read + sizes[name], origin)
    return found


def without_number(instruction: str) -> str:
    return re.sub(r"(\.\d+|\.clone)+$", "", instruction)


def _bytes(shapes: str) -> int:
    arrays = re.findall(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]", shapes)
    return sum(
        int(bits or 8) * math.prod(map(int, re.findall(r"\d+", extents))) // 8
        for bits, extents in arrays
    )
