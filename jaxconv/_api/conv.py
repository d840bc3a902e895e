"""`conv` and `conv_transpose`, with their `custom_vjp`."""

import functools
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.typing import ArrayLike, DTypeLike

from jaxconv import _compat
from jaxconv._api import arguments, call, geometry
from jaxconv._api.arguments import Activation, Algorithm, LayoutName, Padding, PaddingMode, PerAxis
from jaxconv._api.arrays import Layout, as_array, as_optional
from jaxconv._api.signature import by_signature
from jaxconv._core import primitives
from jaxconv._core.activation import cotangents
from jaxconv._core.problem import Pass
from jaxconv._core.task import Task


def conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: PaddingMode = "zeros",
    flip: bool = False,
    residual: ArrayLike | None = None,
    activation: Activation | None = None,
    layout: LayoutName = "channels_last",
    precision: Any = None,
    out_dtype: DTypeLike | None = None,
    algorithm: Algorithm = "auto",
    forward_mode: bool = False,
) -> Array:
    """Returns `activation(x * w + bias + residual)`, where `*` is cross-correlation.

    Bad arguments raise `ValueError` or `TypeError` while tracing. A kernel that is larger than the
    padded input gives an empty result.

    Args:
        x: `[*batch, *spatial, C]`, or `[*batch, C, *spatial]` with channels first. There may be
            any number of batch axes, or none.
        w: `[*kernel, C / groups, K]`, or `[K, C / groups, *kernel]` with channels first. Its rank
            sets the number of spatial axes.
        bias: `[K]`.
        stride: An int, or one per spatial axis.
        padding: "SAME", "SAME_LOWER", "VALID" or "CAUSAL", in either case; an int; or for each
            spatial axis an int or a `(low, high)` pair. Negative padding crops.
        dilation: The spacing of the filter's taps: an int, or one per spatial axis.
        groups: The number of independent groups of channels, which must divide C and K.
            `groups=C` is depthwise.
        padding_mode: "zeros", "circular", "reflect", "replicate" or "symmetric", or one of them
            per spatial axis. Padding that is wider than the input repeats as in `numpy.pad`, and
            crops apply after it.
        flip: Reverses the filter, which gives a true convolution.
        residual: An array of the result's shape, as in a ResNet's shortcut. It is
            differentiable, and does not change the result's type.
        activation: None, "relu", "relu6", "leaky_relu", "silu", "hard_swish", "gelu" or
            "gelu_exact", as in `jax.nn`.
        layout: "channels_last" as in Flax, or "channels_first" as in PyTorch.
        precision: As in `jax.lax`, with `jax.default_matmul_precision` as the default. "highest"
            rules out TF32 and Winograd.
        out_dtype: By default the type that x and w promote to, and 32 bits for narrower integers.
            A narrower integer type that you ask for wraps, whereas `quantized_conv` saturates.
        algorithm: "auto"; "native", which never takes XLA; "fastest", which may take an FFT; the
            name of one to insist on; or a name for each of some passes, as in `{"wgrad": "xla"}`.
            One that cannot run the problem raises, and lists those that can.
        forward_mode: Leaves out the `custom_vjp`, which forbids `jvp`, `jacfwd`, `linearize`
            and `linear_transpose`.

    Examples:
        >>> conv(jnp.ones((8, 32, 32, 3)), jnp.ones((3, 3, 3, 16)), stride=2).shape
        (8, 16, 16, 16)
    """
    return convolve(
        Pass.fprop, x, w, bias, residual,
        activation=activation, layout=layout, out_dtype=out_dtype, forward_mode=forward_mode,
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
    padding_mode: PaddingMode = "zeros",
    flip: bool = False,
    residual: ArrayLike | None = None,
    activation: Activation | None = None,
    layout: LayoutName = "channels_last",
    precision: Any = None,
    out_dtype: DTypeLike | None = None,
    algorithm: Algorithm = "auto",
    forward_mode: bool = False,
) -> Array:
    """The adjoint of `conv` with the same w and geometry, then the same epilogue.

    w is `[*kernel, C_out / groups, C_in]`, or `[C_in, C_out / groups, *kernel]` with channels
    first, and the bias is `[C_out]`. Numeric and "VALID" padding give PyTorch's sizes, which
    `output_padding`, below `max(stride, dilation)`, lengthens at the high end. The other paddings
    give `size * stride`. The remaining arguments are `conv`'s.

    Examples:
        >>> conv_transpose(jnp.ones((8, 16, 16, 32)), jnp.ones((4, 4, 3, 32)), stride=2).shape
        (8, 32, 32, 3)
    """
    return convolve(
        Pass.dgrad, x, w, bias, residual,
        activation=activation, layout=layout, out_dtype=out_dtype, forward_mode=forward_mode,
        stride=stride, padding=padding, dilation=dilation, groups=groups,
        padding_mode=padding_mode, flip=flip, precision=precision, algorithm=algorithm,
        output_padding=output_padding,
    )  # fmt: skip


