"""Tells Shardy how shardings propagate through a custom call."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxconv._compat import mlir
from jaxconv._core.sharding import Axes


def _letter(index: int) -> str:
    return chr(ord("i") + index) if index < 18 else f"z_{index - 17}"


def attributes(ctx: Any, layouts: Sequence[Axes]) -> dict[str, Any]:
    """The layouts are those of the operands, and then of the results."""
    if not jax.config.values.get("jax_use_shardy_partitioner", True):
        return {}
    sizes: dict[Any, int] = {}
    whole = []

    def letter(name: Any, size: int) -> str:
        sizes.setdefault(name, size)
        return _letter(list(sizes).index(name))

    def mapping(axes: Axes, aval: Any) -> str:
        words = []
        for factors, size in zip(axes, aval.shape, strict=True):
            # Among several factors, Shardy allows none of size 1.
            factors = factors[:1] + tuple(each for each in factors[1:] if each.size > 1)
            words.append("".join(letter(*each) for each in factors) or letter(len(sizes), size))
            whole.extend(words[-1:] * (not factors))
        return f"[{', '.join(words)}]"

    arrays = list(map(mapping, layouts, (*ctx.avals_in, *ctx.avals_out)))
    operands, results = arrays[: len(ctx.avals_in)], arrays[len(ctx.avals_in) :]
    extents = ", ".join(f"{_letter(index)}={size}" for index, size in enumerate(sizes.values()))
    rule = f"({', '.join(operands)})->({', '.join(results)}) {{{extents}}}"
    rule += f" need_replication={{{', '.join(whole)}}}" if whole else ""
    return {"sdy.sharding_rule": mlir.ir.Attribute.parse(f"#sdy.op_sharding_rule<{rule}, custom>")}
