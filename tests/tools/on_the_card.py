"""Compiles small blocks for the described H100, and prints their launches as JSON."""

import json

import jax
import jax.numpy as jnp
from jax import lax

import jaxconv
from jaxconv._lowering.trials.rig import Rig
from jaxconv._lowering.trials.subjects import PassSubject
from jaxconv._rewrite import hook
from jaxconv._runtime import backends
from jaxconv._tools.count import card, traffic


def half(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


X, W, BIAS = half(8, 16, 16, 64), half(3, 3, 64, 64), half(64)
LARGE = half(32, 64, 64, 64)


def stock(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


def layer(x, w, bias):
    return jax.nn.relu(stock(x, w) + bias)


def normalised(x, w, scale):
    """Two layers, with batch normalisation, ReLU and pooling after each."""
    for _ in range(2):
        y = stock(x, w).astype(jnp.float32)
        mean, squares = y.mean((0, 1, 2)), jnp.square(y).mean((0, 1, 2))
        z = (y - mean) * (lax.rsqrt(squares - mean**2 + 1e-5) * scale)
        x = jax.nn.relu(z.astype(x.dtype))
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
    return x


def strided(x, w):
    return lax.conv_general_dilated(
        x, w, (2, 2), [(1, 1)] * 2, None, None, ("NHWC", "HWIO", "NHWC")
    )


def shortcut(x, w):
    y = lax.conv_general_dilated(x, w, (2, 2), "VALID", None, None, ("NHWC", "HWIO", "NHWC"))
    return jnp.square(y).sum().astype(float)


def gradients(function):
    return jax.grad(lambda *each: jnp.square(function(*each)).sum().astype(float), (0, 1, 2))


def in_xla(**options):
    return lambda *arrays: jaxconv.conv(*arrays, algorithm="xla", **options)


def launches(function, *arguments):
    return traffic.of(card.compiled(jax.jit(lambda *each: function(*each)), *arguments)).launches


def in_trial(algorithm, x, w):
    """The program that a trial times for a layer with its channels first."""
    traced = jax.make_jaxpr(lambda x, w: jaxconv.fprop(x, w, layout="channels_first"))(x, w)
    task = next(each.params["task"] for each in traced.eqns if "task" in each.params)
    rig = Rig(PassSubject.of(task, backends.BUILT["cuda"]), card.devices(1)[0])
    return traffic.of(rig.lowered(algorithm).compile(card.options())).launches


found = {
    "stock layer": launches(layer, X, W, BIAS),
    "stock step": launches(gradients(layer), X, W, BIAS),
    "stock normalised": launches(gradients(normalised), LARGE, W, BIAS),
    "stock strided": launches(strided, X, W),
    "stock shortcut": launches(jax.grad(shortcut, (0, 1)), X, half(1, 1, 64, 64)),
    "xla route": launches(in_xla(activation="relu"), X, W, BIAS),
    "xla route, step": launches(gradients(in_xla(activation="silu")), X, W, BIAS),
    "xla route, to float32": launches(in_xla(out_dtype=jnp.float32), X, W, BIAS),
    "xla in a trial": in_trial("xla", half(8, 64, 16, 16), half(64, 64, 3, 3)),
    "ours in a trial": in_trial("mma", half(8, 64, 16, 16), half(64, 64, 3, 3)),
}
with hook.rerouting("native"):
    found["native layer"] = launches(layer, X, W, BIAS)
    found["native normalised"] = launches(gradients(normalised), LARGE, W, BIAS)
    found["native step"] = launches(gradients(layer), X, W, BIAS)
with hook.rerouting("auto"):
    found["unmeasured normalised"] = launches(gradients(normalised), LARGE, W, BIAS)
    found["unmeasured strided"] = launches(strided, X, W)
    found["unmeasured shortcut"] = launches(jax.grad(shortcut, (0, 1)), X, half(1, 1, 64, 64))
    found["unmeasured layer"] = launches(layer, X, W, BIAS)
print(json.dumps(found))
