"""`conv` and `conv_transpose`, with their `custom_vjp`."""

import functools
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.typing import ArrayLike, DTypeLike

from jaxconv import _arguments, _call, _primitives
from jaxconv._arguments import Padding, PerAxis
from jaxconv._operands import Layout, as_array
from jaxconv._problem import Epilogue, Pass, Problem


def conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    flip: bool = False,
    activation: str | None = None,
    layout: str = "channels_last",
    precision: Any = None,
    out_dtype: DTypeLike | None = None,
    algorithm: str = "auto",
    forward_mode: bool = False,
) -> Array:
    """Returns `activation(x * w + bias)`, where `*` is cross-correlation.

    Args:
        x: `[*batch, *spatial, C]`, or `[*batch, C, *spatial]` with channels first.
        w: `[*kernel, C / groups, K]`, or `[K, C / groups, *kernel]` with channels first.
        bias: `[K]`.
        stride: An int, or one per spatial axis.
        padding: "SAME", "SAME_LOWER", "VALID" or "CAUSAL"; an int; or for each spatial axis an
            int or a `(low, high)` pair. Negative padding crops.
        dilation: The spacing of the filter's taps: an int, or one per spatial axis.
        groups: The number of independent groups of channels. `groups=C` is depthwise.
        padding_mode: "zeros", "circular", "reflect" or "replicate".
        flip: Reverses the filter, which gives a true convolution.
        activation: None, "relu", "silu" or "gelu", as in `jax.nn`.
        layout: "channels_last" as in Flax, or "channels_first" as in PyTorch.
        precision: As in `jax.lax`.
        out_dtype: By default the type that x and w promote to, and int32 for int8.
        algorithm: "auto", or the name of one to insist on. `explain` lists them.
        forward_mode: Leaves out the `custom_vjp`, which forbids `jvp`, `jacfwd`, `linearize`
            and `linear_transpose`.

    Example:
        >>> conv(jnp.ones((8, 32, 32, 3)), jnp.ones((3, 3, 3, 16)), stride=2).shape
        (8, 16, 16, 16)
    """
    return _convolve(
        Pass.fprop, x, w, bias, activation, layout, out_dtype, forward_mode,
        stride=stride, padding=padding, dilation=dilation, groups=groups,
        padding_mode=padding_mode, flip=flip, precision=precision, algorithm=algorithm,
    )  # fmt: skip


def conv_transpose(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    output_padding: PerAxis = 0,
    stride: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    flip: bool = False,
    activation: str | None = None,
    layout: str = "channels_last",
    precision: Any = None,
    out_dtype: DTypeLike | None = None,
    algorithm: str = "auto",
    forward_mode: bool = False,
) -> Array:
    """The adjoint of `conv` with the same w and geometry, then the bias and the activation.

    w is `[*kernel, C_out / groups, C_in]`, or `[C_in, C_out / groups, *kernel]` with channels
    first, and the bias is `[C_out]`. Numeric and "VALID" padding give PyTorch's sizes, which
    `output_padding`, below `max(stride, dilation)`, lengthens at the high end. The other paddings
    give `size * stride`. The remaining arguments are `conv`'s.

    Example:
        >>> conv_transpose(jnp.ones((8, 16, 16, 32)), jnp.ones((4, 4, 3, 32)), stride=2).shape
        (8, 32, 32, 3)
    """
    return _convolve(
        Pass.dgrad, x, w, bias, activation, layout, out_dtype, forward_mode,
        stride=stride, padding=padding, dilation=dilation, groups=groups,
        padding_mode=padding_mode, flip=flip, precision=precision, algorithm=algorithm,
        output_padding=output_padding,
    )  # fmt: skip


def _convolve(
    pass_: Pass,
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None,
    activation: str | None,
    layout: str,
    out_dtype: DTypeLike | None,
    forward_mode: bool,
    **geometry: Any,
) -> Array:
    x, w = as_array("x", x), as_array("w", w)
    axes = Layout.named(layout, w.shape)
    transposed = pass_ is Pass.dgrad
    problem = _call.check_geometry("x", x.shape, w.shape, axes, transposed=transposed, **geometry)
    bind = _primitives.bind if _arguments.flag("forward_mode", forward_mode) else _with_vjp
    return _call.run(
        pass_, problem, axes, x, w, bias=bias, activation=activation, out_dtype=out_dtype, bind=bind
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _with_vjp(pass_: Pass, problem: Problem, epilogue: Epilogue, *operands: Array) -> Array:
    return _primitives.bind(pass_, problem, epilogue, *operands)


def _forward(
    pass_: Pass, problem: Problem, epilogue: Epilogue, *operands: CustomVJPPrimal
) -> tuple[Array, Any]:
    x, w, *_ = values = [operand.value for operand in operands]
    y, saved = _primitives.bind_and_save(pass_, problem, epilogue, *values)
    # Each gradient keeps what it needs, so that an unwanted one costs no memory and no time.
    needs = zip(operands, (w, x, ()), strict=False)
    return y, (saved, [need if operand.perturbed else None for operand, need in needs])


def _backward(
    pass_: Pass, problem: Problem, epilogue: Epilogue, residuals: Any, dy: Array | SymbolicZero
) -> tuple[Array | None, ...]:
    saved, needs = residuals
    if isinstance(dy, SymbolicZero):
        return (None,) * len(needs)
    dz = _primitives.through_activation(epilogue.activation, saved, dy)

    def gradient(index: int, need: Any) -> Array:
        if index == 2:
            return _primitives.bias_cotangent(problem, dz)
        return _primitives.operand_cotangent(pass_, problem, 1.0, index, dz, need)

    return tuple(None if need is None else gradient(i, need) for i, need in enumerate(needs))


_with_vjp.defvjp(_forward, _backward, symbolic_zeros=True)
