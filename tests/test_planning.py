"""Plans, for hardware and sizes that are not here."""

import collections
import json
import math
import re

import pytest
import source_digest
from cases import Case
from checks import ROOT

from jaxconv import _native
from jaxconv._bench import layers
from jaxconv._check.problems import EXAMPLES
from jaxconv._native import Request

PASSES = ["fprop", "dgrad", "wgrad"]
FILTERS = ["64 k3 p1", "3 k7 o64 s2", "256 k3 g256 d1000 pSAME", "512 o2048", "1 k31", "64 k3 o2"]


every_isa = pytest.mark.parametrize("isa_name", _native.CPU.module.built_isas())


def request(name, text, dtype="float32"):
    case = Case.parse(text)
    geometry = case.geometry
    pad = tuple(low for low, _ in geometry.pads)
    shapes = (case.x, case.w, case.y, geometry.stride, geometry.dilation, pad)
    return Request(name, dtype, *shapes, geometry.groups, False, False)


def best(backend, name, text, hardware, dtype="float32"):
    candidates = backend.candidates(request(name, text, dtype), hardware)
    able = [each for each in candidates if each.automatic and not each.refusal]
    return min(able, key=lambda each: each.cycles)


@every_isa
@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize("threads", [1, 64])
@pytest.mark.parametrize("layer", FILTERS)
def test_cpu_scratch_does_not_grow_with_the_input(layer, threads, name, isa_name):
    text = f"1000x20000x20000x{layer}"
    filter_bytes = 4 * math.prod(Case.parse(text).w)
    assert (
        best(_native.CPU, name, text, [threads, isa_name]).scratch_bytes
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
    plan = best(_native.CPU, name, text, [64, isa_name]).plan
    counts = collections.defaultdict(lambda: 1)
    counts |= {word: int(count) for count, word in re.findall(r"(\d+) ([a-z]+)", plan)}
    if "sharing the filter" in plan:
        items = counts["splits"] if name == "wgrad" else counts["batches"] * counts["blocks"]
    elif name == "wgrad":
        items = counts["blocks"] * counts["chunks"] * counts["splits"]
    else:
        items = counts["blocks"] * counts["boxes"]
    assert counts["threads"] == 64 <= items, plan


@every_isa
@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize("threads", [1, 64])
@pytest.mark.parametrize("channels", [16, 128, 1024])
@pytest.mark.parametrize(("size", "kib_per_channel"), [("9000x9000", 40), ("400x400x400", 160)])
def test_winograds_scratch_has_its_documented_cap(
    size, kib_per_channel, channels, threads, name, isa_name
):
    text = f"100x{size}x{channels} k3 p1"
    *_, winograd = _native.CPU.candidates(request(name, text), [threads, isa_name])
    shared = max(12 << 20, 2 * channels * kib_per_channel << 10) + 5 * math.prod(Case.parse(text).w)
    assert 0 < winograd.scratch_bytes <= shared + threads * (24 << 20)


@every_isa
def test_tiny_problems_stay_on_one_thread(isa_name):
    assert best(_native.CPU, "fprop", "1x8x8x4 k3", [64, isa_name]).plan.endswith("1 thread")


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
    reserved = _native.EMULATOR.module.workspace_bytes(request("wgrad", small), 1)
    assert reserved == _native.EMULATOR.module.workspace_bytes(request("wgrad", large), 1)
    assert best(_native.EMULATOR, "wgrad", large, CARDS["H100"]).scratch_bytes <= reserved <= 2**25
    assert 500 * _native.EMULATOR.module.workspace_bytes(request("wgrad", large), 500) < 2**26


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
    chosen = best(_native.EMULATOR, name, text, CARDS[card], dtype)
    assert {chosen.algorithm, chosen.full_name} & fitting[kind]


@needs_planner
@pytest.mark.parametrize("text", ["1x30x30x1 k3", "1x30x30x16 k3 g16"])
def test_auto_never_rounds_a_stencil_to_tf32(text):
    candidates = _native.EMULATOR.candidates(request("fprop", text), CARDS["H100"])
    tensor_cores = [each for each in candidates if "mma" in each.algorithm and not each.refusal]
    assert tensor_cores
    assert not any(each.automatic for each in tensor_cores)


# docs/performance.md says why.
SHORT_OF_THE_AIM = {
    ("unet3d", "bfloat16"),
    ("unet3d", "float32"),
    ("resnet_28_single", "float32"),
    ("image_filter", "float32"),
}


def request_of(name, layer, dtype):
    rank = len(layer.w) - 2
    geometry = [(layer.options[each],) * rank for each in ("stride", "dilation", "padding")]
    return Request(
        name, dtype, layer.x, layer.w, layer.y, *geometry, layer.options["groups"], False, False
    )


@needs_planner
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    "layer", layers.read(layers.DEFAULT_FILE, gpu=True), ids=lambda each: each.name
)
def test_no_layer_is_predicted_far_from_its_roofline(layer, dtype):
    predicted = roofline = 0
    for name in PASSES:
        asked = request_of(name, layer, dtype)
        candidates = _native.EMULATOR.candidates(asked, CARDS["H100"])
        predicted += min(each.cycles for each in candidates if each.automatic and not each.refusal)
        roofline += _native.EMULATOR.module.roofline_cycles(asked, *CARDS["H100"])
    assert roofline < predicted <= (4 if (layer.name, dtype) in SHORT_OF_THE_AIM else 3) * roofline


