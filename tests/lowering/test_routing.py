"""What runs where, what `explain` says of it, and the switches."""

import functools
import re
import types

import jax
import numpy as np
import pytest
from checks import assert_exact, calls_in, lowered, three_passes, with_gradients

import jaxconv
from jaxconv._runtime import backends
from jaxconv._runtime.backend import CudaBackend
from jaxconv._tools.case import Case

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
    monkeypatch.setitem(backends._serving, "cuda", CudaBackend(module) if built else None)
    monkeypatch.setattr(jax, "local_devices", lambda backend: [card])
    with pytest.warns(UserWarning, match=remedy) as warnings:
        text = lowered(lambda *arrays: passes(*arrays), *CASE.integers(), platform="cuda")
    assert len(warnings) == 1
    assert text.count("stablehlo.convolution") == 3


@pytest.mark.parametrize(
    ("text", "algorithm"),
    [
        ("8x30x30x64 k3 p1", "winograd"),
        ("2x900x1024 k9 o64 pCAUSAL", "implicit_gemm"),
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
        ("1x5x5x300 k5 o700", "fprop", "implicit_gemm/streamed"),
        ("2x1x1x900 o600", "wgrad", "implicit_gemm/streamed"),
        ("1x2x2x640 o384", "wgrad", "implicit_gemm/streamed"),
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
        backends.CPU.module.use_isa(isa)
        explanation = explained("8x30x30x128 o256 s2", jax.numpy.bfloat16)
        assert (explanation.fprop.variant == explanation.wgrad.variant == "pairs") == has_pairs


def test_explain_gives_reasons(backend):
    assert explained(CASE.text, algorithm="direct").dgrad.reason == "it was asked for"
    assert explained(CASE.text, algorithm="xla").dgrad.algorithm == "xla"
    assert "no kernels for int32" in explained(CASE.text, np.int32).fprop.reason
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


def algorithms_of(algorithm, text="2x9x9x32 k3 o2 p1"):
    """Of a call and its gradients, which must be right."""
    case = Case.parse(text)
    x, w, dy = case.integers()
    conv = functools.partial(jaxconv.conv, algorithm=algorithm, **case.options)
    step = jax.jit(functools.partial(with_gradients, conv))
    for result, expected in zip(step(dy, x, w), case.expected(x, w, dy), strict=True):
        assert_exact(result, expected)
    text = step.lower(dy, x, w).as_text()
    return dict(re.findall(r'@jaxconv_(\w+)_v.*? algorithm = "(.*?)"', text))


def test_each_pass_may_have_its_own_algorithm(backend):
    asked = {"fprop": "implicit_gemm", "wgrad": "direct"}
    assert algorithms_of(asked) == asked | {"dgrad": "auto"}
    assert explained(CASE.text, algorithm=asked).wgrad.algorithm == "direct"


@pytest.mark.uses_lax
def test_one_pass_may_go_to_xla():
    assert algorithms_of({"dgrad": "xla"}) == {"fprop": "auto", "wgrad": "auto"}


def test_a_variant_holds_in_the_passes_that_have_it():
    name = "implicit_gemm/reduction"
    assert algorithms_of(name) == {"fprop": name, "dgrad": name, "wgrad": "implicit_gemm"}
    assert "no such variant" in explained(CASE.text, algorithm=name).wgrad.reason
    with pytest.raises(ValueError, match="cannot run this wgrad"):
        algorithms_of({"wgrad": name})
    with pytest.raises(ValueError, match="cannot run this wgrad"):
        passes(*CASE.integers(), algorithm=name)
