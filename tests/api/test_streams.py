"""One call of `causal_conv`, or of its layers, continues another."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_exact, integers
from flax import nnx
from jax import P

import jaxconv.linen
import jaxconv.nnx
from jaxconv import causal_conv

ONES = np.ones((4, 1, 1), np.float32)
IDS = np.array([[0, 0, 0, 1, 1, 1, 1, 2], [5, 5, 5, 5, 5, 3, 3, 3], [1, 2, 2, 4, 4, 4, 4, 4]])
X, W = integers(0, (3, 8, 4), (3, 1, 4))


def test_a_state_does_not_cross_into_the_next_segment():
    x = np.ones((3, 1), np.float32)
    first, state = causal_conv(x, ONES, segment_ids=[0, 0, 0])
    second, _ = causal_conv(x, ONES, state=state * np.nan, segment_ids=[1, 1, 1], previous_id=0)
    assert [*first.ravel(), *second.ravel()] == [1, 2, 3, 1, 2, 3]


def test_a_padded_prompt_continues_after_its_real_steps():
    _, state = causal_conv(np.float32([1, 2, 3, np.nan, 9])[:, None], ONES, lengths=3)
    assert causal_conv(np.float32([[10]]), ONES, state=state)[0].item() == 16


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
@pytest.mark.parametrize("lengths", [(0, 5, 8), (3, 1, 4), (7, 6, 2)])
def test_each_row_has_the_state_of_its_own_prompt(layout, lengths):
    turned = (lambda a: a.mT) if layout == "channels_first" else (lambda a: a)
    (before,), previous = integers(1, (3, 4, 4)), np.array([9, 5, 0])

    def state_after(x, rows, steps, lengths):
        marks = {
            "segment_ids": IDS[rows, :steps],
            "previous_id": previous[rows],
            "lengths": lengths,
        }
        _, state = causal_conv(
            turned(x[rows, :steps]), W.T if layout == "channels_first" else W,
            state=turned(jnp.array(before[rows])), groups=4, dilation=2, layout=layout, **marks,
        )  # fmt: skip
        return turned(state)

    def apart(x):
        return jnp.stack([state_after(x, row, steps, None) for row, steps in enumerate(lengths)])

    def with_gradient(function):
        state, pullback = jax.vjp(function, X)
        return state, *pullback(before)

    together = jax.jit(lambda n: with_gradient(lambda x: state_after(x, slice(None), 8, n)))
    for found, expected in zip(
        together(np.array(lengths)), jax.jit(lambda: with_gradient(apart))(), strict=True
    ):
        assert_exact(found, expected)


def test_lengths_follow_a_sharded_batch():
    mesh = jax.make_mesh((3,), ("rows",), devices=jax.devices("cpu")[:3])
    arrays = X, IDS, np.array([2, 8, 5])
    run = jax.jit(lambda x, ids, n: causal_conv(x, W, segment_ids=ids, lengths=n, groups=4)[1])
    expected = run(*arrays)
    with jax.set_mesh(mesh):
        assert_exact(run(*jax.device_put(arrays, P("rows"))), expected)


def nnx_stream():
    layer = jaxconv.nnx.CausalConv(4, 4, 3, feature_group_count=4, use_bias=False, rngs=nnx.Rngs(0))
    layer.kernel[...] = W
    layer.init_cache(X.shape)
    return lambda *arrays, **marks: layer(*arrays, decode=True, **marks)


def linen_stream():
    layer = jaxconv.linen.CausalConv(4, 3, feature_group_count=4, use_bias=False, decode=True)
    variables = layer.init(jax.random.key(0), X, IDS) | {"params": {"kernel": W}}

    def call(*arrays, **marks):
        y, cache = layer.apply(variables, *arrays, mutable=["cache"], **marks)
        assert jax.tree.structure(variables | cache) == jax.tree.structure(variables)
        variables.update(cache)
        return y

    return call


@pytest.mark.parametrize("start", [nnx_stream, linen_stream])
def test_the_layers_remember_the_segment_of_their_last_real_step(start):
    whole, _ = causal_conv(X, W, segment_ids=IDS, groups=4)
    stream, lengths, rows = start(), np.array([3, 4, 0]), np.arange(3)
    stream(X[:, :6], IDS[:, :6], lengths=lengths)
    for step in range(4):
        at = rows, lengths + step
        assert_exact(stream(X[at][:, None], IDS[at][:, None])[:, 0], whole[at])
    anew = stream(X[:, :1], IDS[:, -1:], previous_id=IDS[:, -1] + 1)
    assert_exact(anew, whole[:, :1])


@pytest.mark.parametrize(
    ("marks", "error", "message"),
    [
        ({"segment_ids": IDS, "state": X[:, :2]}, ValueError, "together need previous_id"),
        ({"previous_id": IDS[:, 0]}, ValueError, "previous_id needs segment_ids"),
        ({"segment_ids": IDS, "previous_id": 0}, ValueError, r"previous_id must have shape \(3,\)"),
        ({"lengths": [1.0, 2, 3]}, TypeError, "lengths must be integers"),
        ({"lengths": [1, 9, 3]}, ValueError, "lengths must be from 0 to x's 8 steps"),
    ],
)
def test_bad_marks(marks, error, message):
    with pytest.raises(error, match=message):
        causal_conv(X, W, groups=4, **marks)
