"""Exports whose spatial axes are symbolic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_trees_exact, calls_in, integers
from flax import linen
from jax import export, lax

import jaxconv
import jaxconv.linen

NUMBERS = ("NHWC", "HWIO", "NHWC")


def stock(x, w, stride=1, padding="SAME", **options):
    return lax.conv_general_dilated(
        x, w, (stride, 1), padding, dimension_numbers=NUMBERS, **options
    )


def transposed_layer(x, w):
    layer = jaxconv.linen.ConvTranspose(4, (3, 3), (2, 2), use_bias=False)
    return layer.apply({"params": {"kernel": w}}, x)


LAYERS = {
    "same": jaxconv.accelerate(stock),
    "strided": jaxconv.accelerate(lambda x, w: stock(x, w, 2, rhs_dilation=(1, 2))),
    "valid": lambda x, w: jaxconv.conv(x, w, w[0, 0, 0], stride=2, padding=0, activation="relu"),
    "causal": lambda x, w: jaxconv.conv(x, w[:, :, :1], padding="CAUSAL", groups=4),
    "transposed": transposed_layer,
    "dilated_input": jaxconv.accelerate(
        lambda x, w: stock(x, w, 2, [(1, 2)] * 2, lhs_dilation=(3, 2))
    ),
    "pooled": jaxconv.accelerate(lambda x, w: linen.max_pool(stock(x, w), (2, 2), (2, 2))),
}
(W,) = integers(0, (3, 3, 4, 4))


def step_of(layer):
    return jax.value_and_grad(lambda x, w: jnp.abs(layer(x, w)).sum(), (0, 1))


def exported_for_any_size(function):
    shape = export.symbolic_shape("b, h, w, 4", constraints=["h >= 3", "w >= 3"])
    checks = jaxconv.export_checks()
    return export.export(jax.jit(function), disabled_checks=checks)(
        jax.ShapeDtypeStruct(shape, np.float32), W
    )


def assert_runs_at_any_size(exported, function):
    restored = export.deserialize(exported.serialize())
    for shape in ((1, 3, 4, 4), (2, 10, 7, 4)):
        (x,) = integers(1, shape)
        assert_trees_exact(restored.call(x, W), jax.jit(function)(x, W))


@pytest.mark.sampled(1, emulator=6)
@pytest.mark.parametrize("name", LAYERS)
def test_all_passes_run_in_our_kernels(backend, name):
    exported = exported_for_any_size(step_of(LAYERS[name]))
    assert len(calls_in(exported.mlir_module())) == 3
    assert_runs_at_any_size(exported, step_of(LAYERS[name]))


def test_gradients_that_lax_derived_do_too():
    step = step_of(stock)
    exported = exported_for_any_size(jaxconv.accelerate(step))
    assert len(calls_in(exported.mlir_module())) == 3
    assert_runs_at_any_size(exported, step)


def test_a_size_needs_no_lower_bound():
    images = jax.ShapeDtypeStruct(export.symbolic_shape("b, h, w, 4"), np.float32)
    program = jax.jit(LAYERS["strided"])
    exported = export.export(program, disabled_checks=jaxconv.export_checks())(images, W)
    assert calls_in(exported.mlir_module()) == {"fprop": 1}
    (x,) = integers(1, (1, 1, 2, 4))
    assert_trees_exact(exported.call(x, W), stock(x, W, 2, rhs_dilation=(1, 2)))


@pytest.mark.uses_lax
def test_they_may_be_left_to_xla():
    step = step_of(lambda x, w: jaxconv.conv(x, w, stride=2, algorithm="xla"))
    assert_runs_at_any_size(exported_for_any_size(step), step)


def test_a_symbolic_filter_stays_in_lax_or_is_refused():
    def correlate(x, _):
        return stock(x, x.transpose(1, 2, 3, 0))

    exported = exported_for_any_size(jaxconv.accelerate(correlate))
    assert "@jaxconv" not in exported.mlir_module()
    assert_runs_at_any_size(exported, correlate)
    with pytest.raises(ValueError, match="kernel extents cannot be symbolic"):
        exported_for_any_size(lambda x, _: jaxconv.conv(x, x.transpose(1, 2, 3, 0)))
