"""Models under `vmap` are fused as one model is, and nothing is transposed between their layers."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from blocks import block
from checks import assert_trees_exact
from programs import assert_close, conv, enabled, normal, with_gradients

import jaxconv

native = functools.partial(jaxconv.accelerate, algorithm="native")


def ensemble(*steps, **options):
    """The gradient of one model, and the arguments of three."""
    function, *arguments = block(*steps, **options)
    step = jax.grad(lambda variables, x: jnp.square(function(variables, x)[0] - 1).sum())
    return step, *jax.tree.map(lambda each: np.stack([each, -each, each / 2]), arguments)


def operations(function, *arguments):
    return [each.operation for each in jaxconv.report(function, *arguments).rows]


def moved_images(function, *arguments):
    """How many arrays of at least the last argument's size XLA transposes."""
    text = jax.jit(function).lower(*arguments).compile().as_text()
    shapes = re.findall(r"= f32\[([\d,]+)\]\S* (?:transpose|copy)\(", text)
    return sum(np.prod(list(map(int, each.split(",")))) >= arguments[-1].size for each in shapes)


@pytest.mark.parametrize("norm", ["batch", "group", "layer"])
def test_it_has_the_kernels_of_one_model(norm):
    steps = "biased", norm, "silu", "pool", "conv", "relu", "biased"
    step, variables, x = ensemble(*steps, shape=(4, 16, 16, 16))
    one = jax.tree.map(lambda each: each[0], (variables, x))
    ours = native(jax.vmap(step))
    assert_close(jax.jit(ours)(variables, x), jax.jit(jax.vmap(step))(variables, x), 1e-4)
    kinds = [[each.partition(" +")[0] for each in operations(*f) if "rop" in each or "grad" in each]
             for f in ((ours, variables, x), (native(step), *one))]  # fmt: skip
    assert kinds[0] == kinds[1]
    assert all(" + " in each for each in operations(ours, variables, x) if "fprop" in each)
    assert not moved_images(ours, variables, x)


@pytest.mark.uses_lax
@pytest.mark.parametrize(("pixels", "has_groups"), [(8, True), (24, False)])
def test_only_small_models_stay_groups_of_the_channels(pixels, has_groups):
    step, variables, x = ensemble("biased", "relu", "biased", "relu", shape=(2, pixels, pixels, 16))
    rows = jaxconv.report(enabled(jax.vmap(step)), variables, x).rows
    assert {"g3" in each.shapes for each in rows if "step" not in each.operation[:8]} == {
        has_groups
    }
    assert_close(enabled(jax.vmap(step))(variables, x), jax.vmap(step)(variables, x), 1e-4)


def test_on_cuda_they_stay_groups_and_have_tails(cuda):
    step, variables, x = ensemble("conv", "batch", "relu", "conv", shape=(2, 6, 6, 8), groups=8)
    ours = native(jax.vmap(step))
    assert_close(jax.jit(ours)(variables, x), jax.jit(jax.vmap(step))(variables, x), 1e-4)
    assert {"fprop + 2 sums", "dgrad + 4 steps + 3 sums"} <= set(operations(ours, variables, x))


@pytest.mark.parametrize("axes", [(0, 0, 0), (None, 0, 0), (2, 4, 1), (0, 0, None)], ids=str)
def test_the_models_may_lie_along_any_axis(axes):
    def model(x, first, second):
        return jnp.tanh(conv(jax.nn.relu(conv(x, first)), second)).sum(-1)

    shapes = (2, 9, 7, 3), (3, 3, 3, 12), (3, 3, 12, 5)
    mapped = (s if a is None else (*s[:a], 3, *s[a:]) for s, a in zip(shapes, axes, strict=True))
    step, arrays = with_gradients(jax.vmap(model, axes)), normal(0, *mapped)
    assert_close(jax.jit(native(step))(*arrays), jax.jit(step)(*arrays), 1e-4)


def test_a_shuffle_of_groups_is_no_ensemble():
    def shuffled(x, w):
        y = jax.lax.conv_general_dilated(x, w, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"), 4)
        return y.reshape(2, 30, 4, 8).swapaxes(2, 3)

    arrays = normal(0, (2, 30, 32), (3, 8, 32))
    assert "g4" in jaxconv.report(native(shuffled), *arrays).rows[0].shapes
    assert_close(jax.jit(native(shuffled))(*arrays), shuffled(*arrays))


def test_a_layer_that_is_padded_by_hand_stays_causal():
    def causal(x, w):
        return conv(jnp.pad(x, ((0, 0), (2, 0), (1, 1), (0, 0))), w, "VALID")

    x, w = normal(0, (2, 1, 32, 32, 64), (2, 3, 3, 64, 64))
    ours = enabled(jax.vmap(causal))
    assert_trees_exact(ours(x.at[:, :, 6:].multiply(1.5), w)[:, :, :6], ours(x, w)[:, :, :6])
