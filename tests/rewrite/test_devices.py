"""A sharded program is fused as one on a single device is, and exchanges no more than stock's."""

import collections
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from blocks import block
from checks import assert_trees_exact, integers
from jax import P, lax
from jax.sharding import AxisType
from programs import assert_close, conv, kernels_in, normal, with_gradients

import jaxconv

native = functools.partial(jaxconv.accelerate, algorithm="native")

BATCH, ROWS, CHANNELS = P("a"), P(None, "a"), P(None, None, None, "a")


def compiled(function, arrays, specs, mode=AxisType.Auto):
    """With its results."""
    mesh = jax.make_mesh((2, 2), ("a", "b"), (mode,) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        placed = [jax.device_put(each, spec) for each, spec in zip(arrays, specs, strict=True)]
        program = jax.jit(function).lower(*placed).compile()
        return program, program(*placed)


def kernels(program):
    return collections.Counter(re.findall(r'target="jaxconv_(\w+)_v', program.as_text()))


def gathered(program):
    """The number of elements."""
    shapes = re.findall(r"= \w+\[([\d,]*)\]\S* all-gather", program.as_text())
    return sum(math.prod(map(int, re.findall(r"\d+", each))) for each in shapes)


@pytest.mark.parametrize("mode", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_batch_runs_the_kernels_of_one_device(backend, mode):
    steps = "conv", "batch", "relu", "pool", "biased", "silu", "conv"
    function, *arguments = block(*steps, shape=(4, 6, 6, 16), groups=16)
    step = with_gradients(function)
    program, results = compiled(native(step), arguments, (P(), P(("a", "b"))), mode)
    assert_close(results, jax.jit(step)(*arguments))
    assert kernels(program) == kernels_in(native(step), *arguments)
    assert sum(n for name, n in kernels(program).items() if re.match("fused|generated", name)) >= 3
    assert not gathered(program)


@pytest.mark.sampled(2, emulator=3)
@pytest.mark.parametrize("spec", [P(None, "a", "b"), P("b", "a"), P("b", None, None, "a")], ids=str)
@pytest.mark.parametrize("norm", ["batch", "group", "layer"])
def test_any_axis_may_be_sharded(backend, norm, spec):
    """After the pooling, the rows do not divide evenly."""
    steps = "conv", norm, "relu", "pool", "biased", norm, "silu", "conv"
    function, *arguments = block(*steps, shape=(2, 10, 8, 16), groups=16)
    step = with_gradients(function)
    program, results = compiled(native(step), arguments, (P(), spec))
    assert_close(results, jax.jit(step)(*arguments))
    assert {"fused_fprop", "generated_fprop"} & set(kernels(program))
    assert gathered(program) <= gathered(compiled(step, arguments, (P(), spec))[0])


@pytest.mark.parametrize("spec", [ROWS, P(None, "a", "b"), P("b", "a")], ids=str)
def test_rubbish_beyond_an_uneven_part_stays_out_of_sums_and_maxima(spec):
    def totals(x, w):
        y = conv(x, w, "VALID") - 1000
        return y.sum((0, 1, 2)), (y * y).sum((1, 2)), y.max((1, 2))

    arrays = integers(0, (2, 8, 8, 2), (2, 4, 2, 8))
    program, results = compiled(native(totals), arrays, (spec, P()))
    assert_close(results, totals(*arrays), 1e-6)
    assert (kernels(program), gathered(program)) == ({"fused_fprop": 1}, 0)


@pytest.mark.parametrize("row", [0, 7])
def test_a_nan_on_either_device_is_the_maximum(row):
    x, w = integers(0, (1, 8, 8, 8), (1, 1, 8, 8))
    x[0, row, 0, 0] = np.nan
    _, peaks = compiled(native(lambda x, w: conv(x, w).max((1, 2))), (x, w), (ROWS, P()))
    assert np.isnan(peaks).all()


def test_a_head_that_is_summed_across_devices_runs_apart_from_its_program():
    def layer(x, w, b):
        y = jax.nn.relu(conv(x, w) + b)
        return y, y.sum((0, 1, 2))

    arrays = integers(0, (2, 6, 6, 8), (3, 3, 8, 8), 8)
    program, results = compiled(native(layer), arrays, (CHANNELS, P(None, None, "a"), P()))
    assert_trees_exact(results, layer(*arrays))
    assert (kernels(program), gathered(program)) == ({"fprop": 1, "program": 1}, 0)


def test_sharded_parameters_do_not_make_the_images_move():
    function, variables, x = block("biased", "batch", "relu", "biased", shape=(8, 12, 12, 16))
    specs = jax.tree.map(lambda each: P(*[None] * (each.ndim - 1), "a"), variables), BATCH
    step = with_gradients(function)
    program, results = compiled(native(step), (variables, x), specs)
    assert_close(results, jax.jit(step)(variables, x))
    assert gathered(program) <= gathered(compiled(step, (variables, x), specs)[0])


@pytest.mark.parametrize("spec", [BATCH, ROWS, CHANNELS], ids=str)
def test_the_tail_of_a_pooling_follows_its_shards(spec):
    def loss(x, bias):
        y = jax.nn.relu(x + bias)
        return (
            lax.reduce_window(y, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME") ** 2
        ).sum()

    step, arrays = jax.grad(loss, (0, 1)), integers(0, (4, 10, 9, 16), 16)
    program, results = compiled(native(step), arrays, [spec, P()])
    assert_trees_exact(results, step(*arrays))
    assert ("fused_max_pool_gradient" in kernels(program)) == (spec != ROWS)
    assert not gathered(program)


def test_pooling_follows_explicitly_sharded_channels():
    def pooled(x):
        return lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")

    step, arrays = jax.grad(lambda x: (pooled(x) ** 2).sum()), normal(0, (2, 8, 8, 16))
    program, result = compiled(native(step), arrays, [CHANNELS], AxisType.Explicit)
    assert_close(result, step(*arrays))
    assert (set(kernels(program)), gathered(program)) == ({"max_pool", "max_pool_gradient"}, 0)
    assert result.sharding.spec == CHANNELS


def test_a_padded_layer_needs_no_copy():
    def causal(x, w):
        return jnp.tanh(conv(jnp.pad(x, ((0, 0), (2, 0), (0, 0))), w, "VALID"))

    arrays = normal(0, (2, 16, 8), (3, 8, 8))
    program, result = compiled(native(causal), arrays, (BATCH, P()))
    assert_close(result, causal(*arrays))
    assert kernels(program) == {"fused_fprop": 1}
    assert " pad(" not in program.as_text()


def test_gradients_may_be_left_unreduced():
    def gradient(x, w, matrix):
        y, matrix = jnp.tanh(conv(x, w)), jax.sharding.reshard(matrix, P(reduced={"a"}))
        return jax.grad(lambda matrix: jnp.square(y @ matrix).sum())(matrix)

    def totals(*arrays):
        return jax.sharding.reshard(gradient(*arrays), P())

    arguments = normal(0, (4, 6, 6, 8), (3, 3, 8, 8), (8, 8)), (BATCH, P(), P()), AxisType.Explicit
    assert_close(*(compiled(each, *arguments)[1] for each in (native(totals), totals)))


def test_a_filter_larger_than_its_image_is_not_left_to_xlas_partitioner():
    def function(x, w):
        return lax.with_sharding_constraint(conv(x, w), P(None, None, "b", "a"))

    arrays = normal(0, (2, 1, 4, 2, 1), (3, 3, 3, 1, 1))
    specs = P(None, None, "b", "a"), P()
    program, result = compiled(jaxconv.accelerate(function), arrays, specs)
    assert_close(result, conv(*arrays))
    assert " convolution(" not in program.as_text()


def test_the_gradient_of_an_upsampling_is_folded():
    def loss(x, w):
        return jnp.square(conv(jax.image.resize(x, (4, 16, 16, 8), "nearest"), w)).sum()

    x, w = normal(0, (4, 8, 8, 8), (3, 3, 8, 8))
    mesh = jax.make_mesh((2,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    placed = jax.device_put(x, jax.NamedSharding(mesh, BATCH))
    program = jax.jit(native(jax.grad(loss))).lower(placed, w).compile()
    assert_close(program(placed, w), jax.grad(loss)(x, w))
    assert "scatter" not in program.as_text()
