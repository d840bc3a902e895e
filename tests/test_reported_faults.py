"""Faults of other libraries that need a certain type or value, on every algorithm and tile.

Those that need only a geometry are among the conformance suite's cases.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import Case
from checks import assert_exact, check_exact, own_algorithms, three_passes

import jaxconv


@pytest.mark.parametrize(
    ("text", "dtype"), [("1x1x1x4 g2", np.int8), ("2x16x4 k3 o16 s2 d2 pSAME", jnp.bfloat16)]
)
def test_geometries_that_failed_in_one_type(backend, text, dtype):
    check_exact(text, dtype)


@pytest.mark.parametrize(
    ("text", "dtype", "taps"),
    [
        *(
            (f"1x6x6x{c} k3 s2 p1 g{c}", np.float32, [[4, 6, 6], [6, 9, 9], [6, 9, 9]])
            for c in (23, 24, 25)
        ),
        ("1024x1x1x8", jnp.bfloat16, [[1024]]),
    ],
)
def test_wgrad_of_ones_counts_the_pixels(backend, text, dtype, taps):
    case = Case.parse(text)
    x, dy = jnp.ones(case.x, dtype), jnp.ones(case.y, dtype)
    for algorithm in own_algorithms(case, dtype):
        dw = jaxconv.wgrad(x, dy, case.w, algorithm=algorithm, **case.options)
        assert_exact(dw, np.broadcast_to(np.array(taps)[..., None, None], case.w), dtype, algorithm)


def test_a_wider_output_leaves_the_gradients_narrow(backend):
    case = Case.parse("1x8x4 k3 o8")
    x, w, dy = case.integers(jnp.bfloat16)
    for algorithm in own_algorithms(case, jnp.bfloat16):
        options = case.options | {"out_dtype": np.float32, "algorithm": algorithm}
        y, pullback = jax.vjp(functools.partial(jaxconv.conv, **options), x, w)
        results = (y, *pullback(dy.astype(np.float32)))
        types = (np.float32, jnp.bfloat16, jnp.bfloat16)
        for result, expected, dtype in zip(results, case.expected(x, w, dy), types, strict=True):
            assert_exact(result, expected, dtype, algorithm)


def test_nan_in_the_memory_on_either_side_stays_there(target):
    case = Case.parse("1x4x4x1 k3 pSAME")
    arrays = case.integers()
    surrounded = [np.stack([each * np.nan, each, each * np.nan]) for each in arrays]
    for algorithm in own_algorithms(case):
        results = jax.vmap(functools.partial(three_passes, case, algorithm=algorithm))(*surrounded)
        for result, expected in zip(results, case.expected(*arrays), strict=True):
            assert_exact(result[1], expected, note=algorithm)
