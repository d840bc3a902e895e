"""`conv_general_dilated` against lax, and against the cases that ship with JAX."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_exact, assert_trees_exact, calls_in, integers, lowered, relative_error
from jax import lax
from jax._src.internal_test_util import test_harnesses

import jaxconv
from jaxconv import conv_general_dilated
from jaxconv._tools import reference
from jaxconv._tools.case import Case

HARNESSES = [h for h in test_harnesses.all_harnesses if h.group_name == "conv_general_dilated"]
TOLERANCES = {"bfloat16": 2**-8, "float16": 2**-11}  # one rounding; the others get 1e-5


def test_the_signature_is_laxs():
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert parameters(conv_general_dilated) == parameters(lax.conv_general_dilated)
    assert len(HARNESSES) > 50


@pytest.mark.sampled(1, emulator=5)
@pytest.mark.parametrize("harness", HARNESSES, ids=lambda harness: harness.name[:60])
def test_jaxs_harnesses(backend, harness):
    arrays = harness.dyn_args_maker(np.random.RandomState(0))
    options = harness._args_from_dynargs(arrays)[2:]
    with jax.default_device(jax.devices("cpu")[0]):
        expected = np.asarray(lax.conv_general_dilated(*arrays, *options))

    def ours(lhs, rhs):
        return conv_general_dilated(lhs, rhs, *options)

    if jnp.issubdtype(arrays[0].dtype, jnp.floating):
        assert calls_in(lowered(ours, *arrays)).total() == min(expected.size, 1)
    elif backend.backend == "gpu":  # XLA has no integer convolutions there
        arrays = jax.device_put(arrays, jax.devices("cpu")[0])
    result = ours(*arrays)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    tolerance = TOLERANCES.get(result.dtype.name, 1e-5)
    may_use_tf32 = backend.backend != "cpu" and harness.params["precision"] != lax.Precision.HIGHEST
    if may_use_tf32 and arrays[0].dtype in (np.float32, np.complex64):
        tolerance = 1e-3
    assert expected.size == 0 or relative_error(result, expected) <= tolerance


@pytest.mark.sampled(3)
@pytest.mark.parametrize("harness", HARNESSES, ids=lambda harness: harness.name[:60])
def test_jaxs_harnesses_under_enable(harness):
    arrays = harness.dyn_args_maker(np.random.RandomState(0))
    expected = np.asarray(jax.jit(harness.dyn_fun)(*arrays))
    jaxconv.enable(keep_memory=False)
    try:
        program = jax.jit(harness.dyn_fun).lower(*arrays)
    finally:
        jaxconv.disable()
    if jnp.issubdtype(arrays[0].dtype, jnp.floating):
        assert calls_in(program.as_text()).total() == min(expected.size, 1)
    result = program.compile()(*arrays)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    tolerance = TOLERANCES.get(result.dtype.name, 1e-5)
    assert expected.size == 0 or relative_error(result, expected) <= tolerance


def random_call(seed):
    rng = np.random.default_rng(seed)
    rank = int(rng.integers(0, 4))

    def draw(*choices):
        return tuple(map(int, rng.choice(choices, rank)))

    specs = [tuple(map(int, rng.permutation(rank + 2))) for _ in range(3)]
    feature_groups, batch_groups = [(1, 1), (1, 1), (3, 1), (1, 2)][seed % 4]
    sizes = (2 * batch_groups, 2 * feature_groups, *draw(1, 4, 5, 7))
    kernel = (2 * feature_groups * batch_groups, 2, *draw(1, 2, 3, 4))
    shapes = [np.take(s, np.argsort(spec)) for s, spec in zip((sizes, kernel), specs, strict=False)]
    lhs_dilation = draw(1, 2, 3) if seed % 3 == 0 else (1,) * rank
    pads = list(zip(draw(0, 1, 4), draw(0, 2, 3), strict=True))
    return integers(seed, *shapes), {
        "window_strides": draw(1, 1, 2, 3),
        "padding": ["SAME", "VALID", "SAME_LOWER"][seed % 7] if seed % 3 and seed % 7 < 3 else pads,
        "lhs_dilation": lhs_dilation,
        "rhs_dilation": draw(1, 1, 2),
        "dimension_numbers": lax.ConvDimensionNumbers(*specs),
        "feature_group_count": feature_groups,
        "batch_group_count": batch_groups,
    }


@pytest.mark.sampled(1, emulator=5)
@pytest.mark.parametrize("seed", range(60))
def test_any_dimension_numbers_and_geometry(backend, seed):
    arrays, options = random_call(seed)

    def with_gradients(conv):
        def run(*arrays):
            y, pullback = jax.vjp(lambda lhs, rhs: conv(lhs, rhs, **options), *arrays)
            return y, pullback(y % 3)

        return jax.jit(run)

    with jax.default_device(jax.devices("cpu")[0]):
        expected = with_gradients(lax.conv_general_dilated)(*arrays)
    ours = with_gradients(conv_general_dilated).lower(*arrays)
    assert_trees_exact(ours.compile()(*arrays), expected)
    assert calls_in(ours.as_text()) or expected[0].size == 0


@pytest.mark.parametrize("input_dilation", [1, 3])
@pytest.mark.parametrize("pads", ["0,-5:1", "-2:3,1:-4", "-6:4,2"])
@pytest.mark.parametrize("numbers", [("NHWC", "HWIO", "NHWC"), ("CHWN", "HWIO", "NHWC")])
def test_negative_padding(backend, numbers, pads, input_dilation):
    x, w = integers(0, (2, 7, 6, 8), (3, 2, 8, 4))
    spread = lax.pad(x, 0.0, [(0, 0, 0), *[(0, 0, input_dilation - 1)] * 2, (0, 0, 0)])
    geometry = Case.parse(f"2x7x6x8 s2x1 p{pads}").geometry
    lhs = x if numbers[0] == "NHWC" else x.swapaxes(0, 3)
    y = conv_general_dilated(lhs, w, (2, 1), geometry.pads, (input_dilation,) * 2, None, numbers)
    assert_exact(y, reference.fprop(spread, w, geometry))


def test_input_dilation_goes_to_dgrad():
    text = lowered(
        lambda x, w: conv_general_dilated(x, w, (1,), [(2, 2)], lhs_dilation=(2,)),
        *integers(0, (1, 3, 9), (4, 3, 3)),
    )
    assert calls_in(text) == {"dgrad": 1}
    assert "stablehlo.pad" not in text


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"rhs": np.ones((4, 3, 3), np.float16)}, TypeError),
        ({"rhs": np.ones((4, 2, 3), np.float32)}, ValueError),
        ({"lhs_dilation": (2,)}, ValueError),
    ],
)
def test_what_lax_refuses_is_refused(changes, error):
    lhs, rhs = integers(0, (1, 3, 9), (4, 3, 3))
    arguments = {"lhs": lhs, "rhs": rhs, "window_strides": (1,), "padding": "SAME"} | changes
    for conv in (lax.conv_general_dilated, conv_general_dilated):
        with pytest.raises(error):
            conv(**arguments)


@pytest.mark.uses_lax
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_it_may_take_the_place_of_laxs(monkeypatch, dtype):
    x, w = integers(0, (1, 3, 13), (4, 3, 3), dtype=dtype)
    expected = lax.conv_general_dilated(x, w, (1,), "SAME")
    monkeypatch.setattr(lax, "conv_general_dilated", conv_general_dilated)
    np.testing.assert_array_equal(lax.conv_general_dilated(x, w, (1,), "SAME"), expected)
    y = jaxconv.conv(x, w, layout="channels_first", algorithm="xla")
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (16, {"lhs_dilation": (2, 2), "padding": [(2, 2)] * 2}),
        (5, {"lhs_dilation": (3, 2), "rhs_dilation": (1, 2), "feature_group_count": 2}),
        (5, {"lhs_dilation": (2, 1), "window_strides": (3, 2), "padding": [(4, 0), (1, 3)]}),
        (2, {}),
        (2, {"feature_group_count": 4, "dimension_numbers": ("NCHW", "OIHW", "NCHW")}),
    ],
    ids=str,
)
def test_a_filters_gradient_is_a_wgrad_and_gathers_no_batch(size, options):
    defaults = {"window_strides": (1, 1), "padding": [(2, 1)] * 2}
    options = defaults | {"dimension_numbers": ("NHWC", "HWIO", "NHWC")} | options
    extents = {"N": 8, "H": size, "W": size, "C": 8, "O": 4}
    x_axes, w_axes, _ = options["dimension_numbers"]
    filter_ = {"H": 4, "W": 3, "I": 8 // options.get("feature_group_count", 1), "O": 4}
    x, w = integers(0, [extents[each] for each in x_axes], [filter_[each] for each in w_axes])
    gradient = jax.grad(lambda w, x: jnp.abs(lax.conv_general_dilated(x, w, **options)).sum())
    batch = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "data"), jax.P("data"))
    arguments = w, jax.device_put(x, batch)
    program = jax.jit(jaxconv.accelerate(gradient)).lower(*arguments)
    compiled = program.compile()
    assert_trees_exact(compiled(*arguments), jax.jit(gradient)(w, x))
    assert program.as_text().count("@jaxconv_wgrad") == 1
    assert "all-gather" not in compiled.as_text()


@pytest.mark.sampled(5)
@pytest.mark.parametrize("seed", range(120))
def test_a_gradient_has_the_same_passes_inside_accelerate_as_outside(seed):
    rng = np.random.default_rng(seed)
    rank, groups = int(rng.integers(1, 4)), int(rng.choice([1, 1, 2, 4]))

    def draw(*choices):
        return tuple(map(int, rng.choice(choices, rank)))

    axes, sizes, kernel = "HWD"[:rank], draw(1, 2, 5, 8), draw(1, 3, 4)
    if rng.random() < 0.5:
        numbers = f"N{axes}C", f"{axes}IO", f"N{axes}C"
        shapes = (2, *sizes, 4), (*kernel, 4 // groups, 8)
    else:
        numbers = f"NC{axes}", f"OI{axes}", f"NC{axes}"
        shapes = (2, 4, *sizes), (8, 4 // groups, *kernel)
    geometry = draw(1, 1, 2, 3), list(zip(draw(3, 4), draw(3, 5), strict=True)), draw(1, 1, 1, 2)
    dilation = draw(1, 1, 2)

    def loss(x, w):
        y = lax.conv_general_dilated(x, w, *geometry, dilation, numbers, groups)
        return jnp.abs(y).sum()

    mapped = [None, (0, None), (0, 0), (None, 0)][seed % 4]

    def gradient(f):
        return jax.vmap(jax.grad(f, (0, 1)), mapped) if mapped else jax.grad(f, (0, 1))

    pairs = zip(shapes, mapped or (None, None), strict=True)
    arrays = integers(seed, *(shape if axis is None else (3, *shape) for shape, axis in pairs))
    inside = jax.jit(jaxconv.accelerate(gradient(loss))).lower(*arrays)
    outside = lowered(gradient(jaxconv.accelerate(loss)), *arrays)
    assert calls_in(inside.as_text()) == calls_in(outside)
    assert_trees_exact(inside.compile()(*arrays), jax.jit(gradient(loss))(*arrays))
