"""Tells a difference that rounding explains from one that it does not."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv import _compat

_CPU_SHARE = 1e-5  # of a sum's size, by which our kernels may be off
_TF32_SHARE = 1e-3
_MARGIN = 8
_NOISY_SHARE = 1 / 16  # of a result's size, by which a nudge moves most of it


def rounding_share(eqns: Iterable[Any], is_on_gpu: bool) -> float:
    """By how much of its size one step of those equations may round."""
    narrow = (float(jnp.finfo(each).eps) for each in set(_float_types(eqns)))
    return max(_TF32_SHARE if is_on_gpu else _CPU_SHARE, *narrow, 0)


def _float_types(eqns: Iterable[Any]) -> Iterator[Any]:
    for eqn in eqns:
        types = (getattr(each.aval, "dtype", np.bool_) for each in eqn.outvars)
        yield from (each for each in types if jnp.issubdtype(each, np.inexact))
        for inner in _compat.jaxprs_in_params(eqn.params):
            yield from _float_types(inner.eqns)


def nudged(array: Array, share: float) -> Array:
    """With each element moved by about a rounding, to show how far that moves a result."""
    if not jnp.issubdtype(array.dtype, np.inexact):
        return array
    signs = np.where(np.random.default_rng(0).random(array.shape) < 0.5, -1, 1)
    return array * (1 + max(share, float(jnp.finfo(array.dtype).eps)) * signs).astype(array.dtype)


def _numbers(array: Any) -> np.ndarray:
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return np.asarray(array).astype(complex if np.iscomplexobj(array) else float).ravel()


def _errors(actual: Any, expected: Any) -> tuple[np.ndarray, float]:
    """With the size that they go by. Only what is finite in stock JAX counts."""
    actual, expected = _numbers(actual), _numbers(expected)
    counts = np.isfinite(expected)
    errors = np.abs(actual[counts] - expected[counts])
    return np.where(np.isnan(errors), np.inf, errors), float(
        np.abs(expected[counts]).max(initial=0)
    )


def error(actual: Any, expected: Any) -> float:
    """The largest difference, as a share of the largest expected magnitude."""
    errors, size = _errors(actual, expected)
    worst = float(errors.max(initial=0))
    return worst / size if size else worst


def is_noise(actual: Any, expected: Any, moved: Any) -> bool:
    """Whether `expected` holds only rounding errors, as a sum does whose terms cancel exactly."""
    drift, size = _errors(moved, expected)
    is_finite = np.isfinite(error(actual, expected))
    return bool(is_finite and drift.size and np.median(drift) > _NOISY_SHARE * size)


def is_rounding(actual: Any, expected: Any, moved: Any, share: float, kinks: int = 0) -> bool:
    """`moved` is expected for nudged operands. Up to `kinks` elements may have crossed one."""
    errors, size = _errors(actual, expected)
    drift = _errors(moved, expected)[0]
    drift = drift[np.isfinite(drift)]
    bound = _MARGIN * (share * size + (np.quantile(drift, 0.99) if drift.size else 0))
    return bool(np.isfinite(errors).all() and np.count_nonzero(errors > bound) <= kinks)
