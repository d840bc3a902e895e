"""`algorithm="fft"` and `"fastest"`."""

import jax
import jax.numpy as jnp
import jax.scipy.signal
import numpy as np
import pytest
from checks import assert_trees_close, integers, lowered, relative_error, task_of, three_passes

import jaxconv
from jaxconv._lowering.fft import gain, plan
from jaxconv._tools.case import Case

PROBLEMS = [
    "2x3000x3 k40 o6 pCAUSAL g3",
    "1x40x9x4 k5x1 o6 s2x3 d2 p3:-1,1 g2 flip",
    "2x9x8x2 k9x8 p4 circular,symmetric",
    "3x5x4 k1 o2",
    "1x3x4x3x4x1 k2x3x2x2 p1",
    "1x200x230x2 k3x4 s1x2 pSAME",
    "2x3x2 k5",
    "2x4 o3",
]
LONG = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((2, 16384, 16), (16384, 1, 16))]


@pytest.mark.parametrize("text", PROBLEMS)
def test_the_three_passes(text):
    case = Case.parse(text)
    arrays = case.floats()
    results = jax.jit(lambda *each: three_passes(case, *each, algorithm="fft"))(*arrays)
    for result, expected in zip(results, case.expected(*arrays), strict=True):
        assert (result.shape, result.dtype) == (expected.shape, np.float32)
        assert relative_error(result, expected) < 1e-6 if expected.any() else not result.any()


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(jnp.bfloat16, 2**-8), (np.float64, 1e-14), (np.complex64, 1e-6)]
)
def test_other_types_with_an_epilogue_and_under_vmap(x64, dtype, tolerance):
    x, w, bias = integers(0, (2, 50, 2), (3, 9, 2, 4), 4, dtype=dtype)
    if dtype == np.complex64:
        x, w = x + 1j * x[::-1], w + 1j * w[::-1]

    def step(algorithm):
        def run(w):
            y, pullback = jax.vjp(lambda x, w: jaxconv.conv(x, w, bias, algorithm=algorithm), x, w)
            return y, pullback(jnp.concatenate([x, x], -1))

        return jax.jit(jax.vmap(run))(w)

    assert_trees_close(step("fft"), step("direct"), tolerance)


def test_memory_follows_the_filter_and_not_the_signal():
    short, long = (plan.blocks(task_of("fprop", f"1x{n}x8 k1000 g8")) for n in (10**6, 10**8))
    assert short.sizes == long.sizes < (64_000,)
    assert [plan.good_size(n) for n in (2, 7, 612, 32767)] == [2, 8, 640, 32768]


def test_only_fastest_picks_it_and_the_others_say_so():
    options = {"groups": 16, "padding": "CAUSAL"}
    for name in ("fprop", "dgrad", "wgrad"):
        auto = getattr(jaxconv.explain(*LONG, **options), name)
        assert (auto.algorithm, "'fastest' would take an FFT" in auto.reason) == ("depthwise", True)
        fastest = getattr(jaxconv.explain(*LONG, **options, algorithm="fastest"), name)
        assert fastest.algorithm == "fft"

    gain._warn_once.cache_clear()
    with pytest.warns(UserWarning, match="an FFT would be over 10 times") as seen:
        texts = [
            lowered(lambda x, w, flip=flip: jaxconv.conv(x, w, flip=flip, **options), *LONG)
            for flip in (False, True)
        ]
    assert (len(seen), "stablehlo.fft" in texts[0]) == (1, False)


def test_fastest_frees_winograd_and_leaves_short_filters_to_the_kernels():
    x, w = integers(0, (2, 512, 384), (3, 384, 384))
    picks = [
        jaxconv.explain(x, w, padding="CAUSAL", algorithm=name).fprop.algorithm
        for name in ("auto", "fastest")
    ]
    assert picks == ["implicit_gemm", "winograd"]
    assert jaxconv.explain(x, w[:1], algorithm="fastest").fprop.algorithm == "implicit_gemm"


def test_rerouted_calls_take_it_too():
    def blur(image, kernel):
        return jax.scipy.signal.convolve(image, kernel, "same", method="direct")

    arrays = integers(0, (128, 128), (63, 63))
    fast = jaxconv.accelerate(blur, algorithm="fastest")
    assert "stablehlo.fft" in lowered(fast, *arrays)
    assert_trees_close(jax.jit(fast)(*arrays), jax.jit(jaxconv.accelerate(blur))(*arrays))
    jaxconv.enable(keep_memory=False, algorithm="fastest")
    try:
        assert "stablehlo.fft" in lowered(blur, *arrays)
        assert "fft" in jaxconv.report(blur, *arrays).rows[0].runs
    finally:
        jaxconv.disable()


def test_a_sharded_batch_is_not_gathered():
    x, w = integers(0, (4, 30, 2), (9, 2, 2))
    placed = jax.device_put(
        x, jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "a"), jax.P("a"))
    )
    compiled = jax.jit(lambda x: jaxconv.conv(x, w, algorithm="fft")).lower(placed).compile()
    assert "all-gather" not in compiled.as_text()
    assert_trees_close(compiled(placed), jaxconv.conv(x, w))


def test_integers_are_refused():
    with pytest.raises(ValueError, match="'fft' cannot run this fprop: it needs floats"):
        jaxconv.conv(*integers(0, (9, 1), (3, 1, 1), dtype=np.int8), algorithm="fft")
