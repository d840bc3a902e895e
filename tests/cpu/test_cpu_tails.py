"""Every kernel of fprop and dgrad hands each element of its result to the tail, once."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import check_tail, eligible_by_pass, integers
from programs import assert_close, conv, kernels_in, normal

import jaxconv
from jaxconv import accelerate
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
]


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
