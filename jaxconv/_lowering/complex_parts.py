"""A complex pass as a real one, with each channel's two parts side by side."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxconv._core.problem import Pass
from jaxconv._core.task import Task


def run(run_real: Callable[..., Array], task: Task, *operands: Array) -> Array:
    a, b, *addends = operands
    real = task.in_reals()
    if task.pass_ is Pass.wgrad:
        dw = run_real(real, _side_by_side(a), _side_by_side(b))
        dw = dw.reshape(*task.w[:-1], 2, task.w[-1], 2)
        sums = lax.complex(dw[..., 0, :, 0] - dw[..., 1, :, 1], dw[..., 0, :, 1] + dw[..., 1, :, 0])
    else:
        # Each weight becomes a 2x2 matrix. dgrad transposes that, which would conjugate it.
        w = b if task.pass_ is Pass.fprop else b.conj()
        matrices = jnp.stack([_side_by_side(w), _side_by_side(lax.complex(-w.imag, w.real))], -2)
        parts = run_real(real, _side_by_side(a), matrices.reshape(real.w))
        parts = parts.reshape(*task.result.shape, 2)
        sums = lax.complex(parts[..., 0], parts[..., 1])
    return task.epilogue.apply(sums, addends)


def _side_by_side(array: Array) -> Array:
    return jnp.stack([array.real, array.imag], -1).reshape(*array.shape[:-1], 2 * array.shape[-1])
