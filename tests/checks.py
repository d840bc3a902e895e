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
from jaxconv import _custom_call, _native

ROOT = Path(__file__).parent.parent
SANITIZED = ROOT / "build" / "sanitized" / "site"  # where `make test` puts that emulator
PASSES = ("fprop", "dgrad", "wgrad")
FLOAT_TYPES = [np.float32, np.float64, jnp.bfloat16, np.float16]
EVERY_TILE = False  # conftest.py sets it for the tests that are marked long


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
    return tuple(one_pass(name, case, x, w, dy, **options) for name in PASSES)


def able_by_pass(case, dtype=np.float32, **options):
    """For each pass, those of our algorithms and variants that can run it on the current target."""
    x, w = (jax.ShapeDtypeStruct(shape, dtype) for shape in (case.x, case.w))
    explanation = jaxconv.explain(x, w, **case.options, **options)
    able = {name: [*dict.fromkeys(getattr(explanation, name).able)][:-1] for name in PASSES}
    # Each group takes a whole tile, and the emulator is slow. The long run has them all.
    if "emulator" in explanation.device and case.geometry.groups >= 16 and not EVERY_TILE:
        return {
            name: [each for each in able[name] if not re.search("/(128|256)", each)]
            for name in PASSES
        }
    return able


def own_algorithms(case, dtype=np.float32, **options):
    """Names that run all three passes exactly. A variant that only some passes have is left to its
    algorithm's own choice.
    """
    passes = able_by_pass(case, dtype, **options).values()

    def runs_all(name):
        return all(any(name in (each, each.split("/")[0]) for each in able) for able in passes)

    names = [name if runs_all(name) else name.split("/")[0] for able in passes for name in able]
    assert "direct" in names
    return [name for name in dict.fromkeys(names) if runs_all(name) and name != "winograd"]


def assert_within_winograd_bound(actual, expected, dtype, note=""):
    """Element by element against the largest output, on top of the rounding to `dtype`."""
    assert (actual.dtype, actual.shape) == (dtype, expected.shape), note
    bound = 1e-13 if dtype == np.float64 else 1e-5
    np.testing.assert_allclose(
        np.asarray(actual, np.float64),
        expected,
        rtol=float(jnp.finfo(dtype).eps) / 2,
        atol=bound * np.abs(expected).max(initial=1),
        err_msg=note,
    )


def assert_right(algorithm, actual, expected, dtype, note=""):
    """For small integers: exact, unless the algorithm is Winograd."""
    check = assert_within_winograd_bound if algorithm == "winograd" else assert_exact
    check(actual, expected, dtype, f"{algorithm} {note}")


def with_gradients(function, cotangent, *operands):
    result, pullback = jax.vjp(function, *operands)
    return result, *pullback(cotangent)


def one_pass(name, case, x, w, dy, **options):
    arguments = {"fprop": (x, w), "dgrad": (dy, w, x.shape), "wgrad": (x, dy, w.shape)}
    return getattr(jaxconv, name)(*arguments[name], **case.options | options)


def check_exact(text, dtype, algorithms=None, leave_out=()):
    """Runs each pass on the given algorithms, or else on every variant that can run it."""
    case = Case.parse(text)
    arrays = case.integers(dtype)
    result_type = np.int32 if dtype == np.int8 else dtype
    able = dict.fromkeys(PASSES, algorithms) if algorithms else able_by_pass(case, dtype)
    for name, expected in zip(PASSES, case.expected(*arrays), strict=True):
        for algorithm in (each for each in able[name] if not each.startswith(tuple(leave_out))):
            result = one_pass(name, case, *arrays, algorithm=algorithm)
            assert_right(algorithm, result, expected, result_type, name)


def lowered(function, *args, platform=None):
    traced = jax.jit(function).trace(*args)
    return traced.lower(lowering_platforms=(platform,) if platform else None).as_text()


def calls_in(text):
    """Counts our custom calls by pass, and fails on any of XLA's convolutions."""
    assert "stablehlo.convolution" not in text
    return collections.Counter(re.findall(r"custom_call @jaxconv_([a-z]+)_v", text))


def spoil(monkeypatch, *algorithms):
    """Makes one corner of these algorithms' results wrong, in programs lowered from now on."""
    run = _custom_call.run

    def spoiled(backend, devices, pass_, problem, *rest):
        result = run(backend, devices, pass_, problem, *rest)
        is_named = {problem.algorithm, problem.algorithm.split("/")[0]} & set(algorithms)
        return result.at[(0,) * result.ndim].add(4) if is_named else result

    monkeypatch.setattr(_custom_call, "run", spoiled)
    jax.clear_caches()


def installed(package, path):
    return Path(importlib.metadata.distribution(package).locate_file(path))


def cuobjdump(*options):
    tools = installed("nvidia-cuda-cuobjdump", "nvidia/cu13/bin")
    environment = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    command = ["cuobjdump", *options, _native.CUDA.module.__file__]
    return subprocess.check_output(command, text=True, env=environment)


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
