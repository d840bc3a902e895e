"""Stores what a user might keep from a release: exported programs and a file of winners.

With that release importable, run `python tests/released/record.py FOLDER`.
"""

import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxconv

PROBLEM = "2x9x8x16 k3 o24 s2 p1"
X, W, Y = (2, 9, 8, 16), (3, 3, 16, 24), (2, 5, 4, 24)
GEOMETRY = {"stride": 2, "padding": 1}


def fused(x, w, bias):
    return jaxconv.conv(x, w, bias, activation="relu", **GEOMETRY)


# By name: the function, and the shapes of its float32 operands.
PROGRAMS = {
    "fprop": (lambda x, w: jaxconv.fprop(x, w, **GEOMETRY), X, W),
    "dgrad": (lambda y, w: jaxconv.dgrad(y, w, X, **GEOMETRY), Y, W),
    "wgrad": (lambda x, y: jaxconv.wgrad(x, y, W, algorithm="implicit_gemm", **GEOMETRY), X, Y),
    "bias_and_relu": (fused, X, W, W[-1:]),
    "alpha_and_beta": (
        lambda x, w, c: jaxconv.fprop(x, w, alpha=2, beta=-3, c=c, **GEOMETRY),
        *(X, W, Y),
    ),
    "mapped_filters": (jax.vmap(fused), (2, *X), (2, *W), (2, *W[-1:])),
    "mask": (lambda x, w: jaxconv.boolean.logical_xor(x > 0, w[0, 0, :, 0] > 0), X, W),
    "symbolic_batch": (fused, "b, 9, 8, 16", W, W[-1:]),
}


def with_gradients(function):
    """Each element of the result has a cotangent of its own."""

    def both(*operands):
        y, pullback = jax.vjp(function, *operands)
        return y, *pullback(np.cos(np.arange(y.size, dtype=np.float32)).reshape(y.shape))

    return both


def stock_conv(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


def batch_norm_block(x, w, gain):
    y = stock_conv(x, w)
    y = (y - y.mean((0, 1, 2))) * (lax.rsqrt(y.var((0, 1, 2)) + 1e-3) * gain)
    return lax.reduce_window(jax.nn.silu(y), -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def layer_norm_block(x, w, gain):
    y = stock_conv(x, w)
    y = (y - y.mean(-1, keepdims=True)) * lax.rsqrt(y.var(-1, keepdims=True) + 1e-3) * gain
    return jax.nn.gelu(y + x, approximate=False)


def served_block(x, w, gain):
    return jax.nn.relu6(stock_conv(x, w) * gain + gain + x)


def two_layers(x, w, gain):
    """Its first sums follow no convolution, so they are a program by themselves."""
    x = x - jnp.square(x).mean((1, 2), keepdims=True)
    return stock_conv(layer_norm_block(x, w, gain), w / 12) * gain


def every_operation(x, w, gain):
    """With `two_layers`, it makes every operation that a program can name."""
    y = stock_conv(x, w / 12)
    z = jnp.expm1(jnp.sin(y)) + jnp.log1p(jnp.exp(jnp.cos(y))) * lax.erf(y) + jnp.log(abs(y) + 1)
    z = jnp.minimum(jnp.tanh(z) / jnp.sqrt(y * y + 1), jax.nn.sigmoid(y)) + lax.erfc(y)
    whole = jnp.round(3 * x) + (y > 99) + (y >= 99) + (y == 99)
    narrow = (whole.astype(jnp.bfloat16) * 2, whole.astype(np.float16) * 2, whole.astype(np.int8))
    z = jnp.maximum(z, 0) + sum(each.astype(np.float32) for each in narrow)
    return (z - gain) * gain + y, z.max((1, 2)), z.sum((1, 2)), z.sum(3)


def ported(x, w):
    return lax.conv(x, w, (1, 1), "SAME")


def wrapped_around(x, w):
    return stock_conv(jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "wrap"), w)[:, 1:-1, 1:-1]


IDS = np.repeat([[0, 1, 2]], 3, 1).repeat(2, 0)


def stream(x, w, state):
    steps = jnp.concatenate([state, x], 1)
    ids = np.pad(IDS, [(0, 0), (3, 0)], "edge")
    terms = ((ids[:, k : k + 9] == IDS)[..., None] * steps[:, k : k + 9] * w[k] for k in range(4))
    return jax.nn.silu(sum(terms))


def own_stream(x, w, state):
    """Without the ids of the state, which not every release takes."""
    ids = np.pad(IDS, [(0, 0), (3, 0)], "edge")
    steps = jnp.concatenate([state, x], 1)
    return jaxconv.causal_conv(steps, w, segment_ids=ids, groups=16, activation="silu")[0][:, 3:]


def rerouted(function, *shapes):
    return function, jaxconv.accelerate(function), shapes


SQUARE = (3, 3, 16, 16)
# By name: the function in stock JAX, the same in jaxconv, and the shapes of their operands.
BLOCKS = {
    "batch_norm": rerouted(batch_norm_block, X, SQUARE, (16,)),
    "layer_norm": rerouted(layer_norm_block, X, SQUARE, (16,)),
    "served": rerouted(served_block, X, SQUARE, (16,)),
    "transposed_filter": rerouted(ported, (2, 32, 9, 8), (24, 32, 3, 3)),
    "planar": rerouted(ported, (2, 2, 9, 40), (3, 2, 3, 3)),
    "borders": (
        wrapped_around,
        lambda x, w: jaxconv.conv(x, w, padding_mode="circular"),
        (X, SQUARE),
    ),
    "causal": (stream, own_stream, ((2, 9, 16), (4, 1, 16), (2, 3, 16))),
    "two_layers": rerouted(two_layers, (2, 12, 12, 16), SQUARE, (16,)),
    "every_operation": rerouted(every_operation, (2, 12, 12, 16), SQUARE, (16,)),
}
WITHOUT_GRADIENTS = ("served", "every_operation")


def main(folder):
    # Tracebacks would record this machine's paths.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    both = ("cpu", "cuda")
    programs = [(name, function, shapes, both) for name, (function, *shapes) in PROGRAMS.items()]
    for name, (_, function, shapes) in BLOCKS.items():
        function = function if name in WITHOUT_GRADIENTS else with_gradients(function)
        programs.append((name, function, shapes, both if name == "causal" else ["cpu"]))
    for name, function, shapes, platforms in programs:
        shapes = [jax.export.symbolic_shape(s) if isinstance(s, str) else s for s in shapes]
        for platform in platforms:
            export = jax.export.export(
                jax.jit(function), platforms=[platform], disabled_checks=jaxconv.export_checks()
            )
            program = export(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
            (folder / f"{name}.{platform}.jax").write_bytes(program.serialize())

    os.environ["JAXCONV_AUTOTUNE_FILE"] = str(folder / "autotune.json")
    jaxconv.autotune(jaxconv.conv, np.ones(X, np.float32), np.ones(W, np.float32), **GEOMETRY)
    (folder / "autotune.json.lock").unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