def convolve(pass_: Pass, x: Any, w: Any, bias: Any, residual: Any, **options: Any) -> Array:
    """`conv` for fprop and `conv_transpose` for dgrad. It needs all of their options."""
    x, w = as_array("x", x), as_array("w", w)
    addends = as_optional("bias", bias), as_optional("residual", residual)
    return _conv(x, w, *addends, transposed=pass_ is Pass.dgrad, **options)


@by_signature
def _conv(
    x: Array,
    w: Array,
    bias: Array | None,
    residual: Array | None,
    *,
    transposed: bool,
    activation: str | None,
    layout: str,
    out_dtype: DTypeLike | None,
    forward_mode: bool,
    **options: Any,
) -> Array:
    axes = Layout.named(layout, w.shape)
    problem = geometry.describe("x", x.shape, w.shape, axes, transposed=transposed, **options)
    bind = primitives.bind if arguments.flag("forward_mode", forward_mode) else _bind_with_vjp
    pass_ = Pass.dgrad if transposed else Pass.fprop
    addends = {"bias": bias, "residual": residual}
    return call.run(
        pass_, problem, axes, x, w, addends, activation=activation, out_dtype=out_dtype, bind=bind
    )


def _bind_with_vjp(task: Task, *operands: Array) -> Array:
    bound = functools.partial(_with_vjp, task)
    result: Array = (jax.jit(bound) if _compat.is_in_eager_shard_map() else bound)(*operands)
    return result


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_vjp(task: Task, *operands: Array) -> Array:
    return primitives.bind(task, *operands)


def _forward(task: Task, *operands: CustomVJPPrimal) -> tuple[Array, Any]:
    x, w, *addends = values = [operand.value for operand in operands]
    saved: Array | None
    y, saved = primitives.bind_and_save(task, *values)
    # Each gradient keeps what it needs, so that an unwanted one costs no memory and no time.
    needs = zip(operands, (w, x, *[()] * len(addends)), strict=True)
    saved = saved if task.epilogue.activation else None
    return y, (saved, [need if operand.perturbed else None for operand, need in needs])


def _backward(task: Task, kept: Any, dy: Array | SymbolicZero) -> tuple[Array | None, ...]:
    saved, needs = kept
    if isinstance(dy, SymbolicZero):
        return (None,) * len(needs)
    wanted = [index for index, need in enumerate(needs) if need is not None]
    has_bias = any(task.operands[index].name == "bias" for index in wanted)
    dz, dbias = cotangents(task, saved, dy) if has_bias or saved is not None else (dy, None)

    def gradient(index: int) -> Array | None:
        is_bias = task.operands[index].name == "bias"
        return dbias if is_bias else primitives.operand_cotangent(task, index, dz, needs[index])

    return tuple(gradient(index) if index in wanted else None for index in range(len(needs)))


_with_vjp.defvjp(_forward, _backward, symbolic_zeros=True)
