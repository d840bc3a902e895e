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

import jaxconv
from jaxconv._lowering import custom_call
from jaxconv._runtime import backends
from jaxconv._tools.case import Case

ROOT = Path(__file__).parents[2]
CUDA, EMULATOR = map(backends.BUILT.get, ("cuda", "emulator"))  # None where they are not built
SANITIZED = ROOT / "build" / "sanitized" / "site"  # where `make test` puts that emulator
DESCRIBED_CARD = ROOT / "build" / "described-card"  # and XLA's compiler for GPUs
ARM_BUILD = ROOT / "build" / "arm" / "native" / "exact_cases"  # where `make test-arm` puts it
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


def anything(seed, shape, dtype):
    """Integers from the whole range of that type."""
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def integers(seed, *shapes, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return [rng.choice([-2, -1, 1, 2], shape).astype(dtype) for shape in shapes]


def channels_first(name, array):
    return np.moveaxis(array, (-1, -2), (0, 1)) if name == "w" else np.moveaxis(array, -1, 1)


def three_passes(case, x, w, dy, **options):
    return tuple(one_pass(name, case, x, w, dy, **options) for name in PASSES)


def eligible_by_pass(case, dtype=np.float32, **options):
    """For each pass, those of our algorithms and variants that can run it on the current target."""
    x, w = (jax.ShapeDtypeStruct(shape, dtype) for shape in (case.x, case.w))
    if options.get("layout") == "channels_first":
        x, w = (
            channels_first(name, np.broadcast_to(np.zeros((), dtype), a.shape))
            for name, a in (("x", x), ("w", w))
        )
    explanation = jaxconv.explain(x, w, **case.options, **options)
    able = {name: [*dict.fromkeys(getattr(explanation, name).able)][:-1] for name in PASSES}
    # Each group takes a whole tile, and the emulator is slow. The long run has them all.
    if "emulator" in explanation.device and case.geometry.groups >= 16 and not EVERY_TILE:
        return {
            name: [each for each in able[name] if not re.search("/(128|256)", each)]
            for name in PASSES
        }
    return able


def task_of(name, text, dtype="float32", **options):
    """What `route` and the planners get for one pass of a problem."""
    case = Case.parse(text)
    arrays = [jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for shape in (case.x, case.w, case.y)]
    with jax.enable_x64(dtype == "float64"):
        traced = jax.make_jaxpr(lambda *each: one_pass(name, case, *each, **options))(*arrays)
    return next(each.params["task"] for each in traced.eqns if "task" in each.params)


def candidates_for(backend, name, text, hardware, dtype="float32"):
    return backend.candidates(task_of(name, text, dtype).request, hardware)


def has_amx(isa):
    listed = candidates_for(backends.CPU, "fprop", "1x8x32 o32", [1, isa], "bfloat16")
    return any(each.algorithm == "amx" and not each.refusal for each in listed)


def best(backend, *problem):
    listed = [each for each in candidates_for(backend, *problem) if not each.refusal]
    tried = (each for each in listed if each.automatic or each.algorithm == "wgmma")
    return min((each for each in tried if not each.is_substitute), key=lambda each: each.cycles)


def own_algorithms(case, dtype=np.float32, **options):
    """Names that run all three passes exactly. A variant that only some passes have is left to its
    algorithm's own choice.
    """
    passes = eligible_by_pass(case, dtype, **options).values()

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
    able = dict.fromkeys(PASSES, algorithms) if algorithms else eligible_by_pass(case, dtype)
    calls = [
        (name, each) for name in PASSES for each in able[name] if not each.startswith((*leave_out,))
    ]
    expected = dict(zip(PASSES, case.expected(*arrays), strict=True))
    results = in_one_program(
        lambda call, *arrays: one_pass(call[0], case, *arrays, algorithm=call[1]), calls, *arrays
    )
    for (name, algorithm), result in results:
        assert_right(algorithm, result, expected[name], result_type, name)


def check_tail(name, text, dtype, algorithms):
    """It reads arrays of every kind, overwrites the sums, writes a mask, and sums each sample."""
    case = Case.parse(text)
    arrays = case.integers(dtype)
    shape = case.y if name == "fprop" else case.x
    pixels = tuple(range(1, len(shape) - 1))
    shapes = shape, shape[-1:], (shape[0], *[1] * len(pixels), shape[-1]), (*shape[:-1], 1)
    operands = integers(1, *shapes, dtype=dtype)

    def tail(y, other, by_channel, by_sample, by_pixel):
        z = jnp.clip(y, -20, 20) * by_channel + other - by_sample * by_pixel
        return z, z > 1, (z * other).sum(pixels, np.float32)

    def run(algorithm, arrays, operands):
        return tail(one_pass(name, case, *arrays, algorithm=algorithm), *operands)

    sums = case.expected(*arrays)[name == "dgrad"].astype(dtype)
    expected = jax.jit(tail)(sums, *operands)
    for algorithm, found in in_one_program(jaxconv.accelerate(run), algorithms, arrays, operands):
        if algorithm != "winograd":
            assert_trees_exact(found, expected)
        np.testing.assert_allclose(np.float32(found[0]), np.float32(expected[0]), 0, 1e-2)
        np.testing.assert_allclose(found[2], expected[2], 0, 1e-3 * np.prod(shape[1:-1]))


def in_one_program(function, items, *arrays):
    """Pairs each item with function(item, *arrays). Compiling is most of the tests' time."""
    results = jax.jit(lambda *arrays: [function(item, *arrays) for item in items])(*arrays)
    return list(zip(items, jax.device_get(results), strict=True))


def lowered(function, *args, platform=None):
    traced = jax.jit(function).trace(*args)
    return traced.lower(lowering_platforms=(platform,) if platform else None).as_text()


def calls_in(text):
    """Counts our passes and masks, and fails on any of XLA's convolutions."""
    assert "stablehlo.convolution" not in text
    return collections.Counter(
        re.findall(
            r"custom_call @jaxconv_(?:fused_|filled_|centred_)?(fprop|dgrad|wgrad|logical)_v", text
        )
    )


def spoil(monkeypatch, *algorithms):
    """Makes one corner of these algorithms' results wrong, in programs lowered from now on."""
    call = custom_call._call

    def spoiled(route, *rest):
        result, *others = call(route, *rest)
        is_named = {route.algorithm, route.algorithm.split("/")[0]} & set(algorithms)
        return [result.at[(0,) * result.ndim].add(4) if is_named else result, *others]

    monkeypatch.setattr(custom_call, "_call", spoiled)
    jax.clear_caches()


def installed(package, path):
    return Path(importlib.metadata.distribution(package).locate_file(path))


def cuobjdump(*options, file=None):
    tools = installed("nvidia-cuda-cuobjdump", "nvidia/cu13/bin")
    environment = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    command = ["cuobjdump", *options, file or CUDA.module.__file__]
    return subprocess.check_output(command, text=True, env=environment)


def output_of(*arguments, **environment):
    """What `python` prints, which must succeed."""
    run = python(*arguments, **environment)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def python(*arguments, **environment):
    """Runs another Python in the repository's root, on the CPU."""
    inherited = {name: value for name, value in os.environ.items() if "JAXCONV" not in name}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=inherited | {"JAX_PLATFORMS": "cpu", "JAXCONV_STRICT": "1"} | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
