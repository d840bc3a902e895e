"""Seeded random problems over geometry, type, layout, algorithm and instruction set.

JAXCONV_EXAMPLES sets the size of the long run, which is cut into parts for pytest's workers.
"""

import dataclasses
import os

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import (
    PASSES,
    assert_exact,
    assert_right,
    channels_first,
    check_tail,
    eligible_by_pass,
    in_one_program,
    one_pass,
)
from hypothesis import strategies as st

from jaxconv._core.problem import accumulator
from jaxconv._runtime import backends
from jaxconv._tools import reference
from jaxconv._tools.case import Case

pytestmark = pytest.mark.usefixtures("x64")

LONG_PARTS = 40
CHANNELS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 65, 70, 140]
MAX_ELEMENTS = 150_000


@st.composite
def axes(draw, longest, regular):
    """An axis's size, kernel, stride, dilation and padding."""
    size = draw(st.integers(0, longest) | st.integers(longest // 2, longest))
    kernel = draw(st.sampled_from([3, 3, 1, 4, 5, 7] if regular else [1, 2, 3, 3, 4, 5, 7, 9]))
    strides = [1, 1, min(kernel, 2)] if regular else [1, 1, 1, 2, 2, 2, 3, 5, 2**31 - 1]
    stride = draw(st.sampled_from(strides))
    dilation = 1 if regular and stride > 1 else draw(st.sampled_from([1, 1, 1, 1, 2, 3, 7]))
    around = st.integers(-(size // 2), (kernel - 1) * dilation + 2)
    half = (kernel - 1) * dilation // 2
    pads = draw(st.just((half, half)) | st.tuples(around, around))
    return size, kernel, stride, dilation, "{}:{}".format(*pads)


@st.composite
def cases(draw, scale=1):
    rank = draw(st.sampled_from([1, 2, 2, 2, 3, 3, 4]))
    regular = draw(st.sampled_from([False, False, True]))  # as Winograd needs
    longest = {1: [300], 2: [14, 40], 3: [5, 7, 20], 4: [3, 3, 3, 4]}[rank]
    drawn = [draw(axes(max(each // scale, 3), regular)) for each in longest]
    size, kernel, stride, dilation = ("x".join(str(each[i]) for each in drawn) for i in range(4))
    groups = draw(st.sampled_from([1, 1, 1, 2, 3, 8, 17, 40]))
    per_group = st.sampled_from([each for each in CHANNELS if each * groups * scale <= 160] or [1])
    inputs = draw(per_group)
    outputs = draw(st.just(inputs) | per_group)
    padding = draw(
        st.sampled_from([",".join(each[4] for each in drawn)] * 3 + ["SAME", "CAUSAL", "0"])
    )
    empty = any(each[0] == 0 for each in drawn)
    mode = draw(st.sampled_from([""] * 12 + [*reference.NUMPY_MODES] * (not empty)))
    case = Case.parse(
        f"{draw(st.sampled_from([1, 2, 3, 1, 2, 3, 5, 0]))}x{size}x{groups * inputs} k{kernel} "
        f"o{groups * outputs} s{stride} d{dilation} g{groups} p{padding} "
        f"{draw(st.sampled_from(['', 'flip']))} {mode}"
    )
    hypothesis.assume(max(map(np.prod, (case.x, case.w, case.y))) <= MAX_ELEMENTS // scale)
    return case


def check_problem(data, on_cpu):
    case = data.draw(cases(1 if on_cpu else 3), label="case")
    dtype = jnp.dtype(
        data.draw(st.sampled_from(["float32", "bfloat16", "float64", "float16", "int8"]))
    )
    layout = data.draw(st.sampled_from(["channels_last"] * 3 + ["channels_first"]), label="layout")
    if on_cpu:
        backends.CPU.module.use_isa(
            data.draw(st.sampled_from(backends.CPU.module.isas()), label="isa")
        )
    able = eligible_by_pass(case, dtype, layout=layout)
    if layout == "channels_first" and data.draw(st.booleans()):  # the others read only its filter
        able = {name: [n for n in able[name] if n.endswith("/rows")] or able[name] for name in able}
    chosen = [data.draw(st.sampled_from(able[name][::-1]), label=name) for name in PASSES]

    arrays = case.integers(dtype)
    expected = case.expected(*arrays)
    has_tail = accumulator(dtype) == np.float32 and expected[0].size and layout == "channels_last"
    if on_cpu and has_tail and data.draw(st.booleans(), label="tail"):
        check_tail("fprop", case.text, dtype, chosen[:1])
    if layout == "channels_first":
        arrays = list(map(channels_first, "xwy", arrays))
        expected = list(map(channels_first, "yxw", expected))
    out_dtype = data.draw(st.sampled_from([accumulator(dtype), dtype][: 1 + (dtype.itemsize == 2)]))

    @jax.jit
    def run(*arrays):
        return [
            one_pass(name, case, *arrays, algorithm=algorithm, layout=layout, out_dtype=out_dtype)
            for name, algorithm in zip(PASSES, chosen, strict=True)
        ]

    results = run(*arrays)
    for name, algorithm, result, wanted in zip(PASSES, chosen, results, expected, strict=True):
        assert_right(algorithm, result, wanted, out_dtype, name)

    # <dy, y> = <dx, x> = <dw, w> needs no oracle.
    x, w, dy = (each.astype(np.float64) for each in arrays)
    terms = [np.asarray(a, np.float64) * b for a, b in zip(results, (dy, x, w), strict=True)]
    error = 1e-5 * ("winograd" in chosen) + 2**-8 * (out_dtype.itemsize == 2)
    size = sum(np.abs(each).sum() + each.size for each in terms)
    assert np.ptp([each.sum() for each in terms]) <= error * size


@st.composite
def regular_cases(draw, on_cpu):
    """With windows that overlap. On the CPU they are large enough for "auto" to pick Winograd."""
    sizes = draw(st.sampled_from([[700], [23, 30], [7, 9, 13]] if on_cpu else [[50], [7, 9]]))
    groups = draw(st.sampled_from([1, 1, 1, 2, 32]))
    choices = [1] if groups == 32 else [48, 64, 70] if on_cpu else [8, 24]
    inputs, outputs = (groups * draw(st.sampled_from(choices)) for _ in range(2))
    windows = ["k3", "k3 d2", "k2", "k3 s2"] + ["k5", "k7", "k4 s2", "k4 s3"] * (len(sizes) < 3)
    window, flip = draw(st.sampled_from(windows)), draw(st.sampled_from(["", "flip"]))
    shape = "x".join(map(str, [2, *sizes, inputs]))
    return f"{shape} {window} o{outputs} g{groups} {flip}"


def check_promises(data, on_cpu):
    """Under "auto", and for one algorithm by name. Winograd by name keeps only the blank ground."""
    text = data.draw(regular_cases(on_cpu), label="case")
    promise = data.draw(st.sampled_from(["causal", "mask", "blank", "counting"]), label="promise")
    case = Case.parse(f"{text} p{'CAUSAL' if promise == 'causal' else 'SAME'}")
    dtype = jnp.dtype(data.draw(st.sampled_from(["float32", "float32", "bfloat16"])))
    if on_cpu:
        backends.CPU.module.use_isa(data.draw(st.sampled_from(backends.CPU.module.isas())))
    name = data.draw(st.sampled_from(PASSES[: 2 + (promise == "counting")]), label="pass")
    names = eligible_by_pass(case, dtype)[name][1:]
    named = [each for each in names if each != "winograd" or promise == "blank"]
    algorithms = ["auto", data.draw(st.sampled_from(named[::-1]), label="algorithm")]
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))

    def results(*arrays):
        def run(algorithm, *arrays):
            return one_pass(name, case, *arrays, algorithm=algorithm, out_dtype=np.float32)

        return in_one_program(run, algorithms, *arrays)

    if promise == "counting":
        arrays = case.integers(dtype)
        for algorithm, result in results(*arrays):
            assert_exact(result, case.expected(*arrays)[PASSES.index(name)], note=algorithm)
        return

    # Some source pixels change, and some results have no weight that joins them to those.
    x, w, dy = case.floats(dtype)
    source, taps = case.x if name == "fprop" else case.y, np.prod(w.shape[:-2])
    if promise == "mask":
        w[np.unravel_index(rng.integers(taps), w.shape[:-2])] = 0
    changed = rng.random((*source[:-1], 1)) < 1 / taps
    if promise == "causal":
        steps = np.arange(source[1]).reshape(-1, *[1] * case.rank)
        changed = (steps >= source[1] // 2) ^ (name == "dgrad") | np.zeros_like(changed)
    joins = (w != 0).any((-2, -1), keepdims=True)
    single = dataclasses.replace(case.geometry, groups=1)
    if name == "fprop":
        apart = reference.fprop(changed, joins, single)[..., 0] == 0
    else:
        apart = reference.dgrad(changed, joins, (*case.x[:-1], 1), single)[..., 0] == 0
    assert apart.any()

    def with_source(change):
        return (change(x), w, dy) if name == "fprop" else (x, w, change(dy))

    if promise == "blank":
        for algorithm, result in results(*with_source(lambda array: array * changed)):
            assert not result[apart].any(), algorithm
        return
    large = with_source(lambda array: np.where(changed, dtype.type(1e20), array))
    for (algorithm, a), (_, b) in zip(results(x, w, dy), results(*large), strict=True):
        assert a[apart].tobytes() == b[apart].tobytes(), algorithm


def explore(check, on_cpu, seed, examples):
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.data())
    def run(data):
        check(data, on_cpu)

    run()
    jax.clear_caches()  # or the programs of a long run would fill the memory


@pytest.mark.parametrize("seed", range(2))
def test_passes_agree_with_the_oracle_and_each_other(backend, seed):
    on_cpu = backend.backend == "cpu"
    explore(check_problem, on_cpu, seed, 60 if on_cpu else 15)


def test_the_promises_hold(backend):
    on_cpu = backend.backend == "cpu"
    explore(check_promises, on_cpu, 0, 60 if on_cpu else 25)


@pytest.mark.long
@pytest.mark.parametrize("part", range(LONG_PARTS))
def test_many_problems(backend, part):
    on_cpu = backend.backend == "cpu"
    examples = int(os.environ.get("JAXCONV_EXAMPLES", 20_000 if on_cpu else 2000))
    explore(check_problem, on_cpu, 100 + part, -(-examples // LONG_PARTS))
    explore(check_promises, on_cpu, 100 + part, -(-examples // LONG_PARTS // 20))
