"""What is fused on CUDA gives stock JAX's values and gradients, and the rest is left to XLA.

Most layers here are depthwise, since those have no TF32 to hide a mistake behind.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from blocks import block
from checks import assert_trees_exact, integers, lowered
from jax import lax
from programs import assert_close, kernels_in, large_sums_in, normal, with_gradients

import jaxconv

native = functools.partial(jaxconv.accelerate, algorithm="native")


def depthwise(x, w):
    numbers = ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(x, w, (1,), "SAME", None, None, numbers, x.shape[-1])


def operations(function, *arguments):
    rows = jaxconv.report(native(function), *arguments).rows
    return [each.operation for each in rows if not each.operation.startswith("wgrad")]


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
    ("norm", "activation", "curve"),
    [
        ("batch", "relu", "ramp"),
        ("group", "silu", "logistic_gate"),
        ("instance", "gelu_exact", "normal_gate"),
    ],
)
def test_the_sums_of_a_normalisation_come_out_of_the_passes(cuda, norm, activation, curve):
    function, *arguments = block("conv", norm, activation, "conv", groups=20)
    assert check(function, *arguments) == [
        "fprop + 2 sums",
        "fprop",
        f"dgrad + {curve}' + 3 sums",
        "dgrad",
    ]
    assert not large_sums_in(native(with_gradients(function)), *arguments)


def test_a_residual_block_in_bfloat16(cuda):
    steps = "conv", "batch", "residual", "relu", "pool", "biased", "relu", "conv"
    function, *arguments = block(*steps, shape=(2, 6, 6, 16), dtype=jnp.bfloat16, groups=16)
    assert check(function, *arguments, tolerance=3e-2) == [
        "fprop + 2 sums",
        "max_pool",
        "fprop + bias + ramp",
        "fprop",
        "dgrad + ramp' + 1 sum",
        "dgrad",
        "max_pool_gradient + ramp' + 3 sums",
        "dgrad + addend",
    ]


def test_a_poolings_gradient_needs_no_stored_activation(cuda):
    function, *arguments = block("conv", "group", "relu", "pool", "conv", groups=20)
    assert "max_pool_gradient + ramp' + 3 sums" in check(function, *arguments)
    assert "rectifies = true" in lowered(native(with_gradients(function)), *arguments)


def test_a_dense_layer_on_an_image_is_ours_only_with_a_tail(cuda):
    def function(x, w, up, down, scale):
        return (jax.nn.relu(depthwise(x, w) @ up + up[0]) @ down + down[0]) * scale + x

    arrays = integers(0, (2, 9, 8), (3, 1, 8), (8, 16), (16, 8), 8)
    assert check(function, *arrays, tolerance=1e-3) == [  # in TF32
        "fprop",
        "fprop + bias + ramp",
        "fprop + bias + affine + addend",
        "dgrad + ramp' + 1 sum",
        "dgrad + addend",
    ]
    assert lowered(native(with_gradients(function)), *arrays).count("dot_general") == 3


@pytest.mark.parametrize("is_late", [False, True])
def test_inference_is_one_kernel(cuda, is_late):
    steps = ("hard_swish", "residual") if is_late else ("residual", "hard_swish")
    function, *arguments = block("biased", "running", *steps)
    assert operations(function, *arguments) == ["fprop + bias + affine + addend + hard_gate"]
    assert_close(jax.jit(native(function))(*arguments), function(*arguments), 1e-3)


SPELLINGS = {
    "maximum": lambda z: jnp.maximum(z, 0),
    "relu6": jax.nn.relu6,
    "leaky": lambda z: jax.nn.leaky_relu(z, 0.2),
    "a choice": lambda z: jnp.where(z > 0, z, z / 4),
    "gelu": jax.nn.gelu,
    "gelu by erf": lambda z: z / 2 * (1 + lax.erf(z / 2**0.5)),
    "quick gelu": lambda z: jax.nn.sigmoid(1.702 * z) * z,
    "silu by tanh": lambda z: z * (0.5 + jnp.tanh(z / 2) / 2),
    "hard swish": jax.nn.hard_swish,
    "elu": lambda z: jax.nn.elu(z, 0.7),
}
LOOKALIKES = {
    "hides a NaN": lambda z: jnp.where(z > 0, z, 0),
    "another gate": lambda z: z * jax.nn.sigmoid(1.001 * z),
    "a notch": lambda z: jnp.where(z == 1.5, 7, jax.nn.silu(z)),
    "a narrow window": lambda z: jnp.where(abs(3 * z - 1) < 1e-6, 7, jax.nn.silu(z)),
    "a rounding": lambda z: jax.nn.silu(z.astype(jnp.bfloat16).astype(np.float32)),
    "mish": jax.nn.mish,
}


def sandwich(activation):
    return lambda x, w, bias: depthwise(activation(depthwise(x, w) + bias), w)


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_curve_is_known_however_it_is_written(cuda, name):
    x, w, bias = integers(0, (2, 40, 8), (3, 1, 8), 8)  # which meet its kinks
    first, _, backwards, _ = check(sandwich(SPELLINGS[name]), x, w / 2, bias)
    curve = first.removeprefix("fprop + bias + ")
    assert backwards == f"dgrad + {curve}' + 1 sum"


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_one_keeps_its_values(cuda, name):
    function = sandwich(LOOKALIKES[name])
    x, w, bias = integers(0, (2, 40, 8), (3, 1, 8), 8)
    x[0, 5], x[1], bias[0] = np.nan, 0, 1 / 3
    assert operations(function, x, w, bias) == ["fprop", "fprop"]
    np.testing.assert_allclose(
        *(jax.jit(each)(x, w / 2, bias) for each in (native(function), function)), 1e-5, 1e-5
    )


def test_a_value_that_is_needed_twice_is_not_convolved_twice(cuda):
    def function(x, w, scale):
        y = depthwise(x, w)
        z = y * scale + x
        return y, z, jax.nn.relu(z), (y * scale).sum(1)

    arrays = integers(0, (2, 9, 8), (3, 1, 8), (2, 1, 8))
    assert kernels_in(native(function), *arrays) == {"tailed_fprop": 1}
    assert_trees_exact(jax.jit(native(function))(*arrays), function(*arrays))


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
    assert operations(function, *alone) == ["fprop + affine + addend + ramp + 2 sums"]
    assert_trees_exact(jax.jit(native(function))(*alone), function(*alone))


def test_an_export_has_no_tail(cuda):
    function = jax.jit(native(sandwich(jax.nn.relu)))
    arrays = normal(0, (2, 9, 8), (3, 1, 8), 8)
    exported = jax.export.export(function, disabled_checks=jaxconv.export_checks())(*arrays)
    assert "jaxconv_tailed" in lowered(function, *arrays)
    assert "jaxconv_tailed" not in exported.mlir_module()
