"""Every generated CUDA kernel gives its program's values, which whole numbers make exact."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import (
    EMULATOR,
    assert_exact,
    assert_trees_exact,
    check_exact,
    eligible_by_pass,
    integers,
    lowered,
    one_pass,
)
from jax import lax
from programs import kernels_in

import jaxconv
from jaxconv._core.causal import Causal, CausalGradient
from jaxconv._core.epilogue import ACTIVATIONS
from jaxconv._lowering import custom_call, ffi
from jaxconv._runtime import backends
from jaxconv._tools.case import Case

native = functools.partial(jaxconv.accelerate, algorithm="native")


def forwards(y, other, by_channel, *_):
    """It keeps the pass's result, and sums over the whole batch."""
    z = jnp.clip(y, -8, 8) * by_channel + other
    axes = tuple(range(y.ndim - 1))
    return y, jax.nn.relu(z), *(each.astype(np.float32).sum(axes) for each in (z, z * other))


def by_sample(y, other, by_channel, of_a_sample, by_pixel, shared):
    """It reads arrays of every kind, and writes a mask and five sums for each sample."""
    z = jnp.clip(y, -8, 8) * of_a_sample - by_pixel * shared + of_a_sample[..., :1]
    wide, axes = z.astype(np.float32), tuple(range(1, y.ndim - 1))
    terms = (wide * each for each in (1, wide, other, by_channel, shared))
    return z > 1, wide * 3, *(each.sum(axes) for each in terms)


def only_sums(y, *_):
    return jnp.clip(y, -8, 8).astype(np.float32).sum(tuple(range(y.ndim - 1)))


def rows(y, other, by_channel, _, by_pixel, __):
    """As in layer normalisation, the second sum over the channels needs the first."""
    z = jnp.clip(y, -2, 2).astype(np.float32)
    total = z.sum(-1, keepdims=True)
    spread = (jnp.abs(z - total) * other).sum(-1)
    result = (z + spread[..., None] * by_pixel) * by_channel
    return result, total, result.sum(tuple(range(y.ndim - 1)))


TAILS = {each.__name__: each for each in (forwards, by_sample, only_sums)}
# With the kernels that must take them.
LAYERS = {
    "3x9x7x8 k3 o72 p1": {"wgmma", "mma", "mma/halo", "implicit_gemm"},
    "2x11x9x16 k3x2 o24 s2 p1": {"wgmma", "mma", "mma/halo"},
    "2x150x72 k2 o136 g2": {"mma"},
    "2x9x18x72 k3 g72 p1": {"depthwise/strips", "depthwise/halo", "depthwise/patches", "mma/halo"},
    "3x10x9x12 k3 s2 g12 p1": {"depthwise/strips", "depthwise/halo", "depthwise/patches"},
    "2x6x5x4x32 k2 g8 d2 p1": {"depthwise/strips", "mma/halo", "mma"},
    "2x12x12x4 k4 o8 s4": {"mma"},
}


def backend_now():
    is_on_a_card = jax.config.jax_default_device.platform == "gpu"
    return backends.for_platform("cuda" if is_on_a_card else "cpu")


def operands_for(shape, dtype):
    ones = (1,) * (len(shape) - 2)
    shapes = shape, shape[-1:], (shape[0], *ones, shape[-1]), (*shape[:-1], 1), shape[1:]
    return integers(1, *shapes, dtype=dtype)


def check_pass(name, text, dtype, tail, only=""):
    """Returns the kernels that ran the whole tail."""
    case, dtype = Case.parse(text), jnp.dtype(dtype)
    arrays = [np.sign(each).astype(dtype) for each in case.integers()]
    sums = case.expected(*arrays)[name == "dgrad"].astype(dtype)
    operands = operands_for(sums.shape, dtype)
    names = [e for e in eligible_by_pass(case, dtype)[name] if re.match(only, e) and "+" not in e]

    def run(arrays, operands):
        # The barrier keeps the kernels' programs apart.
        copies = lax.optimization_barrier([(arrays, operands)] * len(names))
        pairs = zip(names, copies, strict=True)
        return [tail(one_pass(name, case, *a, algorithm=each), *b) for each, (a, b) in pairs]

    expected, program = jax.jit(tail)(sums, *operands), jax.jit(native(run)).lower(arrays, operands)
    for each, found in zip(names, program.compile()(arrays, operands), strict=True):
        try:
            assert_trees_exact(found, expected)
        except AssertionError as error:
            raise AssertionError(each) from error
    has_rows = "summed_row_bytes = [1-9]" if tail is rows else ""
    fused = re.findall(rf'@jaxconv_generated.*?algorithm = "(.*?)".*{has_rows}', program.as_text())
    return {*fused, *(each.partition("/")[0] for each in fused)}


