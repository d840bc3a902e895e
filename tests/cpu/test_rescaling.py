"""The epilogue takes the sums of int8 to real values and to bytes, with a program's bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_exact, eligible_by_pass, in_one_program, one_pass

import jaxconv
from jaxconv import accelerate
from jaxconv._runtime import backends
from jaxconv._tools.case import Case

pytestmark = pytest.mark.in_int8

PROBLEMS = {
    "ragged columns, odd in number": "2x17x15x8 k3 o37 p1",
    "halved panels": "2x9x11x64 o23",
    "slices and rounds": "1x5x5x2700 k3 o48 p1",
    "groups, and phases that overhang": "2x21x19x48 k3 o36 g3 s2 p1",
    "one input": "3x12x12x1 k3 o32 p1",
    "one output": "1x40x50x1 k5 p2",
    "three channels": "2x20x30x3 k5 g3 p2",
    "depthwise, in two lines": "2x13x45x36 k3 g36 p1",
    "depthwise, in blocks": "1x9x300x1204 k3 g1204 p1",
    "depthwise, in phases": "2x15x16x32 k3 g32 s2 p1",
    "four axes": "2x3x3x4x5x3 k2",
}


def with_a_zero_point(xp, y, scale, shift, step):
    real = xp.maximum(y * scale + shift, 0)
    return xp.clip(xp.round(real / step) + 3, 0, 255).astype(np.uint8)


def clipped_first(xp, y, scale, shift, step):
    return xp.round(xp.clip(y * scale[0], -127, 127)).astype(np.int8)


def leaky(xp, y, scale, shift, step):
    real = y * scale
    real = xp.where(real >= 0, real, 0.25 * real)
    return xp.clip(xp.round(real / step[0]) + shift, -128, 127).astype(np.int8)


def to_floats(xp, y, scale, shift, step):
    return xp.minimum(xp.maximum(y * scale + shift, 0), 6)


def with_limits_that_cross(xp, y, scale, shift, step):
    return xp.minimum(xp.maximum(xp.round(y * scale), 5), -3).astype(np.int8)


def with_a_limit_between_integers(xp, y, scale, shift, step):
    return xp.round(xp.clip(y * scale, -2.75, 6.75)).astype(np.int8)


def cut_towards_zero(xp, y, scale, shift, step):
    return xp.clip(y * scale, -128, 127).astype(np.int8)


def with_a_second_result(xp, y, scale, shift, step):
    return clipped_first(xp, y, scale, shift, step), y


ABSORBED = [with_a_zero_point, clipped_first, leaky, to_floats, with_limits_that_cross]
LEFT = [with_a_limit_between_integers, cut_towards_zero, with_a_second_result]


def factors(channels):
    """Products are exact, and have ties. Quotients are rounded."""
    n = np.arange(channels)
    return np.float32([2.0 ** (2 - n % 7), n % 5 * 1.5 - 3, 0.3 + n % 11])


def check(name, text, algorithms, tails):
    """Returns how many tails the epilogue absorbed."""
    case = Case.parse(text)
    arrays = case.integers(np.int8)
    sums = np.float32(case.expected(*arrays)[name == "dgrad"])
    rows = list(factors(sums.shape[-1]))

    def run(item, arrays, rows):
        # Equal passes would be merged.
        arrays = jax.lax.optimization_barrier((arrays, calls.index(item)))[0]
        return item[1](jnp, jnp.float32(one_pass(name, case, *arrays, algorithm=item[0])), *rows)

    calls = [(algorithm, tail) for algorithm in algorithms for tail in tails]
    before = backends.CPU.module.absorbed_tails()
    fused = accelerate(run)
    for (algorithm, tail), found in in_one_program(fused, calls, arrays, rows):
        expected = tail(np, sums, *rows)
        for ours, right in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
            np.testing.assert_array_equal(ours, right, f"{algorithm}, {tail.__name__}", strict=True)
    return backends.CPU.module.absorbed_tails() - before


@pytest.mark.sampled(3)
@pytest.mark.parametrize("pass_", ["fprop", "dgrad"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_every_kernel(isa, name, pass_):
    algorithms = eligible_by_pass(Case.parse(PROBLEMS[name]), np.int8)[pass_]
    tails = [with_a_zero_point, to_floats]
    assert check(pass_, PROBLEMS[name], algorithms, tails) == len(tails) * len(algorithms)


@pytest.mark.parametrize("text", ["2x9x9x16 k3 o21 p1", "2x9x16x24 k3 g24 p1"])
def test_it_takes_only_what_it_can_do_exactly(isa, text):
    assert check("fprop", text, ["auto"], ABSORBED) == len(ABSORBED)
    check("fprop", text, ["auto"], LEFT)


@pytest.mark.parametrize("groups", [1, 32])
def test_nan_becomes_zero_and_infinity_saturates(isa, groups):
    x = np.ones((1, 20, 20, 32), np.int8)
    w = np.ones((1, 1, 32 // groups, 32), np.int8)
    payload = np.uint32(0x7FC000FF).view(np.float32)
    scale = np.float32([np.nan, payload, np.inf, -np.inf, 1e30, -1e30, 0, -np.nan] * 4)
    options = {"groups": groups, "out_dtype": np.int8, "out_zero_point": 9}
    before = backends.CPU.module.absorbed_tails()
    y = np.asarray(jaxconv.quantized_conv(x, w, scale, **options))
    assert backends.CPU.module.absorbed_tails() == before + 1
    assert_exact(y, np.broadcast_to([0, 0, 127, -128, 127, -128, 9, 0] * 4, x.shape), np.int8)


@pytest.mark.parametrize("activation", [None, "relu", "relu6"])
def test_one_step_for_all_channels_rounds_as_a_division_does(isa, activation):
    """The sums are multiples of about half a step, so half of them are near a tie."""
    x = np.arange(-128, 128).astype(np.int8).reshape(1, 256, 1)
    w = np.ones((1, 1, 64), np.int8)
    activate = {None: lambda y: y, "relu": jax.nn.relu, "relu6": jax.nn.relu6}[activation]

    @jax.jit
    def layer(scale, step, zero):
        options = {"out_scale": step, "out_zero_point": zero, "out_dtype": np.int8}
        return jaxconv.quantized_conv(x, w, scale, activation=activation, **options)

    limits = [
        np.nextafter(2.0**n, each, dtype=np.float32) for n in (-60, 60) for each in (0, np.inf)
    ]
    steps = [*np.exp(np.random.default_rng(0).uniform(-6, 3, 60)), 1 - 2.0**-24, *limits]
    for n, step in enumerate(np.float32(steps)):
        near = step * np.float32([0.5, 1.5, 3 / 14, 1e9]).repeat(16)
        scale = (near.view(np.int32) + np.arange(64, dtype=np.int32) % 16 - 8).view(np.float32)
        zero = n * 4 % 256 - 128 + n % 2
        expected = np.round(np.asarray(activate(x * scale)) / step) + zero
        assert_exact(layer(scale, step, zero), expected.clip(-128, 127), np.int8, str(step))


def test_a_place_in_a_program_reads_its_factors_anew():
    x, w = np.ones((1, 20, 20, 16), np.int8), np.ones((1, 1, 16, 16), np.int8)

    @jax.jit
    def layer(scale, step, zero):
        options = {"out_scale": step, "out_zero_point": zero, "out_dtype": np.int8}
        return jaxconv.quantized_conv(x, w, scale, **options)

    assert [layer(*each).max() for each in ((1.0, 2.0, 1), (3.0, 4.0, -20))] == [9, -8]
