"""What is fused on CUDA gives stock JAX's values and gradients, and the rest is left to XLA.

Most layers here are depthwise, since those have no TF32 to hide a mistake behind.
"""

import concurrent.futures
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from blocks import block
from checks import assert_trees_exact, integers, lowered
from jax import lax
from programs import assert_close, kernels_in, large_sums_in, normal, with_gradients

import jaxconv
from jaxconv._rewrite import log
from jaxconv._runtime import binaries, compiler

native = functools.partial(jaxconv.accelerate, algorithm="native")


def depthwise(x, w):
    numbers = ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(x, w, (1,), "SAME", None, None, numbers, x.shape[-1])


def operations(function, *arguments):
    rows = jaxconv.report(native(function), *arguments).rows
    kernels = (each.operation for each in rows if each.runs != "lax")
    return [re.sub(r"\d+ steps?", "steps", each) for each in kernels if "wgrad" not in each]


def check(function, *arguments, tolerance=2e-5):
    """Returns the operations of a training step."""
    step = with_gradients(function)
    as_written = functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
    with jax.default_matmul_precision("highest"):
        stock = as_written(step)(*arguments)
    for actual, expected in zip(as_written(native(step))(*arguments), stock, strict=True):
        assert_close(actual, expected, tolerance)
    return operations(step, *arguments)


@pytest.mark.parametrize(
    ("norm", "activation"), [("batch", "relu"), ("group", "silu"), ("instance", "mish")]
)
def test_the_sums_of_a_normalisation_come_out_of_the_passes(cuda, norm, activation):
    function, *arguments = block("conv", norm, activation, "conv", groups=20)
    passes = [each for each in check(function, *arguments) if each.startswith(("fprop", "dgrad"))]
    assert passes == ["fprop + 2 sums", "fprop", "dgrad + steps + 3 sums", "dgrad"]
    assert not large_sums_in(native(with_gradients(function)), *arguments)


@pytest.mark.parametrize("norm", ["layer", "layer_two_pass", "rms"])
def test_a_normalisation_over_the_channels_is_one_kernel_with_its_pass(cuda, norm):
    function, *arguments = block("biased", norm, "gelu", "conv")
    with jax.default_matmul_precision("highest"):
        check(function, *arguments)
        assert not large_sums_in(native(with_gradients(function)), *arguments)
        assert kernels_in(native(function), *arguments) == {"generated_fprop": 1, "fprop": 1}


