"""What NVRTC makes of the generated kernels, and the cache that keeps them. None runs on a card."""

import concurrent.futures
import functools
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import CUDA, EMULATOR, lowered, output_of
from test_machine_code import kernels, opcodes_of

import jaxconv
from jaxconv._core.causal import Causal, CausalGradient
from jaxconv._lowering.generated import causal, code
from jaxconv._rewrite import log
from jaxconv._runtime import binaries, compiler
from jaxconv._tools.bench.models import in_flax
from jaxconv._tools.bench.models.networks import FAMILIES, NETWORKS


def needs_nvrtc(test):
    return pytest.mark.needs("cuda_build")(pytest.mark.needs("cuda_tools")(test))


def half(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


IMAGE, VECTOR = half(8, 56, 56, 64), jax.ShapeDtypeStruct((64,), np.float32)


@pytest.fixture
def codes(monkeypatch):
    """Those of the programs that are lowered meanwhile."""
    found, attributes = {}, code.Code.attributes
    monkeypatch.setattr(
        code.Code, "attributes", lambda self: attributes(found.setdefault(self, self))
    )
    return found


def machine_code(generated, tmp_path):
    binary = generated.binary()
    assert not binary.spills
    (file := tmp_path / f"{id(generated)}.cubin").write_bytes(binary.image)
    (instructions,) = kernels("sm_90a", file).values()
    return instructions


def branches(instructions):
    """Each one's target and the place after it."""
    found = ((i, each) for i, each in enumerate(instructions) if re.search(r"BRA 0x\w+$", each))
    return [(int(each.split()[-1], 16) // 16, i + 1) for i, each in found]


def loops(instructions):
    """The innermost first."""
    return sorted(
        (opcodes_of(instructions[a:b]) for a, b in branches(instructions) if a < b), key=len
    )


def skipped_fills(instructions):
    """Where each band fills the slab in a branch of its own, one turn takes only one of them."""
    spans = (opcodes_of(instructions[b:a]) for a, b in branches(instructions))
    fills = [len(each) for each in spans if each[-1:] == ["STSM.16.M88.4"]]
    return sum(sorted(fills)[:-1])


def backward(algorithm, groups=1):
    """ReLU's derivative and the three sums of batch normalisation's, as Flax has them."""

    def function(dy, w, y, mean, scale, shift):
        dz = jaxconv.dgrad(dy, w, y.shape, padding="SAME", groups=groups, algorithm=algorithm)
        centred = y.astype(np.float32) - mean
        dz = jnp.where((centred * scale + shift).astype(y.dtype) > 0, dz, 0)
        return dz, *((dz.astype(np.float32) * each).sum((0, 1, 2)) for each in (1, centred, scale))

    arrays = IMAGE, half(3, 3, 64 // groups, 64), IMAGE, VECTOR, VECTOR, VECTOR
    return lowered(jaxconv.accelerate(function), *arrays, platform="cuda")


@needs_nvrtc
@pytest.mark.parametrize(
    ("tile", "bands"), [("128x256", 1), ("256x128", 2), ("128x128", 2), ("256x64", 4), ("64x64", 1)]
)
def test_a_slab_with_the_backward_tail_takes_at_most_600_instructions(codes, tmp_path, tile, bands):
    """Its share of loading the vectors and of adding up the totals counts too."""
    backward(f"wgmma/{tile}")
    instructions = machine_code(*codes, tmp_path)
    opcodes = opcodes_of(instructions)
    first = min(i for i, each in enumerate(opcodes) if each == "LDG.E.128")
    last = max(i for i, each in enumerate(opcodes) if each.startswith("BAR"))
    has_slab = (each for each in loops(instructions) if "STG.E.128" in each)
    slab = len(next(has_slab)) if bands > 1 else 0
    assert slab - skipped_fills(instructions) + (last - first - slab) / bands <= 600
    accesses = [each for each in opcodes[first:last] if each.startswith(("LDG", "STG.E.128"))]
    assert accesses == ["LDG.E.128"] * (6 + 4) + ["STG.E.128"] * 4
    steps = re.findall(r"WARPGROUP.ARRIVE|HGMMA|gsb0, 0x\d", " ".join(instructions))
    assert re.fullmatch(r"WARPGROUP.ARRIVE (HGMMA ){4,16}gsb0, 0x1 gsb0, 0x0", " ".join(steps))


@needs_nvrtc
@pytest.mark.parametrize("name", ["fprop", "dgrad"])
def test_depthwise_3x3_takes_at_most_18_instructions_for_a_result(codes, tmp_path, name):
    shape = [IMAGE.shape] * (name == "dgrad")
    options = {"padding": "SAME", "groups": 64, "algorithm": "depthwise/patches"}
    function = getattr(jaxconv, name)
    lowered(
        lambda a, w: function(a, w, *shape, **options), IMAGE, half(3, 3, 1, 64), platform="cuda"
    )
    (patch,) = (each for each in loops(machine_code(*codes, tmp_path)) if "FFMA" in each)
    results = 4 * patch.count("STG.E.64")
    assert patch.count("FFMA") == 9 * results
    assert len(patch) <= 18 * results


@needs_nvrtc
@pytest.mark.parametrize("has_ids", [False, True])
@pytest.mark.parametrize("is_first", [False, True])
def test_a_causal_filter_of_four_taps_takes_at_most_35_for_a_result(tmp_path, is_first, has_ids):
    forward = Causal(1, is_first, "silu", has_ids)
    operands = half(2, 512, 512), jax.ShapeDtypeStruct((2, 5, 512), np.float32)
    opcodes = opcodes_of(machine_code(causal.code(CUDA, forward, operands), tmp_path))
    assert len([each for each in opcodes if each != "NOP"]) <= 35 * opcodes.count("MUFU.EX2")
    assert not causal.code(CUDA, CausalGradient(forward), operands).binary().spills


@needs_nvrtc
@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", [*FAMILIES["others"][1:], *FAMILIES["classic"], "darknet"])
def test_no_kernel_of_the_ten_models_spills_or_is_split(codes, name):
    network = NETWORKS[name]
    images = half(*network.shape(network.gpu_batch))
    step, state = in_flax.program(network, images, trains=True)
    with log.recording() as noted:
        lowered(jaxconv.accelerate(step, algorithm="native"), state, images, platform="cuda")
    assert codes
    assert not any(each.binary().spills for each in codes)
    assert not noted.rules[log.Rule.split]
    assert not noted.set_aside


@needs_nvrtc
@pytest.mark.parametrize(
    ("capability", "algorithm", "groups"),
    [(75, "implicit_gemm", 1), (75, "depthwise/patches", 64), (80, "mma/halo", 1), (120, "mma", 1)],
)
def test_other_cards_get_their_own_code(codes, capability, algorithm, groups):
    backward(algorithm, groups)
    (generated,) = codes
    image = compiler.Nvrtc(capability).compile(generated.text()).image
    assert f"-arch sm_{capability} ".encode() in image


@needs_nvrtc
def test_layers_of_other_sizes_share_a_kernel_whose_name_has_its_tail(codes):
    def function(x, w):
        return jnp.tanh(jaxconv.conv(x, w, algorithm="mma/64x64"))

    for size, channels in (9, 16), (30, 40):
        arrays = half(2, size, size, 8), half(3, 3, 8, channels)
        lowered(jaxconv.accelerate(function), *arrays, platform="cuda")
    (generated,) = codes
    assert [each.name for each in generated.entries] == ["jaxconv_mma_64x64_fprop_bfloat16_tanh"]


@needs_nvrtc
def test_one_source_always_gives_one_image(codes):
    """Or no program would ever be found in JAX's persistent cache."""
    backward("depthwise/strips", 64)
    (generated,) = codes
    assert compiler.Nvrtc(90).compile(generated.text()) == generated.binary()


@needs_nvrtc
def test_an_error_names_its_cause():
    with pytest.raises(compiler.CompileError, match=r'COMPILATION: .*"absent" is undefined'):
        compiler.Nvrtc(90).compile("__global__ void kernel() { absent(); }")


@pytest.mark.on_emulator
def test_without_nvrtc_the_plain_kernel_runs_and_the_report_says_why(monkeypatch):
    def function(x, w):
        return jnp.tanh(jaxconv.conv(x, w, padding="VALID", algorithm="native"))

    monkeypatch.setattr(compiler, "_library", lambda: None)
    monkeypatch.setattr(EMULATOR, "compiler", lambda: compiler.Nvrtc(80))
    x, w = np.ones((2, 9, 8), np.float32), np.ones((3, 8, 8), np.float32) / 16
    np.testing.assert_allclose(jax.jit(jaxconv.accelerate(function))(x, w), np.tanh(1.5), 1e-6)
    plain, apart = jaxconv.report(jaxconv.accelerate(function), x, w).rows
    assert plain.operation == "fprop"
    assert "NVRTC is not installed; it comes with" in apart.reason


class Counting(compiler.Compiler):
    identity = "a test's"

    def __init__(self):
        self.sources = []

    def compile(self, source):
        self.sources.append(source)
        return compiler.Binary(source.encode() * 100, "spills" in source)


def compiled_in_a_new_process(*sources):
    """Returns those that were not on the disk."""
    counting = Counting()
    for source in sources:
        assert binaries.requested(counting, source).result() == Counting().compile(source)
    return counting.sources


def test_binaries_are_kept_on_the_disk_and_a_damaged_one_is_compiled_again():
    assert compiled_in_a_new_process("plain", "spills", "plain") == ["plain", "spills"]
    assert compiled_in_a_new_process("plain", "spills") == []
    for damage in (lambda content: content[:-1]), (lambda _: b""):
        for file in binaries.folder().iterdir():
            file.write_bytes(damage(file.read_bytes()))
        assert compiled_in_a_new_process("plain", "spills") == ["plain", "spills"]


def test_the_cache_is_bounded_and_keeps_what_was_used_last(monkeypatch):
    monkeypatch.setattr(binaries, "MOST_BYTES", 3 * 140)
    compiled_in_a_new_process("a", "b", "c")
    for file in binaries.folder().iterdir():
        os.utime(file, (0, 0))
    compiled_in_a_new_process("a", "d", "e")
    assert len(list(binaries.folder().iterdir())) == 3
    assert compiled_in_a_new_process("a", "d", "e", "b") == ["b"]


def test_writers_of_the_same_files_do_not_disturb_each_other(monkeypatch):
    monkeypatch.setattr(binaries, "MOST_BYTES", 3 * 140)
    monkeypatch.setattr(
        binaries, "_pool", functools.partial(concurrent.futures.ThreadPoolExecutor, 1)
    )
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        compiled = list(pool.map(lambda _: compiled_in_a_new_process(*"abcdefgh" * 4), range(8)))
    # Each writer has checked its binaries, and may have found them all on the disk.
    assert set().union(*compiled) == set("abcdefgh")


def test_a_cache_that_cannot_be_written_only_costs_time(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert compiled_in_a_new_process("a") == compiled_in_a_new_process("a") == ["a"]


@pytest.mark.needs("emulator")
def test_a_stored_program_runs_in_a_new_process_whose_cache_is_empty(tmp_path):
    script = f"""
import jax, jax.numpy as jnp, jaxconv, pickle, pathlib, sys
from jax.experimental import serialize_executable as stored
jax.monitoring.register_event_listener(lambda event, **_: print(event))
function = lambda x, w: jnp.tanh(jaxconv.conv(x, w, algorithm="native") / 48)
arrays, file = (jnp.ones((2, 9, 8)), jnp.ones((3, 8, 8))), pathlib.Path("{tmp_path}/program")
if "load" in sys.argv:
    jaxconv._runtime.binaries.requested = None
    program = stored.deserialize_and_load(*pickle.loads(file.read_bytes()))
else:
    jax.config.update("jax_compilation_cache_dir", "{tmp_path}/jax")
    program = jax.jit(jaxconv.accelerate(function)).lower(*arrays).compile()
    assert "jaxconv_generated_fprop" in program.as_text()
    if not file.exists():
        file.write_bytes(pickle.dumps(stored.serialize(program)))
print(f"{{program(*arrays)[0, 1, 0].item():.5f}}")
"""
    options = {"JAXCONV_EMULATE": "sm_90", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    first, again, loaded = (
        output_of("-c", script, word, XDG_CACHE_HOME=str(tmp_path / word), **options)
        for word in ("first", "again", "load")
    )
    assert ("cache_hits" in first, "cache_hits" in again, "cache_misses" in again) == (
        False,
        True,
        False,
    )
    assert {each.split()[-1] for each in (first, again, loaded)} == {f"{np.tanh(0.5):.5f}"}
