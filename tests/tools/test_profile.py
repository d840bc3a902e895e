"""`profile` names every kernel, and it and `report` show as tables."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import output_of
from flax import linen
from programs import conv, normal

import jaxconv
from jaxconv._tools import timeline


class Model(linen.Module):
    @linen.compact
    def __call__(self, x):
        for name in ("first", "second"):
            x = linen.relu(linen.Conv(32, (3, 3), name=name)(x))
        return jnp.sort(linen.max_pool(x, (2, 2), (2, 2)))


X = jnp.ones((2, 16, 16, 32))
VARIABLES = Model().init(jax.random.key(0), X)


def test_our_kernels_and_xlas(capsys):
    found = jaxconv.profile(jaxconv.accelerate(Model().apply), VARIABLES, X)
    by_name = {(each.name, each.operation): each for each in found.rows}
    for layer in ("Model/first", "Model/second"):
        row = by_name[layer, "fprop + 2 steps"]
        assert (row.shapes, row.calls) == ("float32 2x16x16x32 k3 p1", 1)
        assert row.flops == 2 * X.size * 9 * 32
        assert row.algorithm in ("implicit_gemm", "im2col", "winograd")
    assert by_name["Model", "max_pool"].bytes == X.nbytes * 5 // 4
    assert any(each.algorithm == "xla" and "sort" in each.operation for each in found.rows)
    assert [each.seconds for each in found.rows] == sorted(k.seconds for k in found.rows)[::-1]
    assert "GFLOP/s" in capsys.readouterr().out


def test_a_kernel_in_a_loop_counts_each_turn():
    def repeated(x, w):
        return jax.lax.scan(lambda x, _: (jaxconv.conv(x, w), None), x, length=5)[0]

    rows = jaxconv.profile(repeated, X, np.ones((1, 1, 32, 32), np.float32)).rows
    assert [each.calls for each in rows if each.flops] == [5]
    assert not any("while" in each.operation for each in rows)


def test_jaxs_profiler_sees_the_layer_the_pass_and_the_shape():
    text = jax.jit(jaxconv.accelerate(Model().apply)).lower(VARIABLES, X).compile().as_text()
    assert "%jaxconv_Model_second_fprop_2_steps_2x16x16x32_k3_p1" in text


def test_a_matrix_product_has_all_of_its_time():
    found = jaxconv.profile(lambda a, b: a.T @ b, *normal(0, (2048, 512), (2048, 1024)))
    assert next(iter(found.totals)) == found.rows[0].kind == "matrix products"
    assert sum(found.totals.values()) == pytest.approx(found.seconds)


def test_time_goes_to_what_is_being_called_and_else_to_what_has_not_ended():
    product, copy, loop = (
        timeline.Instruction("", 0, each) for each in ("product", "copy", "loop")
    )
    runs = [
        timeline.Run(product, 0, 1, 13),  # Its end is noted after the two that waited for it.
        timeline.Run(copy, 8, 12, 12),
        timeline.Run(loop, 10, 13, 13),
        timeline.Run(copy, 20, 21, 21),
    ]
    assert timeline.shared_out(runs) == {product: 8, copy: 4, loop: 2}


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_block(capsys, is_compiled):
    step = jax.jit(jaxconv.accelerate(Model().apply))
    if is_compiled:
        step(VARIABLES, X).block_until_ready()
    with jaxconv.profile() as table:
        total = sum(float(step(VARIABLES, X).sum()) for _ in range(3))
    assert total == 3 * float(step(VARIABLES, X).sum())
    (row,) = (each for each in table.rows if each.name == "Model/second")
    assert (row.operation, row.calls, row.flops) == ("fprop + 2 steps", 3, 3 * 2 * X.size * 9 * 32)
    assert {"convolutions", "pooling", "outside kernels"} <= set(table.totals)
    assert "By kind of work" in " ".join(capsys.readouterr().out.split())


def test_an_error_in_a_block_stops_the_profiler():
    with pytest.raises(ZeroDivisionError), jaxconv.profile():
        1 / 0  # noqa: B018
    with jaxconv.profile() as table:
        pass
    assert table.rows == ()


class Counter:
    """It keeps its state as Keras does, where JAX cannot see it."""

    def __init__(self):
        self.weights, self.history, self.steps = jnp.ones(3), collections.OrderedDict(), 0

    def step(self, x):
        self.weights += x
        self.history[self.steps] = [self.weights]
        self.steps += 1

    def step_and_read(self, x):
        self.step(x)
        return float(self.weights[0])


@pytest.mark.parametrize("tool", [jaxconv.profile, jaxconv.report, jaxconv.compare])
@pytest.mark.parametrize("way", ["step", "step_and_read", "closure"])
def test_a_function_that_cannot_be_traced_keeps_its_state(tool, way):
    model = Counter()
    function = (lambda x: model.step(x)) if way == "closure" else getattr(model, way)
    with pytest.raises(TypeError, match=r"with jaxconv.profile\(\):"):
        tool(function, jnp.ones(3))
    assert (model.weights.tolist(), model.history, model.steps) == ([1, 1, 1], {}, 0)


IN_KERAS = """
import jaxconv, keras, numpy as np
jaxconv.enable()
x = np.ones((4, 16, 16, 8), "f")
model = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.Conv2D(8, 3, padding="same")])
model.compile("adam", "mse")
for is_built in (False, True):
    before = model.get_weights()
    for tool in (jaxconv.profile, jaxconv.report, jaxconv.compare):
        for call in ((model.train_on_batch, x, x), (lambda: model.fit(x, x, verbose=0),)):
            try:
                tool(*call)
            except Exception as error:
                assert "with jaxconv.profile():" in str([error, getattr(error, "__notes__", "")])
            assert all(map(np.array_equal, model.get_weights(), before))
    with jaxconv.profile() as table:
        losses = model.fit(x, x, epochs=3, verbose=0).history["loss"]
    assert losses[2] < losses[0]
    assert sorted(each.calls for each in table.rows if each.flops) == [3, 3]
