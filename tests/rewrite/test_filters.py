"""Filters are prepared once, or read as they lie, and the results are as without that."""

import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_trees_exact, integers, lowered
from jax import lax
from jax.experimental import serialize_executable
from programs import assert_close, conv, kernels_in, normal

import jaxconv
from jaxconv import accelerate
from jaxconv._runtime import backends
from jaxconv._runtime.forms import Form

# x's shape, w's, and the options. Each filter costs enough to pack that it is prepared.
LAYERS = {
    "pointwise": ((1, 5, 5, 300), (1, 1, 300, 150), {}),
    "slices and rounds": ((1, 4, 4, 272), (3, 3, 272, 70), {"precision": "highest"}),
    "a shared copy": ((1, 17, 17, 24), (5, 5, 24, 40), {"precision": "highest", "stride": 2}),
    "dead taps": ((2, 1, 9, 200), (3, 3, 200, 90), {}),
    "groups": ((1, 6, 6, 256), (3, 3, 128, 128), {"groups": 2}),
    "winograd, sharing tiles": ((1, 9, 9, 200), (3, 3, 200, 136), {"algorithm": "winograd"}),
    "winograd, sharing the filter": ((1, 33, 30, 40), (3, 3, 40, 40), {"algorithm": "winograd"}),
}


def is_prepared(function, *args):
    return "is_prepared = true" in lowered(function, *args)


def frozen(name, dtype=np.float32):
    x_shape, w_shape, options = LAYERS[name]
    x, w = (each.astype(dtype) for each in normal(0, x_shape, w_shape))
    layer = functools.partial(jaxconv.conv, forward_mode=True, **options)
    return x, w, layer


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", LAYERS)
def test_a_constant_filter_is_prepared_when_the_program_is_compiled(isa, name, dtype):
    x, w, layer = frozen(name, dtype)

    def both_ways(x, w):
        y, pullback = jax.vjp(lambda x: layer(x, w * 2), x)
        return y, pullback(y)

    ours = accelerate(lambda x: both_ways(x, w))
    assert is_prepared(ours, x)
    assert "prepare" not in kernels_in(ours, x)
    assert_close(jax.jit(ours)(x), jax.jit(both_ways)(x, w), 1e-5 if dtype == np.float32 else 2e-2)


def test_so_is_one_that_the_program_makes_from_nothing():
    x, w, layer = frozen("pointwise")

    def waves(x):
        return layer(x, jnp.sin(jnp.arange(w.size, dtype=np.float32)).reshape(w.shape))

    assert is_prepared(accelerate(waves), x)
    assert_close(jax.jit(accelerate(waves))(x), waves(x), 1e-4)


def test_the_kernel_reads_the_prepared_form(monkeypatch):
    x, w, layer = frozen("pointwise")
    evaluate = jaxconv._compat.evaluate_now

    def without_weights(*arguments):
        return [np.concatenate([a[:128], 0 * a[128:]]) for a in evaluate(*arguments)]

    monkeypatch.setattr(jaxconv._compat, "evaluate_now", without_weights)
    assert not jax.jit(accelerate(lambda x: layer(x, w)))(x).any()


def test_a_form_lives_as_long_as_its_program_and_is_serialised_with_it():
    x, w, layer = frozen("pointwise")
    compiled = jax.jit(accelerate(lambda x: layer(x, w + 1))).lower(x).compile()
    stored = serialize_executable.serialize(compiled)
    assert len(stored[0]) > 2 * w.nbytes
    expected, before = layer(x, w + 1), _forms_alive()
    del compiled
    jax.clear_caches()
    assert _forms_alive() < before
    loaded = serialize_executable.deserialize_and_load(*stored, execution_devices=[*x.devices()])
    assert_close(loaded(x), expected)


def _forms_alive():
    gc.collect()
    return sum(type(each) is Form for each in gc.get_objects())


@pytest.mark.parametrize("name", ["pointwise", "winograd, sharing tiles"])
def test_a_program_is_right_on_another_cpu(name):
    x, w, layer = frozen(name)
    compiled = jax.jit(accelerate(lambda x: layer(x, w))).lower(x).compile()
    for isa in backends.CPU.module.isas():
        backends.CPU.module.use_isa(isa)
        assert_close(compiled(x), layer(x, w, algorithm="implicit_gemm"))


def test_the_promises_hold_for_a_prepared_filter():
    x, w = normal(0, (1, 14, 14, 128), (3, 3, 128, 128))
    whole_x, whole_w = integers(0, x.shape, w.shape)
    counted = accelerate(lambda x: conv(x, whole_w))
    assert is_prepared(counted, x)
    assert_trees_exact(jax.jit(counted)(whole_x), conv(whole_x, whole_w))
    ours = jax.jit(accelerate(lambda x: conv(x, w)[:, 3:]))
    assert_close(ours(x.at[0, 1, 1].set(1e20)), ours(x))


