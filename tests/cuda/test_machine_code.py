"""The CUDA module's machine code holds the instructions that the kernels were written for."""

import collections
import functools
import re

import pytest
from checks import cuobjdump

pytestmark = [
    pytest.mark.needs("cuda_build"),
    pytest.mark.needs("cuda_tools"),
]


@functools.cache
def kernels(architecture, file=None):
    """Each kernel's instructions, by its mangled name. They are 16 bytes apart."""
    listings = cuobjdump("--dump-sass", "-arch", architecture, file=file).split("Function : ")[1:]
    return {
        each[: each.index("\n")]: re.findall(r"^\s+/\*\w+\*/ +(.*?) ?;", each, re.M)
        for each in listings
    }


def opcodes_of(instructions):
    return [re.sub(r"^@\S+ +", "", each).split()[0] for each in instructions]


def test_the_build_serves_7_5_and_up():
    assert set(re.findall(r"sm_\d+a?", cuobjdump("--list-elf"))) == {
        "sm_75",
        "sm_80",
        "sm_90",
        "sm_90a",
    }
    assert set(re.findall(r"sm_\d+", cuobjdump("--list-ptx"))) == {"sm_80", "sm_90"}


def test_no_tuned_kernel_uses_local_memory():
    usage = re.findall(
        r"Function (\S+):\s+REG:\d+ STACK:(\d+) .*LOCAL:(\d+)", cuobjdump("-res-usage")
    )
    tuned = [row for row in usage if re.search("gemm|strip|halo|pool", row[0])]
    assert len(tuned) > 100
    assert [name for name, stack, local in tuned if (stack, local) != ("0", "0")] == []


def step_of(instructions):
    """The opcodes of one turn of the main loop, by its shortest way through 16 whole copies."""
    opcodes = opcodes_of(instructions)
    targets = {
        i: int(each.split()[-1], 16) // 16
        for i, each in enumerate(instructions)
        if opcodes[i].startswith("BRA")
    }
    products = [i for i, each in enumerate(opcodes) if each.startswith("HMMA")]
    end = min(i for i, target in targets.items() if target <= products[0] and i > products[-1])

    # ways[i][(copies, products)] is the shortest way to instruction i.
    ways = collections.defaultdict(dict, {targets[end]: {(0, 0): []}})
    for i in range(targets[end], end):
        is_jump = instructions[i].startswith("BRA 0x")
        following = (
            [i + 1] * (not is_jump) + [targets[i]] * (targets.get(i, 0) > i)
            if i in targets
            else [i + 1]
        )
        is_copy = opcodes[i].startswith("LDGSTS") and ".128" in opcodes[i]
        for (copies, multiplied), way in ways.pop(i, {}).items():
            counts = (copies + is_copy, multiplied + opcodes[i].startswith("HMMA"))
            for each in following:
                longer = [*way, opcodes[i]]
                ways[each][counts] = min(ways[each].get(counts, longer), longer, key=len)
    return ways[end][16, len(products)]


# The most instructions per step of the 128x128 tile, for fprop, dgrad and wgrad. 128 are products.
STEP_BUDGETS = {
    "sm_80": {"NS_8BFloat16E": (380, 400, 540), "f": (700, 660, 810)},
    "sm_90": {"NS_8BFloat16E": (390, 410, 560), "f": (590, 540, 720)},
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("architecture", ["sm_90", "sm_80"])
def test_instructions(architecture):
    types = {"f": "float32", "d": "float64", "NS_8BFloat16E": "16-bit", "NS_7Float16E": "16-bit"}
    seen = collections.Counter()
    for name, instructions in kernels(architecture).items():
        opcodes = set(opcodes_of(instructions))
        stems = {opcode.partition(".")[0] for opcode in opcodes}
        assert not stems & {"ATOM", "ATOMG", "ATOMS", "RED", "REDG"}, name
        if "multiply_halos" in name:
            assert {"HMMA", "LDGSTS"} <= stems, name
            seen["halo"] += 1
        if "TensorCores" not in name:
            continue
        element, tile, pass_ = re.search(r"TensorCoresE(\w+?)Li(\d+)ELNS_4PassE(\d)", name).groups()
        kind = types[element]
        seen[kind] += 1
        assert {"DMMA" if kind == "float64" else "HMMA", "LDGSTS"} <= stems, name
        # ldmatrix transposes only 16-bit values, and wgrad needs both operands transposed.
        assert ("LDSM" in stems) == (kind == "16-bit" or (kind == "float32" and pass_ != "2")), name
        assert any(re.fullmatch(r"STG\S*\.128\S*", opcode) for opcode in opcodes), name
        assert not stems & {"LDL", "STL"}, name
        if tile == "2" and element in STEP_BUDGETS[architecture]:
            step = step_of(instructions)
            assert len(step) <= STEP_BUDGETS[architecture][element][int(pass_)], name
            assert sum("MOV" in each for each in step) <= 32, name
            seen["counted"] += 1
    assert seen == {"16-bit": 24, "float32": 12, "float64": 3, "halo": 18, "counted": 6}


def test_wgmma_is_asynchronous():
    listed = {name: each for name, each in kernels("sm_90a").items() if "warpgroup_gemm" in name}
    assert len(listed) == 40
    for name, instructions in listed.items():
        text = " ".join(instructions)
        steps = re.findall(r"LDL|STL|WARPGROUP.ARRIVE|HGMMA|gsb0, 0x\d", text)
        # Had ptxas serialised them, a wait would follow each HGMMA.
        expected = r"WARPGROUP.ARRIVE (HGMMA ){4,16}gsb0, 0x1 gsb0, 0x0"
        assert re.fullmatch(expected, " ".join(steps)), name
        assert text.count("USETMAXREG") == 2, name
        assert "UTMALDG.4D.IM2COL" in text, name
        # The only fence is the one that shows a slab to the copy engine, within the block.
        fences = re.findall(r"MEMBAR\S*", text[text.index("USETMAXREG") :])
        assert fences == ["MEMBAR.ALL.CTA"] * text.count("UTMASTG"), name


def test_a_slab_that_the_copy_engine_stores_takes_at_most_120_instructions():
    """The count runs from the last product's wait, through the branch to it, to the last store."""
    boxed = [each for each in kernels("sm_90a").values() if "UTMASTG.3D" in opcodes_of(each)]
    assert len(boxed) == 20
    for instructions in boxed:
        opcodes = opcodes_of(instructions)
        slabs = opcodes.count("UTMASTG.3D")
        assert sum(each.startswith("STSM") for each in opcodes) == 4 * slabs
        wait = max(i for i, each in enumerate(instructions) if "gsb0, 0x0" in each)
        last = max(i for i, each in enumerate(opcodes) if each == "UTMASTG.3D")
        assert len(longest_way(instructions, wait, last)) <= 120 * slabs


def longest_way(instructions, first, last):
    """The instructions between those two, on the longest way that only branches forwards."""
    ways = {first: []}
    for i in range(first, last):
        if i in ways:
            is_branch = opcodes_of([instructions[i]])[0].startswith("BRA")
            following = [i + 1] * (not instructions[i].startswith("BRA 0x"))
            following += [int(instructions[i].split()[-1], 16) // 16] if is_branch else []
            for each in (each for each in following if each > i):
                ways[each] = max(ways.get(each, []), [*ways[i], instructions[i]], key=len)
    return ways[last]
