"""The emulator catches what it is there to catch."""

import subprocess

import jax
import numpy as np
import pytest
from checks import EMULATOR, ROOT, installed, three_passes

import jaxconv
from jaxconv._tools.case import Case

pytestmark = pytest.mark.on_emulator


@pytest.fixture
def emulator():
    return EMULATOR.module


@pytest.mark.parametrize("backwards", [False, True])
def test_barriers_and_shuffles(emulator, backwards):
    emulator.set_options(backwards=backwards)
    assert emulator.run_probe("barrier", 96, 384) == [*range(32), *range(64)]
    assert emulator.run_probe("shuffle", 64, 0) == [lane ^ 3 for lane in range(64)]


def test_a_missing_barrier_reads_nan_in_one_of_the_orders(emulator):
    assert not np.isnan(emulator.run_probe("missing_barrier", 64, 256)).any()
    emulator.set_options(backwards=True)
    assert np.isnan(emulator.run_probe("missing_barrier", 64, 256)[32:]).all()


@pytest.mark.parametrize("probe", ["divergent_barrier", "divergent_shuffle"])
def test_deadlock_is_reported(emulator, probe):
    with pytest.raises(RuntimeError, match="deadlock"):
        emulator.run_probe(probe, 64, 0)


def test_a_copy_is_nan_until_it_has_been_waited_for(emulator):
    assert emulator.run_probe("copy", 32, 128) == list(range(32))
    assert np.isnan(emulator.run_probe("early_read", 32, 128)).all()


@pytest.mark.parametrize(
    ("probe", "shared_bytes", "message"),
    [("pitch_1", 124, "outside shared memory"), ("misaligned", 0, "misaligned")],
)
def test_bad_addresses_are_reported(emulator, probe, shared_bytes, message):
    with pytest.raises(RuntimeError, match=message):
        emulator.run_probe(probe, 32, shared_bytes)


@pytest.mark.parametrize(("probe", "conflicts"), [("pitch_1", 0), ("pitch_8", 7)])
def test_bank_conflicts_are_counted(emulator, probe, conflicts):
    emulator.set_options(counts_banks=True)
    emulator.take_counts()
    emulator.run_probe(probe, 32, 1024)
    counts = emulator.take_counts()
    assert (counts["launches"], counts["wavefronts"], counts["conflicts"]) == (
        1,
        1 + conflicts,
        conflicts,
    )


def test_wgmma_gives_its_sums_only_at_the_wait(emulator):
    assert emulator.run_probe("wgmma", 128, 9216) == [64] * 128
    assert np.isnan(emulator.run_probe("wgmma_read_in_flight", 128, 9216)).all()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("unpublished_barrier", "no fence has shown a barrier"),
        ("no_block_barrier", "before it has been created"),
        ("no_wait", "before its copy's barrier"),
        ("wrong_parity", "before its copy's barrier"),
        ("too_many_bytes", "deadlock"),
        ("unaligned_stage", "not aligned to 128 bytes"),
        ("no_fence", "needs a wgmma.fence"),
        ("write_after_fence", "needs a wgmma.fence"),
        ("write_in_flight", "accumulator was written"),
        ("early_refill", "while a wgmma was reading"),
        ("no_commit", "ended with a wgmma in flight"),
        ("one_warp_skips", "four warps"),
        ("other_swizzle", "128-byte swizzle"),
    ],
)
def test_mistakes_with_wgmma_are_reported(emulator, mistake, message):
    with pytest.raises(RuntimeError, match=message):
        emulator.run_probe(f"wgmma_{mistake}", 128, 9216)


@pytest.mark.needs("cuda_tools")
def test_fragment_layouts_agree_with_cute(tmp_path):
    cuda = installed("nvidia-cuda-runtime", "nvidia/cu13/include")
    folders = [installed("nvidia-cutlass", "cutlass_library/source/include"), cuda, cuda / "cccl"]
    source, program = ROOT / "tests/emulator/fragments_against_cute.cpp", tmp_path / "check"
    includes = [f"-isystem{folder}" for folder in folders]
    subprocess.run(
        ["c++", "-std=c++20", f"-I{ROOT / 'cpp'}", *includes, source, "-o", program], check=True
    )
    assert subprocess.check_output([program], text=True).endswith("\n202736 agree, 0 disagree\n")


@pytest.mark.parametrize(
    ("threads", "shared_bytes", "message"),
    [(1056, 0, "1024 threads"), (32, 300_000, "shared memory")],
)
def test_launch_limits(emulator, threads, shared_bytes, message):
    with pytest.raises(RuntimeError, match=message):
        emulator.run_probe("shuffle", threads, shared_bytes)


def test_calls_from_jax_launch_the_kernels_and_ignore_their_order(emulator):
    case = Case.parse("4x30x30x2 k3 p1")
    results = []
    for backwards in (False, True):
        emulator.set_options(backwards=backwards)
        emulator.take_counts()
        results.append(
            [
                np.asarray(each).tobytes()
                for each in three_passes(case, *case.floats(), algorithm="depthwise")
            ]
        )
        assert emulator.take_counts()["launches"] == 4  # wgrad's splits take one more
    assert results[0] == results[1]


def test_a_cuda_error_reaches_python(emulator):
    emulator.fail_next_launch()
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"jaxconv: .*failed: .*told to fail"):
        np.asarray(jaxconv.conv(np.ones((4, 1)), np.ones((3, 1, 1))))
    assert jaxconv.conv(np.ones((4, 1)), np.ones((3, 1, 1))).sum() == 10
