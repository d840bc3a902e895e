"""What the compiler made of the register tiles, for instruction sets that may not run here."""

import re
import subprocess

import pytest

from jaxconv._runtime import backends

TILE = re.compile(
    r"^\w+ <void jaxconv::cpu::(avx\w+::(?:multiply|product)<(?:float|double), [^>]*(\d), (\d)>)"
    r"[^\n]*:\n(.*?)\n\n",
    re.MULTILINE | re.DOTALL,
)


def loops_in(code):
    lines = [(int(at, 16), text) for at, text in re.findall(r"^\s+(\w+):\s+(.*)", code, re.M)]
    for end, text in lines:
        if (jump := re.match(r"j\w+\s+([0-9a-f]+) ", text)) and (start := int(jump[1], 16)) < end:
            yield "\n".join(each for at, each in lines if start <= at <= end)


@pytest.mark.needs("x86_symbols")
def test_a_tile_keeps_its_sums_in_registers():
    command = ["objdump", "-dC", "--no-show-raw-insn", backends.CPU.module.__file__]
    main_loops = {}
    for name, rows, vectors, code in TILE.findall(subprocess.check_output(command, text=True)):
        sums = int(rows) * int(vectors)
        if loops := [
            each for each in loops_in(code) if len(re.findall("vfmadd|vdpbf", each)) >= sums
        ]:
            main_loops[name] = min(loops, key=len)
    assert len(main_loops) > 400
    spills = re.compile(r"%[yz]mm\d+,\S*\(%rsp\)")
    assert not [name for name, loop in main_loops.items() if spills.search(loop)]
