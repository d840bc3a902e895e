"""`causal_conv` and its layers, against the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_exact, assert_trees_close, assert_trees_exact, integers, lowered
from flax import linen, nnx
from jax import P
from jax.sharding import AxisType

import jaxconv
import jaxconv.linen
import jaxconv.nnx
from jaxconv import causal_conv
from jaxconv._core.epilogue import ACTIVATIONS
from jaxconv._runtime import backends
from jaxconv._tools import reference

LAYOUTS = pytest.mark.parametrize("layout", ["channels_last", "channels_first"])


def problem(steps, channels, taps, dilation=1, groups=None, dtype=np.float32, every=5):
    shapes = {
        "x": (2, steps, channels),
        "w": (taps, channels // (groups or channels), channels),
        "state": (2, (taps - 1) * dilation, channels),
        "dy": (2, steps, channels),
    }
    arrays = dict(zip(shapes, integers(steps, *shapes.values(), dtype=dtype), strict=True))
    starts = np.random.default_rng(steps).random((2, steps)) < 1 / every
    starts[0, 256:257] = True  # the edge of a band
    bias = (np.arange(channels) % 5 - 2.5).astype(dtype)  # keeps z off the kinks
    return arrays | {"bias": bias, "ids": np.cumsum(starts, 1, np.int32)}


def results(arrays, layout="channels_last", **options):
    is_first = layout == "channels_first"
    options["groups"] = arrays["x"].shape[-1] // arrays["w"].shape[1]

    def function(x, w, bias, state, ids):
        if is_first:
            x, w, state = x.mT, w.T, state.mT
        marks = {} if ids is None else {"segment_ids": ids, "previous_id": ids[:, 0]}
        both = causal_conv(x, w, bias, state=state, layout=layout, **marks, **options)
        return tuple(each.mT for each in both) if is_first else both

    @jax.jit
    def step(x, w, bias, state, ids, dy):
        y, pullback, after = jax.vjp(lambda *a: function(*a, ids), x, w, bias, state, has_aux=True)
        names = "y", "state", "dx", "dw", "dbias", "dstate"
        return dict(zip(names, (y, after, *pullback(dy)), strict=True))

    return step(**arrays)


def check(arrays, layout="channels_last", dilation=1, **options):
    ids = np.zeros(arrays["x"].shape[:2]) if arrays["ids"] is None else arrays["ids"]
    expected = reference.causal(**arrays | {"ids": ids}, dilation=dilation, activation="relu")
    found = results(arrays, layout, dilation=dilation, activation="relu", **options)
    for name, each in found.items():
        assert_exact(each, expected[name], arrays["x"].dtype, name)


# Steps, channels, taps, dilation, and the mean length of a segment.
SIZES = [
    (300, 37, 4, 1, 5),
    (1, 16, 4, 1, 1),
    (2, 3, 3, 4, 2),
    (257, 5, 2, 128, 200),
    (40, 33, 1, 1, 3),
    (513, 2, 32, 3, 60),
    (19, 70, 4, 2, 1),
]


@pytest.mark.sampled(11, emulator=11)
@LAYOUTS
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_the_depthwise_kernels_are_exact(target, sizes, dtype, layout):
    *shape, every = sizes
    check(problem(*shape, dtype=dtype, every=every), layout, dilation=shape[-1])


@LAYOUTS
def test_without_ids_and_in_many_parts(layout):
    check(problem(4100, 17, 4) | {"ids": None}, layout)
    check(problem(20, 2100, 3), layout)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("has_ids", [True, False])
@pytest.mark.parametrize(("taps", "groups"), [(3, 1), (4, 2), (40, 8)])
def test_other_layers_run_in_the_passes(taps, groups, has_ids):
    arrays = problem(50, 8, taps, 2, groups, every=20)
    check(arrays if has_ids else arrays | {"ids": None}, "channels_first", dilation=2)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(backend, activation):
    arrays = problem(30, 20, 4)
    arrays["w"] /= 2
    arrays["bias"] += 0.25
    expected = reference.causal(**arrays, dilation=1, activation=activation)
    assert_trees_close(results(arrays, activation=activation), expected)


@LAYOUTS
def test_a_nan_stays_in_its_segment(backend, layout):
    arrays = problem(300, 18, 4, every=9)
    clean = results(arrays, layout, activation="silu")
    poisoned = arrays["ids"] % 2 == 0
    for name in ("x", "dy"):
        arrays[name][poisoned] = np.nan
    found = results(arrays, layout, activation="silu")
    for name in ("y", "dx"):
        assert_exact(found[name][~poisoned], clean[name][~poisoned])


@pytest.mark.parametrize("groups", [6, 2])
def test_any_split_of_a_stream_gives_the_whole(groups):
    arrays = problem(13, 6, 4, 2, groups)
    ids = np.array([[0] * 7 + [1] * 6, [3] * 2 + [4] * 11])

    def in_chunks(cuts, x, w, state):
        parts, last = [], ids[:, 0]
        for chunk, own in zip(jnp.split(x, cuts, 1), np.split(ids, cuts, 1), strict=True):
            y, state = causal_conv(
                chunk, w, state=state, segment_ids=own, previous_id=last, dilation=2, groups=groups
            )
            last = own[:, -1] if own.size else last
            parts.append(y)
        return jnp.concatenate(parts, 1), state

    def with_gradients(cuts):
        def step(*operands):
            both, pullback = jax.vjp(lambda *each: in_chunks(cuts, *each), *operands)
            return both, pullback((arrays["dy"], arrays["state"]))

        return jax.jit(step)(arrays["x"], arrays["w"], arrays["state"])

    assert_trees_exact(with_gradients([1, 1, 4, 12]), with_gradients([]))


def test_each_direction_is_one_call(backend):
    arrays = problem(9, 4, 3)

    def loss(x, w):
        return causal_conv(x, w, segment_ids=arrays["ids"], groups=4, activation="silu")[0].sum()

    text = lowered(jax.value_and_grad(loss, (0, 1)), arrays["x"], arrays["w"])
    assert (text.count("@jaxconv_causal"), text.count("@jaxconv")) == (2, 2)
    (row,) = jaxconv.report(loss, arrays["x"], arrays["w"]).rows
    assert (row.runs, row.flops) == ("causal", 2 * 2 * 9 * 4 * 3)


def test_transformations():
    x, w = map(jax.numpy.asarray, integers(0, (2, 7, 3), (2, 3, 1, 3)))

    def ours(x, w, **options):
        return causal_conv(x, w, groups=3, **options)[0]

    def stock(x, w, **options):
        return jaxconv.conv(x, w, groups=3, padding="CAUSAL", **options)

    def second(f):
        return jax.grad(lambda w: (jax.grad(lambda x: (f(x, w) ** 2).sum())(x) ** 2).sum())

    def all_of(f):
        return (
            jax.vmap(f, (None, 0))(x, w),
            f(x[0], w[0]),
            second(f)(w[0]),
            jax.jvp(lambda w: f(x, w, forward_mode=True), (w[0],), (w[1],)),
        )

    assert_trees_exact(jax.jit(lambda: all_of(ours))(), jax.jit(lambda: all_of(stock))())


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_batch_and_channels_are_not_gathered(axis_type):
    arrays = problem(9, 4, 3)

    @jax.jit
    @jax.grad
    def step(operands):
        return (causal_conv(*operands, segment_ids=arrays["ids"], groups=4)[0] ** 2).sum()

    operands = arrays["x"], arrays["w"]
    expected = step(operands)
    mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        operands = jax.device_put(operands, (P("a", None, "b"), P(None, None, "b")))
        assert "all-gather" not in step.lower(operands).compile().as_text()
        assert_trees_exact(step(operands), expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"state": np.ones((2, 3, 4))}, ValueError, r"state must have shape \(2, 2, 4\)"),
        ({"state": np.ones((2, 2, 4)) * 1j}, TypeError, "state must convert"),
        ({"segment_ids": np.ones(9, int)}, ValueError, r"segment_ids must have shape \(2, 9\)"),
        ({"segment_ids": np.ones((2, 9))}, TypeError, "segment_ids must be integers"),
        ({"w": np.ones((3, 4))}, ValueError, "an axis of taps"),
        ({"groups": 2}, ValueError, "x must have 2 channels"),
        ({"bias": np.ones(3)}, ValueError, "bias must have shape"),
        ({"dilation": 0}, ValueError, "dilation"),
        ({"activation": "tanh"}, ValueError, "activation must be one of"),
        ({"algorithm": "quick"}, ValueError, "algorithm must be one of"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        causal_conv(**{"x": np.ones((2, 9, 4)), "w": np.ones((3, 1, 4)), "groups": 4} | changes)


@pytest.mark.parametrize(
    ("weights", "state"), [((2, 4, 4), (2, 3, 4)), ((1, 4, 4), (2, 2, 4)), ((2, 1, 4), (2, 0, 4))]
)
def test_the_handler_checks_its_shapes(backend, weights, state):
    target = backends.for_device(jax.config.jax_default_device).target("causal")
    call = jax.ffi.ffi_call(target, jax.ShapeDtypeStruct((2, 9, 4), np.float32))
    attributes = {"channels_first": False, "activation": "none", "has_ids": False}
    with pytest.raises(Exception, match=r"jaxconv: (an array's shape|there must be 1 to 32 taps)"):
        call(*integers(0, (2, 9, 4), weights, state), dilation=np.int64(2), **attributes).item(0)


def test_the_nnx_layer_matches_conv_and_decodes():
    (x,) = integers(0, (2, 6, 4))
    options = {"kernel_dilation": 2, "feature_group_count": 4, "bias_init": nnx.initializers.ones}
    layer = jaxconv.nnx.CausalConv(4, 4, 3, **options, rngs=nnx.Rngs(0))
    expected = nnx.Conv(4, 4, 3, padding="CAUSAL", **options, rngs=nnx.Rngs(0))(x)
    assert_trees_close(layer(x), expected)
    layer.set_attributes(decode=True)
    with pytest.raises(ValueError, match="init_cache"):
        layer(x)
    layer.init_cache(x.shape)
    step = nnx.jit(lambda layer, x: layer(x))
    assert_trees_close(jnp.hstack([step(layer, each) for each in np.split(x, 6, 1)]), expected)


def test_the_linen_layer_matches_conv_and_decodes():
    (x,) = integers(0, (2, 6, 4))
    stock = linen.Conv(8, (3,), padding="CAUSAL", feature_group_count=2)
    layer = jaxconv.linen.CausalConv(8, 3, feature_group_count=2, decode=True)
    variables, parts = layer.init(jax.random.key(0), x), []
    assert_trees_exact(variables["params"], stock.init(jax.random.key(0), x)["params"])
    for each in np.split(x, 3, 1):
        y, changed = layer.apply(variables, each, mutable=["cache"])
        variables |= changed
        parts.append(y)
    assert_trees_close(jnp.hstack(parts), stock.apply(variables, x))
