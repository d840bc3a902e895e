"""Plans, for instruction sets, threads and sizes that are not here, and what they allocate."""

import itertools
import math

import jax
import numpy as np
import pytest
from cases import BLOCKED, FILTERS
from checks import PASSES, best, candidates_for, one_pass, output_of, task_of

import jaxconv
from jaxconv._lowering import coverage
from jaxconv._runtime import backends
from jaxconv._tools.bench import layers
from jaxconv._tools.case import Case

every_isa = pytest.mark.parametrize("isa_name", backends.CPU.module.built_isas())


def is_even(facts):
    """Whether the busiest thread has at most 1.25 times the mean."""
    return math.ceil(facts["items"] / facts["threads"]) * facts["threads"] <= 1.25 * facts["items"]


@every_isa
@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize("threads", [1, 64])
@pytest.mark.parametrize("layer", FILTERS)
def test_cpu_scratch_does_not_grow_with_the_input(layer, threads, name, isa_name):
    text = f"1000x20000x20000x{layer}"
    filter_bytes = 4 * math.prod(Case.parse(text).w)
    assert (
        best(backends.CPU, name, text, [threads, isa_name]).scratch_bytes
        < 2 * filter_bytes + threads * 2**23
    )


@every_isa
@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize(
    "text",
    [
        "1x56x56x128 k3 p1",
        "1x56x56x128 k5 p2",
        "16x112x112x32 k3 g32 p1",
        "1x1280x1280x1 k7",  # a smaller image is not worth waking them all with AVX-512
        "1x448x448x3 k16 o512 s16",
    ],
)
def test_cpu_plans_have_work_for_64_threads(text, name, isa_name):
    facts = best(backends.CPU, name, text, [64, isa_name]).facts
    assert facts["threads"] == 64
    assert is_even(facts)


@every_isa
@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize("threads", [1, 64])
@pytest.mark.parametrize("channels", [16, 128, 1024])
@pytest.mark.parametrize(
    ("size", "window", "kib_per_channel"),
    [
        ("9000x9000", "k3", 40),
        ("9000x9000", "k7", 160),
        ("9000x9000", "k4 s2", 160),
        ("400x400x400", "k3", 160),
    ],
)
def test_winograds_scratch_has_its_documented_cap(
    size, window, kib_per_channel, channels, threads, name, isa_name
):
    text = f"100x{size}x{channels} {window} p1"
    *_, winograd = candidates_for(backends.CPU, name, text, [threads, isa_name])
    shared = max(12 << 20, 2 * channels * kib_per_channel << 10) + 5 * math.prod(Case.parse(text).w)
    assert 0 < winograd.scratch_bytes <= shared + threads * (24 << 20)


@every_isa
def test_tiny_problems_stay_on_one_thread(isa_name):
    assert best(backends.CPU, "fprop", "1x8x8x4 k3", [64, isa_name]).facts["threads"] == 1


@pytest.mark.parametrize("text", BLOCKED)
def test_a_call_borrows_no_more_scratch_than_its_plan_says(text):
    """So the caps above, which hold the plans, hold what is allocated too."""
    case = Case.parse(text)
    arrays = case.floats()
    explanation = jaxconv.explain(*arrays[:2], **case.options)
    device = jax.devices("cpu")[0]
    for name in PASSES:
        for each in coverage.candidates(task_of(name, text), backends.CPU, device)[1:]:
            if each.full_name in getattr(explanation, name).able:
                backends.CPU.module.take_peak_scratch_bytes()
                np.asarray(one_pass(name, case, *arrays, algorithm=each.full_name))
                borrowed = backends.CPU.module.take_peak_scratch_bytes()
                assert 0 < borrowed <= each.scratch_bytes, (name, each.full_name)


@pytest.mark.parametrize(("quota", "threads"), [(64, 3), (2, 2)])
def test_explain_plans_for_the_threads_of_xlas_pool(quota, threads):
    """It has a thread per core or per device, whichever are more, and a quota limits ours."""
    code = f"""
import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax; jax.config.update("jax_num_cpu_devices", 3)
import jaxconv
jaxconv._runtime.backends.CPU.module.limit_threads({quota})
print(jaxconv.explain(jax.numpy.ones((8, 64, 64, 64)), jax.numpy.ones((5, 5, 64, 64))).fprop.plan)
"""
    assert output_of("-c", code).endswith(f", {threads} threads\n")


@every_isa
@pytest.mark.parametrize(("threads", "most_misses"), [(16, 0), (64, 5), (128, 8)])
def test_many_threads_share_the_public_layers_evenly_and_add_little(threads, most_misses, isa_name):
    """The misses are wgrads of small filters, and Winograd with a tile or two for each thread."""
    misses = []
    for layer, name in itertools.product(layers.read(layers.DEFAULT_FILE, gpu=False), PASSES):
        two, many = (best(backends.CPU, name, layer.case.text, [n, isa_name]) for n in (2, threads))
        assert many.scratch_bytes < (48 << 20) + threads * (2 << 20), (layer.name, name)
        added = many.facts["busy_cycles"] / two.facts["busy_cycles"]
        assert added < 2, (layer.name, name)
        if two.cycles >= 50_000 * threads and (added > 1.3 or not is_even(many.facts)):
            misses.append((layer.name, name))
    assert len(misses) <= most_misses, misses


def test_results_with_64_threads():
    code = """
import jax; jax.config.update("jax_num_cpu_devices", 64)
import jaxconv, numpy as np
from jaxconv._tools.case import Case
jaxconv._runtime.backends.CPU.module.limit_threads(64)  # whatever this machine's quota is
texts = "2x28x28x96 k3 p1", "4x14x14x128 o200", "4x40x40x72 k5 g72", "4x64x64x3 k7 o32 s2"
for text in (*texts, "1x600x600x1 k15"):
    case = Case.parse(text)
    x, w, dy = case.floats()
    print(jaxconv.explain(x, w, **case.options).fprop.plan.split()[-2])
    y, pullback = jax.vjp(lambda x, w: jaxconv.conv(x, w, **case.options), x, w)
    for found, expected in zip((y, *pullback(dy)), case.expected(x, w, dy), strict=True):
        np.testing.assert_allclose(found, expected, 0, 2e-5 * np.abs(expected).max())
    for axes in (0, 1, 2), (1, 2):
        means = lambda y: ((y * y).mean(axes), abs(y).mean(axes))
        found = jax.jit(jaxconv.accelerate(lambda x, w: means(jaxconv.conv(x, w, **case.options))))
        np.testing.assert_allclose(found(x, w), means(np.float64(y)), 2e-5)
"""
    assert min(map(int, output_of("-c", code).split())) > 16
