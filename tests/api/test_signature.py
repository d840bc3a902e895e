"""An eager call is checked, described and compiled once for each signature."""

import jax
import numpy as np
import pytest
from checks import assert_exact, integers
from flax import nnx

import jaxconv
import jaxconv.nnx
from jaxconv._api import geometry


def stock(x, w, conv=jax.lax.conv_general_dilated):
    return conv(x, w, [1], [[1, 1]], dimension_numbers=("NWC", "WIO", "NWC"))


CALLS = {
    "conv": lambda x, w: jaxconv.conv(x, w, stride=[1], algorithm={"fprop": "direct"}),
    "channels_first": lambda x, w: jaxconv.conv(x, w, layout="channels_first", out_dtype="float16"),
    "wgrad": lambda x, w: jaxconv.wgrad(x, x, w.shape),
    "drop_in": lambda x, w: stock(x, w, jaxconv.conv_general_dilated),
    "accelerate": jaxconv.accelerate(stock),
}


@pytest.mark.parametrize("name", CALLS)
def test_numpy_arrays_compile_one_program_once(name, caplog, monkeypatch):
    x, w = integers(0, (11 + list(CALLS).index(name), 3, 3), (3, 3, 3))
    with jax.log_compiles():
        first = CALLS[name](x, w)
        monkeypatch.delattr(geometry, "describe")
        assert_exact(CALLS[name](-x, w), np.asarray(first) * (1 if name == "wgrad" else -1))
    assert sum("Compiling" in record.message for record in caplog.records) == 1


def test_a_layer_is_described_once(monkeypatch):
    layer = jaxconv.nnx.Conv(3, 5, (3,), rngs=nnx.Rngs(0))
    (x,) = integers(0, (2, 7, 3))
    first = layer(x)
    monkeypatch.delattr(geometry, "describe")
    assert_exact(layer(x), first)


@pytest.mark.parametrize(
    ("good", "bad"),
    [({"stride": 1}, {"stride": True}), ({"stride": (1,)}, {"stride": (1.0,)}), ({}, {"flip": 0})],
)
def test_equal_values_of_other_types_are_checked_again(good, bad):
    x, w = integers(0, (2, 7, 3), (3, 3, 3))
    jaxconv.conv(x, w, **good)
    with pytest.raises(TypeError):
        jaxconv.conv(x, w, **bad)


def test_a_list_may_change_between_calls():
    x, w = integers(0, (2, 8, 3), (3, 3, 3))
    stride = [1]
    assert jaxconv.conv(x, w, stride=stride).shape == (2, 8, 3)
    stride[0] = 2
    assert jaxconv.conv(x, w, stride=stride).shape == (2, 4, 3)
    assert jaxconv.conv(x[:1], w, stride=[1]).shape == (1, 8, 3)


def test_any_gradients_may_be_wanted_in_any_order():
    arrays = integers(0, (2, 9, 3), (3, 3, 3), 3)

    def gradients(argnums):
        return jax.jit(jax.grad(lambda *a: jaxconv.conv(*a, activation="relu").sum(), argnums))

    everything = gradients((0, 1, 2))(*arrays)
    for argnums in ((0,), (1, 2), (0,), (0, 1, 2)):
        for index, gradient in zip(argnums, gradients(argnums)(*arrays), strict=True):
            assert_exact(gradient, everything[index])
