"""The three passes as functions, in the style of BLAS: `alpha * pass + beta * c`.

They take `conv`'s geometry, layout, precision, out_dtype and algorithm, and support every
transformation. With `beta=0`, c is never read. A donated c is updated in place.
"""

from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxconv import _call
from jaxconv._arguments import Padding, PerAxis
from jaxconv._operands import Layout, as_array, as_shape, inverse, permuted
from jaxconv._problem import Pass, Shape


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
    padding_mode: str = "zeros",
    flip: bool = False,
    layout: str = "channels_last",
    precision: Any = None,
    out_dtype: DTypeLike | None = None,
    algorithm: str = "auto",
) -> Array:
    """Returns `alpha * conv(x, w) + beta * c`. The other arguments are `conv`'s.

    Example:
        >>> fprop(jnp.ones((4, 1)), jnp.ones((3, 1, 1)), alpha=2).ravel().tolist()
        [4.0, 6.0, 6.0, 4.0]
    """
    x, w = as_array("x", x), as_array("w", w)
    return _run(
        Pass.fprop, x, w, x.shape, w.shape, alpha, beta, c, layout, out_dtype,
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
    padding_mode: str = "zeros",
    flip: bool = False,
    layout: str = "channels_last",
    precision: Any = None,
    out_dtype: DTypeLike | None = None,
    algorithm: str = "auto",
) -> Array:
    """Returns `alpha * dx + beta * c`, where dx is the gradient of `conv(x, w)` in x, given dy.

    Example:
        >>> dgrad(jnp.ones((2, 1)), jnp.ones((3, 1, 1)), (4, 1), padding=0).ravel().tolist()
        [1.0, 2.0, 2.0, 1.0]
    """
    dy, w = as_array("dy", dy), as_array("w", w)
    return _run(
        Pass.dgrad, dy, w, as_shape("x_shape", x_shape), w.shape, alpha, beta, c, layout, out_dtype,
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
    padding_mode: str = "zeros",
    flip: bool = False,
    layout: str = "channels_last",
    precision: Any = None,
    out_dtype: DTypeLike | None = None,
    algorithm: str = "auto",
) -> Array:
    """Returns `alpha * dw + beta * c`, where dw is the gradient of `conv(x, w)` in w, given dy.

    Example:
        >>> wgrad(jnp.ones((4, 1)), jnp.ones((4, 1)), (3, 1, 1)).ravel().tolist()
        [3.0, 4.0, 3.0]
    """
    x, dy = as_array("x", x), as_array("dy", dy)
    return _run(
        Pass.wgrad, x, dy, x.shape, as_shape("w_shape", w_shape), alpha, beta, c, layout, out_dtype,
        stride=stride, padding=padding, dilation=dilation, groups=groups,
        padding_mode=padding_mode, flip=flip, precision=precision, algorithm=algorithm,
    )  # fmt: skip


def _run(
    pass_: Pass,
    a: Array,
    b: Array,
    x_shape: Shape,
    w_shape: Shape,
    alpha: float,
    beta: float,
    c: ArrayLike | None,
    layout: str,
    out_dtype: DTypeLike | None,
    **geometry: Any,
) -> Array:
    axes = Layout.named(layout, w_shape)
    name = "x_shape" if pass_ is Pass.dgrad else "x"
    problem = _call.check_geometry(name, x_shape, w_shape, axes, **geometry)
    if pass_ is not Pass.fprop:
        order = axes.image_order(name, x_shape)
        x, w = permuted(x_shape, order), permuted(w_shape, axes.filter_order)
        expected = permuted(problem.shapes(Pass.fprop, x, w)["y"], inverse(order))
        dy = a if pass_ is Pass.dgrad else b
        if dy.shape != expected:
            raise ValueError(
                f"dy must have shape {expected}, that of conv's result for x {x_shape} and "
                f"w {w_shape} with this geometry; got {dy.shape}"
            )
    return _call.run(pass_, problem, axes, a, b, alpha=alpha, beta=beta, c=c, out_dtype=out_dtype)