def without_absent(kernels):
    return (
        kernels if backend_now().hardware()[0] == 90 else {e for e in kernels if "wgmma" not in e}
    )


@pytest.mark.sampled(13)
@pytest.mark.parametrize("text", LAYERS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float16"])
@pytest.mark.parametrize("name", ["fprop", "dgrad"])
@pytest.mark.parametrize("tail", TAILS)
def test_every_kernel(cuda, tail, name, dtype, text):
    assert check_pass(name, text, dtype, TAILS[tail]) >= without_absent(LAYERS[text])


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("text", "dtype", "kernels"),
    [
        ("2x5x7x8 k2 o104", "bfloat16", {"wgmma/128x128", "wgmma/128x256", "mma/128x128"}),
        ("3x50x8 o20", "float32", {"wgmma/64x64", "mma/128x32", "implicit_gemm/64x64"}),
        ("2x70x8 o128", "float32", {"mma/128x128", "implicit_gemm/128x128"}),
    ],
)
def test_a_tile_that_has_all_the_channels_sums_over_them(cuda, text, dtype, kernels):
    assert check_pass("fprop", text, dtype, rows) >= without_absent(kernels)


@pytest.mark.on_emulator
@pytest.mark.parametrize("backwards", [False, True])
def test_blocks_that_take_many_tiles_add_them_all(backwards):
    EMULATOR.module.use_architecture("sm_90", multiprocessors=1)
    EMULATOR.module.set_options(backwards=backwards)
    ran = check_pass("fprop", "2x20x19x8 k2 o80", "bfloat16", by_sample, "wgmma/.*256|mma/halo")
    assert ran >= {"wgmma/128x256", "wgmma/256x64", "mma/halo"}


@pytest.mark.on_emulator
def test_a_card_without_tensor_cores_runs_tails_too():
    EMULATOR.emulate("sm_75")
    assert check_pass("dgrad", "2x9x7x8 k3 o12 p1", "float16", forwards) == {
        "implicit_gemm",
        "implicit_gemm/64x64",
    }


@pytest.mark.on_emulator
@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("text", ["3x15x14x8 k2 o136", "2x300x128 o128 g2"])
def test_the_copy_engine_stores_every_tile(text, backwards):
    """One multiprocessor takes them all, so each box is filled many times."""
    EMULATOR.module.use_architecture("sm_90", multiprocessors=1)
    EMULATOR.module.set_options(backwards=backwards)
    case = Case.parse(text)
    arrays, able = case.integers(jnp.bfloat16), eligible_by_pass(case, jnp.bfloat16)
    for name, expected in zip(("fprop", "dgrad"), case.expected(*arrays), strict=False):
        boxed = [each for each in able[name] if each.endswith("+tma")]
        assert len(boxed) == 5
        for each in boxed:
            assert_exact(
                one_pass(name, case, *arrays, algorithm=each), expected, jnp.bfloat16, each
            )


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        ("2x9x11x6 k3 g6 s2 p0:1", "bfloat16"),
        ("1x13x10x72 k5x4 g72 s2x1 p3:1,-1:2 flip", "float16"),
        ("3x9x9x10 k7 g10 p3", "float32"),
        ("2x12x12x8 k3 g8 d2 s2 p2", "float32"),
        ("2x37x20 k4 g20 p3:0", "bfloat16"),
        ("2x8x7x8 k1 g8 s2", "bfloat16"),
        ("2x21x1x4 k9x1 g4 p4,0", "float32"),
    ],
)
def test_a_depthwise_layer_is_compiled_for_its_filter(cuda, text, dtype):
    case = Case.parse(text)
    assert all("depthwise/patches" in eligible_by_pass(case)[n] for n in ("fprop", "dgrad"))
    arrays = case.integers(dtype := jnp.dtype(dtype))
    for name, expected in zip(("fprop", "dgrad"), case.expected(*arrays), strict=False):
        assert_exact(one_pass(name, case, *arrays, algorithm="depthwise/patches"), expected, dtype)


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "silu", "hard_swish"])
def test_and_for_its_epilogue(cuda, activation):
    x, w, bias, residual = integers(0, (3, 2, 5, 6, 8), (3, 3, 3, 1, 8), (3, 8), (3, 2, 5, 6, 8))

    def layers(algorithm):
        options = {"groups": 8, "padding": 1, "activation": activation, "algorithm": algorithm}
        layer = jax.vmap(lambda x, w, b, r: jaxconv.conv(x, w / 4, b, residual=r, **options))
        return jax.jit(layer)(x, w, bias, residual)

    np.testing.assert_allclose(layers("depthwise/patches"), layers("direct"), 1e-5, 1e-6)


