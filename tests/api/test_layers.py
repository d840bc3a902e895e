"""The Flax layers against Flax's own."""

import functools

import flax
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint
import pytest
from checks import assert_exact, assert_trees_exact, calls_in, integers, lowered
from flax import linen, nnx

import jaxconv.linen
import jaxconv.nnx

MASK = np.tril(np.ones((3, 3), np.float32))[..., None, None] * np.ones((4, 6), np.float32)
COMMON = [
    {},
    {"kernel_size": 3, "strides": 2},
    {"kernel_size": (2, 3, 2), "padding": "VALID", "strides": (3, 1, 2)},
    {"kernel_size": (4, 2), "strides": (2, 3), "kernel_dilation": (1, 2)},
    {"kernel_size": (4, 2), "padding": "SAME_LOWER"},
    {"kernel_size": (4, 4), "strides": (2, 2), "padding": 1},
    {"padding": [(0, 2), 1], "use_bias": False},
    {"mask": MASK},
    {"dtype": jnp.bfloat16},
    {"param_dtype": jnp.float16, "precision": "highest"},
    *(
        {"kernel_size": (k,), "strides": (s,), "kernel_dilation": (d,), "padding": "CIRCULAR"}
        for k, s, d in [(3, 1, 1), (4, 1, 1), (4, 3, 1), (2, 3, 1), (3, 2, 1), (4, 1, 5)]
    ),
]
CONV = [
    *COMMON,
    {"kernel_size": (4, 3), "strides": 2, "padding": "REFLECT"},
    {"kernel_size": 3, "kernel_dilation": 2, "strides": 2, "padding": "CAUSAL"},
    {"feature_group_count": 2, "strides": None},
    {"input_dilation": 2, "strides": (1, 2), "padding": 2, "feature_group_count": 2},
]
TRANSPOSED = [
    *COMMON,
    *(each | {"transpose_kernel": True} for each in COMMON if "mask" not in each),
    {"dtype": jnp.bfloat16, "preferred_element_type": jnp.float32, "use_bias": False},
]
LAYERS = [("Conv", each) for each in CONV] + [("ConvTranspose", each) for each in TRANSPOSED]


def build(module, kind, x, kernel_size=(3, 3), **options):
    """A layer of either library, as parameters and a pure function."""
    if module in (linen, jaxconv.linen):
        layer = getattr(module, kind)(6, kernel_size, **options)
        return layer.init(jax.random.key(0), x), layer.apply
    layer = getattr(module, kind)(4, 6, kernel_size, rngs=nnx.Rngs(0), **options)
    graph, params, rest = nnx.split(layer, nnx.Param, ...)
    return params, lambda params, x: nnx.merge(graph, params, rest)(x)


def inputs(options, batch=(2,)):
    rank = np.size(options.get("kernel_size", (3, 3)))
    return integers(0, (*batch, *(5, 4, 3)[:rank], 4))[0]


def rounded(params):
    return jax.tree.map(lambda each: jnp.round(4 * each + 0.5), params)


libraries = pytest.mark.parametrize(
    ("ours", "theirs"), [(jaxconv.linen, linen), (jaxconv.nnx, nnx)], ids=["linen", "nnx"]
)


@pytest.mark.sampled(3)
@libraries
@pytest.mark.parametrize(("kind", "options"), LAYERS, ids=lambda v: str(v).split("array")[0])
def test_same_parameters_outputs_and_gradients(ours, theirs, kind, options):
    x = inputs(options)
    params, apply = build(ours, kind, x, **options)
    their_params, their_apply = build(theirs, kind, x, **options)
    assert_trees_exact(params, their_params)
    params = rounded(params)
    assert_trees_exact(apply(params, x), their_apply(params, x))
    if "preferred_element_type" in options:  # lax cannot differentiate that
        return

    def gradients(apply):
        return jax.jit(jax.grad(lambda *args: jnp.abs(apply(*args)).sum(), (0, 1)))

    assert_trees_exact(gradients(apply)(params, x), gradients(their_apply)(params, x))
    assert len(calls_in(gradients(apply).lower(params, x).as_text())) == 3


