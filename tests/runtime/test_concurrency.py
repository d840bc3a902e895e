"""No deadlock, the same bits each time, and no growth in memory."""

import concurrent.futures
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import ROOT, assert_trees_exact, eligible_by_pass, integers, one_pass, output_of
from programs import conv

import jaxconv
from jaxconv._tools.case import Case


def independent_calls(case):
    """In one program they run on the pool's own threads, where waiting would deadlock."""
    calls = [
        (name, each)
        for name, able in eligible_by_pass(case).items()
        for each in able
        if each != "direct"
    ]
    return jax.jit(
        lambda *arrays: [one_pass(name, case, *arrays, algorithm=each) for name, each in calls]
    )


def test_a_place_in_a_program_keeps_nothing_of_an_earlier_calls_arrays():
    def block(x, w, residual, bias):
        return jax.nn.relu(conv(x, w) + bias + residual) * residual

    ours = jax.jit(jaxconv.accelerate(block, algorithm="native"))
    for seed in range(3):
        x, w, other, bias = jax.device_put(integers(seed, (2, 9, 16), (3, 16, 16), (2, 9, 16), 16))
        # At first one array is two operands, so its address does not tell which it is.
        arrays = x, w, other if seed else x, bias
        assert_trees_exact(ours(*arrays), block(*arrays))


def digest(results):
    return hash(b"".join(np.asarray(each).tobytes() for each in jax.tree.leaves(results)))


@pytest.mark.parametrize("text", ["4x24x24x16 k3 p1", "8x24x24x32 k3 g32 p1"])
def test_many_threads_get_the_same_bits(backend, text):
    emulated = backend.backend == "emulator"
    case = Case.parse("2x20x20x3 k3 p1" if emulated else text)
    arrays, program = list(map(jnp.asarray, case.floats())), independent_calls(case)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        digests = pool.map(lambda _: digest(program(*arrays)), range(8 if emulated else 64))
        assert len(set(digests)) == 1


PRELUDE = """
import os, resource, sys
sys.path += ["tests/support", "tests/runtime"]
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{cores}])
import jax, jax.numpy as jnp, numpy as np
jax.config.update("jax_num_cpu_devices", {devices})
import checks, jaxconv
jaxconv._runtime.backends.CPU.module.limit_threads({devices} + {cores})
from jaxconv._tools.case import Case
from test_concurrency import digest, independent_calls
"""


def run_with(cores, devices, code):
    return output_of("-c", PRELUDE.format(cores=cores, devices=devices) + code)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("cores", "devices"), [(1, 1), (1, 8), (2, 16)])
def test_few_cores_and_many_devices(cores, devices):
    code = """
case = Case.parse("16x24x24x16 k3 p1")
program = independent_calls(case)
copies = [jax.device_put(case.floats(), device) for device in jax.devices()]
in_flight = [program(*arrays) for arrays in copies * 3]
assert len(set(map(digest, in_flight))) == 1

batch = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "batch"), jax.P("batch"))
x, w, dy = case.integers()
step = jax.jit(lambda *arrays: checks.three_passes(case, *arrays, precision="highest"))
results = step(jax.device_put(x, batch), w, jax.device_put(dy, batch))
for result, expected in zip(results, case.expected(x, w, dy)):
    checks.assert_exact(result, expected)
print("finished")
"""
    assert run_with(cores, devices, code) == "finished\n"


@pytest.mark.parametrize("calls", [2000, pytest.param(10_000, marks=pytest.mark.long)])
def test_memory_does_not_grow(calls):
    code = f"""
case = Case.parse("2x12x16x16 k3 p1")
arrays, program = list(map(jnp.asarray, case.floats())), independent_calls(case)

def resident_after(calls):
    for _ in range(calls):
        jax.block_until_ready(program(*arrays))
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

before = resident_after(500)
print(resident_after({calls}) - before)
"""
    # Each call of the program is over a dozen of ours, so 32 bytes lost in each would show.
    assert int(run_with(2, 1, code)) < calls * (4 << 20) / 10_000


