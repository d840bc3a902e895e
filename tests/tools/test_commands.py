"""`python -m jaxconv check` and `info`."""

import json
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from checks import EMULATOR, cuobjdump, has_amx, output_of, python, spoil

import jaxconv
from jaxconv._tools.check import command, worker


@pytest.mark.parametrize(
    "options",
    [["--problem", "2x9x8x4 k3 g2 p1"], pytest.param([], marks=pytest.mark.long)],
    ids=["one_problem", "whole"],
)
def test_check_passes_every_algorithm_of_the_cpu(options):
    run = python("-m", "jaxconv", "check", *options)
    assert run.returncode == 0, run.stdout + run.stderr
    lines = run.stdout.splitlines()[1 : 1 + len(worker.SUBJECTS)]
    rows = {words[0]: words[1] for words in map(str.split, lines)}
    absent = ["mma", "wgmma", "pooling", "clock", *["amx"] * (not has_amx(""))]
    assert rows == dict.fromkeys(worker.SUBJECTS, "ok") | dict.fromkeys(absent, "absent")


def test_check_takes_the_problem_of_a_bug_report():
    options = {
        "padding": [(2, 0), (1, 1)],
        "padding_mode": "reflect",
        "stride": (1, 2),
        "groups": 2,
    }
    problem = jaxconv.explain(np.ones((2, 3, 7, 6, 4)), np.ones((3, 2, 2, 6)), **options).problem
    assert problem == "6x7x6x4 k3x2 o6 s1x2 p2:0,1 g2 reflect"
    row = output_of("-m", "jaxconv", "check", "direct", "--problem", problem).splitlines()[1]
    assert row.split()[:3] == ["direct", "ok", "30"]


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_one_wrong_element_is_reported(monkeypatch, capsys, algorithm):
    spoil(monkeypatch, algorithm)
    worker.check(algorithm, jax.devices("cpu")[0])
    row = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert row["status"] == "WRONG"
    assert row["detail"].startswith(f"1 of 38896 elements in {algorithm} fprop, float32 '2x13x")
    jax.clear_caches()


def kernel_names(mangled):
    """Without their namespaces and parameters, which the two compilers write differently."""
    readable = subprocess.check_output(["c++filt"], input="\n".join(mangled), text=True)
    plain = re.sub(
        r"\(anonymous namespace\)::|\w+::|^void |\(\w*Params\)$|\(Logical\)$| ",
        "",
        readable,
        flags=re.M,
    )
    return {re.sub(r"\(\w+\)$", "", line) for line in plain.splitlines()}


@pytest.mark.on_emulator
@pytest.mark.needs("cuda_build")
@pytest.mark.needs("cuda_tools")
@pytest.mark.usefixtures("x64")
def test_check_launches_every_compiled_kernel():
    EMULATOR.emulate("sm_90")
    emulator, device = EMULATOR.module, jax.devices("cpu")[0]
    emulator.set_options(last_blocks=-1)
    emulator.take_counts()
    for subject in worker.KERNELS:
        for batch in worker.batches(subject, device):
            jax.block_until_ready(batch.results())
    emulator.set_options()
    for subject in worker.SUBJECTS[len(worker.KERNELS) :]:
        worker.check(subject, device)

    offsets = emulator.take_counts()["launched"]
    symbols = re.findall(
        r"^(\w+) [tT] (\S+)$", subprocess.check_output(["nm", emulator.__file__], text=True), re.M
    )
    launched = kernel_names(name for offset, name in symbols if int(offset, 16) in offsets)
    compiled = kernel_names(re.findall(r"Function (\S+):", cuobjdump("-res-usage")))
    assert len(compiled) > 200
    assert compiled - launched == set()


@pytest.mark.parametrize(
    ("ending", "timeout", "status", "detail"),
    [
        ("os.kill(os.getpid(), 9)", 60, "CRASHED", "Killed, in bfloat16"),
        ("raise ValueError('no luck')", 60, "FAILED", "ValueError: no luck, in bfloat16"),
        ("signal.pause()", 2, "TIMED OUT", "no end after 2 s"),
    ],
)
def test_a_worker_that_dies_or_hangs_is_reported(monkeypatch, ending, timeout, status, detail):
    line = json.dumps({"device": "card", "checked": 4, "status": "running", "detail": "bfloat16"})
    code = f"import os, signal; print({line!r}, flush=True); {ending}"
    monkeypatch.setattr(command, "WORKER", [sys.executable, "-c", code])
    (row,) = command.rows_for("direct", timeout)
    assert row["status"] == status
    assert row["detail"].startswith(detail)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["direct", "--timeout", "0.01"], "cannot be trusted"),
        (["--problem", "2x9x4 k3 q2"], "is not a problem such as"),
        (["fft"], "algorithms are direct, "),
        (["--timeout", "nan"], "positive number"),
    ],
)
def test_check_fails_loudly(arguments, message):
    run = python("-m", "jaxconv", "check", *arguments)
    assert run.returncode == 1
    assert message in run.stderr


@pytest.mark.parametrize("platforms", ["cpu", "none"])
def test_info_works_even_if_jax_cannot_start(autotune_file, platforms):
    autotune_file.parent.mkdir(parents=True)
    autotune_file.write_text('{"version": 7}')
    run = python("-m", "jaxconv", "info", JAXCONV_ISA="baseline", JAX_PLATFORMS=platforms)
    assert run.returncode == 0, run.stderr
    facts = (f"jaxconv {jaxconv.__version__}", f"jax {jax.__version__}", "cores, baseline")
    for fact in (*facts, "JAXCONV_ISA=baseline", "format version 7"):
        assert fact in run.stdout
    assert ("JAX cannot start" in run.stdout) == (platforms == "none")
