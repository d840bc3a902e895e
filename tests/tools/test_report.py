"""`report` lists a whole model, and hides nothing that stays in lax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxconv
import jaxconv.nnx


class Model(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.relu(linen.GroupNorm(2, name="norm")(linen.Conv(8, (3, 3), 2, name="stem")(x)))
        x = linen.relu(linen.Conv(4, (1, 1), name="head")(linen.max_pool(x, (2, 2), (2, 2))))
        return linen.avg_pool(x[..., :1], (2, 2))


X = jax.ShapeDtypeStruct((2, 16, 16, 3), np.float32)
VARIABLES = jax.eval_shape(Model().init, jax.random.key(0), X)
FLOPS = 2 * (2 * 8 * 8) * (3 * 3 * 3 * 8) + 2 * (2 * 4 * 4) * (8 * 4)


def test_an_accelerated_model(capsys):
    report = jaxconv.report(jaxconv.accelerate(Model().apply), VARIABLES, X)
    assert [(row.name.rpartition("/")[2], row.operation) for row in report.rows] == [
        ("stem", "fprop + 1 step + 2 sums"),
        ("Model", "max_pool"),
        ("head", "fprop"),  # Only a quarter of its result is read.
        ("Model", "sum_pool"),
    ]
    stem, *_, last = report.rows
    assert (stem.shapes, report.flops) == ("float32 2x16x16x3 k3 o8 s2 p0:1", FLOPS)
    assert stem.runs in ("implicit_gemm", "im2col", "winograd")
    assert (last.runs, last.reason) == ("lax", "it has fewer than 3 channels")
    assert capsys.readouterr().out.endswith("1 of 4 stay in lax.\n")


def test_a_stock_model_before_and_after_enable():
    stock = jaxconv.report(Model().apply, VARIABLES, X)
    assert ({row.runs for row in stock.rows}, stock.flops) == ({"lax"}, FLOPS)
    assert "jaxconv.enable" in stock.rows[0].reason
    jaxconv.enable(keep_memory=False)
    try:
        enabled = jaxconv.report(Model().apply, VARIABLES, X)
    finally:
        jaxconv.disable()
    assert [row.runs == "lax" for row in enabled.rows] == [False, False, False, True]


def test_gradients_scans_and_our_own_layers():
    layer = jaxconv.nnx.Conv(4, 4, (3,), rngs=nnx.Rngs(0))

    def loss(layer, x):
        return jax.lax.scan(lambda x, _: (layer(x), None), x, length=5)[0].sum()

    report = jaxconv.report(nnx.grad(loss), layer, jnp.ones((2, 9, 4)))
    assert report.flops == 3 * 5 * 2 * (2 * 9) * (3 * 4 * 4)


def test_other_types_are_in_lax():
    (row,) = jaxconv.report(
        jaxconv.conv, np.ones((9, 1), np.int32), np.ones((3, 1, 1), np.int32)
    ).rows
    assert (row.runs, "no kernels for int32" in row.reason) == ("lax", True)
    with pytest.raises(TypeError, match="fn must be callable"):
        jaxconv.report(X)
