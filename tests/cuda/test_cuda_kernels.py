"""What only the CUDA kernels have: TF32, shared memory, other cards, and the sanitizers."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CUDA_TILED, REPRESENTATIVE
from checks import (
    EMULATOR,
    PASSES,
    SANITIZED,
    assert_exact,
    check_exact,
    one_pass,
    own_algorithms,
    python,
    relative_error,
    task_of,
    three_passes,
)

import jaxconv
from jaxconv._lowering import coverage
from jaxconv._tools.case import Case


def test_tf32_is_rounded_to_nearest(target):
    case = Case.parse("2x9x9x40 k3 o24 p1")
    arrays = [np.abs(each) for each in case.floats()]  # truncation's errors would add up to 7e-4
    for algorithm in own_algorithms(case):
        results = three_passes(case, *arrays, algorithm=algorithm)
        for result, expected in zip(results, case.expected(*arrays), strict=True):
            error = relative_error(result, expected)
            assert 1e-6 < error < 2e-4 if "mma" in algorithm else error < 1e-6, algorithm


@pytest.mark.on_emulator
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float64, np.int8])
def test_main_loops_have_no_bank_conflicts(dtype):
    EMULATOR.emulate("sm_90")
    text = "1x6x6x32 k2 o32"
    emulator = EMULATOR.module
    emulator.set_options(counts_banks=True)
    tiles = [name for name in own_algorithms(Case.parse(text), dtype) if re.search(r"/\d", name)]
    assert tiles
    for tile in tiles:
        emulator.take_counts()
        check_exact(text, dtype, [tile])
        counts = emulator.take_counts()
        assert counts["conflicts"] == 0 < counts["wavefronts"], tile


@pytest.mark.on_emulator
@pytest.mark.parametrize("architecture", ["sm_75", "sm_89"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_cards_with_less_shared_memory(architecture, dtype):
    EMULATOR.emulate(architecture)
    able = own_algorithms(Case.parse(REPRESENTATIVE[0]), dtype)
    assert any(name.startswith("mma") for name in able) == (architecture == "sm_89")
    check_exact(REPRESENTATIVE[0], dtype)


@pytest.mark.on_emulator
@pytest.mark.sampled(3)
@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(
    "text", ["1x5x256 k1 o256 g4", "3x31x9x8 k2x1 o8 s8x5", "1x12x12x72 k3 o264 p1"]
)
def test_wgmma_blocks_take_several_tiles_and_many_steps(text, backwards):
    EMULATOR.emulate("sm_90")
    EMULATOR.module.use_architecture("sm_90", multiprocessors=1)
    EMULATOR.module.set_options(backwards=backwards)
    names = own_algorithms(Case.parse(text), np.float16)
    tiles = [each for each in names if each.startswith("wgmma/")]
    assert len(tiles) == 5
    check_exact(text, np.float16, tiles)


@pytest.mark.on_emulator
@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("2x9x8x19 k3 o35 p1", "channels are not whole"),
        ("1x20x20x8 k2 o8 s9 p1", "stride is too long"),
        ("1x3x3x40x8 k2x1x2 o8 d1x1x33", "too wide"),
    ],
)
def test_wgmma_names_the_kernel_that_stands_in_for_it(text, reason):
    EMULATOR.emulate("sm_90")
    case = Case.parse(text)
    x, w, _ = case.integers(np.float16)
    choice = jaxconv.explain(x, w, algorithm="wgmma/128x256", **case.options).fprop
    assert choice.plan.startswith("mma stands in, since")
    assert reason in choice.plan
    check_exact(text, np.float16, ["wgmma/128x256"])


@pytest.mark.on_emulator
def test_a_build_for_an_older_card_plans_no_empty_kernel():
    EMULATOR.module.use_architecture("sm_90", compiled_for=75)
    case = Case.parse("2x9x9x64 k3 p1")
    assert not [name for name in own_algorithms(case, np.float16) if "mma" in name]
    with pytest.raises(ValueError, match="a card and a build of compute capability 8"):
        jaxconv.conv(*case.integers()[:2], algorithm="mma")


@pytest.mark.on_emulator
@pytest.mark.parametrize("algorithm", ["mma/halo", "wgmma"])
def test_the_initialize_stage_loads_what_will_be_launched(monkeypatch, algorithm):
    EMULATOR.emulate("sm_90")
    emulator = EMULATOR.module
    x, w, _ = Case.parse("1x6x6x16 k3").integers()
    jax.ffi.register_ffi_target(f"load_for_{algorithm}", emulator.load_fprop)

    def counts():
        jax.clear_caches()
        emulator.take_counts()
        jaxconv.fprop(x, w, algorithm=algorithm).block_until_ready()
        return emulator.take_counts()

    launched = counts()["launched"]
    monkeypatch.setattr(EMULATOR, "target", lambda *_: f"load_for_{algorithm}")
    initialized = counts()
    jax.clear_caches()
    assert len(launched) == 2  # with the one that prepares w
    assert (initialized["launches"], launched - initialized["loaded"]) == (0, set())
    # A thread that has loaded a call's kernels returns at once, and XLA soon takes one again.
    assert any(not launched & counts()["loaded"] for _ in range(300))
    jax.clear_caches()
    assert {tuple(stages) for stages in emulator.handlers.values()} == {("initialize", "execute")}


@pytest.mark.on_emulator
@pytest.mark.parametrize("algorithm", ["mma/64x64", "wgmma/64x64", "mma/halo"])
def test_tensor_cores_truncate_but_long_sums_are_flushed(algorithm):
    EMULATOR.emulate("sm_90")
    EMULATOR.module.use_architecture("sm_90", multiprocessors=1)
    x = np.abs(
        Case.parse("1x1200000x8" if "halo" in algorithm else "1x140000x8").floats(jnp.bfloat16)[0]
    )
    task = task_of("wgrad", "x".join(map(str, x.shape)), "bfloat16")
    assert coverage.planned(task, EMULATOR, name=algorithm).facts["rounds"] > 1
    dw = jaxconv.wgrad(x, x, (1, 8, 8), algorithm=algorithm, out_dtype=np.float32)
    exact = x[0].astype(np.float64).T @ x[0].astype(np.float64)
    assert (1 - np.asarray(dw[0], np.float64) / exact).min() > 1e-5
    assert relative_error(dw[0], exact) < 2e-4


@pytest.mark.on_emulator
@pytest.mark.parametrize(
    "text", ["2x28x28x32 k13 g32 p6", "1x40x40x16 k3 g16 d5 p5", "1x8x16x16x16 k3 g16 p1"]
)
def test_depthwise_loads_each_input_about_once(text):
    emulator = EMULATOR.module
    emulator.use_architecture("sm_80", multiprocessors=1)
    case = Case.parse(text)
    arrays = case.integers()
    for name, expected in zip(PASSES, case.expected(*arrays), strict=True):
        emulator.take_counts()
        assert_exact(one_pass(name, case, *arrays, algorithm="depthwise/halo"), expected)
        operands = sum(each.nbytes for each in arrays) - 4 * expected.size
        assert operands <= emulator.take_counts()["copied_bytes"] < 2 * operands, name


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize(
    "text",
    [
        "1x7x9x32 k3 g8 p1",
        "1x12x14x3 k5 o16 s2 p2",
        "1x6x40x1 k3x4 p1,3:0",
        "1x50x16 k3 g16 pCAUSAL",
    ],
)
def test_the_zeros_in_a_bundle_spread_nothing(backend, text, poison):
    case = Case.parse(text)
    x, w, dy = case.integers()
    x.flat[x.size // 2] = dy.flat[dy.size // 2] = poison
    with np.errstate(invalid="ignore"):
        expected = case.expected(x, w, dy)
    algorithm = "auto" if backend.backend == "cpu" else "mma/halo"
    for name, wanted in zip(PASSES[:2], expected, strict=False):
        result = one_pass(name, case, x, w, dy, algorithm=algorithm)
        np.testing.assert_array_equal(np.isfinite(result), np.isfinite(wanted))
        assert_exact(np.asarray(result)[np.isfinite(wanted)], wanted[np.isfinite(wanted)])


def sanitized(*arguments):
    """Runs Python with the emulator that was built with AddressSanitizer and UBSan."""
    libraries = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    path = ":".join(map(str, [SANITIZED, *sys.path]))
    return python(*arguments, PYTHONPATH=path, JAXCONV_EMULATE="sm_90", **environment)


@pytest.mark.needs("sanitized_emulator")
def test_the_sanitizer_catches_an_overrun():
    code = "from _jaxconv import emulator; emulator.run_probe('global_overrun', 32, 0)"
    assert "AddressSanitizer: heap-buffer-overflow" in sanitized("-c", code).stderr


@pytest.mark.needs("sanitized_emulator")
@pytest.mark.parametrize(
    ("dtype", "texts"),
    [
        ("bfloat16", ["2x9x8x19 k3 o35 p1", "1x7x6x16 k3 o24 s2 p2:-1", *CUDA_TILED[7:9]]),
        ("float32", ["1x9x7x12 k2 o10 s3 d2 p3 flip", "1x300x4 o8", *CUDA_TILED[10:]]),
    ],
    ids=["bfloat16", "float32"],
)
def test_the_kernels_are_clean_under_the_sanitizers(dtype, texts):
    loop = f"for text in {texts}: checks.check_exact(text, jax.numpy.{dtype})"
    run = sanitized("-c", f"import checks, jax.numpy\n{loop}")
    assert run.returncode == 0, run.stderr


@pytest.mark.needs("sanitized_emulator")
def test_so_are_the_generated_ones():
    code = """
import jax, test_generated_kernels as tests
jax.config.update("jax_default_device", jax.devices()[0])
dense, depthwise = "wgmma/128x128|mma/(64x64|halo)", "depthwise"
passes = ("fprop", "bfloat16", tests.forwards), ("dgrad", "float32", tests.by_sample)
for name, dtype, tail in passes:
    for text, kernels in ("2x7x5x8 k3 o24 s2 p1", dense), ("2x5x9x24 k3 g24 p1", depthwise):
        assert len(tests.check_pass(name, text, dtype, tail, kernels)) > 3
tests.check_pass("fprop", "2x9x8 o72", "bfloat16", tests.rows, "wgmma/128x128")
tests.check_pool("overlapping", "bfloat16", tests.by_sample)
for is_first in False, True:
    tests.check_causal((2, 24, 6), 4, "bfloat16", is_first, True)
"""
    run = sanitized("-c", code)
    assert run.returncode == 0, run.stderr
