"""Checks the arguments that are not arrays, and brings each to one form."""

import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import jax
import numpy as np
from jax import lax

from jaxconv._core.problem import Algorithms, Pads
from jaxconv._runtime import backends

# For editors. The kernels' own lists decide what is valid, and a test holds these to them.
Activation = Literal["relu", "silu", "gelu", "relu6", "leaky_relu", "hard_swish", "gelu_exact"]
AlgorithmName = Literal[
    "auto", "native", "fastest", "direct", "im2col", "implicit_gemm", "depthwise", "winograd",
    "amx", "mma", "wgmma", "fft", "xla",
]  # fmt: skip
PassName = Literal["fprop", "dgrad", "wgrad"]
Algorithm = AlgorithmName | str | Mapping[PassName, AlgorithmName | str]  # str: with a variant

RerouteAlgorithm = Literal["auto", "native", "fastest"]

LayoutName = Literal["channels_last", "channels_first"]
PaddingName = Literal["SAME", "SAME_LOWER", "VALID", "CAUSAL"]
ModeName = Literal["zeros", "circular", "reflect", "replicate", "symmetric"]
PaddingMode = ModeName | Sequence[ModeName]
PerAxis = int | Sequence[int]
Padding = PaddingName | str | int | Sequence[int | Sequence[int]]  # str: in lower case

MAX_EXTENT = 2**31 - 1

KERNELS = backends.CPU.module.algorithms
ALGORITHMS = ("auto", "native", "fastest", *KERNELS, "fft", "xla")
LAYOUTS = get_args(LayoutName)
PADDING_NAMES = get_args(PaddingName)
PADDING_MODES = get_args(ModeName)


def one_of(name: str, value: Any, accepted: Sequence[str | None]) -> Any:
    is_name = value is None or isinstance(value, str)
    if not is_name or value not in accepted:
        error = ValueError if is_name else TypeError
        raise error(f"{name} must be one of {', '.join(map(repr, accepted))}; got {value!r}")
    return value


def algorithms(value: Any) -> Algorithms:
    """One name for all passes, or a mapping from some of them to names."""
    if not isinstance(value, Mapping):
        return Algorithms(*[_algorithm(value)] * len(Algorithms._fields))
    for name in value:
        one_of("each key of algorithm", name, Algorithms._fields)
    return Algorithms(**{name: _algorithm(each) for name, each in value.items()})


def _algorithm(value: Any) -> str:
    """A name, which may be followed by one of its variants, as in "mma/128x64"."""
    name = value.partition("/")[0] if isinstance(value, str) else value
    if one_of("algorithm", name, ALGORITHMS) not in (value, *KERNELS):
        raise ValueError(f"algorithm {name!r} takes no tile, got {value!r}")
    return str(value)


def reroute_algorithm(value: Any) -> str:
    return str(one_of("algorithm", value, get_args(RerouteAlgorithm)))


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def number(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a real Python number, known while tracing; got {value!r}")
    return float(value)


def integer(name: str, value: Any, least: int) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        index = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} takes integers, known while tracing; got {value!r}") from None
    if not least <= index <= MAX_EXTENT:
        raise ValueError(f"{name} must be from {least} to {MAX_EXTENT}, got {index}")
    return index


def size(name: str, value: Any, least: int = 0) -> Any:
    return value if jax.export.is_symbolic_dim(value) else integer(name, value, least)


def is_sequence(value: Any) -> bool:
    if isinstance(value, np.ndarray | jax.Array):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str)


def _entries(name: str, value: Any, rank: int) -> Sequence[Any]:
    if not is_sequence(value):
        return [value] * rank
    if len(value) != rank:
        raise ValueError(
            f"{name} must be an int or have one entry for each of the {rank} spatial axes, "
            f"got {value!r}"
        )
    return value


def per_axis(name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    if not is_sequence(value):
        return (integer(name, value, least),) * rank
    return tuple(integer(name, entry, least) for entry in _entries(name, value, rank))


def padding(value: Any, rank: int, names: Sequence[str] = PADDING_NAMES) -> str | Pads:
    """Returns an upper-case name, or a (low, high) pair for each axis."""
    if isinstance(value, str):
        if value.upper() not in names:
            raise ValueError(
                f"padding must be one of {', '.join(map(repr, names))}, an int, or an int or "
                f"(low, high) pair for each spatial axis; got {value!r}"
            )
        return value.upper()
    return tuple(_pair(entry) for entry in _entries("padding", value, rank))


def _pair(entry: Any) -> tuple[int, int]:
    if is_sequence(entry) and len(entry) != 2:
        raise ValueError(f"an entry of padding must be an int or a (low, high) pair, got {entry!r}")
    low, high = (size("padding", each, -MAX_EXTENT) for each in _entries("padding", entry, 2))
    return low, high


def padding_mode(value: Any, rank: int) -> str:
    """One name, or those of the axes joined by commas if they differ."""
    if not is_sequence(value):
        return str(one_of("padding_mode", value, PADDING_MODES))
    if len(value) != rank:
        raise ValueError(
            f"padding_mode must be a name or have one for each of the {rank} spatial axes, "
            f"got {value!r}"
        )
    modes = [one_of("padding_mode", each, PADDING_MODES) for each in value] or ["zeros"]
    return ",".join(modes[:1] if len(set(modes)) == 1 else modes)


def output_padding(value: Any, strides: Sequence[int], dilations: Sequence[int]) -> tuple[int, ...]:
    extra = per_axis("output_padding", value, len(strides), least=0)
    limits = tuple(map(max, strides, dilations))
    if any(each >= limit for each, limit in zip(extra, limits, strict=True)):
        raise ValueError(
            f"output_padding must be below max(stride, dilation) = {limits}, got {extra}"
        )
    return extra


def precision(value: Any) -> lax.Precision:
    """The highest precision that `value`, or else `jax.default_matmul_precision`, asks for."""
    if value is None:
        value = jax.default_matmul_precision.value or "default"
    if isinstance(value, tuple | list) and len(value) == 2:
        return max(map(precision, value), key=lambda each: each.value)
    if isinstance(value, str) and value in lax.DotAlgorithmPreset.__members__:
        value = lax.DotAlgorithmPreset[value]
    # A dot algorithm names types for a matrix product. Full precision is at least as accurate.
    if isinstance(value, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        is_default = value == lax.DotAlgorithmPreset.DEFAULT
        return lax.Precision.DEFAULT if is_default else lax.Precision.HIGHEST
    try:
        return lax.Precision(value)
    except (ValueError, TypeError):
        raise ValueError(
            "precision must be None, 'default', 'high', 'highest', a jax.lax.Precision or a pair "
            f"of them; got {value!r}"
        ) from None
