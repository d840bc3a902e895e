"""Bad arguments are refused while tracing, by name, with what came and what was expected."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxconv
from jaxconv import conv, conv_transpose, dgrad, fprop, wgrad

X, W, Y = (np.ones(shape, np.float32) for shape in [(2, 8, 8, 4), (3, 3, 4, 6), (2, 8, 8, 6)])
X8, W8 = X.astype(np.int8), W.astype(np.int8)


def assert_refused(call, error, words):
    with pytest.raises(error) as caught:
        jax.eval_shape(call)
    for word in words:
        assert word in str(caught.value)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"stride": 0}, ValueError, ["stride", "from 1", "got 0"]),
        ({"stride": 1.5}, TypeError, ["stride", "integers", "1.5"]),
        ({"stride": True}, TypeError, ["stride", "True"]),
        ({"stride": "2"}, TypeError, ["stride", "'2'"]),
        ({"stride": (1, 2, 3)}, ValueError, ["stride", "2 spatial axes", "(1, 2, 3)"]),
        ({"dilation": -1}, ValueError, ["dilation", "-1"]),
        ({"dilation": 2**30}, ValueError, ["dilated kernel", "2147483647"]),
        ({"padding": "full"}, ValueError, ["padding", "'SAME_LOWER'", "'full'"]),
        ({"padding": None}, TypeError, ["padding", "None"]),
        ({"padding": [(1, 2, 3), 1]}, ValueError, ["padding", "(low, high)", "(1, 2, 3)"]),
        ({"padding": -5}, ValueError, ["padding", "crop", "(8, 8)", "-5"]),
        ({"padding": 2**40}, ValueError, ["padding", "2147483647", str(2**40)]),
        ({"padding": 2**30}, ValueError, ["padding", "2147483647"]),
        ({"padding": 2**29}, ValueError, ["2**60 elements"]),
        ({"padding_mode": "wrap"}, ValueError, ["padding_mode", "'circular'", "'wrap'"]),
        ({"groups": 0}, ValueError, ["groups", "got 0"]),
        ({"groups": 2}, ValueError, ["x must have 8 channels", "groups=2", "got 4"]),
        ({"flip": "yes"}, TypeError, ["flip", "True or False", "'yes'"]),
        ({"forward_mode": None}, TypeError, ["forward_mode", "None"]),
        ({"activation": "tanh"}, ValueError, ["activation", "'gelu'", "'tanh'"]),
        ({"activation": jax.nn.relu}, TypeError, ["activation", "'relu'"]),
        ({"layout": "NCHW"}, ValueError, ["layout", "'channels_first'", "'NCHW'"]),
        ({"precision": "best"}, ValueError, ["precision", "'highest'", "'best'"]),
        ({"out_dtype": "real"}, TypeError, ["out_dtype", "'real'"]),
        ({"out_dtype": np.int32}, TypeError, ["out_dtype", "float32", "int32"]),
        ({"algorithm": "dft"}, ValueError, ["algorithm", "'implicit_gemm'", "'dft'"]),
        ({"algorithm": "mma/1x1"}, ValueError, ["'mma/1x1'", "no such kernel"]),
        (
            {"algorithm": "wgmma", "precision": "highest"},
            ValueError,
            ["'wgmma'", "direct, implicit_gemm, im2col, xla"],
        ),
        (
            {"algorithm": {"forward": "auto"}},
            ValueError,
            ["key of algorithm", "'wgrad'", "'forward'"],
        ),
        ({"algorithm": {"wgrad": "best"}}, ValueError, ["algorithm", "'implicit_gemm'", "'best'"]),
        ({"residual": X}, ValueError, ["residual", "(2, 8, 8, 6)", "(2, 8, 8, 4)"]),
        ({"residual": Y * 1j}, TypeError, ["residual", "float32", "complex"]),
        ({"residual": "x"}, TypeError, ["residual", "array", "'x'"]),
        ({"bias": np.ones(5)}, ValueError, ["bias", "(6,)", "(5,)"]),
        ({"bias": np.ones(6) * 1j}, TypeError, ["bias", "float32", "complex"]),
    ],
)
def test_bad_options(options, error, words):
    assert_refused(lambda: conv(X, W, **options), error, words)


def test_a_gpus_algorithm_is_refused_when_it_is_compiled_for_the_cpu():
    with pytest.raises(ValueError, match=r"'wgmma'.*direct, implicit_gemm, im2col, winograd, xla"):
        conv(X, W, algorithm="wgmma")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: conv(None, W), TypeError, ["x", "array", "None"]),
        (lambda: conv(X, "w"), TypeError, ["w", "array", "'w'"]),
        (lambda: conv(X, np.ones(3)), ValueError, ["w", "two channel axes", "(3,)"]),
        (lambda: conv(X[0, 0], W), ValueError, ["x", "2 spatial axes", "(8, 4)"]),
        (lambda: conv(X, W[0, 0], stride=0), ValueError, ["stride", "got 0"]),
        (lambda: conv(X, W[:0]), ValueError, ["kernel", "at least 1", "(0, 3)"]),
        (lambda: conv(X, W[:, :, :1], groups=4), ValueError, ["groups", "divide the 6", "got 4"]),
        (lambda: conv(X.transpose(0, 3, 1, 2), W.T), ValueError, ['layout="channels_first"']),
        (lambda: conv(X[:, :0], W, padding=1, padding_mode="reflect"), ValueError, ["empty axis"]),
        (lambda: conv(X8, W8, np.ones(6) / 2), TypeError, ["bias", "int32", "float32"]),
        (lambda: conv(X8, W8, activation="gelu"), TypeError, ["'gelu'", "int8"]),
        (lambda: conv(X * 1j, W, activation="relu"), TypeError, ["'relu'", "complex64"]),
        (
            lambda: conv(X.astype(np.int32), W.astype(np.int32), algorithm="direct"),
            ValueError,
            ["int32", "can: xla"],
        ),
        (
            lambda: conv(Y, np.ones((1, 1, 6, 6)), algorithm="depthwise"),
            ValueError,
            ["'depthwise'", "direct, implicit_gemm, im2col, xla"],
        ),
        (lambda: conv_transpose(X, W), ValueError, ["x must have 6 channels", "got 4"]),
        (lambda: conv_transpose(Y, W, np.ones(6)), ValueError, ["bias", "(4,)", "(6,)"]),
        (lambda: conv_transpose(Y, W, padding=6), ValueError, ["padding", "(-2, -2)"]),
        (
            lambda: conv_transpose(Y, W, stride=2, padding=1, output_padding=2),
            ValueError,
            ["output_padding", "max(stride, dilation)", "(2, 2)"],
        ),
        (
            lambda: conv_transpose(Y, W, stride=2, output_padding=1),
            ValueError,
            ["output_padding", "numeric", "'SAME'"],
        ),
        (lambda: fprop(X, W, beta=1), ValueError, ["beta", "needs c", "(2, 8, 8, 6)"]),
        (lambda: fprop(X, W, beta=1, c=X), ValueError, ["c", "(2, 8, 8, 6)", "(2, 8, 8, 4)"]),
        (lambda: fprop(X, W, alpha=jnp.ones(())), TypeError, ["alpha", "Python number"]),
        (lambda: fprop(X8, W8, alpha=0.5), ValueError, ["alpha", "integer", "0.5"]),
        (lambda: dgrad(Y, W, (2, 9, 8, 4)), ValueError, ["dy", "(2, 9, 8, 6)", "(2, 8, 8, 6)"]),
        (lambda: dgrad(Y, W, (2, 8, 8, 5)), ValueError, ["x_shape", "4 channels", "got 5"]),
        (lambda: dgrad(Y, W, 8), TypeError, ["x_shape", "sequence", "8"]),
        (lambda: wgrad(X, Y[:1], W.shape), ValueError, ["dy", "(2, 8, 8, 6)", "(1, 8, 8, 6)"]),
        (lambda: wgrad(X, Y, (3, -3, 4, 6)), ValueError, ["w_shape", "-3"]),
        (lambda: dgrad(Y, W, (2, 2**31, 8, 4)), ValueError, ["x_shape", "2147483647"]),
        (
            lambda: conv_transpose(Y, W, stride=2**30, padding=0),
            ValueError,
            ["extents", "2147483647"],
        ),
        (lambda: jaxconv.accelerate(X), TypeError, ["fn", "callable"]),
    ],
)
def test_bad_operands(call, error, words):
    assert_refused(call, error, words)


def test_an_algorithm_of_another_back_end_is_refused():
    with pytest.raises(ValueError, match=r"'mma' cannot run.*can: direct, implicit_gemm, im2col"):
        conv(X, W, algorithm="mma")


@pytest.mark.on_emulator
def test_the_highest_precision_rules_out_tf32():
    with pytest.raises(ValueError, match=r"'mma' cannot run.*TF32.*can: direct, implicit_gemm"):
        conv(X, W, algorithm="mma", precision="highest")
