"""`keep_memory` changes a whole process, so each test has its own."""

import platform

import pytest
from checks import output_of

import jaxconv

PRELUDE = """
import resource, jax, jax.numpy as jnp, jaxconv

@jax.jit
def step(x):
    y = jaxconv.conv(x, jnp.ones((1, 1, 64)))
    return jaxconv.conv(y, jnp.ones((1, 64, 1)))[0, 0]

def usage_after(sizes):
    for mebibytes in sizes:  # of the temporary y
        step(jnp.ones((mebibytes << 12, 1))).block_until_ready()
    peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt, int(peak.split()[1]) >> 10
"""

pytestmark = pytest.mark.needs("glibc")


def test_a_step_takes_no_page_faults_and_importing_changes_nothing():
    code = """
before, _ = usage_after([128] * 4)
print(usage_after([128] * 10)[0] - before)
"""
    kept = output_of("-c", f"{PRELUDE}assert jaxconv.keep_memory() and jaxconv.keep_memory(){code}")
    assert 4 * int(kept) < int(output_of("-c", PRELUDE + code))


def test_a_loop_keeps_to_one_block_however_the_heap_is_aligned():
    code = """
jax.config.update("jax_cpu_enable_async_dispatch", False)  # so a result is freed at once
jaxconv.keep_memory()
widen = jax.jit(lambda x: jaxconv.conv(x, jnp.ones((1, 1, 64))))
held = []
for mebibytes in range(33, 49):
    x = jnp.ones((mebibytes << 12, 1))
    held.append(widen(x).block_until_ready())  # so the next size starts elsewhere
    addresses = [widen(x).block_until_ready().unsafe_buffer_pointer() for _ in range(20)]
    print(len(set(addresses[10:])))
"""
    blocks = [int(line) for line in output_of("-c", PRELUDE + code).split()]
    assert blocks == [1] * 16


def test_memory_stays_bounded_over_many_shapes():
    code = """
jaxconv.keep_memory()
_, before = usage_after([1])
print(usage_after([*range(40, 257, 12), *range(250, 40, -30)] * 2)[1] - before)
"""
    # The sizes add up to 8 GiB. The programs themselves take some tens of MiB.
    assert 200 < int(output_of("-c", PRELUDE + code)) < 2.5 * 256


def test_it_says_when_it_is_too_late():
    jaxconv.conv([1.0], [[1.0]])
    with pytest.warns(UserWarning, match="no effect.* before JAX makes its first array"):
        assert not jaxconv.keep_memory()


def test_it_says_when_the_library_is_not_glibc(monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))
    with pytest.warns(UserWarning, match="not glibc"):
        assert not jaxconv.keep_memory()
