"""What "auto" promises beyond a small error, at the sizes where Winograd would break it."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import skimage
from checks import assert_exact, assert_trees_close, task_of
from flax import linen, nnx
from jax import lax

import jaxconv
import jaxconv.nnx
from jaxconv._lowering import coverage
from jaxconv._lowering.trials import trial
from jaxconv._runtime import backends
from jaxconv._tools.case import Case


def stock(x, w, padding="SAME", conv=lax.conv_general_dilated):
    axes = "DHW"[2 - w.ndim :]
    numbers = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
    return conv(x, w, (1,) * len(axes), padding, dimension_numbers=numbers)


def layer(x, w, padding="SAME"):
    module = jaxconv.nnx.Conv(
        *w.shape[-2:], w.shape[:-2], padding=padding, use_bias=False, rngs=nnx.Rngs(0)
    )
    module.kernel = nnx.Param(w)
    return module(x)


WAYS_IN = {
    "conv": lambda x, w, padding="SAME": jaxconv.conv(x, w, padding=padding),
    "layer": layer,
    "drop_in": functools.partial(stock, conv=jaxconv.conv_general_dilated),
    "accelerate": jaxconv.accelerate(stock),
}
every_way_in = pytest.mark.parametrize("conv", WAYS_IN.values(), ids=WAYS_IN)


def picked(text, name="fprop"):
    return coverage.planned(task_of(name, text), backends.CPU).algorithm


def image_layer():
    text = "4x32x32x64 k3 p1"
    assert {picked(text, name) for name in ("fprop", "dgrad", "wgrad")} == {"winograd"}
    return Case.parse(text).floats()


def assert_same_bits(a, b):
    assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


def assert_causal(function, x, step):
    """Along the first spatial axis."""
    y, pullback = jax.vjp(jax.jit(function), x)
    for later in (1e9, np.nan):
        changed = x.copy()
        changed[:, step:] = later
        assert_same_bits(jax.jit(function)(changed)[:, :step], y[:, :step])
    (dx,) = pullback(y.at[:, step:].set(0))
    assert dx[:, step - 1].all()
    assert not dx[:, step:].any()


@every_way_in
@pytest.mark.parametrize("text", ["2x512x384 k3 p1", "1x12x16x16x32 k3 p1"], ids=["audio", "video"])
@pytest.mark.parametrize("form", ["one_sided", "padded_first", "padded_fully_and_cut"])
def test_no_output_depends_on_a_later_input(conv, text, form):
    assert picked(text) == "winograd"
    x, w, _ = Case.parse(text).floats()
    others = [(1, 1)] * (x.ndim - 3)

    def causal(x):
        if form == "one_sided":
            return conv(x, w, [(2, 0), *others])
        if form == "padded_first":
            return conv(jnp.pad(x, [(0, 0), (2, 0), *others, (0, 0)]), w, "VALID")
        return conv(x, w, [(2, 2), *others])[:, :-2]

    assert_causal(causal, x, step=7)


@pytest.mark.parametrize("taps", [2, 3, 4])
def test_a_causal_video_keeps_winograd_across_each_frame(taps):
    text = f"1x8x16x16x32 k{taps}x3x3 p{taps - 1}:0,1,1"
    assert {picked(text, name) for name in ("fprop", "dgrad", "wgrad")} == {"winograd"}
    x, w, _ = Case.parse(text).floats()
    ours, plain = (
        functools.partial(jaxconv.conv, padding=[(taps - 1, 0), (1, 1), (1, 1)], algorithm=each)
        for each in ("auto", "implicit_gemm")
    )
    for step in (3, 4):
        assert_causal(lambda x: ours(x, w), x, step)
    assert_trees_close(*(jax.vjp(each, x, w)[1](x) for each in (ours, plain)))


ON_TOP = [(2, 0), (1, 1), (0, 0)]
HIDDEN_PADDINGS = {
    "behind a new axis": lambda x, w: stock(jnp.pad(x[0], ON_TOP)[None], w, "VALID"),
    "behind a product": lambda x, w: stock(2 * jnp.pad(x, [(0, 0), *ON_TOP]), w, "VALID"),
    "with ones": lambda x, w: stock(jnp.pad(x, [(0, 0), *ON_TOP], constant_values=1), w, "VALID"),
    "with the edge": lambda x, w: stock(jnp.pad(x, [(0, 0), *ON_TOP], "edge"), w, "VALID"),
    "concatenated": lambda x, w: stock(jnp.concatenate([x[:, :2] * 0, x], 1), w, [(0, 0), (1, 1)]),
    "cut after a bias": lambda x, w: (stock(x, w, [(2, 2), (1, 1)]) + w[0, 0, 0])[:, :-2],
    "cut after a transpose": lambda x, w: jnp.tanh(stock(x, w, [(2, 2)] * 2)).T[:, :, :-2].T,
}


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("name", HIDDEN_PADDINGS)
def test_a_layer_is_causal_however_it_is_padded(name, devices):
    x, w, _ = Case.parse("1x32x32x64 k3 p1").floats()
    mesh = jax.make_mesh((devices,), ("data",), (jax.sharding.AxisType.Auto,))
    function = jax.jit(
        jaxconv.accelerate(HIDDEN_PADDINGS[name]),
        in_shardings=(jax.NamedSharding(mesh, jax.P(None, None, "data")), None),
    )
    changed = np.concatenate([x[:, :6], x[:, :5:-1]], 1)
    assert_same_bits(function(changed, w / 24)[:, :6], function(x, w / 24)[:, :6])


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_a_centred_border_keeps_winograd(mode):
    def layer(x, w):
        return stock(jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], mode), w, "VALID")

    step = jax.grad(lambda *arrays: jnp.square(layer(*arrays)).sum(), (0, 1))
    rows = jaxconv.report(jaxconv.accelerate(step), *image_layer()[:2]).rows
    assert [each.runs for each in rows] == ["winograd"] * 3


@pytest.mark.parametrize("function", [jaxconv.conv, jaxconv.conv_transpose])
@pytest.mark.parametrize("mode", ["zeros", "replicate"])
def test_causal_padding_on_an_image_in_any_mode(function, mode):
    x, w, _ = image_layer()
    if function is jaxconv.conv_transpose:  # the adjoint of a layer that looks ahead
        options = {"padding": [(0, 2), (1, 1)], "padding_mode": "zeros"}
    else:
        options = {"padding": "CAUSAL", "padding_mode": mode}
    assert_causal(lambda x: function(x, w, **options), x, step=14)


@pytest.mark.parametrize(
    ("text", "transforms"),
    [
        ("2x512x384 k3 p1 reflect", True),
        ("8x34x34x64 k3 p0", True),
        ("8x34x34x64 k3 p2", True),
        ("8x32x32x64 k3 d2 p2 circular", True),
        ("1x16x16x16x64 k3 p1,0,0", True),
        ("2x512x1x384 k3x1 p0", False),
        ("8x32x32x64 k3 p0:1", False),
        ("8x32x32x64 k3 p1,2:0", True),
        ("8x32x32x64 k3 s1x2 p1,2:0", False),
        ("2x512x384 k3 d4 p8:0", False),
        ("8x32x32x128 k5 p2", True),
        ("8x32x32x128 k5 s2 pSAME", True),
        ("8x32x32x256 k2 pCAUSAL", False),
        ("8x34x34x256 k7 s3 pCAUSAL", False),
        ("4x2048x384 k8 s2 p3", True),
        ("4x2048x384 k8 s2 p6:0", False),
        ("4x2048x384 k8 s2 p0", False),
    ],
)
def test_only_what_may_be_causal_gives_up_winograd(text, transforms):
    assert (picked(text) == "winograd") == transforms


def test_a_step_of_a_billion_leaves_the_past_alone():
    x = np.ones((1, 1024, 384), np.float32)
    x[:, 514] = 1e9
    y = jaxconv.conv(x, np.ones((3, 384, 384), np.float32), padding="CAUSAL")
    assert y[0, 512:514, 0].tolist() == [1152, 1152]


@pytest.mark.parametrize(
    "text", ["1x9x8 k2 p1:0", "1x8x8 k3 s2 p1:0", "1x8x8 k3 s2 p0:1", "1x10x10x8 k4 s3 pCAUSAL"]
)
def test_causal_padding_that_is_as_short_as_that_of_same_counts(text):
    listed = coverage.eligible(task_of("fprop", text), backends.CPU, jax.devices("cpu")[0])
    assert [each.automatic for each in listed if each.algorithm == "winograd"] == [False]


PIXEL_CNN = np.float32([[1, 1, 1], [1, 0, 0], [0, 0, 0]])[..., None, None]


@every_way_in
def test_a_masked_tap_contributes_nothing(conv):
    x, w, _ = image_layer()
    masked = jax.jit(lambda x: conv(x, w * PIXEL_CNN))
    reached = jax.grad(lambda x: masked(x)[0, 13, 13, 0])(x)
    assert np.argwhere(reached.any(-1)).tolist() == [
        [0, 12, 12],
        [0, 12, 13],
        [0, 12, 14],
        [0, 13, 12],
    ]
    changed = x.copy()
    changed[:, 13, 13:] = changed[:, 14:] = 1e30
    assert_same_bits(masked(changed)[:, 13, 13], masked(x)[:, 13, 13])


def test_each_mapped_filter_is_looked_at():
    x, w, _ = image_layer()
    run = jax.vmap(jaxconv.conv, (None, 0))
    filters, changed = np.stack([w, w * PIXEL_CNN]), x.copy()
    changed[:, 14:] = 1e30
    assert_same_bits(run(changed, filters)[1, :, 13], run(x, filters)[1, :, 13])


@every_way_in
def test_blank_ground_opens_no_relu(conv):
    x = np.zeros((4, 32, 32, 32), np.float32)
    x[:, 5, 5] = 0.1
    for weight in (1, 0.3):
        w = np.full((3, 3, 32, 32), weight, np.float32)
        gradient = jax.grad(lambda bias, w=w: jax.nn.relu(conv(x, w) + bias).sum())(np.zeros(32))
        assert_exact(gradient, np.full(32, 36))


def test_a_stock_cnn_gets_its_bias_gradients_on_a_blank_ground():
    shapes = skimage.transform.resize(~skimage.data.horse(), (16, 16), order=0)
    images = np.zeros((16, 28, 28, 1), np.float32)
    for index, image in enumerate(images):
        image[index // 2 : index // 2 + 16, 6:22, 0] = shapes * (index + 1) / 16
    model = linen.Sequential(
        [each for width in (32, 64, 64) for each in (linen.Conv(width, (3, 3)), linen.relu)]
    )
    params = model.init(jax.random.key(0), images)

    def gradients(apply):
        return jax.jit(jax.grad(lambda params: jnp.square(apply(params, images) - 1).mean()))(
            params
        )

    assert picked("16x28x28x32 k3 o64 p1") == "winograd"
    assert_trees_close(gradients(jaxconv.accelerate(model.apply)), gradients(model.apply))


@every_way_in
def test_a_laplacian_of_a_constant_is_zero(conv):
    laplacian = np.float32([[0, 1, 0], [1, -4, 1], [0, 1, 0]])[..., None, None] * np.eye(64)
    x = np.full((4, 32, 32, 64), 300, np.float32)
    for w in (laplacian, laplacian + np.eye(64) - 9 * np.eye(64) * (laplacian < 0)):
        assert not conv(x, w.astype(np.float32), "VALID").any()


@pytest.mark.uses_lax
def test_a_measured_winner_keeps_the_promises_and_a_name_insists(monkeypatch):
    case = Case.parse("2x16x16x32 k3 p1")
    x, w, dy = case.integers()
    monkeypatch.setattr(
        trial, "_take_turns", lambda calls, *_: {name: [2 - (name == "winograd")] for name in calls}
    )
    assert {each.algorithm for each in jaxconv.autotune(jaxconv.conv, x, w)} == {"winograd"}
    assert "takes over for a masked or integer filter" in jaxconv.explain(x, w).fprop.reason
    y = case.expected(x, w, dy)[0]
    assert_exact(jaxconv.conv(x, w), y)
    assert (jaxconv.conv(x, w, algorithm="winograd") != y).any()
    jax.clear_caches()


INTEGERS = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32"]


@pytest.mark.uses_lax
@pytest.mark.parametrize(
    ("x_type", "w_type"), list(itertools.combinations_with_replacement(INTEGERS, 2))[1:]
)
def test_integers_are_summed_in_at_least_32_bits(x_type, w_type):
    x, w = (
        np.full(shape, {"bool": 1, "int8": 100, "uint8": 200}.get(name, 9000), name)
        for shape, name in (((1, 3, 3, 1), x_type), ((3, 3, 1, 1), w_type))
    )
    y = jaxconv.conv(x, w, padding="VALID")
    assert (y.item(), y.dtype.itemsize) == (9 * int(x.flat[0]) * int(w.flat[0]), 4)


@pytest.mark.uses_lax
def test_a_narrow_result_wraps_only_where_it_is_asked_for():
    x, w = np.full((1, 3, 3, 1), 200, np.uint8), np.full((3, 3, 1, 1), 100, np.int8)
    conv = functools.partial(jaxconv.conv, x, w, [-1], padding="VALID", activation="relu")
    assert conv().item() == conv(out_dtype=np.float32).item() == 179999
    assert conv(out_dtype=np.int8).item() == np.int32(179999).astype(np.int8)