@pytest.mark.parametrize(("channels", "is_fused"), [(128, True), (132, False)])
def test_only_a_tile_that_has_all_the_channels_sums_over_them(cuda, channels, is_fused):
    def function(x, w):
        y = lax.conv_general_dilated(x, w, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"))
        return y - y.sum(-1, keepdims=True)

    arrays = integers(0, (2, 9, 8), (1, 8, channels))
    assert ("stablehlo.reduce" not in lowered(native(function), *arrays)) == is_fused
    assert_trees_exact(jax.jit(native(function))(*arrays), function(*arrays))


def test_a_residual_block_in_bfloat16(cuda):
    steps = "conv", "batch", "residual", "relu", "pool", "biased", "relu", "conv"
    function, *arguments = block(*steps, shape=(2, 6, 6, 16), dtype=jnp.bfloat16, groups=16)
    assert check(function, *arguments, tolerance=3e-2) == [
        "fprop + 2 sums",
        "fprop + steps",
        "fprop",
        "dgrad + steps + 1 sum",
        "dgrad",
        "max_pool_gradient + steps + 3 sums",
        "dgrad + steps",
    ]


def test_a_poolings_gradient_needs_no_stored_activation(cuda):
    function, *arguments = block("conv", "group", "relu", "pool", "conv", groups=20)
    with log.recording() as noted:
        lowered(native(with_gradients(function)), *arguments)
    assert noted.rules[log.Rule.pooled]
    assert "max_pool_gradient + steps + 3 sums" in check(function, *arguments)


def test_a_dense_layer_on_an_image_is_ours_only_with_a_program(cuda):
    def function(x, w, up, down, scale):
        return (jax.nn.relu(depthwise(x, w) @ up + up[0]) @ down + down[0]) * scale + x

    arrays = integers(0, (2, 9, 8), (3, 1, 8), (8, 16), (16, 8), 8)
    assert check(function, *arrays, tolerance=1e-3) == [  # in TF32
        "fprop",
        "fprop + steps",
        "fprop + steps + 1 sum",
        "dgrad + steps + 1 sum",
        "dgrad + steps",
    ]
    assert lowered(native(with_gradients(function)), *arrays).count("dot_general") == 3


ACTIVATIONS = {
    "maximum": lambda z: jnp.maximum(z, 0),
    "relu6": jax.nn.relu6,
    "hides a NaN": lambda z: jnp.where(z > 0, z, 0),
    "gelu": jax.nn.gelu,
    "gelu by erf": lambda z: z / 2 * (1 + lax.erf(z / 2**0.5)),
    "hard swish": jax.nn.hard_swish,
    "elu": lambda z: jax.nn.elu(z, 0.7),
    "a notch": lambda z: jnp.where(z == 1.5, 7, jax.nn.silu(z)),
    "mish": jax.nn.mish,
    "a gate": lambda z: jnp.tanh(z) * jax.nn.sigmoid(z / 3),
    "snake": lambda z: z + jnp.sin(z) ** 2,
}


def sandwich(activation):
    return lambda x, w, bias: depthwise(activation(depthwise(x, w) + bias), w)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_any_activation_is_compiled_into_its_pass(cuda, name):
    x, w, bias = integers(0, (2, 40, 8), (3, 1, 8), 8)  # which meet its kinks
    function = sandwich(ACTIVATIONS[name])
    check(function, x, w / 2, bias)
    assert operations(function, x, w, bias) == ["fprop + steps", "fprop"]
    x[0, 5] = np.nan
    both = (jax.jit(each)(x, w / 2, bias) for each in (native(function), function))
    np.testing.assert_allclose(*both, 1e-5, 1e-5)


def test_a_value_that_meets_itself_again_has_the_same_bits_in_a_kernel_of_its_own(cuda):
    def function(x, w):
        z = jnp.tanh(depthwise(x, w) / 3) * 1.7
        return (z * z).sum((0, 1)), z - z.max(1, keepdims=True)

    x, w = normal(0, (2, 40, 8), (3, 1, 8))
    assert (jax.jit(native(function))(x, w)[1].max(1) == 0).all()


@pytest.mark.parametrize("sums", [8, 9])
def test_a_program_that_is_too_large_for_a_kernel_is_split(cuda, sums):
    def function(x, w):
        y = jnp.clip(depthwise(x, w), -2, 2)
        return [((y + each) * y).sum((0, 1)) for each in range(1, sums + 1)]

    arrays = integers(0, (2, 9, 8), (3, 1, 8))
    assert kernels_in(native(function), *arrays) == {"generated_fprop": 1}
    assert bool(large_sums_in(native(function), *arrays, least=100)) == (sums > 8)
    assert_trees_exact(jax.jit(native(function))(*arrays), function(*arrays))


def with_binaries(monkeypatch, change):
    """`change` takes a source and a function that gives its real binary."""
    real = binaries.requested

    def requested(chosen, source):
        future = concurrent.futures.Future()
        try:
            future.set_result(change(source, real(chosen, source).result))
        except compiler.CompileError as error:
            future.set_exception(error)
        return future

    monkeypatch.setattr(binaries, "requested", requested)


def test_so_is_one_whose_kernel_would_spill(cuda, monkeypatch):
    def function(x, w):
        return jnp.sin(jnp.tanh(jnp.abs(depthwise(x, w)) + 1) + 2)

    with_binaries(monkeypatch, lambda source, real: real()._replace(spills="sinf" in source))
    arrays = integers(0, (2, 9, 8), (3, 1, 8))
    text = lowered(native(function), *arrays)
    assert ("generated_fprop" in text, "stablehlo.sine" in text, "stablehlo.abs" in text) == (
        True,
        True,
        False,
    )
    assert_close(jax.jit(native(function))(*arrays), function(*arrays))


def test_if_the_compiler_fails_the_plain_kernel_runs_and_the_report_says_why(cuda, monkeypatch):
    def fail(*_):
        raise compiler.CompileError("it is out of order")

    with_binaries(monkeypatch, fail)
    function, arrays = sandwich(jax.nn.relu), integers(0, (2, 9, 8), (3, 1, 8), 8)
    assert kernels_in(native(function), *arrays) == {"fprop": 2}
    assert_trees_exact(jax.jit(native(function))(*arrays), function(*arrays))
    assert jaxconv.report(native(function), *arrays).rows[-1].reason == (
        "it is not fused: its kernel did not compile: it is out of order"
    )


def test_a_value_that_is_needed_twice_is_not_convolved_twice(cuda):
    def function(x, w, scale):
        y = depthwise(x, w)
        z = y * scale + x
        return y, z, jax.nn.relu(z), (y * scale).sum(1)

    arrays = integers(0, (2, 9, 8), (3, 1, 8), (2, 1, 8))
    assert kernels_in(native(function), *arrays) == {"generated_fprop": 1}
    assert_trees_exact(jax.jit(native(function))(*arrays), function(*arrays))


def test_a_vector_of_parameters_is_read_in_its_own_type(cuda):
    def function(x, w, mean):
        return depthwise(x, w).astype(np.float32) - mean

    arrays = [each.astype(jnp.bfloat16) for each in integers(0, (2, 9, 8), (3, 1, 8), (8,))]
    program = jax.jit(native(function)).lower(*arrays)
    assert_trees_exact(program.compile()(*arrays), function(*arrays))
    (call,) = (line for line in program.as_text().splitlines() if "@jaxconv_generated" in line)
    assert "f32" not in call.rpartition(" : (")[2].partition("->")[0]


def test_two_kernels_may_have_the_same_machine_code(cuda):
    """In float32, 4 and 8 aligned channels are copied alike."""

    def function(x, w):
        return jnp.maximum(jaxconv.conv(x, w, algorithm="mma/64x64"), 1)

    for channels in 4, 8:
        x, w = integers(0, (2, 9, channels), (3, channels, channels))
        expected = np.maximum(jaxconv.conv(x, w, algorithm="direct"), 1)
        assert_trees_exact(jax.jit(jaxconv.accelerate(function))(x, w), expected)


def test_an_image_of_one_pixel(cuda):
    def function(x, w):
        y = depthwise(x, w)
        return y * jnp.abs(y) + x

    arrays = integers(0, (2, 1, 8), (3, 1, 8))
    assert_trees_exact(jax.jit(native(function))(*arrays), function(*arrays))


def test_channels_first_and_several_batch_axes(cuda):
    def function(x, w, scale):
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=8)
        y = jax.nn.relu(y * scale[:, None, None] + x)
        return y, y.sum((2, 3)), jnp.square(y).sum((0, 2, 3))

    mapped = jax.vmap(function, (0, None, 0))
    arrays = integers(0, (3, 2, 8, 5, 6), (8, 1, 3, 3), (3, 8))
    assert_trees_exact(jax.jit(native(mapped))(*arrays), mapped(*arrays))
    alone = arrays[0][0], arrays[1], arrays[2][0]
    assert operations(function, *alone) == ["fprop + steps + 2 sums"]
    assert_trees_exact(jax.jit(native(function))(*alone), function(*alone))


def test_an_export_has_no_generated_kernel(cuda):
    function = jax.jit(native(sandwich(jax.nn.relu)))
    arrays = normal(0, (2, 9, 8), (3, 1, 8), 8)
    exported = jax.export.export(function, disabled_checks=jaxconv.export_checks())(*arrays)
    assert "jaxconv_generated" in lowered(function, *arrays)
    assert "jaxconv_generated" not in exported.mlir_module()
