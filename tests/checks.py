"""Assertions and helpers that several subjects share."""

import collections
import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from cases import Case

import jaxconv

ROOT = Path(__file__).parent.parent
SANITIZED = ROOT / "build" / "sanitized" / "site"  # where `make test` puts that emulator
PASSES = ("fprop", "dgrad", "wgrad")
FLOAT_TYPES = [np.float32, np.float64, jnp.bfloat16, np.float16]


def assert_exact(actual, expected, dtype=None, note=""):
    """`expected` is rounded once to `actual`'s type, which must be `dtype` if that is given."""
    assert dtype is None or actual.dtype == dtype, note
    rounded = np.asarray(expected).astype(actual.dtype).astype(np.float64)
    np.testing.assert_array_equal(np.asarray(actual, np.float64), rounded, note, strict=True)


def assert_trees_exact(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert jax.tree.leaves(expected)
    jax.tree.map(lambda a, b: assert_exact(a, b, b.dtype), actual, expected)


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = (np.asarray(each).astype(np.complex128) for each in (actual, expected))
    return np.linalg.norm((actual - expected).ravel()) / np.linalg.norm(expected.ravel())


def assert_trees_close(actual, expected, tolerance=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    errors = jax.tree.leaves(jax.tree.map(relative_error, actual, expected))
    assert np.max(errors) <= tolerance, errors


def integers(seed, *shapes, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return [rng.choice([-2, -1, 1, 2], shape).astype(dtype) for shape in shapes]


def three_passes(case, x, w, dy, **options):
    options = case.options | options
    return (
        jaxconv.fprop(x, w, **options),
        jaxconv.dgrad(dy, w, x.shape, **options),
        jaxconv.wgrad(x, dy, w.shape, **options),
    )


def own_algorithms(case, dtype=np.float32, **options):
    """Those of our algorithms and tiles that can run all of the case on the current target."""
    x, w = (jax.ShapeDtypeStruct(shape, dtype) for shape in (case.x, case.w))
    explanation = jaxconv.explain(x, w, **case.options, **options)
    backward = {*explanation.dgrad.able} & {*explanation.wgrad.able} - {"xla"}
    able = [name for name in dict.fromkeys(explanation.fprop.able) if name in backward]
    assert "direct" in able
    return able


def check_exact(text, dtype, algorithms=None):
    case = Case.parse(text)
    arrays = case.integers(dtype)
    expected = case.expected(*arrays)
    result_type = np.int32 if dtype == np.int8 else dtype
    for algorithm in algorithms or own_algorithms(case, dtype):
        results = three_passes(case, *arrays, algorithm=algorithm)
        for name, result, wanted in zip(PASSES, results, expected, strict=True):
            assert_exact(result, wanted, result_type, f"{algorithm} {name}")


def lowered(function, *args, platform=None):
    traced = jax.jit(function).trace(*args)
    return traced.lower(lowering_platforms=(platform,) if platform else None).as_text()


def calls_in(text):
    """Counts our custom calls by pass, and fails on any of XLA's convolutions."""
    assert "stablehlo.convolution" not in text
    return collections.Counter(re.findall(r"custom_call @jaxconv_([a-z]+)_v", text))


def installed(package, path):
    return Path(importlib.metadata.distribution(package).locate_file(path))


def python(*arguments, **environment):
    """Runs another Python in the repository's root, on the CPU."""
    inherited = {name: value for name, value in os.environ.items() if "JAXCONV" not in name}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=inherited | {"JAX_PLATFORMS": "cpu"} | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
