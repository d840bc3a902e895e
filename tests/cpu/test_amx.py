"""The tiles on AMX. `wide` has a twin of its instructions, so these run on any CPU."""

import re
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import (
    PASSES,
    assert_exact,
    check_exact,
    check_tail,
    eligible_by_pass,
    has_amx,
    lowered,
    one_pass,
    output_of,
)

import jaxconv
from jaxconv._lowering.trials import trial
from jaxconv._runtime import backends
from jaxconv._tools.case import Case

pytestmark = pytest.mark.needs("emulator")

PROBLEMS = {
    "strips that cross rows and samples": "3x7x7x40 k3 o20 p1",
    "a stride, and phases that overhang": "2x13x19x8 k3 o36 s2 p1",
    "one position": "1x1x1x68 o44",
    "one position of each sample": "37x3x3x4 k3 o4 p0",
    "one position of each row": "2x21x3x4 k3 o12 p0",
    "a run of pixels for each tap": "1x40x12 k3 o8 s5 d17 p9",
    "channels that do not fill a word": "2x9x8x3 k3 o37 p1",
    "groups": "1x6x9x24 k2 o60 g3 p1 flip",
    "slices and blocks": "1x5x5x1300 o280",
    "rounds": "1x4x4x132 k3 o200 p1",
    "regions and splits": "2x40x37x4 k3 o4 p1 circular",
}


@pytest.fixture(params=list(filter(has_amx, backends.CPU.module.isas())), autouse=True)
def _with_amx(request, _on_target):
    backends.CPU.module.use_isa(request.param)


@pytest.mark.parametrize("name", PROBLEMS)
def test_small_integers_are_exact(name):
    check_exact(PROBLEMS[name], jnp.bfloat16, ["amx"])
    case = Case.parse(PROBLEMS[name])
    arrays = [each * 42 for each in case.integers(np.int8)]
    for pass_, expected in zip(PASSES[:2], case.expected(*arrays), strict=False):
        assert_exact(one_pass(pass_, case, *arrays, algorithm="amx"), expected, np.int32, pass_)


@pytest.mark.parametrize("pass_", ["fprop", "dgrad"])
def test_a_tail(pass_):
    check_tail(pass_, "2x15x14x12 k3 o38 s2 p1", jnp.bfloat16, ["amx"])


def test_what_a_strip_reads_beyond_its_windows_is_dropped():
    case = Case.parse("2x6x7x12 k3 o20 g2 p1")
    x, w, dy = case.integers(jnp.bfloat16)
    x[0, 2, -1, 6] = dy[1, 3, 0, 10] = np.inf
    for name in PASSES:
        found = one_pass(name, case, x, w, dy, algorithm="amx")
        plain = one_pass(name, case, x, w, dy, algorithm="implicit_gemm/channels")
        is_finite = np.isfinite(np.float32(plain))
        assert 0.5 < is_finite.mean() < 1
        assert_exact(np.asarray(found)[is_finite], np.asarray(plain)[is_finite], jnp.bfloat16, name)


@pytest.mark.uses_lax
def test_auto_takes_it_only_from_autotune(monkeypatch):
    case = Case.parse("2x9x9x32 k3 p1")
    x, w, dy = case.integers(jnp.bfloat16)
    assert "amx" in eligible_by_pass(case, jnp.bfloat16)["fprop"]
    for algorithm in ("auto", "native", "fastest"):
        assert jaxconv.explain(x, w, algorithm=algorithm).fprop.algorithm != "amx"

    monkeypatch.setattr(
        trial, "_take_turns", lambda calls, *_: {name: [2 - (name == "amx")] for name in calls}
    )
    assert {each.algorithm for each in jaxconv.autotune(jaxconv.conv, x, w)} == {"amx"}
    assert 'algorithm = "amx"' in lowered(jaxconv.conv, x, w)
    assert_exact(jaxconv.conv(x, w), case.expected(x, w, dy)[0], jnp.bfloat16)
    jax.clear_caches()


def test_a_stored_choice_falls_back_quietly_where_linux_refuses_amx(tmp_path):
    prelude = """
import jax, jax.numpy as jnp, jaxconv, pytest
x, w = jnp.ones((2, 9, 32), jnp.bfloat16), jnp.ones((3, 32, 32), jnp.bfloat16)
"""
    tuning = """
from jaxconv._lowering.trials import trial
trial._take_turns = lambda calls, *_: {name: [2 - (name == "amx")] for name in calls}
jaxconv.autotune(jaxconv.conv, x, w)
"""
    refused = """
text = jax.jit(jaxconv.conv).lower(x, w).as_text()
print('algorithm = "amx"' in text, jaxconv.conv(x, w)[0, 4, 0])
with pytest.raises(Exception, match="Linux refused this process the use of AMX"):
    jaxconv.conv(x, w, algorithm="amx").block_until_ready()
"""
    environment = {"JAXCONV_ISA": "wide", "JAXCONV_AUTOTUNE_FILE": str(tmp_path / "tuned.json")}
    output_of("-c", prelude + tuning, **environment)
    output = output_of("-c", prelude + refused, JAXCONV_TEST_REFUSE_AMX="1", **environment)
    assert output == "True 96\n"


def test_a_refusal_names_its_cause():
    x, w = jnp.ones((1, 8, 3), jnp.bfloat16), jnp.ones((3, 3, 4), jnp.bfloat16)
    with pytest.raises(ValueError, match="whole 32-bit words"):
        jaxconv.conv(x, w[:, :1, :3], groups=3, algorithm="amx")
    with pytest.raises(ValueError, match="bfloat16 or int8"):
        jaxconv.conv(np.float32(x), np.float32(w), algorithm="amx")
    backends.CPU.module.use_isa("baseline")
    with pytest.raises(ValueError, match="a CPU with AMX"):
        jaxconv.conv(x[:, 1:], w, algorithm="amx")


@pytest.mark.needs("x86_symbols")
def test_the_instructions_have_their_operands_in_intels_order():
    command = ["objdump", "-dC", "-M", "intel", "--no-show-raw-insn", backends.CPU.module.__file__]
    code = subprocess.check_output(command, text=True)
    for accumulator, product in (("float", "tdpbf16ps"), ("int", "tdpbssd")):
        kernel = re.search(rf"avx512::amx::multiply<{accumulator}, 2, 2>.*>:\n((?:.+\n)+)", code)[1]
        assert re.findall(rf"{product} tmm(\d),tmm(\d),tmm(\d)", kernel) == [
            (str(2 * m + n), str(4 + m), str(6 + n)) for m in range(2) for n in range(2)
        ]
        assert re.findall(r"tileloadd tmm(\d),\[\w+\+\w+\*4\]", kernel) == list("4675")
        assert re.findall(r"tilestored \[\w+\+\w+\*4\],tmm(\d)", kernel) == list("0123")
