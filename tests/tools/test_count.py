"""What programs launch and move when they are compiled for an H100. Nothing runs."""

import json

import pytest
from checks import DESCRIBED_CARD, output_of, python

from jaxconv._tools.count import products, traffic
from jaxconv._tools.count.traffic import Launch

IMAGE, FILTER = 2 * 8 * 16 * 16 * 64, 2 * 3 * 3 * 64 * 64
WITH_CARD = {"PYTHONPATH": f".:{DESCRIBED_CARD}", "XLA_FLAGS": ""}

PROGRAM = """
%fused (p: f32[9]) -> f32[9] {
  ROOT %p = f32[9]{0} parameter(0)
}

ENTRY %main (x: bf16[2,8]) -> f32[] {
  %x = bf16[2,8]{1,0} parameter(0), metadata={op_name="x"}
  %view = bf16[16]{0} bitcast(%x)
  %conv.1 = (bf16[4]{0}, u8[999]{0}) custom-call(%view, %view), custom_call_target="__cudnn$convForward"
  %y = bf16[4]{0} get-tuple-element(%conv.1), index=0
  ROOT %sum = (f32[], pred[3]{0}) fusion(%y, /*index=1*/%x), kind=kLoop, calls=%fused
}
"""  # noqa: E501


def test_each_operand_and_result_counts_once_and_a_workspace_not_at_all():
    found = [(each.kind, each.bytes) for each in traffic.launches(PROGRAM)]
    assert found == [("__cudnn$convForward", 32 + 8), ("fusion", 8 + 32 + 4 + 3)]


def test_a_fusion_that_holds_a_convolution_is_one():
    line = "convolution(%p, %p), dim_labels=b0f_o0i->b0f, convolution_kind=fprop"
    program = PROGRAM.replace(
        "  ROOT %p = f32[9]{0} parameter(0)", f"  ROOT %c = f32[9]{{0}} {line}"
    )
    found = [[each.is_convolution for each in traffic.launches(t)] for t in (PROGRAM, program)]
    assert found == [[True, False], [True, True]]


def test_products_are_counted_in_each_pass_and_inside_fusions():
    program = """
  %x = f32[2,8,8,4]{3,2,1,0} parameter(0)
  %w = f32[6,3,3,4]{3,2,1,0} parameter(1)
  %ours = f32[3,3,4,6]{3,2,1,0} parameter(2)
  %y = f32[2,4,4,6]{3,2,1,0} parameter(3)
"""
    cudnn = 'dim_labels=b01f_o01i->b01f, custom_call_target="__cudnn$conv'
    for line in (
        f'(f32[2,4,4,6], u8[9]) custom-call(%x, %w), {cudnn}Forward"',
        f'(f32[2,8,8,4], u8[9]) custom-call(%y, %w), {cudnn}BackwardInput"',
        f'(f32[6,3,3,4], u8[9]) custom-call(%x, %y), {cudnn}BackwardFilter"',
        'f32[2,8,8,4] custom-call(%y, %ours), custom_call_target="jaxconv_generated_dgrad_v1"',
        "f32[2,4,4,6] convolution(%x, %w), dim_labels=b01f_o01i->b01f",
        "f32[2,8,8,4] convolution(%y, %w), dim_labels=b01f_i01o->b01f, convolution_kind=dgrad",
        "f32[6,3,3,4] convolution(%x, %y), dim_labels=f01b_i01o->f01b, convolution_kind=wgrad",
        "f32[2,4,4,3,3,4] dot(%y, %w), lhs_contracting_dims={3}, rhs_contracting_dims={0}",
    ):
        assert products.of(f"{program}  %result = {line}") == 2 * 4 * 4 * 6 * 3 * 3 * 4, line


def test_a_loop_is_not_counted_as_one_kernel():
    with pytest.raises(ValueError, match="inside a while"):
        traffic.launches(PROGRAM.replace("fusion(", "while("))


@pytest.fixture(scope="module")
def blocks():
    printed = output_of("tests/tools/on_the_card.py", **WITH_CARD)
    found = json.loads(printed.splitlines()[-1])
    return {name: [Launch(*each) for each in launches] for name, launches in found.items()}