"""


@pytest.mark.needs("frameworks")
def test_a_keras_model_survives_every_tool():
    assert "By kind of work" in " ".join(output_of("-c", IN_KERAS, KERAS_BACKEND="jax").split())


def test_shapes_cannot_be_run():
    with pytest.raises(TypeError, match="needs arrays"):
        jaxconv.profile(jnp.sin, jax.ShapeDtypeStruct((3,), np.float32))


def test_plain_jax_is_named_by_its_line():
    (row,) = jaxconv.report(jaxconv.accelerate(conv), *normal(0, X.shape, (3, 3, 32, 8))).rows
    assert row.name.startswith("programs.py:")


def test_a_table_fits_120_columns():
    def deep(x, w):
        with jax.named_scope("/".join(["a_long_name"] * 20) + "/last"):
            return conv(x, w, [(1, 0), (2, 3)])

    lines = repr(jaxconv.report(deep, *normal(0, X.shape, (3, 3, 32, 8)))).splitlines()
    assert max(map(len, lines)) <= 120
    assert "a_long_name/last" in lines[1]


IN_A_NOTEBOOK = '''
from jupyter_client.manager import run_kernel

FIRST = """
import jaxconv, numpy as np
found = jaxconv.report(jaxconv.conv, np.ones((9, 1), "f"), np.ones((3, 1, 1), "f"))
found
"""
with run_kernel() as client:
    for cell in (FIRST, "found"):
        messages = []
        client.execute_interactive(cell, timeout=120, output_hook=messages.append)
        shown = [each["content"] for each in messages if {"text", "data"} & set(each["content"])]
        print([each.get("text") or each["data"]["text/html"][:7] for each in shown])
'''


def test_a_notebook_shows_it_once_as_a_table():
    assert output_of("-c", IN_A_NOTEBOOK).split() == ["['<table>']"] * 2
