"""`keep_memory` changes a whole process, so each test has its own."""

import ctypes.util
import os
import sys

import pytest
from checks import ROOT, output_of

import jaxconv
from jaxconv._runtime import memory

PRELUDE = """
import resource, threading, jax, jax.numpy as jnp, numpy as np, jaxconv
from jaxconv._runtime.backends import CPU

@jax.jit
def step(x):
    y = jaxconv.conv(x, jnp.ones((1, 1, 64)))
    return jaxconv.conv(y, jnp.ones((1, 64, 1)))[0, 0]

def run(sizes):
    for mebibytes in sizes:  # of the temporary y
        step(jnp.ones((mebibytes << 12, 1))).block_until_ready()

def faults_in_a_step(*sizes):
    run(4 * sizes)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    run(10 * sizes)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before) // 10

def mebibytes(name):
    return next(int(x.split()[1]) >> 10 for x in open("/proc/self/status") if x.startswith(name))
"""
# Even with huge pages, a fresh block of 128 MiB takes over 64 faults.
BEFORE_AND_AFTER = """
threads = [threading.Thread(target=lambda: bytearray(1 << 12)) for _ in range(4)]
[each.start() for each in threads]
before = faults_in_a_step(128)
assert jaxconv.keep_memory() and jaxconv.keep_memory()
print(before, faults_in_a_step(128), faults_in_a_step(300, 100))
"""

pytestmark = pytest.mark.needs("glibc")


def check_faults(printed):
    before, alone, in_turns = map(int, printed.split())
    assert max(alone, in_turns) < 16 < 64 <= before


def test_steps_stop_faulting_although_threads_and_jax_have_started():
    check_faults(output_of("-c", PRELUDE + BEFORE_AND_AFTER))


@pytest.mark.needs("jemalloc")
def test_it_works_beside_jemalloc():
    preloaded = {"LD_PRELOAD": ctypes.util.find_library("jemalloc")}
    check_faults(output_of("-c", PRELUDE + BEFORE_AND_AFTER, **preloaded))


def test_it_works_in_an_ipython_kernel(tmp_path):
    from jupyter_client import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=ROOT, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    client, printed = manager.client(), []
    try:
        client.start_channels()
        client.wait_for_ready(120)
        reply = client.execute_interactive(
            PRELUDE + BEFORE_AND_AFTER,
            timeout=300,
            output_hook=lambda message: printed.append(message["content"].get("text", "")),
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    check_faults("".join(printed))


def test_memory_stays_bounded_and_what_is_not_reused_goes_back():
    code = """
jaxconv.enable()
run([1])
start = mebibytes("VmRSS")
run([*range(40, 257, 12), *range(250, 40, -30)] * 2)  # which add up to 8 GiB
print(mebibytes("VmHWM") - start, CPU.module.kept_bytes() >> 20)

for make in (lambda: [np.ones(1 << 23) for _ in range(16)], lambda: jnp.ones(1 << 28)):
    before = mebibytes("VmRSS")
    jax.block_until_ready(make())
    run([1] * 3)
    print(mebibytes("VmRSS") - before)
"""
    peak, kept, after_numpy, after_jax = map(int, output_of("-c", PRELUDE + code).split())
    assert 40 < kept <= 2.1 * 256
    assert 200 < peak < 2.5 * 256  # the programs themselves take some tens of MiB
    assert max(after_numpy, after_jax) < 50


def test_kept_blocks_are_given_up_before_an_allocation_fails():
    code = """
jaxconv.enable()
ones = jax.jit(lambda mebibytes: jnp.ones(mebibytes << 18), static_argnums=0)
for each in (1000, 700):
    ones.lower(each).compile()
ones(1).block_until_ready()
limit = (mebibytes("VmSize") + 1400) << 20
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for each in (1000, 1000, 1000, 700, 1000, 700, 1000):
    print(ones(each).block_until_ready().size >> 18)
"""
    assert output_of("-c", PRELUDE + code).split()[-4:] == ["700", "1000"] * 2


def test_little_is_kept_while_sizes_keep_changing():
    code = """
{start}
layer = jax.jit(lambda x, w: jaxconv.conv(jaxconv.conv(x, w), w))
w = jnp.ones((3, 3, 32, 32))
for width in [*range(200, 2401, 200)] * 2:
    layer(jnp.ones((1, 160, width, 32)), w).block_until_ready()
print(mebibytes("VmHWM"))
"""
    starts = "", "jaxconv.keep_memory()"
    plain, kept = (int(output_of("-c", PRELUDE + code.format(start=each))) for each in starts)
    assert kept < plain + 80


def test_it_says_when_it_does_not_work(monkeypatch):
    monkeypatch.setattr("jaxlib.__path__", ["/no/such/folder"])
    monkeypatch.setattr(memory, "_obstacle", memory._obstacle.__wrapped__)
    with pytest.warns(UserWarning, match="no effect.* cannot be redirected"):
        assert not jaxconv.keep_memory()
    try:
        jaxconv.enable()  # A warning would be an error.
    finally:
        jaxconv.disable()
