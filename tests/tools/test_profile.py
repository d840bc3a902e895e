"""`profile` names every kernel, and it and `report` show as tables."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import output_of
from flax import linen
from programs import conv, normal

import jaxconv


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