def test_int8(isa):
    x, w = (each.astype(np.int8) for each in integers(0, (1, 5, 5, 256), (3, 3, 256, 64)))
    ours = accelerate(lambda x: jaxconv.conv(x, w))
    assert is_prepared(ours, x)
    assert_trees_exact(jax.jit(ours)(x), jaxconv.conv(x, w))


def step(x, w):
    return jnp.tanh(conv(x, w / 30))


LOOPS = {
    "scan": lambda x, w: lax.scan(lambda x, n: (step(x + n, w), x[0, 0]), x, jnp.arange(3.0)),
    "while": lambda x, w: lax.while_loop(
        lambda state: state[0] < w[0, 0, 0, 0] ** 2 + 2,
        lambda state: (state[0] + 1, step(state[1], w)),
        (0.0, x),
    ),
    "nested": lambda x, w: lax.fori_loop(
        0, 3, lambda _, x: lax.fori_loop(0, 2, lambda _, x: step(x, w), x), x
    ),
    "one turn": lambda x, w: lax.fori_loop(0, 1, lambda _, x: step(x, w), x),
}


@pytest.mark.parametrize("name", LOOPS)
def test_it_leaves_a_loop(name):
    loop, (x, w) = LOOPS[name], normal(0, (1, 6, 6, 96), (3, 3, 96, 96))
    text = lowered(accelerate(loop), x, w)
    if name in ("while", "one turn"):  # Preparing might take longer than the whole loop.
        assert "@jaxconv_prepare" not in text
    else:
        assert text.count("@jaxconv_prepare") == 1
        assert text.index("@jaxconv_prepare") < text.index("stablehlo.while")
    assert_close(jax.jit(accelerate(loop))(x, w), loop(x, w), 1e-4)

    closed = accelerate(lambda x: loop(x, w))
    assert is_prepared(closed, x)
    assert "prepare" not in kernels_in(closed, x)
    assert_close(jax.jit(closed)(x), loop(x, w), 1e-4)


def test_a_filter_that_changes_in_a_loop_is_not_prepared():
    def layers(x, stack):
        return lax.scan(lambda x, w: (step(x, w), None), x, stack)[0]

    arrays = normal(0, (1, 6, 6, 96), (3, 3, 3, 96, 96))
    assert not is_prepared(accelerate(layers), *arrays)


def test_layers_that_share_a_filter_share_its_form():
    def unrolled(x, w):
        return conv(jnp.tanh(conv(jnp.tanh(conv(x, w) / 30), w) / 30), w)

    arrays = normal(0, (1, 6, 6, 96), (3, 3, 96, 96))
    assert kernels_in(accelerate(unrolled), *arrays)["prepare"] == 1
    assert_close(jax.jit(accelerate(unrolled))(*arrays), unrolled(*arrays), 1e-4)


def test_an_export_holds_only_the_filter():
    x, w, layer = frozen("pointwise")
    function = jax.jit(accelerate(lambda x: jax.nn.elu(layer(x, w))))
    exported = jax.export.export(function, disabled_checks=jaxconv.export_checks())(x)
    assert "is_prepared = true" not in exported.mlir_module()
    assert_close(exported.call(x), function(x))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [np.float32, jnp.float16])
@pytest.mark.parametrize("name", sorted(set(LAYERS) - {"pointwise", "groups"}))
def test_pytorchs_filter_is_read_as_it_lies(isa, name, dtype):
    x, w, layer = frozen(name, dtype)

    def ported(x, w):
        return layer(x, w, layout="channels_first", flip=True)

    arrays = x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1)
    assert "taps_last = true" in lowered(accelerate(ported), *arrays)
    expected = layer(x, w, flip=True).transpose(0, 3, 1, 2)
    assert_close(
        jax.jit(accelerate(ported))(*arrays), expected, 1e-5 if dtype == np.float32 else 2e-3
    )


def test_a_mask_in_pytorchs_filter_is_seen():
    x, w = normal(0, (1, 64, 20, 20), (64, 64, 3, 3))
    ours = jax.jit(accelerate(lambda x, w: lax.conv(x, w, (1, 1), "SAME")))
    masked = w.at[:, :, 2].set(0)
    assert_trees_exact(ours(x.at[:, :, 9].add(1), masked)[:, :, :9], ours(x, masked)[:, :, :9])
