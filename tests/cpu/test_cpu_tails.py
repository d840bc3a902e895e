"""Every kernel of fprop and dgrad hands each element of its result to the tail, once."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import (
    assert_trees_exact,
    check_tail,
    eligible_by_pass,
    in_one_program,
    integers,
    lowered,
)
from programs import assert_close, conv, kernels_in, normal

import jaxconv
from jaxconv import accelerate
from jaxconv._runtime import backends
from jaxconv._tools.case import Case

PROBLEMS = {
    "one pixel": "3x1x1x40 o70",
    "regions of several samples": "9x5x5x24 k1 o300",
    "regions of a sample, and ragged columns": "2x47x51x8 k3 o37 p1",
    "long sums": "1x40000x3 o5",
    "slices and rounds": "2x7x7x700 k3 o48 p1",
    "groups, and phases that overhang": "2x21x19x48 k3 o36 g3 s2 p1",
    "depthwise, in blocks": "2x37x39x404 k3 g404 p1",
    "depthwise, in lines": "3x20x37x20 k3 g20 d2 p2",
    "depthwise, in two lines": "2x13x45x36 k5 g36 p2",
    "halved panels": "2x9x11x24 o40",
    "depthwise, in phases": "2x15x16x32 k3 g32 s2 p1",
    "depthwise with one tap": "2x9x9x20 g20",
    "batches of tiles that span samples": "7x18x22x32 k3 o40 p1",
    "dilated tiles of a volume": "2x7x9x13x16 k3 d1x2x2 p2",
    "a border": "2x9x40x2 k3 p1 circular",
    "four axes": "2x3x3x4x5x2 k2",
}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("pass_", ["fprop", "dgrad"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_every_kernel(isa, name, pass_, dtype):
    text = PROBLEMS[name]
    check_tail(pass_, text, dtype, eligible_by_pass(Case.parse(text), dtype)[pass_])


def test_the_sums_are_the_same_each_time():
    sums = jax.jit(accelerate(lambda x, w: jnp.square(conv(x, w)).sum((0, 1, 2))))
    arrays = normal(0, (4, 56, 56, 32), (1, 1, 32, 96))
    assert len({np.asarray(sums(*arrays)).tobytes() for _ in range(20)}) == 1


@pytest.mark.parametrize("axes", [(0, 1), (2,)])
def test_a_long_sum_of_equal_terms_is_accurate(isa, axes):
    shape = (2, 300_000, 2) if axes == (0, 1) else (1, 2, 300_000)
    x, w = np.full((*shape[:2], 1), 0.7, np.float32), np.ones((1, 1, shape[2]), np.float32)
    sums = jax.jit(accelerate(lambda x, w: conv(x, w).sum(axes), algorithm="native"))(x, w)
    np.testing.assert_allclose(sums, 0.7 * np.prod([shape[axis] for axis in axes]), 1e-5)


@pytest.mark.parametrize(
    "text", ["3x9x11x5 k3 o37 p1", "2x40x41x8 o300", "2x21x19x20 k3 g20 p1", "2x5x5x300 k3 o64 p1"]
)
def test_the_sums_of_int8_are_rescaled_in_place_and_their_peaks_found(isa, text):
    case = Case.parse(text)
    x, w, dy = (each * 42 for each in case.integers(np.int8))
    (scale,) = normal(0, case.y[-1:])

    def rescaled(sums):
        y = sums.astype(np.float32) * scale
        return y, jnp.abs(y).max((1, 2, 3)), y.max((0, 1, 2)), (y / 999).astype(np.int8)

    def layer(algorithm, x, w):
        return rescaled(jaxconv.conv(x, w, algorithm=algorithm, **case.options))

    expected = jax.jit(rescaled)(case.expected(x, w, dy)[0].astype(np.int32))
    names = eligible_by_pass(case, np.int8)["fprop"]
    for _, found in in_one_program(accelerate(layer), names, x, w):
        assert_trees_exact(found[:3], expected[:3])
        np.testing.assert_allclose(found[3], expected[3], 0, 1)  # XLA multiplies by 1 / 999
    text = lowered(accelerate(functools.partial(layer, "implicit_gemm")), x, w)
    assert "xi32>" not in text
    assert "stablehlo.abs" not in text


@pytest.mark.parametrize("width", [3, 32])
def test_a_peak_keeps_nan_and_infinities(isa, width):
    x = -1 - np.abs(np.array(normal(0, (4, 700, width))[0]))
    x[0, 5, 0] = x[1, -1, -1] = np.nan
    x[2, 77, 1], x[3, :, 2] = np.inf, -np.inf

    w = np.eye(width, dtype=np.float32)[None]

    def peaks(x):
        return (jaxconv.conv(jnp.ones_like(x), w, algorithm="implicit_gemm/channels") * x).max(1)

    ours = accelerate(peaks)
    assert "stablehlo.reduce" not in lowered(ours, x)
    np.testing.assert_array_equal(jax.jit(ours)(x), np.max(x, 1))


# What a register tile can apply itself, and what only looks like that.
SHORT_TAILS = [
    lambda y, a, b, c: (y - a) * b + c,
    lambda y, a, b, c: jax.nn.relu6(c + b * (y - a)),
    lambda y, a, b, c: jax.nn.relu(a * y + b),
    lambda y, a, b, c: jnp.maximum(0, a + y),
    lambda y, a, b, c: y * a,
    lambda y, a, b, c: (a - y) * b + c,
    lambda y, a, b, c: (y + a) * b,
    lambda y, a, b, c: y + a + b,
    lambda y, a, b, c: jnp.minimum(y + a, 6),
    lambda y, a, b, c: jnp.clip(y + a, 0, 5),
    lambda y, a, b, c: jnp.maximum(y * a, 1),
    lambda y, a, b, c: y * a[:2, None, None, None] + b,
    lambda y, a, b, c: jax.nn.silu((y - a) * b + c),
    lambda y, a, b, c: (y + a) * jax.nn.sigmoid(y),
    lambda y, a, b, c: jax.nn.leaky_relu((y - a) * b + c, -3),
    lambda y, a, b, c: jnp.minimum(jax.nn.leaky_relu(y + a, 0.25), 6),
    lambda y, a, b, c: jnp.where((z := y + a) >= 0, z, 0.25 * y),
    lambda y, a, b, c: jnp.where((z := y + a) >= 1, z, 0.25 * z),
    lambda y, a, b, c: jnp.where((z := y + a) >= 0, y, 0.25 * z),
    lambda y, a, b, c: jnp.where(y >= 0, y, a * y),
    lambda y, a, b, c: jax.nn.relu((y - a) * b + c + whole(y)),
    lambda y, a, b, c: whole(y) + y,
    lambda y, a, b, c: jax.nn.relu(y + a) + whole(y),
    lambda y, a, b, c: y + whole(y)[:1],
    lambda y, a, b, c: y + y,
    lambda y, a, b, c: (z := jax.nn.silu(y * a + b), z.sum((1, 2)), z.max((1, 2)), z > 1),
    lambda y, a, b, c: (z := jax.nn.relu(y + a), (z * y).sum((1, 2))),
]


def whole(y):
    return np.float32(np.arange(y.size) % 7 - 3).reshape(y.shape)


@pytest.mark.parametrize(
    ("shape", "algorithm"),
    [((1, 1, 19, 19), "implicit_gemm"), ((3, 3, 1, 19), "depthwise"), ((3, 3, 19, 19), "winograd")],
)
def test_scales_shifts_and_bounds(isa, shape, algorithm):
    def tails(convolve, x, w, *tables):
        return [tail(convolve(x + i, w), *tables) for i, tail in enumerate(SHORT_TAILS)]

    ours = functools.partial(jaxconv.conv, groups=19 // shape[2], algorithm=algorithm)
    arrays = integers(0, (2, 9, 10, 19), shape, *[(19,)] * 3)
    fused = accelerate(functools.partial(tails, ours))
    assert kernels_in(fused, *arrays)["fused_fprop"] == len(SHORT_TAILS)
    assert_close(jax.jit(fused)(*arrays), jax.jit(functools.partial(tails, ours))(*arrays), 1e-6)


@pytest.mark.parametrize("algorithm", ["implicit_gemm", "winograd", "depthwise/sliding"])
@pytest.mark.parametrize(
    ("tail", "is_absorbed"),
    [
        (lambda y, a, x: jax.nn.relu(y + a), True),
        (lambda y, a, x: jax.nn.relu6(y * a + a), True),
        (lambda y, a, x: jax.nn.relu((y - a) * a + a + x), True),
        (lambda y, a, x: jax.nn.silu(y + a), True),
        (lambda y, a, x: jax.nn.leaky_relu(y + a, 0.2), True),
        (lambda y, a, x: jnp.abs(y + a) * x, False),
    ],
    ids=["a bias", "a scale", "a frozen block", "silu", "a leak", "something else"],
)
def test_the_epilogue_or_else_an_assembled_loop_runs_a_tail(isa, algorithm, tail, is_absorbed):
    groups = 32 if "depthwise" in algorithm else 1
    x, w, a = integers(0, (2, 12, 12, 32), (3, 3, 32 // groups, 32), 32)
    layer = accelerate(
        lambda x, w, a: tail(jaxconv.conv(x, w, groups=groups, algorithm=algorithm), a, x)
    )
    counters = backends.CPU.module.absorbed_tails, backends.CPU.module.assembled_runs
    before = [each() for each in counters]
    jax.jit(layer)(x, w, a).block_until_ready()
    has_loops = isa.variant.startswith("avx") and not is_absorbed
    assert [now() > old for now, old in zip(counters, before, strict=True)] == [
        is_absorbed,
        has_loops,
    ]


@pytest.mark.parametrize(
    ("text", "algorithm"),
    [
        *((f"1x9x11x8 o{outputs}", "implicit_gemm") for outputs in (8, 16, 24, 48, 64, 100)),
        ("1x9x11x40 k3 p1 g40", "depthwise"),
    ],
)
def test_a_tile_rounds_a_scale_and_a_shift_as_a_program_does(isa, text, algorithm):
    case = Case.parse(text)
    x, w, _ = case.integers()
    scale, shift = np.random.default_rng(0).standard_normal((2, case.y[-1]), np.float32)

    @jax.jit
    @jaxconv.accelerate
    def layer(x, w, scale, shift):
        return jaxconv.conv(x, w, algorithm=algorithm, **case.options) * scale + shift

    # A shift that differs between pixels keeps the step out of the tile.
    before = backends.CPU.module.absorbed_tails()
    in_a_program = np.asarray(layer(x, w, scale, np.broadcast_to(shift, case.y)))
    in_a_tile = np.asarray(layer(x, w, scale, shift))
    assert backends.CPU.module.absorbed_tails() == before + 1
    np.testing.assert_array_equal(in_a_tile, in_a_program)


@pytest.mark.parametrize("models", [2, 9])
@pytest.mark.parametrize("shared", [None, 0, 1, 2], ids=["nothing", "mean", "scale", "shift"])
def test_the_epilogue_takes_the_tail_of_an_ensemble_once(models, shared):
    def layer(x, w, mean, scale, shift):
        return jax.nn.relu((conv(x, w) - mean) * scale + shift + x)

    shapes = [20 if n == shared else (models, 20) for n in range(3)]
    arrays = integers(0, (models, 2, 24, 24, 20), (models, 1, 1, 20, 20), *shapes)
    ensemble = jax.vmap(layer, (0, 0, *(None if n == shared else 0 for n in range(3))))
    before = backends.CPU.module.absorbed_tails()
    assert_trees_exact(jax.jit(accelerate(ensemble))(*arrays), jax.jit(ensemble)(*arrays))
    assert backends.CPU.module.absorbed_tails() == before + 1