COUNT_REQUESTS = """
import ctypes, jax, jaxconv, numpy as np
from jaxconv._runtime import backends
from jaxconv._tools.bench.models import in_flax, networks
jaxconv.enable(keep_memory=False)  # That would count what XLA allocates.
counter = ctypes.CDLL(None)
maps = (line.split() for line in open("/proc/self/maps"))
code = next(m[0] for m in maps if m[-1] == backends.CPU.module.__file__ and "x" in m[1])
counter.watch(*(ctypes.c_size_t(int(each, 16)) for each in code.split("-")))

def network(nn, x):
    x = nn.max_pool(nn.activate("relu", nn.batch_norm(nn.conv(x, 32, 3))), 2)
    x = nn.conv(x, 32, 3)  # The next has its shape, and so its place, but another prepared filter.
    x = nn.activate("silu", nn.batch_norm(nn.conv(nn.conv(x, 32, 3), 32, 5, 1, 32)))
    return nn.dense(nn.mean(nn.conv(nn.conv(x, 24, 3, 2), 160, 1)), 1000)

for trains in (False, True):
    x = np.random.default_rng(0).standard_normal((1 + trains, 64, 64, 3), np.float32)
    step = in_flax.step(networks.Network(network, 0, 0, 0), x, trains, is_frozen=not trains)
    counts = [(step.run(), counter.take_requests())[1] for _ in range(100)]
    print(counts[0] > 0, min(counts))

layer = lambda x, w, b: jax.numpy.tanh(jaxconv.conv(jax.nn.relu(jaxconv.conv(x, w) * b + b), w))
ensemble = jax.jit(jax.vmap(layer))
arrays = [np.ones(each, np.float32) for each in ((3, 1, 24, 24, 16), (3, 3, 3, 16, 16), (3, 16))]
counts = [(ensemble(*arrays).block_until_ready(), counter.take_requests())[1] for _ in range(100)]
print(counts[0] > 0, min(counts))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it preloads a library")
def test_a_call_allocates_nothing_and_takes_no_lock(tmp_path):
    """Each thread does both when it first meets a place, so only the best run counts."""
    source, library = ROOT / "tests/native/allocation_counter.cpp", tmp_path / "counter.so"
    subprocess.run(["c++", "-std=c++20", "-shared", "-fPIC", source, "-o", library], check=True)
    assert output_of("-c", COUNT_REQUESTS, LD_PRELOAD=str(library)) == "True 0\n" * 3


def test_scratch_memory_does_not_grow_with_the_image():
    code = """
def peak_beyond_arrays(side):
    case = Case.parse(f"1x{side}x{side}x4 k3 p1")
    arrays = [jnp.ones(shape).block_until_ready() for shape in (case.x, case.w, case.y)]
    for name, able in checks.eligible_by_pass(case).items():
        for algorithm in able[1:]:
            checks.one_pass(name, case, *arrays, algorithm=algorithm).block_until_ready()
    peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
    return 1024 * int(peak.split()[1]) - 3 * arrays[0].nbytes

before = peak_beyond_arrays(100)
print(peak_beyond_arrays(3000) - before)
"""
    # One more copy of the image would be 137 MiB, and an im2col matrix nine times that.
    assert int(run_with(2, 1, code)) < 64 << 20


def test_the_scheduler_is_clean_under_thread_sanitizer(tmp_path):
    sources = [ROOT / "tests/native/scheduler_stress.cpp", ROOT / "cpp/cpu/support/parallel.cc"]
    options = ["-std=c++20", "-O1", "-g", "-fsanitize=thread", f"-I{ROOT / 'cpp'}"]
    program = tmp_path / "stress"
    subprocess.run(["c++", *options, *sources, "-o", program], check=True)

    def run(*arguments):
        # GCC 12's runtime cannot start where addresses are randomised with many bits.
        fixed = (
            ["setarch", "-R"]
            if subprocess.run(["setarch", "-R", "true"], check=False).returncode == 0
            else []
        )
        return subprocess.run(
            [*fixed, program, *arguments], capture_output=True, text=True, timeout=300, check=False
        )

    clean = run()
    assert (clean.returncode, clean.stdout, clean.stderr) == (0, "4800 loops passed\n", "")
    assert "ThreadSanitizer: data race" in run("race").stderr
