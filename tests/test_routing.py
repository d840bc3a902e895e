"""What runs where, what `explain` says of it, and the switches."""

import functools
import types

import jax
import numpy as np
import pytest
from cases import Case
from checks import assert_exact, calls_in, lowered, python, three_passes

import jaxconv
from jaxconv import _coverage, _native

CASE = Case.parse("2x9x9x4 k3 o6 s2 p1")
passes = functools.partial(three_passes, CASE)


def explained(text, dtype=np.float32, **options):
    case = Case.parse(text)
    x, w = (jax.ShapeDtypeStruct(shape, dtype) for shape in (case.x, case.w))
    return jaxconv.explain(x, w, **case.options, **options)


@pytest.mark.parametrize(
    "platform", ["cpu", pytest.param("cuda", marks=pytest.mark.needs("cuda_build"))]
)
def test_each_pass_is_one_custom_call(platform):
    text = lowered(passes, *CASE.integers(), platform=platform)
    assert calls_in(text) == {"fprop": 1, "dgrad": 1, "wgrad": 1}


@pytest.mark.uses_lax
@pytest.mark.parametrize("platform", ["tpu", "rocm"])
def test_other_platforms_get_lax(platform):
    text = lowered(passes, *CASE.integers(), platform=platform)
    assert text.count("stablehlo.convolution") == 3
    assert "@jaxconv" not in text
    with pytest.raises(ValueError, match=r"only for CPUs and CUDA; these can: xla"):
        lowered(functools.partial(passes, algorithm="direct"), *CASE.integers(), platform=platform)


@pytest.mark.uses_lax
def test_ranks_above_six_get_lax():
    text = "1x2x2x2x2x2x2x3x2 k2 o3"
    assert "rank above 6" in explained(text).wgrad.reason
    case = Case.parse(text)
    x, w, dy = case.integers()
    assert_exact(jaxconv.conv(x, w, **case.options), case.expected(x, w, dy)[0])


def no_driver(_ordinal):
    raise RuntimeError("CUDA driver version is insufficient")


@pytest.mark.uses_lax
@pytest.mark.parametrize(
    ("built", "capability", "remedy"),
    [
        (False, "9.0", "JAXCONV_CUDA=ON"),
        (True, "7.0", "7.5 or newer"),
        (True, "9.0", "580 or newer"),
    ],
)
def test_a_gpu_that_the_build_cannot_serve_warns_once(monkeypatch, built, capability, remedy):
    module = types.SimpleNamespace(device=no_driver)
    card = types.SimpleNamespace(
        device_kind="GPU", compute_capability=capability, local_hardware_id=0
    )
    monkeypatch.setattr(_native, "CUDA", _native.Backend("cuda", module) if built else None)
    monkeypatch.setattr(jax, "local_devices", lambda backend: [card])
    monkeypatch.setattr(_coverage, "cuda_obstacle", _coverage.cuda_obstacle.__wrapped__)
    with pytest.warns(UserWarning, match=remedy) as warnings:
        text = lowered(lambda *arrays: passes(*arrays), *CASE.integers(), platform="cuda")
    assert len(warnings) == 1
    assert text.count("stablehlo.convolution") == 3


@pytest.mark.parametrize(
    ("text", "algorithm"),
    [
        ("8x30x30x64 k3 p1", "winograd"),
        ("8x30x30x64 k5 p2", "implicit_gemm"),
        ("1x300x300x1 k5 p2", "depthwise"),
        ("8x30x30x96 k5 g96 p2", "depthwise"),
        ("1x9x9x9x9x8 k3", "direct"),
    ],
)
def test_the_planner_picks_a_fitting_algorithm(text, algorithm):
    explanation = explained(text)
    for name in ("fprop", "dgrad", "wgrad"):
        assert getattr(explanation, name).algorithm == algorithm
        assert f"{name}: {algorithm}, because" in str(explanation)


