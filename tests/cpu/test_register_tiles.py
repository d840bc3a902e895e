"""What the compiler made of the register tiles, for instruction sets that may not run here."""

import re
import subprocess

import pytest
from checks import ARM_BUILD

from jaxconv._runtime import backends

TILE = re.compile(
    r"^\w+ <void jaxconv::cpu::((?:avx\w+|neon)::(?:multiply\w*|product)<\w+, [^>]*(\d), (\d)>)"
    r"[^\n]*:\n(.*?)\n\n",
    re.MULTILINE | re.DOTALL,
)


def loops_in(code):
    lines = [(int(at, 16), text) for at, text in re.findall(r"^\s+(\w+):\s+(.*)", code, re.M)]
    for end, text in lines:
        jump = re.match(r"(?:j|b\.)\w+\s+([0-9a-f]+) ", text)
        if jump and (start := int(jump[1], 16)) < end:
            yield "\n".join(each for at, each in lines if start <= at <= end)


def main_loops(objdump, file, products):
    """By the tile's name."""
    listing = subprocess.check_output([objdump, "-dC", "--no-show-raw-insn", file], text=True)
    found = {}
    for name, rows, vectors, code in TILE.findall(listing):
        sums = int(rows) * int(vectors)
        if loops := [each for each in loops_in(code) if len(re.findall(products, each)) >= sums]:
            found[name] = min(loops, key=len)
    return found


@pytest.mark.needs("x86_symbols")
def test_a_tile_keeps_its_sums_in_registers():
    loops = main_loops(
        "objdump", backends.CPU.module.__file__, "vfmadd|vdpbf|vpdpbusd|vpmaddwd|vpmulld"
    )
    # With 16 registers, the tallest tiles for integers lack one for a product or for a mask.
    narrow = re.compile(r"(avx2|avx_vnni)::\w+<int")
    loops = {name: loop for name, loop in loops.items() if not narrow.match(name)}
    assert len(loops) > 600
    spills = re.compile(r"%[yz]mm\d+,\S*\(%rsp\)")
    assert not [name for name, loop in loops.items() if spills.search(loop)]


@pytest.fixture(scope="module")
def neon():
    return main_loops("aarch64-linux-gnu-objdump", ARM_BUILD, "mla|bfdot|sdot")


@pytest.mark.needs("arm_build")
def test_so_does_one_of_neon(neon):
    assert len(neon) > 350
    spills = re.compile(r"st[rp]\s+[qds]\d.*\[sp")
    assert not [name for name, loop in neon.items() if spills.search(loop)]


def cycles(instructions, core):
    command = [
        "llvm-mca-19",
        "-mtriple=aarch64",
        f"-mcpu={core}",
        "-mattr=+bf16",
        "-iterations=200",
    ]
    report = subprocess.check_output(command, input="\n".join(instructions), text=True)
    return int(re.search(r"Total Cycles:\s+(\d+)", report)[1])


@pytest.mark.needs("arm_build")
@pytest.mark.parametrize("core", ["apple-m1", "neoverse-v2"])
@pytest.mark.parametrize(
    "tile",
    [
        "product<float, 6, 4>",
        "multiply<float, (jaxconv::cpu::Lanes)0, 6, 4>",
        "multiply<double, (jaxconv::cpu::Lanes)0, 6, 4>",
        "multiply<float, (jaxconv::cpu::Lanes)4, 6, 4>",
        "multiply<int, (jaxconv::cpu::Lanes)4, 6, 4>",
    ],
)
def test_a_neon_tile_is_near_the_peak_rate_in_llvms_model(neon, tile, core):
    """The peak is the rate of its products with nothing between them."""
    *body, _ = neon[f"neon::{tile}"].splitlines()
    products = [each for each in body if re.match("fmla|bfdot|sdot", each)]
    assert len(products) == 24
    assert cycles(products, core) >= 0.9 * cycles([*body, "b.ne ."], core)
