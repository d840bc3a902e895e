"""Plans, for hardware and sizes that are not here."""

import math
import re

import pytest
from cases import Case

from jaxconv import _native
from jaxconv._native import Request

PASSES = ["fprop", "dgrad", "wgrad"]
FILTERS = ["64 k3 p1", "3 k7 o64 s2", "256 k3 g256 d1000 pSAME", "512 o2048", "1 k31", "64 k3 o2"]


def request(name, text):
    case = Case.parse(text)
    geometry = case.geometry
    pad = tuple(low for low, _ in geometry.pads)
    shapes = (case.x, case.w, case.y, geometry.stride, geometry.dilation, pad)
    return Request(name, "float32", *shapes, geometry.groups, False, False)


def best(backend, name, text, cores):
    able = [each for each in backend.candidates(request(name, text), cores) if not each.refusal]
    return min(able, key=lambda each: each.cycles)


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize("threads", [1, 64])
@pytest.mark.parametrize("layer", FILTERS)
def test_cpu_scratch_does_not_grow_with_the_input(layer, threads, name):
    text = f"1000x20000x20000x{layer}"
    filter_bytes = 4 * math.prod(Case.parse(text).w)
    assert best(_native.CPU, name, text, threads).scratch_bytes < 2 * filter_bytes + threads * 2**23


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize("text", ["1x56x56x128 k3 p1", "16x112x112x32 k3 g32 p1"])
def test_cpu_plans_have_work_for_64_threads(text, name):
    plan = best(_native.CPU, name, text, 64).plan
    counts = {word: int(count) for count, word in re.findall(r"(\d+) ([a-z]+)", plan)}
    shared_out = counts["chunks"] * counts.get("splits", 1) if name == "wgrad" else counts["boxes"]
    assert counts["threads"] == 64 <= shared_out * counts["blocks"]


def test_tiny_problems_stay_on_one_thread():
    assert best(_native.CPU, "fprop", "1x8x8x4 k3", 64).plan.endswith("1 thread")


@pytest.mark.needs("emulator")
@pytest.mark.parametrize("layer", FILTERS)
def test_the_cuda_workspace_depends_on_the_filter_alone(layer):
    small, large = f"1x40x40x{layer}", f"1000x20000x20000x{layer}"
    reserved = _native.EMULATOR.module.workspace_bytes(request("wgrad", small))
    assert reserved == _native.EMULATOR.module.workspace_bytes(request("wgrad", large))
    assert best(_native.EMULATOR, "wgrad", large, 132).scratch_bytes <= reserved <= 2**26