def test_the_name_of_its_algorithm_takes_only_prebuilt_kernels(cuda):
    case = Case.parse("2x9x9x8 k3 g8 p1")
    conv = functools.partial(jaxconv.conv, **case.options)
    arrays = case.integers()[:2]
    assert kernels_in(functools.partial(conv, algorithm="depthwise"), *arrays) == {"fprop": 1}
    patches = jax.jit(functools.partial(conv, algorithm="depthwise/patches"))
    assert kernels_in(patches, *arrays) == {"generated_fprop": 1}
    exported = jax.export.export(patches, disabled_checks=jaxconv.export_checks())(*arrays)
    assert "@jaxconv_generated" not in exported.mlir_module()
    check_exact(case.text, np.float32, ["depthwise"])


POOLS = {
    "overlapping": ((3, 11, 10, 72), (3, 3), (2, 2), ((1, 1), (0, 1))),
    "with gaps": ((2, 300, 4), (2,), (3,), ((0, 0),)),
    "three axes": ((2, 4, 5, 6, 8), (2, 3, 2), (2, 1, 2), ((0, 0), (1, 1), (0, 0))),
}


def check_pool(name, dtype, tail):
    shape, window, stride, pads = POOLS[name]
    geometry = (1, *window, 1), (1, *stride, 1), ((0, 0), *pads, (0, 0))
    (x,) = integers(7, shape, dtype=jnp.dtype(dtype))
    x[0, :3], x[1, 1, ..., 0] = -np.inf, np.inf

    def pool(x):
        return lax.reduce_window(x, np.array(-np.inf, x.dtype), lax.max, *geometry)

    def gradient(x, dy, *operands):
        (dx,) = jax.vjp(pool, x)[1](dy)
        return tail(dx, *operands) if tail else dx

    arrays = (
        x,
        *integers(8, jax.eval_shape(pool, x).shape, dtype=x.dtype),
        *operands_for(shape, x.dtype),
    )
    assert kernels_in(native(gradient), *arrays) == {"generated_max_pool_gradient": 1}
    assert_trees_exact(jax.jit(native(gradient))(*arrays), jax.jit(gradient)(*arrays))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("tail", [None, by_sample, forwards])
def test_max_poolings_gradient(cuda, tail, dtype, name):
    check_pool(name, dtype, tail)


def check_causal(shape, taps, dtype, is_first, has_ids, activation="relu"):
    samples, steps, channels = shape
    shapes = shape, (samples, taps - 1, channels), shape
    x, state, dy = (a.mT if is_first else a for a in integers(0, *shapes, dtype=jnp.dtype(dtype)))
    (weights,) = integers(1, (samples, taps + 1, channels))
    weights[:, -1] += 0.5  # keeps z off the kinks
    ids = [np.cumsum(np.random.default_rng(0).random((samples, steps)) < 0.2, 1, np.int32)]
    forward = Causal(1, is_first, activation, has_ids)
    for operation, last in ((forward, []), (CausalGradient(forward), [dy])):
        operands = x, weights, state, *ids[:has_ids], *last
        name = f"generated_{operation.target}"
        ours = functools.partial(custom_call.operation, backend_now(), operation, name, 1)
        assert kernels_in(ours, *operands) == {name: 1}
        results = (operation.totals(jax.jit(f)(*operands)) for f in (ours, operation.reference))
        for found, expected in zip(*results, strict=True):
            if activation == "relu":
                np.testing.assert_array_equal(found, expected)
            else:
                np.testing.assert_allclose(found, expected, 1e-5, 1e-5 * np.abs(expected).max())