@needs_planner
@pytest.mark.parametrize("name", PASSES)
def test_check_gives_every_wgmma_block_a_third_tile(name):
    """The second goes to the other warpgroup, where they take turns."""
    most = collections.Counter()
    for example in EXAMPLES:
        for each in _native.EMULATOR.candidates(
            request_of(name, example, "bfloat16"), CARDS["H100"]
        ):
            if each.algorithm == "wgmma" and not each.is_substitute:
                tiles = re.search(r"(\d+) tiles", each.plan)
                most[each.variant] = max(most[each.variant], int(tiles[1]) if tiles else 0)
    assert min(most.values()) > 2 * CARDS["H100"][1]


@needs_planner
@on_cards
@pytest.mark.parametrize("name", PASSES)
def test_wgmma_is_for_large_layers_on_hopper(card, name):
    chosen = best(_native.EMULATOR, name, "128x28x28x256 k3 p1", CARDS[card], "bfloat16")
    assert (chosen.algorithm == "wgmma") == (card == "H100")
    assert card != "H100" or int(chosen.plan.split()[0]) <= CARDS[card][1]  # persistent blocks


@pytest.mark.needs("cuda_build")
def test_auto_waits_until_wgmma_has_passed_on_a_card():
    record = ROOT / "gpu-check.json"
    passed = record.exists() and json.loads(record.read_text()).get("wgmma_passed")
    chosen = best(_native.CUDA, "fprop", "128x28x28x256 k3 p1", CARDS["H100"], "bfloat16")
    assert chosen.algorithm == ("wgmma" if passed == source_digest.of_wgmma() else "mma")


@needs_planner
@pytest.mark.parametrize("card", [*CARDS.values(), (80, 108, 60 << 10)], ids=str)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "int8"])
def test_no_plan_needs_more_shared_memory_than_the_card_has(card, dtype):
    candidates = _native.EMULATOR.candidates(request("fprop", "8x30x30x128 k3", dtype), card)
    needs = re.findall(r"(\d+) shared bytes", " ".join(each.plan for each in candidates))
    assert max(map(int, needs)) <= card[2]


@needs_planner
@on_cards
@pytest.mark.parametrize("text", ["64x60x60x64 k3 p1", "64x60x60x96 k3 g96 p1"])
def test_wgrad_of_a_small_filter_fills_the_card(card, text):
    plan = best(_native.EMULATOR, "wgrad", text, CARDS[card], "bfloat16").plan
    assert "splits" in plan
    assert int(plan.split()[0]) >= 0.9 * CARDS[card][1]
