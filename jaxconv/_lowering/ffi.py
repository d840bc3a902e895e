"""One custom call to a handler, as a function that a lowering can trace."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxconv._compat import Primitive, ShapedArray, ir, mlir
from jaxconv._core.operation import Spec
from jaxconv._core.sharding import numbered
from jaxconv._lowering import labels
from jaxconv._lowering.partitioning import shardy

_ENCODINGS: dict[type, Any] = {
    bool: bool,
    str: str,
    bytes: lambda content: ir.StringAttr.get(content),
    int: np.int64,
    float: np.float64,
    tuple: lambda values: np.array(values, np.int64),
}


def call(
    target: str,
    operands: Sequence[Array],
    results: Sequence[Spec],
    attributes: Mapping[str, Any],
    *,
    split_axes: int,
    aliases: Mapping[int, int] | None = None,
) -> list[Array]:
    """XLA may cut the first `split_axes` axes of all arrays, over which the handlers loop."""
    arrays = _call_p.bind(
        *operands,
        target=target,
        results=tuple(ShapedArray(*each) for each in results),
        attributes=tuple(attributes.items()),
        split_axes=split_axes,
        aliases=tuple((aliases or {}).items()),
    )
    return list(arrays)


def _lower(
    ctx: Any, *operands: Any, target: str, attributes: Any, split_axes: int, aliases: Any, **_: Any
) -> Any:
    partitioning = {}
    if split_axes:
        layouts = [
            numbered("sample", aval.shape[:split_axes]) + ((),) * (aval.ndim - split_axes)
            for aval in (*ctx.avals_in, *ctx.avals_out)
        ]
        partitioning = shardy.attributes(ctx, layouts)
        partitioning["mhlo.frontend_attributes"] = mlir.ir_attribute(
            {"num_batch_dims": str(split_axes)}
        )
    rule = jax.ffi.ffi_lowering(
        target, operand_output_aliases=dict(aliases), extra_attributes=partitioning
    )
    encoded = {name: _ENCODINGS[type(value)](value) for name, value in attributes}
    # A handler knows a call by this, which is sorted first, and need not read the others again.
    encoded["_checksum"] = _checksum(attributes)
    with labels.location(ctx, target):
        return rule(ctx, *operands, **encoded)


def _checksum(attributes: Sequence[tuple[str, Any]]) -> str:
    """A generated kernel's digest stands for its machine code."""
    text = repr([each for each in attributes if not isinstance(each[1], bytes)])
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


# It exists only inside lowerings, so it needs no other rules.
_call_p = Primitive("jaxconv_custom_call")
_call_p.multiple_results = True
_call_p.def_abstract_eval(lambda *_, results, **__: results)
mlir.register_lowering(_call_p, _lower, cacheable=False)
