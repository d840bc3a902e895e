"""Checks a user's geometry, and works out the extents that follow from it."""

from typing import Any

from jaxconv._api import arguments
from jaxconv._api.arguments import MAX_EXTENT, Padding, PerAxis
from jaxconv._api.arrays import Layout
from jaxconv._compat import max_dim
from jaxconv._core.problem import Pads, Problem, Shape, is_known, known, permuted, window


def describe(
    name: str,
    shape: Shape,
    w_shape: Shape,
    layout: Layout,
    *,
    transposed: bool = False,
    **options: Any,
) -> Problem:
    """`shape` is x's, or y's if `transposed`. Both shapes are in the user's layout."""
    sizes = layout.spatial(permuted(shape, layout.image_order(name, shape)))
    kernel = permuted(w_shape, layout.filter_order)[:-2]
    for each in ("channels_first", "transposed_filter"):  # lax's arrays come transposed
        options.setdefault(each, layout.channels_first)
    problem = _from_extents(sizes, kernel, transposed=transposed, **options)
    layout.check_channels(name, shape, w_shape, problem.groups, outputs=transposed)
    return problem


def _named_pads(name: str, size: int, extent: int, stride: int) -> tuple[int, int]:
    if name == "CAUSAL":
        return extent - 1, 0
    total = max_dim((-(-size // stride) - 1) * stride + extent - size, 0)
    less, more = total // 2, total - total // 2
    return (less, more) if name == "SAME" else (more, less)


def _from_extents(
    sizes: Shape,
    kernel: Shape,
    *,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    padding_mode: Any,
    flip: bool,
    precision: Any,
    algorithm: Any,
    channels_first: bool,
    transposed_filter: bool,
    rerouted: bool = False,
    transposed: bool = False,
    output_padding: PerAxis = 0,
) -> Problem:
    rank = len(kernel)
    if not is_known(kernel):
        raise ValueError(f"w's kernel extents cannot be symbolic, got {kernel}")
    if 0 in kernel:
        raise ValueError(f"w's kernel extents must be at least 1, got {kernel}")
    strides = arguments.per_axis("stride", stride, rank)
    dilations = arguments.per_axis("dilation", dilation, rank)
    windows = tuple(map(window, kernel, dilations))
    pads = arguments.padding(padding, rank)
    mode = arguments.padding_mode(padding_mode, rank)
    if mode != "zeros" and not is_known(sizes):
        raise ValueError(
            f"padding_mode={mode!r} cannot extend the symbolic axes {sizes}; pad x with jnp.pad"
        )

    if pads == "VALID":
        pads = ((0, 0),) * rank
    inputs = sizes
    if transposed:
        extra = _output_padding(output_padding, pads, mode, strides, dilations)
        inputs = _transposed_sizes(sizes, windows, strides, pads, extra)
    if isinstance(pads, str):
        pads = tuple(map(_named_pads, [pads] * rank, inputs, windows, strides))
    outputs = sizes if transposed else _output_sizes(inputs, windows, strides, pads)

    padded = [
        size + max_dim(low, 0) + max_dim(high, 0)
        for size, (low, high) in zip(inputs, pads, strict=True)
    ]
    if max(known((*padded, *outputs, *windows)), default=0) > MAX_EXTENT:
        raise ValueError(
            f"extents must be at most {MAX_EXTENT}; padding, stride and dilation give a padded "
            f"input of {tuple(padded)}, an output of {outputs} and a dilated kernel of {windows}"
        )
    problem = Problem(
        input=inputs,
        output=outputs,
        kernel=kernel,
        stride=strides,
        dilation=dilations,
        pads=pads,
        padding_mode=mode,
        groups=arguments.integer("groups", groups, 1),
        flip=arguments.flag("flip", flip),
        precision=arguments.precision(precision),
        algorithms=arguments.algorithms(algorithm),
        rerouted=rerouted,
        channels_first=channels_first,
        transposed_filter=transposed_filter,
    )
    if any(any(pair) and size == 0 for pair, size in zip(problem.widths, inputs, strict=True)):
        raise ValueError(f"padding_mode={mode!r} cannot extend an empty axis, got extents {inputs}")
    return problem


def _output_sizes(sizes: Shape, windows: Shape, strides: Shape, pads: Pads) -> tuple[int, ...]:
    padded = [size + low + high for size, (low, high) in zip(sizes, pads, strict=True)]
    if min(known(padded), default=0) < 0:
        raise ValueError(f"padding may crop at most the input's extents {sizes}, got {pads}")
    return tuple(
        max_dim((size - extent) // stride + 1, 0)
        for size, extent, stride in zip(padded, windows, strides, strict=True)
    )


def _output_padding(
    value: PerAxis, pads: str | Pads, mode: str, strides: Shape, dilations: Shape
) -> tuple[int, ...]:
    extra = arguments.output_padding(value, strides, dilations)
    if any(extra) and (isinstance(pads, str) or mode != "zeros"):
        raise ValueError(
            f"output_padding={extra} needs numeric or 'VALID' padding with zeros, got "
            f"padding={pads!r} and padding_mode={mode!r}"
        )
    return extra


def _transposed_sizes(
    sizes: Shape, windows: Shape, strides: Shape, pads: str | Pads, extra: Shape
) -> tuple[int, ...]:
    if isinstance(pads, str):
        return tuple(size * stride for size, stride in zip(sizes, strides, strict=True))
    results = tuple(
        (size - 1) * stride + extent - sum(pair) + more
        for size, extent, stride, pair, more in zip(
            sizes, windows, strides, pads, extra, strict=True
        )
    )
    if min(known(results), default=0) < 0:
        raise ValueError(
            f"padding must not exceed the transposed output, got {pads}, which leaves {results}"
        )
    return results
