"""Layers that run band by band give what they give one after another."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import integers, lowered
from flax import linen
from jax import lax
from programs import assert_close, conv, kernels_in, normal

import jaxconv
from jaxconv import accelerate
from jaxconv._core.chain import Band
from jaxconv._lowering import ffi
from jaxconv._rewrite import chain_costs


@pytest.fixture
def in_bands(monkeypatch):
    """Makes every chain pay, and gives it bands of at most that size."""

    def cut(samples, rows):
        def band_for(stages, _dtype):
            most = stages[-1].rows.output
            return Band(samples, most if samples > 1 else min(rows, most))

        monkeypatch.setattr(chain_costs, "band_for", band_for)
        monkeypatch.setattr(chain_costs, "traffic_cycles", lambda *_: 1e12)

    return cut


def layer(x, outputs, taps=1, groups=1, stride=1, dilation=1, padding="SAME"):
    rank = x.ndim - 2
    (w,) = normal(outputs + taps, (*[taps] * rank, x.shape[-1] // groups, outputs))
    w = (w / np.sqrt(w.size / outputs)).astype(x.dtype)
    axes = "DHW"[3 - rank :]
    numbers = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
    return lax.conv_general_dilated(
        x, w, (stride,) * rank, padding, None, (dilation,) * rank, numbers, groups
    )


def inverted(x, stride=1):
    y = jax.nn.relu6(layer(x, 40) * np.arange(40, dtype=x.dtype) / 20 + 1)
    y = layer(jax.nn.silu(layer(y, 40, 3, 40, stride)), x.shape[-1])
    return y + x if stride == 1 else y


def pooled(x):
    y = linen.max_pool(layer(x, 24, 5, stride=2) - 3, (3, 3), (2, 2), [(1, 1)] * 2)
    return layer(y, 5, 3)


def dilated(x):
    y = jnp.tanh(layer(x, 20, 3, dilation=4, padding=[(8, 0)]))
    return layer(y, 6, 2, stride=3, padding="VALID")


def with_operands_of_every_kind(x):
    y = layer(x, x.shape[-1], 3) * x[:, :1, :1] + x[..., :1]
    y = layer(jnp.where(x > 0, y, 0), 12, 3)
    return y, jnp.square(y).sum(-1), y > 0


def channels_first(x):
    def convolve(x, outputs):
        (w,) = normal(0, (outputs, x.shape[1], 3, 3))
        return lax.conv(x, w / 16, (1, 1), "SAME")

    return convolve(jax.nn.relu(convolve(x, 20)), 18)


def of_our_own(x):
    w, v, bias = normal(0, (3, 3, 3, 4, 8), (2, 1, 2, 8, 3), (8,))
    return jaxconv.conv(jaxconv.conv(x, w, bias, activation="relu"), v, stride=2, flip=True)


# With the shape of x and the number of stages.
BLOCKS = {
    "inverted": (inverted, (3, 11, 9, 8), 3),
    "inverted, with a stride": (functools.partial(inverted, stride=2), (3, 14, 9, 8), 3),
    "pooled": (pooled, (3, 29, 18, 3), 3),
    "dilated": (dilated, (3, 50, 6), 2),
    "operands": (with_operands_of_every_kind, (3, 9, 7, 10), 2),
    "channels first": (channels_first, (3, 17, 8, 9), 2),
    "a volume, in two batch axes": (of_our_own, (2, 2, 7, 5, 4, 4), 2),
    "wide enough for Winograd": (lambda x: layer(layer(x, 64, 3), 48, 3), (3, 18, 40, 64), 2),
}


def stages_in(function, *args):
    return [row.runs for row in jaxconv.report(function, *args).rows if "chain" in row.runs]


@pytest.mark.parametrize("band", [(1, 1), (1, 3), (1, 100), (2, 0)], ids=str)
@pytest.mark.parametrize("name", BLOCKS)
def test_every_cut_gives_the_same(in_bands, name, band):
    in_bands(*band)
    function, shape, count = BLOCKS[name]
    (x,) = normal(1, shape)
    ours = accelerate(function)
    assert stages_in(ours, x) == [f"chain, {n + 1} of {count}" for n in range(count)]
    assert_close(jax.jit(ours)(x), jax.jit(function)(x))


def test_in_bfloat16(isa, in_bands):
    in_bands(1, 4)
    x = normal(1, (2, 11, 9, 8))[0].astype(jnp.bfloat16)
    assert kernels_in(accelerate(inverted), x) == {"chain": 1}
    assert_close(jax.jit(accelerate(inverted))(x), jax.jit(inverted)(x), 2e-2)


def test_a_nan_stays_in_its_windows(in_bands):
    in_bands(1, 2)
    x, w = (np.array(each) for each in integers(0, (2, 12, 6, 8), (3, 3, 8, 8)))
    x[0, 5, 2, 0] = np.nan

    def twice(x, w):
        return conv(conv(x, w), w)

    assert kernels_in(accelerate(twice), x, w) == {"chain": 1}
    np.testing.assert_array_equal(jax.jit(accelerate(twice))(x, w), twice(x, w))


def shared(x):
    y = layer(x, 8)
    return layer(y, 8, 3), y


APART = {
    "another use": shared,
    "a use in the tail": lambda x: layer(y := layer(x, 8), 8, 3) + y,
    "a gradient": jax.grad(lambda x: jnp.square(layer(jnp.tanh(layer(x, 8)), 8, 3)).sum()),
    "a sum over the pixels": lambda x: layer(layer(x, 8), 8, 3).mean((1, 2)),
    "a transpose": lambda x: layer(layer(x, 8).swapaxes(1, 2), 8, 3),
    "a reshape": lambda x: layer(layer(x, 8).reshape(2, 4, 16, 8), 8, 3),
    "windows of only padding": lambda x: layer(layer(x, 8), 8, 3, padding=[(3, 3), (0, 0)]),
    "a wrapped border": lambda x: jaxconv.conv(
        layer(x, 8), np.ones((3, 3, 8, 8), "f"), padding_mode="circular"
    ),
    "a named algorithm": lambda x: jaxconv.conv(
        layer(x, 8), np.ones((3, 3, 8, 8), "f"), algorithm="direct"
    ),
}


@pytest.mark.parametrize("name", APART)
def test_what_stays_apart(in_bands, name):
    in_bands(1, 2)
    kernels = kernels_in(accelerate(APART[name]), *normal(0, (2, 8, 8, 8)))
    assert "chain" not in kernels
    assert kernels.total() >= 2


def test_an_export_has_no_chains(in_bands):
    in_bands(1, 2)
    export = jax.export.export(
        jax.jit(accelerate(inverted)), disabled_checks=jaxconv.export_checks()
    )
    assert "@jaxconv_chain" not in export(*normal(0, (2, 8, 8, 8))).mlir_module()


@pytest.mark.parametrize(("batch", "size", "chains"), [(1, 28, 0), (64, 112, 1), (4096, 14, 1)])
def test_only_images_that_outgrow_the_caches_are_worth_it(batch, size, chains):
    x = jax.ShapeDtypeStruct((batch, size, size, 8), np.float32)
    assert kernels_in(accelerate(inverted), x)["chain"] == chains


def test_a_profile_counts_all_its_products(in_bands):
    in_bands(1, 4)
    (x,) = normal(0, (2, 8, 8, 8))
    rows = jaxconv.profile(accelerate(inverted), x).rows
    (row,) = (each for each in rows if each.operation == "chain of 3 layers")
    assert row.flops == jaxconv.report(inverted, x).flops


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"band_rows": 0}, "a band must be"),
        ({"band_samples": 2}, "a band must be"),
        ({"rank": 1}, "first axis"),
        ({"rank": 4}, "1 to 3 spatial axes"),
        ({"stages": 4}, "attribute 'stage3'"),
    ],
)
def test_the_handler_checks_its_attributes(in_bands, monkeypatch, changes, message):
    in_bands(1, 2)
    call = ffi.call

    def changed(target, operands, results, attributes, **options):
        return call(target, operands, results, attributes | changes, **options)

    monkeypatch.setattr(ffi, "call", changed)
    (x,) = normal(0, (2, 8, 8, 8))
    assert "jaxconv_chain" in lowered(accelerate(inverted), x)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"jaxconv: .*{message}"):
        jax.jit(accelerate(inverted))(x).block_until_ready()


@pytest.mark.sampled(20)
@pytest.mark.parametrize("seed", range(200))
def test_a_random_chain(isa, in_bands, seed):
    rng = np.random.default_rng(seed)
    in_bands(int(rng.choice([1, 1, 2])), int(rng.integers(1, 6)))
    rank = int(rng.integers(1, 4))
    x = integers(seed, (3, 47, *rng.integers(1, 12, rank - 1), rng.choice([1, 3, 16, 20])))[0]
    draws = rng.integers([1, 1, 1, 0, 1], [4, 3, 3, 3, 40], (rng.integers(2, 5), 5)).tolist()

    def model(x):
        for taps, stride, dilation, kind, outputs in draws:
            groups, reach = (x.shape[-1] if kind == 0 else 1), (taps - 1) * dilation
            low = outputs % (reach + 1)
            outputs = groups if kind == 0 else outputs
            y = layer(x, outputs, taps, groups, stride, dilation, [(low, reach - low)] * rank)
            x = jnp.tanh(y) if kind == 1 else jax.nn.relu(y + 1)
        return x

    ours = accelerate(model, algorithm="native")
    assert kernels_in(ours, x).keys() & {"chain", "fprop"}  # the kernel along rows has no tail
    assert_close(jax.jit(ours)(x), jax.jit(model)(x))
