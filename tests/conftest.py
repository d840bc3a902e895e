"""Where tests run: on the CPU unless they ask for a `backend`, an `isa`, `cuda` or a `target`."""

import collections
import ctypes.util
import dataclasses
import functools
import importlib.util
import os
import platform
import shutil
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share one GPU
os.environ["JAXCONV_STRICT"] = "1"  # The rewrite checks each of its stages, and never falls back.

import jax
import pytest
from checks import ARM_BUILD, CUDA, DESCRIBED_CARD, EMULATOR, SANITIZED

from jaxconv._lowering import routing, xla
from jaxconv._rewrite import choice
from jaxconv._runtime import backends

jax.config.update("jax_num_cpu_devices", 4)
backends.CPU.module.limit_threads(1024)  # the same plans under any quota


@dataclasses.dataclass(frozen=True)
class Target:
    backend: str  # cpu, emulator or gpu
    variant: str = ""  # an instruction set or an architecture

    def __str__(self):
        return "-".join(filter(None, (self.backend, self.variant)))


@functools.cache
def equipment():
    present = {
        "arm_build": ARM_BUILD.exists() and platform.machine() == "x86_64",
        "cuda_build": CUDA,
        "emulator": EMULATOR,
        "cuda_tools": importlib.util.find_spec("cutlass_library"),
        "described_card": CUDA and (DESCRIBED_CARD / "installed").exists(),
        "sanitized_emulator": (
            SANITIZED / "_jaxconv" / f"emulator{EXTENSION_SUFFIXES[0]}"
        ).exists(),
        "glibc": platform.libc_ver()[0] == "glibc",
        "jemalloc": ctypes.util.find_library("jemalloc"),
        "x86_symbols": "avx512" in backends.CPU.module.built_isas()
        and shutil.which("objdump")
        and b".symtab" in Path(backends.CPU.module.__file__).read_bytes(),
        "frameworks": all(map(importlib.util.find_spec, ("keras", "haiku"))),
        "torch": importlib.util.find_spec("torch"),
        "gpu": CUDA and jax.default_backend() == "gpu",
    }
    return {name for name, found in present.items() if found}


def targets():
    """The first of each back end is its default."""
    found = [Target("cpu", isa) for isa in backends.CPU.module.isas()]
    if "emulator" in equipment():
        found += [Target("emulator", "sm_80"), Target("emulator", "sm_90")]
    return found + [Target("gpu")] * ("gpu" in equipment())


def pytest_addoption(parser):
    parser.addoption(
        "--require",
        action="append",
        default=[],
        choices=[
            "arm_build",
            "cuda_build",
            "cuda_tools",
            "described_card",
            "emulator",
            "frameworks",
            "gpu",
            "sanitized_emulator",
            "torch",
        ],
        help="fail if this is missing, instead of leaving out the tests that need it",
    )


def pytest_configure(config):
    if missing := set(config.getoption("require")) - equipment():
        raise pytest.UsageError(f"required, but missing: {', '.join(sorted(missing))}")


def pytest_report_header():
    return f"jax {jax.__version__}; targets: {', '.join(map(str, targets()))}"


def pytest_generate_tests(metafunc):
    defaults = {each.backend: each for each in reversed(targets())}
    fixtures = {
        "target": targets(),
        "backend": reversed(defaults.values()),
        "cuda": [each for each in targets() if each.variant == "sm_90" or each.backend == "gpu"],
        "isa": [each for each in targets() if each.backend == "cpu"],
    }
    for name, choices in fixtures.items():
        if name in metafunc.fixturenames:
            marked = [
                pytest.param(each, id=str(each), marks=getattr(pytest.mark, f"on_{each.backend}"))
                for each in choices
            ]
            metafunc.parametrize(name, marked)


def target_of(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    default = (
        Target("emulator", "sm_80") if item.get_closest_marker("on_emulator") else targets()[0]
    )
    return next((each for each in params.values() if isinstance(each, Target)), default)


def leave_to_the_long_run(items):
    """A test marked `sampled(n)` keeps every n-th case of each back end. A GPU keeps them all."""
    seen = collections.Counter()
    for item in items:
        mark, backend = item.get_closest_marker("sampled"), target_of(item).backend
        if mark and backend != "gpu":
            if seen[item.function, backend] % mark.kwargs.get(backend, mark.args[0]):
                item.add_marker("long")
            seen[item.function, backend] += 1


@pytest.hookimpl(tryfirst=True)  # before -m leaves out the long ones
def pytest_collection_modifyitems(config, items):
    def can_run(item):
        needs = {mark.args[0] for mark in item.iter_markers("needs")}
        # These kernels differ from AVX2's usual ones only in int8.
        is_in_int8 = "int8" in item.name or item.get_closest_marker("in_int8")
        if target_of(item).variant == "avx2_without_vnni" and not is_in_int8:
            return False
        return needs | {target_of(item).backend} <= equipment() | {"cpu"}

    config.hook.pytest_deselected(items=[item for item in items if not can_run(item)])
    leave_to_the_long_run(filter(can_run, items))
    # Going to or from the emulator empties JAX's caches, so its tests run together.
    items[:] = sorted(filter(can_run, items), key=lambda item: target_of(item).backend)


@pytest.fixture(autouse=True)
def _on_target(request):
    target = target_of(request.node)
    emulated = target.backend == "emulator"
    if emulated != backends.for_platform("cpu").is_cuda:
        jax.clear_caches()
    backends.serve("cpu", backends.CPU)
    if emulated:
        EMULATOR.emulate(target.variant)
        EMULATOR.module.set_options(backwards=target.variant == "sm_90")
    if target.backend == "cpu":
        backends.CPU.module.use_isa(target.variant)
    with jax.default_device(jax.devices("gpu" if target.backend == "gpu" else "cpu")[0]):
        yield


@pytest.fixture(autouse=True)
def _no_fallback(request, monkeypatch):
    """Outside tests marked `uses_lax`, a pass that goes to lax is a failure."""

    def refuse(*_):
        pytest.fail("a pass fell back to lax")

    if not request.node.get_closest_marker("uses_lax"):
        monkeypatch.setattr(xla, "run", refuse)
        monkeypatch.setattr(routing, "_is_clear_win", lambda *_: True)  # for rerouted calls on CUDA
        monkeypatch.setattr(choice, "why_xla_is_faster", lambda *_: None)  # and small ones here
        for limit in (
            "_LEAST_ALONE",
            "_LEAST_SUMMED",
            "_LEAST_SUMMED_CHANNELS",
            "_LEAST_DENSE_ROWS",
        ):
            monkeypatch.setattr(choice, limit, 0)


@pytest.fixture(autouse=True)
def _every_tile_in_the_long_run(request, monkeypatch):
    monkeypatch.setattr("checks.EVERY_TILE", bool(request.node.get_closest_marker("long")))


@pytest.fixture(autouse=True)
def autotune_file(tmp_path, monkeypatch):
    """No test, and no process that one starts, sees the user's winners, or times a GPU unasked."""
    monkeypatch.setenv("JAXCONV_AUTOTUNE", "off")
    monkeypatch.delenv("JAXCONV_AUTOTUNE_FILE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "jaxconv" / "autotune.json"


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
