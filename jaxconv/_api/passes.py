"""The three passes as functions, in the style of BLAS: `alpha * pass + beta * c`.

They take `conv`'s geometry, layout, precision, out_dtype and algorithm, and support every
transformation.
"""

from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxconv._api import call, geometry
from jaxconv._api.arguments import Algorithm, LayoutName, Padding, PaddingMode, PerAxis
from jaxconv._api.arrays import Layout, as_array, as_optional, as_shape
from jaxconv._api.signature import by_signature
from jaxconv._core.problem import Pass, Shape, inverse, permuted


def fprop(
    x: ArrayLike,
    w: ArrayLike,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    c: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: PaddingMode = "zeros",
    flip: bool = False,
    layout: LayoutName = "channels_last",
    precision: Any = None,
    out_dtype: DTypeLike | None = None,
    algorithm: Algorithm = "auto",
) -> Array:
    """Returns `alpha * conv(x, w) + beta * c`. The other arguments are `conv`'s.

    alpha and beta are Python numbers, and c has the result's shape. With `beta=0`, c is not read.
    A donated c is updated in place if it has the result's type, channels last, and one device.

    Examples:
        >>> fprop(jnp.ones((4, 1)), jnp.ones((3, 1, 1)), alpha=2).ravel().tolist()
        [4.0, 6.0, 6.0, 4.0]
    """
    x, w = as_array("x", x), as_array("w", w)
    return run(
        x, w, as_optional("c", c), pass_=Pass.fprop,
        x_shape=x.shape, w_shape=w.shape,
        alpha=alpha, beta=beta, layout=layout, out_dtype=out_dtype,
        stride=stride, padding=padding, dilation=dilation, groups=groups,
        padding_mode=padding_mode, flip=flip, precision=precision, algorithm=algorithm,
    )  # fmt: skip


def dgrad(
    dy: ArrayLike,
    w: ArrayLike,
    x_shape: Sequence[int],
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    c: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: PaddingMode = "zeros",
    flip: bool = False,
    layout: LayoutName = "channels_last",
    precision: Any = None,
    out_dtype: DTypeLike | None = None,
    algorithm: Algorithm = "auto",
) -> Array:
    """Returns `alpha * dx + beta * c`, where dx is the gradient of `conv(x, w)` in x, given dy.

    Examples:
        >>> dgrad(jnp.ones((2, 1)), jnp.ones((3, 1, 1)), (4, 1), padding=0).ravel().tolist()
        [1.0, 2.0, 2.0, 1.0]
    """
    dy, w = as_array("dy", dy), as_array("w", w)
    return run(
        dy, w, as_optional("c", c), pass_=Pass.dgrad,
        x_shape=as_shape("x_shape", x_shape), w_shape=w.shape,
        alpha=alpha, beta=beta, layout=layout, out_dtype=out_dtype,
        stride=stride, padding=padding, dilation=dilation, groups=groups,
        padding_mode=padding_mode, flip=flip, precision=precision, algorithm=algorithm,
    )  # fmt: skip


def wgrad(
    x: ArrayLike,
    dy: ArrayLike,
    w_shape: Sequence[int],
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    c: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: PaddingMode = "zeros",
    flip: bool = False,
    layout: LayoutName = "channels_last",
    precision: Any = None,
    out_dtype: DTypeLike | None = None,
    algorithm: Algorithm = "auto",
) -> Array:
    """Returns `alpha * dw + beta * c`, where dw is the gradient of `conv(x, w)` in w, given dy.

    Examples:
        >>> wgrad(jnp.ones((4, 1)), jnp.ones((4, 1)), (3, 1, 1)).ravel().tolist()
        [3.0, 4.0, 3.0]
    """
    x, dy = as_array("x", x), as_array("dy", dy)
    return run(
        x, dy, as_optional("c", c), pass_=Pass.wgrad,
        x_shape=x.shape, w_shape=as_shape("w_shape", w_shape),
        alpha=alpha, beta=beta, layout=layout, out_dtype=out_dtype,
        stride=stride, padding=padding, dilation=dilation, groups=groups,
        padding_mode=padding_mode, flip=flip, precision=precision, algorithm=algorithm,
    )  # fmt: skip


@by_signature
def run(
    a: Array,
    b: Array,
    c: Array | None,
    *,
    pass_: Pass,
    x_shape: Shape,
    w_shape: Shape,
    alpha: float,
    beta: float,
    layout: str,
    out_dtype: DTypeLike | None,
    **options: Any,
) -> Array:
    axes = Layout.named(layout, w_shape)
    name = "x_shape" if pass_ is Pass.dgrad else "x"
    problem = geometry.describe(name, x_shape, w_shape, axes, **options)
    if pass_ is not Pass.fprop:
        order = axes.image_order(name, x_shape)
        batch = x_shape[: len(x_shape) - problem.rank - 1]
        outputs = permuted(w_shape, axes.filter_order)[-1]
        expected = permuted((*batch, *problem.output, outputs), inverse(order))
        dy = a if pass_ is Pass.dgrad else b
        if dy.shape != expected:
            raise ValueError(
                f"dy must have shape {expected}, that of conv's result for x {x_shape} and "
                f"w {w_shape} with this geometry; got {dy.shape}"
            )
    return call.run(
        pass_, problem, axes, a, b, {"c": c}, alpha=alpha, beta=beta, out_dtype=out_dtype
    )
