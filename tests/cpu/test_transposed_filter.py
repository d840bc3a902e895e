"""A filter whose outputs come before its inputs is read without exchanging those two axes."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import (
    assert_right,
    assert_trees_exact,
    channels_first,
    eligible_by_pass,
    in_one_program,
    integers,
    lowered,
    one_pass,
)
from flax import linen
from jax import lax

import jaxconv
import jaxconv.linen
from jaxconv._tools.case import Case

pytestmark = pytest.mark.usefixtures("x64")

PROBLEMS = [
    "2x9x11x20 k3 o37 p1 flip",
    "1x7x7x600 o200",
    "1x6x6x132 k3 o68 s2 p1",
    "1x2x2x70 k2 o90",
    "1x14x14x64 k3 o48 p1 circular",
    "2x5x6x7x3 k2 o18",
]


def transposed_reads(function, *args):
    return re.findall(r"transposed_filter = (\w+)", lowered(function, *args))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float64, np.int8])
@pytest.mark.parametrize("text", PROBLEMS)
def test_every_kernel(isa, text, dtype):
    case, first = Case.parse(text), {"layout": "channels_first"}
    arrays = case.integers(dtype)
    y, dx, _ = map(channels_first, "yxw", case.expected(*arrays))
    able = eligible_by_pass(case, dtype, **first)
    calls = [(name, each) for name in ("fprop", "dgrad") for each in able[name]]

    def run(call, *arrays):
        return one_pass(call[0], case, *arrays, algorithm=call[1], **first)

    for (name, algorithm), result in in_one_program(
        run, calls, *map(channels_first, "xwy", arrays)
    ):
        expected = y if name == "fprop" else dx
        assert_right(algorithm, result, expected, np.int32 if dtype == np.int8 else dtype, name)


@pytest.mark.parametrize(
    ("filter_spec", "input_dilation", "is_transposed"),
    [
        ("HWIO", 1, False),
        ("OIHW", 1, True),
        ("HWIO", 2, True),  # dgrad exchanges the channels' roles
        ("OIHW", 2, False),
        ("HWOI", 2, False),
        ("IOHW", 2, True),
    ],
)
def test_it_follows_the_filter_that_lax_was_given(filter_spec, input_dilation, is_transposed):
    sizes = {"H": 2, "W": 2, "I": 40, "O": 48}
    x, w = integers(0, (1, 8, 8, 40), [sizes[each] for each in filter_spec])

    def stock(x, w):
        numbers = "NHWC", filter_spec, "NHWC"
        steps = (input_dilation,) * 2
        return lax.conv_general_dilated(x, w, (1, 1), [(1, 1)] * 2, steps, None, numbers)

    def with_dx(function):
        return jax.value_and_grad(lambda x, w: jnp.square(function(x, w) % 3).sum())

    ours = with_dx(jaxconv.accelerate(stock))
    assert_trees_exact(jax.jit(ours)(x, w), with_dx(stock)(x, w))
    assert ("true" in transposed_reads(ours, x, w)) == is_transposed


def test_a_transposed_layer_does_not_copy_its_kernel():
    layer = jaxconv.linen.ConvTranspose(48, (2, 2), (2, 2), algorithm="implicit_gemm")
    x, w, bias = integers(0, (1, 8, 8, 40), (2, 2, 40, 48), 48)
    arguments = {"params": {"kernel": w, "bias": bias}}, x
    stock = linen.ConvTranspose(48, (2, 2), (2, 2))
    assert_trees_exact(jax.jit(layer.apply)(*arguments), stock.apply(*arguments))
    text = jax.jit(layer.apply).lower(*arguments).compile().as_text()
    assert not re.search(r" (transpose|copy)\(", text)
