"""The forms of `conv` and `conv_transpose`: layouts, batch axes, sizes and spellings."""

import doctest
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_exact, integers, own_algorithms, three_passes
from flax import nnx

import jaxconv
from jaxconv._tools import reference
from jaxconv._tools.case import Case


@pytest.mark.parametrize("batch", [(), (1,), (2, 3)])
@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
def test_layouts_and_batch_axes(backend, layout, batch):
    case = Case.parse(f"{int(np.prod(batch))}x7x6x4 k3x2 o6 g2 s2x1 p1:0,2")
    arrays = case.integers()

    def arranged(x, w, y):
        x, y = (each.reshape(*batch, *each.shape[1:]) for each in (x, y))
        if layout == "channels_last":
            return x, w, y
        return np.moveaxis(x, -1, -3), w.transpose(3, 2, 0, 1), np.moveaxis(y, -1, -3)

    y, dx, dw = case.expected(*arrays)
    dx, dw, y = arranged(dx, dw, y)
    x, w, dy = arranged(*arrays)
    for result, wanted in zip(
        three_passes(case, x, w, dy, layout=layout), (y, dx, dw), strict=True
    ):
        assert_exact(result, wanted)

    bias = np.arange(6, dtype=np.float32)
    spread = bias if layout == "channels_last" else bias[:, None, None]
    assert_exact(jaxconv.conv(x, w, bias, layout=layout, **case.options), y + spread)
    result = jaxconv.wgrad(x, dy, w.shape, beta=1, c=w, layout=layout, **case.options)
    assert_exact(result, dw + w)


@pytest.mark.parametrize(
    ("text", "sizes", "output_padding"),
    [
        ("1x14x14x3 k3 o16 s2 p1", (7, 7), 1),
        ("2x22x22x4 k4x5 o2 g2 s3x2 p1,2 d4", (4, 4), (2, 3)),
        ("1x8x2 k4 s2 p1", (4,), 0),
        ("1x11x2 k2 s3 pVALID", (4,), 0),
        ("1x13x2 k2 s3 pVALID", (4,), 2),
        ("1x9x9x2 k3 s2 flip", (4, 4), 0),
        ("1x12x15x5 k4x2 o3 s3 pSAME", (4, 5), 0),
        ("1x8x5 k3 s2 pSAME_LOWER", (4,), 0),
        ("1x8x5 k3 s2 d2 pCAUSAL", (4,), 0),
        ("1x12x5 k3 s2 p-2:-1", (4,), 0),
        ("1x6x2 k4 pSAME circular", (6,), 0),
        ("1x7x2 k3 s2 p1 reflect", (4,), 0),
    ],
)
def test_conv_transpose_is_the_adjoint(backend, text, sizes, output_padding):
    case = Case.parse(text)
    x, w, bias = integers(0, (case.y[0], *sizes, case.y[-1]), case.w, case.x[-1])
    expected = np.maximum(reference.dgrad(x, w, case.x, case.geometry) + bias, 0)
    options = case.options | {"output_padding": output_padding, "activation": "relu"}
    for algorithm in own_algorithms(case):
        y = jaxconv.conv_transpose(x, w, bias, algorithm=algorithm, **options)
        assert_exact(y, expected, note=algorithm)


@pytest.mark.parametrize(
    "options",
    [
        {"stride": [2, 2], "padding": "same"},
        {"stride": np.int64(2), "padding": 1},
        {"stride": np.array([2, 2]), "padding": np.ones((2, 2), int)},
        {"stride": (np.int8(2), 2), "padding": [1, [1, 1]], "groups": np.int32(1)},
        {"stride": 2, "flip": np.False_, "precision": ("high", jax.lax.Precision.HIGHEST)},
        {"stride": 2, "precision": "F32_F32_F32", "out_dtype": "float32"},
    ],
)
def test_spellings(options):
    case = Case.parse("1x7x7x2 k3 s2 p1")
    x, w, dy = case.integers()
    assert_exact(jaxconv.conv(x.tolist(), w, **options), case.expected(x, w, dy)[0])


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit])
def test_operands_may_be_views(backend, wrap):
    x, w = integers(0, (2, 18, 4), (5, 4, 3))
    y = wrap(lambda x, w: jaxconv.conv(x[:, ::-2], w.T, padding=0))(x, w)
    assert_exact(y, reference.fprop(x[:, ::-2], w.T, Case.parse("2x9x4 k3").geometry))


@pytest.mark.parametrize(
    "name",
    [
        "_api.conv",
        "_api.passes",
        "_tools.explain",
        "_rewrite.drop_in",
        "_rewrite.accelerate",
        "_api.export",
        "_api.checkpoint",
        "_rewrite.hook",
        "_tools.report",
        "boolean",
        "nnx",
        "linen",
        pytest.param("_tools.autotune", marks=pytest.mark.uses_lax),
    ],
)
def test_docstring_examples(name):
    names = {"jax": jax, "jnp": jnp, "nnx": nnx, "conv": jaxconv.conv}
    failed, attempted = doctest.testmod(
        importlib.import_module(f"jaxconv.{name}"), extraglobs=names
    )
    assert failed == 0 < attempted