@pytest.mark.sampled(3)
@pytest.mark.parametrize("has_ids", [False, True])
@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize(
    ("shape", "taps", "dtype"),
    [
        ((2, 280, 70), 4, "bfloat16"),
        ((1, 8, 3), 8, "float32"),
        ((2, 520, 4), 2, "float16"),
        ((3, 24, 6), 1, "float32"),
    ],
)
def test_a_causal_filter_is_compiled_for_its_taps(cuda, shape, taps, dtype, is_first, has_ids):
    check_causal(shape, taps, dtype, is_first, has_ids)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("activation", ["silu", *sorted(ACTIVATIONS.keys() - {"silu"}), None])
def test_and_for_its_activation(cuda, activation):
    check_causal((2, 21, 6), 4, "float32", False, True, activation)


def copied(v):
    """A depthwise layer that only copies, so that a tail gets v."""
    return jaxconv.conv(v, np.ones((1, 1, 4), np.float32), groups=4, algorithm="depthwise/strips")


def test_each_function_is_jaxs_own_over_its_whole_range(cuda):
    names = "abs sqrt rsqrt exp expm1 log log1p tanh logistic erf erfc sin cos floor ceil sign"
    functions = [getattr(lax, each) for each in names.split()]
    functions += [jnp.round, lambda z: 3 / z, lambda z: jnp.minimum(z, 1), jax.nn.relu]
    sizes = np.geomspace(1e-12, 1e9, 124)
    unusual = [0, 3, -3, 0.5, np.inf, -np.inf, np.nan, 2.5]
    z = np.float32([*np.linspace(-9, 9, 256), *sizes, *-sizes, *unusual]).reshape(1, -1, 4)

    def each_of(z):
        return [function(z) for function in functions]

    ours = native(lambda z: each_of(copied(z)))
    assert not re.search("stablehlo.(tanh|log|sine|exponential)", lowered(ours, z))
    with jax.enable_x64(), np.errstate(all="ignore"):
        expected = [np.float32(each) for each in each_of(np.float64(z))]
    for found, exact in zip(jax.jit(ours)(z), expected, strict=True):
        np.testing.assert_allclose(found, exact, 5e-6, 1e-37)


def test_int8_is_rescaled_in_the_kernel(cuda):
    x, w = integers(0, (2, 6, 7, 8), (3, 3, 8, 12), dtype=np.int8)
    scale, bias = np.arange(1, 13, dtype=np.float32) / 8, np.arange(12, dtype=np.int32) * 3

    def layer(x, w):
        options = {"out_scale": 0.5, "out_dtype": np.int8, "activation": "relu"}
        return jaxconv.quantized_conv(x, w, scale, bias, padding=1, algorithm="native", **options)

    sums = Case.parse("2x6x7x8 k3 o12 p1").expected(x, w, np.zeros((2, 6, 7, 12)))[0]
    assert kernels_in(layer, x, w) == {"generated_fprop": 1}
    expected = np.clip(np.rint(np.maximum((sums + bias) * scale, 0) / 0.5), -128, 127)
    assert_exact(jax.jit(layer)(x, w), expected, np.int8)


def test_a_nan_stays_in_its_own_samples_sums(cuda):
    v = np.ones((2, 5, 4), np.float32)
    v[1, 0, 2] = np.nan
    np.testing.assert_array_equal(jax.jit(native(lambda v: copied(v).sum(1)))(v), v.sum(1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sums": 9}, "at most 8 sums"),
        ({"sums": 2}, "sums must be float32, of shape"),
        ({"samples": 3}, "must be the replicas, or divide the batch"),
        ({"samples": 1}, "must broadcast to its domain|sums must be float32"),
        ({"tail_operands": 0}, "more operands than"),
        ({"x": (2, 6, 4)}, "types and sizes that the attributes give"),
        ({"head": "swirl"}, "unknown head"),
        ({"algorithm": "depthwise/halo"}, "generated for another kernel"),
        ({"algorithm": "direct"}, "cannot run this"),
        ({"digest": "new", "image": b"text"}, "must be an ELF file"),
        ({"digest": "newer", "entries": "absent"}, "finding a generated kernel"),
    ],
)
def test_a_call_that_is_wrong_is_refused(cuda, monkeypatch, change, message):
    call = ffi.call

    def changed(target, operands, results, attributes, **options):
        return call(target, operands, results, attributes | change, **options)

    monkeypatch.setattr(ffi, "call", changed)
    function = jax.jit(native(lambda v, scale: (copied(v) * scale).sum(1)))
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        function(jnp.ones((2, 5, 4)), jnp.ones((2, 1, 4))).block_until_ready()
