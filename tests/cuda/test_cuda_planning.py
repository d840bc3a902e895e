"""Plans, for cards and sizes that are not here."""

import collections
import json
import statistics

import pytest
from cases import FILTERS
from checks import CUDA, EMULATOR, PASSES, ROOT, best, candidates_for, task_of

from jaxconv._lowering.trials import far_ahead, first_compile
from jaxconv._tools.bench import layers
from jaxconv._tools.check.problems import PROBLEMS

CARDS = {
    "T4": (75, 40, 64 << 10),
    "A100": (80, 108, 163 << 10),
    "RTX 4090": (89, 128, 99 << 10),
    "H100": (90, 132, 227 << 10),
}
on_cards = pytest.mark.parametrize("card", CARDS)
needs_planner = pytest.mark.needs("emulator")


@needs_planner
@pytest.mark.parametrize("layer", FILTERS)
def test_the_cuda_workspace_depends_on_the_filter_alone(layer):
    small, large = f"1x40x40x{layer}", f"1000x1000x1000x{layer}"
    reserved = EMULATOR.module.workspace_bytes(task_of("wgrad", small).request, 1)
    assert reserved == EMULATOR.module.workspace_bytes(task_of("wgrad", large).request, 1)
    assert best(EMULATOR, "wgrad", large, CARDS["H100"]).scratch_bytes <= reserved <= 2**25
    assert 500 * EMULATOR.module.workspace_bytes(task_of("wgrad", large).request, 500) < 2**26


@needs_planner
@on_cards
@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("64x30x30x192 k3 p1", "dense"),
        ("64x30x30x256 o64 s2", "dense"),
        ("64x60x60x96 k3 g96 p1", "depthwise"),
        ("16x2000x640 k4 g640 pCAUSAL", "depthwise"),
        ("16x500x500x1 k7 p3", "depthwise"),
        ("64x30x30x128 k3 g32 p1", "narrow"),
        ("4x9x9x9x9x8 k3", "untuned"),
    ],
)
def test_each_card_gets_a_fitting_algorithm(card, name, dtype, text, kind):
    tensor_cores = card != "T4"
    fitting = {
        "dense": {"mma", "wgmma"} if tensor_cores else {"implicit_gemm"},
        "depthwise": {"depthwise", "mma/halo"} if dtype == "bfloat16" else {"depthwise"},
        "narrow": {"depthwise", "mma/halo"},
        "untuned": {"direct"},
    }
    chosen = best(EMULATOR, name, text, CARDS[card], dtype)
    assert {chosen.algorithm, chosen.full_name} & fitting[kind]


@needs_planner
@pytest.mark.parametrize("text", ["1x30x30x1 k3", "1x30x30x16 k3 g16"])
def test_auto_never_rounds_a_stencil_to_tf32(text):
    candidates = candidates_for(EMULATOR, "fprop", text, CARDS["H100"])
    tensor_cores = [each for each in candidates if "mma" in each.algorithm and not each.refusal]
    assert tensor_cores
    assert not any(each.automatic for each in tensor_cores)


@needs_planner
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_trial_gets_the_kernels_that_were_fastest_on_a_card(dtype):
    record = json.loads((ROOT / "benchmarks/gpu-check.json").read_text())
    timed = record["cards"]["NVIDIA H200, 580.178.04"]["bench"]["runs"][dtype]["layers"]
    regrets = []
    for layer in layers.read(layers.DEFAULT_FILE, gpu=True):
        for index, name in enumerate(PASSES):
            listed = candidates_for(EMULATOR, name, layer.case.text, CARDS["H100"], dtype)
            own = (e for e in listed if e.may_win and not e.refusal and not e.is_substitute)
            costs = {each.full_name: each.cycles for each in own}
            rows = timed[layer.name]["microseconds"].items()
            words = {kernel: row.split()[index] for kernel, row in rows if kernel in costs}
            times = {kernel: float(word) for kernel, word in words.items() if word != "-"}
            tried = [times[each] for each in first_compile.shortlist(costs) if each in times]
            regrets.append(min(tried) / min(times.values()))
    assert max(regrets) < 1.2
    assert statistics.geometric_mean(regrets) < 1.01


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_what_counts_as_far_ahead_was_three_times_as_fast_on_a_card(dtype):
    record = json.loads((ROOT / "benchmarks/gpu-check.json").read_text())
    timed = record["cards"]["NVIDIA H200, 580.178.04"]["bench"]["runs"][dtype]["layers"]
    gains = []
    for layer in layers.read(layers.DEFAULT_FILE, gpu=True):
        times = {
            name: timed[layer.name]["microseconds"][name].split() for name in ("jax", "native")
        }
        for index, name in enumerate(PASSES):
            if far_ahead.holds(task_of(name, layer.case.text, dtype), 90):
                gains.append(float(times["jax"][index]) / float(times["native"][index]))
    assert len(gains) >= 18
    assert min(gains) >= 3


@needs_planner
@pytest.mark.parametrize("name", PASSES)
def test_check_gives_every_wgmma_block_a_third_tile(name):
    """The second goes to the other warpgroup, where they take turns."""
    most = collections.Counter()
    for text in PROBLEMS:
        for each in candidates_for(EMULATOR, name, text, CARDS["H100"], "bfloat16"):
            if each.algorithm == "wgmma" and not each.is_substitute:
                most[each.variant] = max(most[each.variant], each.facts["tiles"])
    assert min(most.values()) > 2 * CARDS["H100"][1]


@needs_planner
@on_cards
@pytest.mark.parametrize("name", PASSES)
def test_wgmma_is_for_large_layers_on_hopper(card, name):
    chosen = best(EMULATOR, name, "128x28x28x256 k3 p1", CARDS[card], "bfloat16")
    assert (chosen.algorithm == "wgmma") == (card == "H100")
    assert card != "H100" or chosen.facts["blocks"] <= CARDS[card][1]  # persistent blocks


@pytest.mark.needs("cuda_build")
def test_without_a_trial_auto_takes_mma():
    listed = candidates_for(CUDA, "fprop", "128x28x28x256 k3 p1", CARDS["H100"], "bfloat16")
    automatic = [each for each in listed if each.automatic and not each.refusal]
    assert min(automatic, key=lambda each: each.cycles).algorithm == "mma"


@needs_planner
@pytest.mark.parametrize("card", [*CARDS.values(), (80, 108, 60 << 10)], ids=str)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "int8"])
def test_no_plan_needs_more_shared_memory_than_the_card_has(card, dtype):
    candidates = candidates_for(EMULATOR, "fprop", "8x30x30x128 k3", card, dtype)
    assert 0 < max(each.facts["shared_bytes"] for each in candidates if not each.refusal) <= card[2]


@needs_planner
@on_cards
@pytest.mark.parametrize("text", ["64x60x60x64 k3 p1", "64x60x60x96 k3 g96 p1"])
def test_wgrad_of_a_small_filter_fills_the_card(card, text):
    facts = best(EMULATOR, "wgrad", text, CARDS[card], "bfloat16").facts
    assert facts["splits"] > 1
    assert facts["blocks"] >= 0.9 * CARDS[card][1]
