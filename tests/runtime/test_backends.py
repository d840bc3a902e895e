"""Loading the back ends, and the switches that choose among them."""

import typing

import pytest
from checks import ROOT, output_of, python

from jaxconv._api import arguments
from jaxconv._core.problem import Pass
from jaxconv._runtime import backends, devices

EXPLAIN = "import jaxconv; print(jaxconv.explain([[1.0]], [[1.0]]), jaxconv.conv([2.0], [[3.0]]))"


@pytest.mark.parametrize(
    ("environment", "output"),
    [
        ({"JAXCONV_ISA": "baseline"}, "cores, baseline"),
        pytest.param({"JAXCONV_EMULATE": "sm_90"}, "emulator", marks=pytest.mark.needs("emulator")),
    ],
)
def test_switches(environment, output):
    printed = output_of("-c", EXPLAIN, **environment)
    assert output in printed
    assert "[6.]" in printed


@pytest.mark.parametrize("name", ["JAXCONV_ISA", "JAXCONV_EMULATE"])
def test_unknown_switch_values_are_refused(name):
    last_line = python("-c", "import jaxconv", **{name: "z80"}).stderr.splitlines()[-1]
    assert last_line.startswith(f"ValueError: {name}")
    assert "z80" in last_line


def test_an_older_jaxlib_is_refused():
    backends.check_jaxlib(built_with="0.10.2", running="0.11.0.dev20260101")
    with pytest.raises(ImportError, match=r"against jaxlib 0\.11\.2 .* older jaxlib 0\.10\.2"):
        backends.check_jaxlib(built_with="0.11.2", running="0.10.2")


def test_importing_starts_no_back_end_and_loads_no_flax():
    code = "import sys, jax, jaxconv; jax.config.update('jax_num_cpu_devices', 3); "
    code += "print(jax.device_count(), 'flax' in sys.modules, jaxconv.nnx.Conv.__name__)"
    assert output_of("-c", code) == "3 False Conv\n"


def test_the_names_that_editors_offer_are_the_kernels_own():
    module = backends.CPU.module
    assert typing.get_args(arguments.AlgorithmName) == arguments.ALGORITHMS
    assert typing.get_args(arguments.Activation) == module.activations
    assert typing.get_args(arguments.PassName) == module.passes == tuple(Pass.__members__)


def test_every_algorithm_has_a_folder():
    folders = {each.name for each in ROOT.glob("cpp/*/algorithms/*") if each.is_dir()}
    assert folders >= set(arguments.KERNELS)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, None),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu.max": "450000 100000\n"}, 5),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "50000\n"}, 2),
        ({"cpu.max": "max 100000\n", "jobs/7/cpu.max": "300000 100000\n"}, 3),
        ({"jobs/cpu.max": "200000 100000\n", "jobs/7/cpu.max": "300000 100000\n"}, 2),
        ({"jobs/8/cpu.max": "100000 100000\n"}, None),
        ({"cpu/old/cpu.cfs_quota_us": "400\n", "cpu/old/cpu.cfs_period_us": "100\n"}, 4),
    ],
)
def test_a_containers_quota_is_read(tmp_path, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files["proc/self/cgroup"] = "5:cpuset:/jobs/8\n4:cpu,cpuacct:/old\n0::/jobs/7\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert devices.cpu_quota(tmp_path) == cores