@libraries
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_activation_forward_mode_and_batch_axes(ours, theirs, kind, batch):
    x = inputs({}, batch)
    params, apply = build(ours, kind, x, strides=2, activation="relu", forward_mode=True)
    _, their_apply = build(theirs, kind, x, strides=2)
    primals = rounded(params), x
    expected = jax.jvp(lambda *args: jax.nn.relu(their_apply(*args)), primals, primals)
    assert_trees_exact(jax.jvp(apply, primals, primals), expected)
    assert 'activation = "relu"' in lowered(apply, *primals)


@libraries
@pytest.mark.parametrize("transpose_kernel", [False, True])
def test_conv_transpose_adds_groups_and_output_padding(ours, theirs, transpose_kernel):
    x = inputs({})
    common = {"strides": (2, 3), "transpose_kernel": transpose_kernel, "use_bias": False}
    extras = {"feature_group_count": 2, "output_padding": (1, 2), "padding": 1}
    params, apply = build(ours, "ConvTranspose", x, **common, **extras)
    (kernel,) = jax.tree.leaves(rounded(params))
    assert kernel.shape == ((3, 3, 3, 4) if transpose_kernel else (3, 3, 2, 6))

    half = linen.ConvTranspose(3, (3, 3), padding=[(1, 2), (1, 3)], **common)
    groups = zip(jnp.split(kernel, 2, -1), np.split(x, 2, -1), strict=True)
    expected = [half.apply({"params": {"kernel": w}}, part) for w, part in groups]
    assert_exact(apply(rounded(params), x), jnp.concatenate(expected, -1))


@libraries
def test_a_users_own_convolution_is_respected(ours, theirs):
    def negated(*args, **kwargs):
        return -jax.lax.conv_general_dilated(*args, **kwargs)

    x = inputs({})
    params, apply = build(ours, "Conv", x, conv_general_dilated=negated, activation="relu")
    _, their_apply = build(theirs, "Conv", x, conv_general_dilated=negated)
    assert_exact(apply(params, x), jax.nn.relu(their_apply(params, x)))


@pytest.mark.parametrize("order", [1, -1], ids=["to_flax", "from_flax"])
def test_linen_checkpoints_load_both_ways(order):
    def model(module):
        class Model(linen.Module):
            @linen.compact
            def __call__(self, x):
                return module.ConvTranspose(2, (3, 2), (2, 2))(module.Conv(5, (3, 3))(x))

        return Model()

    x = inputs({})
    saver, loader = map(model, (jaxconv.linen, linen)[::order])
    saved = rounded(saver.init(jax.random.key(1), x))
    blank = loader.init(jax.random.key(2), x)
    loaded = flax.serialization.from_bytes(blank, flax.serialization.to_bytes(saved))
    assert_exact(loader.apply(loaded, x), saver.apply(saved, x))


@pytest.mark.parametrize("order", [1, -1], ids=["to_flax", "from_flax"])
def test_nnx_checkpoints_load_both_ways(order, tmp_path):
    def model(module, seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(
            module.Conv(4, 5, (3, 3), rngs=rngs), module.ConvTranspose(5, 2, (3, 2), 2, rngs=rngs)
        )

    saver, loader = map(model, (jaxconv.nnx, nnx)[::order], (1, 2))
    nnx.update(saver, rounded(nnx.state(saver)))
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(saver))
        checkpointer.wait_until_finished()
        nnx.update(loader, checkpointer.restore(tmp_path / "state", nnx.state(loader)))
    assert_exact(loader(inputs({})), saver(inputs({})))


@libraries
@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("Conv", {"feature_group_count": 4}, "feature_group_count must divide"),
        ("Conv", {"mask": MASK[0]}, "mask must have the kernel's shape"),
        ("Conv", {"input_dilation": 2}, "with input_dilation, padding must be numeric"),
        ("Conv", {"strides": (1, 2, 3)}, "strides must be"),
        ("ConvTranspose", {"padding": "REFLECT"}, "padding must be one of"),
        ("ConvTranspose", {"output_padding": 1}, "output_padding must be below"),
        ("ConvTranspose", {"activation": "elu"}, "activation must be one of"),
    ],
)
def test_bad_arguments(ours, theirs, kind, options, message):
    def run(x):
        params, apply = build(ours, kind, x, **options)
        return apply(params, x)

    with pytest.raises(ValueError, match=message):
        jax.eval_shape(functools.partial(run, inputs({})))