def convolutions(launches):
    return [each for each in launches if each.is_convolution]


def moved(launches):
    return sum(each.bytes for each in launches)


@pytest.mark.needs("described_card")
class TestBlocks:
    def test_all_three_passes_are_ours_and_need_no_transposes(self, blocks):
        kinds = sorted(each.kind for each in convolutions(blocks["native step"]))
        assert kinds == ["jaxconv_dgrad_v2", "jaxconv_generated_fprop_v1", "jaxconv_wgrad_v2"]
        extra = {each.bytes - 2 * IMAGE - FILTER for each in convolutions(blocks["native step"])}
        assert extra == {0, (2 + 4) * 64}  # The forward pass also has the bias and its gradient.
        assert len(blocks["native step"]) <= len(blocks["stock step"])

    def test_a_layer_that_cudnn_fuses_is_one_kernel_of_ours_too(self, blocks):
        (theirs,), (ours,) = convolutions(blocks["stock layer"]), blocks["native layer"]
        assert theirs.kind == "__cudnn$convBiasActivationForward"
        assert (ours.kind, ours.bytes) == ("jaxconv_generated_fprop_v1", theirs.bytes)

    def test_a_normalised_block_moves_far_less_and_untried_no_more(self, blocks):
        stock, ours, untried = (
            blocks[f"{e} normalised"] for e in ("stock", "native", "unmeasured")
        )
        assert moved(ours) < 0.7 * moved(stock)
        assert len(ours) < len(stock)
        assert (len(untried), moved(untried)) == (len(stock), moved(stock))

    @pytest.mark.parametrize("name", ["unmeasured layer", "xla route"])
    def test_what_stays_in_xla_is_stocks_program(self, blocks, name):
        assert blocks[name] == blocks["stock layer"]

    @pytest.mark.parametrize("name", ["strided", "shortcut"])
    def test_a_strided_layer_gets_no_padded_or_cropped_copy(self, blocks, name):
        assert moved(blocks[f"unmeasured {name}"]) == moved(blocks[f"stock {name}"])

    def test_only_a_float32_result_makes_cudnn_convolve_in_float32(self, blocks):
        assert [each.result[:5] for each in convolutions(blocks["xla route, step"])] == [
            "(bf16"
        ] * 3
        assert convolutions(blocks["xla route, to float32"])[0].result.startswith("(f32")

    def test_a_trial_charges_us_for_transposes_and_not_xla(self, blocks):
        assert moved(blocks["xla in a trial"]) == 2 * IMAGE + FILTER
        assert moved(blocks["ours in a trial"]) == 3 * (2 * IMAGE + FILTER)


@pytest.mark.needs("described_card")
def test_the_command_prints_and_stores_both_sides(tmp_path):
    arguments = ["vgg", "inference", "--batch=4", f"--json={tmp_path / 'counts.json'}"]
    printed = output_of("-m", "jaxconv", "count", *arguments, **WITH_CARD)
    counts = json.loads((tmp_path / "counts.json").read_text())["inference"]["vgg"]
    assert [each["our_launches"] for each in counts.values()] == [0, 6]
    layers = 32 * 32 * 32 * (3 + 32) + 16 * 16 * 64 * (32 + 64) + 8 * 8 * 128 * (64 + 128)
    assert [each["products"] for each in counts.values()] == [4 * (9 * layers + 128 * 10)] * 2
    row = next(line for line in printed.splitlines() if line.startswith("vgg"))
    assert row.split()[1:3] == [str(each["launches"]) for each in counts.values()]


def test_without_the_compiler_the_command_says_what_to_install(tmp_path):
    code = (
        "import importlib.metadata as m, runpy, sys, jaxconv; m.distributions = lambda **_: [];"
        "sys.argv[1:] = ['count', 'vgg']; runpy.run_module('jaxconv', run_name='__main__')"
    )
    run = python("-c", code)
    assert run.returncode == 1
    assert "pip install --no-deps 'jax-cuda13-plugin==" in run.stderr