@pytest.mark.parametrize(
    ("text", "name", "choice"),
    [
        ("8x224x224x3 k14 o384 s14", "dgrad", "im2col/"),
        ("2x90x90x64 k5 o2 p2", "fprop", "implicit_gemm/reduction"),
        ("2x90x90x64 k5 o2 p2", "wgrad", "implicit_gemm/exchanged"),
        ("2x200x200x3 k7 g3 p3", "fprop", "depthwise/rows"),
        ("4x50x50x128 k3 g32 p1", "wgrad", "depthwise/sliding"),
    ],
)
def test_thin_layers_get_a_kernel_that_fills_its_lanes(text, name, choice):
    chosen = getattr(explained(text), name)
    assert f"{chosen.algorithm}/{chosen.variant}" == choice


@pytest.mark.needs("emulator")
def test_bfloat16_goes_in_pairs_where_the_cpu_has_dot_products():
    for isa, has_pairs in (("wide", True), ("baseline", False)):
        _native.CPU.module.use_isa(isa)
        explanation = explained("8x30x30x128 o256 s2", jax.numpy.bfloat16)
        assert (explanation.fprop.variant == explanation.wgrad.variant == "pairs") == has_pairs


def test_explain_gives_reasons(backend):
    assert explained(CASE.text, algorithm="direct").dgrad.reason == "it was asked for"
    assert explained(CASE.text, algorithm="xla").dgrad.algorithm == "xla"
    assert "no kernels for complex64" in explained(CASE.text, np.complex64).fprop.reason
    _, w, y = CASE.integers()
    assert jaxconv.explain(y, w, transposed=True, **CASE.options).dgrad.plan


def test_explain_works_while_tracing():
    x, w, _ = CASE.integers()
    found = []
    jax.jit(lambda x: found.append(jaxconv.explain(x, w)))(x)
    assert found == [jaxconv.explain(x, w)]


def test_precision_follows_the_default():
    def asks_for_highest(**options):
        text = lowered(lambda x, w: jaxconv.conv(x, w, **options), *CASE.integers()[:2])
        return "highest_precision = true" in text

    assert not asks_for_highest()
    assert asks_for_highest(precision="float32")
    with jax.default_matmul_precision("highest"):
        assert asks_for_highest()
        assert not asks_for_highest(precision="default")


EXPLAIN = "import jaxconv; print(jaxconv.explain([[1.0]], [[1.0]]), jaxconv.conv([2.0], [[3.0]]))"


@pytest.mark.parametrize(
    ("environment", "output"),
    [
        ({"JAXCONV_ISA": "baseline"}, "cores, baseline"),
        pytest.param({"JAXCONV_EMULATE": "sm_90"}, "emulator", marks=pytest.mark.needs("emulator")),
    ],
)
def test_switches(environment, output):
    printed = python("-c", EXPLAIN, **environment).stdout
    assert output in printed
    assert "[6.]" in printed


@pytest.mark.parametrize("name", ["JAXCONV_ISA", "JAXCONV_EMULATE"])
def test_unknown_switch_values_are_refused(name):
    last_line = python("-c", "import jaxconv", **{name: "z80"}).stderr.splitlines()[-1]
    assert last_line.startswith(f"ValueError: {name}")
    assert "z80" in last_line


def test_an_older_jaxlib_is_refused():
    _native.check_jaxlib(built_with="0.10.2", running="0.11.0.dev20260101")
    with pytest.raises(ImportError, match=r"against jaxlib 0\.11\.2 .* older jaxlib 0\.10\.2"):
        _native.check_jaxlib(built_with="0.11.2", running="0.10.2")


def test_importing_starts_no_back_end_and_loads_no_flax():
    code = "import sys, jax, jaxconv; jax.config.update('jax_num_cpu_devices', 3); "
    code += "print(jax.device_count(), 'flax' in sys.modules, jaxconv.nnx.Conv.__name__)"
    assert python("-c", code).stdout == "3 False Conv\n"
