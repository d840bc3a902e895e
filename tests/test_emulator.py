"""The emulator catches what it is there to catch."""

import jax
import numpy as np
import pytest
from cases import Case
from checks import three_passes

import jaxconv
from jaxconv import _native

pytestmark = pytest.mark.on_emulator


@pytest.fixture
def emulator():
    return _native.EMULATOR.module


@pytest.mark.parametrize("backwards", [False, True])
def test_barriers_and_shuffles(emulator, backwards):
    emulator.run_backwards(backwards)
    assert emulator.run_probe("barrier", 96, 384) == [*range(32), *range(64)]
    assert emulator.run_probe("shuffle", 64, 0) == [lane ^ 3 for lane in range(64)]


def test_a_missing_barrier_reads_nan_in_one_of_the_orders(emulator):
    assert not np.isnan(emulator.run_probe("missing_barrier", 64, 256)).any()
    emulator.run_backwards(True)
    assert np.isnan(emulator.run_probe("missing_barrier", 64, 256)[32:]).all()


@pytest.mark.parametrize("probe", ["divergent_barrier", "divergent_shuffle"])
def test_deadlock_is_reported(emulator, probe):
    with pytest.raises(RuntimeError, match="deadlock"):
        emulator.run_probe(probe, 64, 0)


@pytest.mark.parametrize(
    ("threads", "shared_bytes", "message"),
    [(1056, 0, "1024 threads"), (32, 300_000, "shared memory")],
)
def test_launch_limits(emulator, threads, shared_bytes, message):
    with pytest.raises(RuntimeError, match=message):
        emulator.run_probe("shuffle", threads, shared_bytes)


def test_calls_from_jax_launch_the_kernels_and_ignore_their_order(emulator):
    case = Case.parse("4x30x30x2 k3 p1")
    results = []
    for backwards in (False, True):
        emulator.run_backwards(backwards)
        before = emulator.launch_count()
        results.append([np.asarray(each).tobytes() for each in three_passes(case, *case.floats())])
        assert emulator.launch_count() - before == 4  # wgrad's splits take one more
    assert results[0] == results[1]


def test_a_cuda_error_reaches_python(emulator):
    emulator.fail_next_launch()
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"jaxconv: .*failed: .*told to fail"):
        np.asarray(jaxconv.conv(np.ones((4, 1)), np.ones((3, 1, 1))))
    assert jaxconv.conv(np.ones((4, 1)), np.ones((3, 1, 1))).sum() == 10
