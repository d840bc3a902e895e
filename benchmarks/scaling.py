"""Times tiny calls, gradients inside `lax.scan`, larger inputs, and more threads, on the CPU."""

import functools
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

import jaxconv
import jaxconv.nnx
from jaxconv._runtime.clock import median_seconds
from jaxconv._tools.bench import contenders, layers

COMPUTE_BOUND = ["resnet_28", "resnet_28_single", "resnet_reduce", "resnet_down", "resnet_stem"]


def normal(*shape: int) -> Array:
    return jax.random.normal(jax.random.key(0), shape)


def stock_conv(x: Array, w: Array, conv: Any = lax.conv_general_dilated) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return conv(x, w, (1, 1), "SAME", dimension_numbers=layout)


def tiny_call() -> None:
    x, w = normal(1, 8, 8, 4), normal(3, 3, 4, 4)
    functions: list[Callable[..., Array]] = [jaxconv.conv, stock_conv, lambda x, _: x + 1]
    calls = [functools.partial(jax.jit(each), x, w) for each in functions]
    ours, stock, floor = (1e6 * each for each in median_seconds(*calls, rounds=20, repeat=200))
    print(f"A tiny call: {ours:.1f} us; lax {stock:.1f} us; x + 1 {floor:.1f} us")


def tiny_eager_calls() -> None:
    x, w = normal(1, 8, 8, 4), normal(3, 3, 4, 4)
    drop_in = functools.partial(stock_conv, conv=jaxconv.conv_general_dilated)
    ours, flaxs = (each.Conv(4, 4, (3, 3), rngs=nnx.Rngs(0)) for each in (jaxconv.nnx, nnx))
    host: Any = np.asarray(x), np.asarray(w)
    pairs: dict[str, Any] = {
        "conv": (lambda: jaxconv.conv(x, w), lambda: stock_conv(x, w)),
        "conv of NumPy arrays": (lambda: jaxconv.conv(*host), lambda: stock_conv(*host)),
        "the drop-in": (lambda: drop_in(x, w), lambda: stock_conv(x, w)),
        "accelerate": (
            functools.partial(jaxconv.accelerate(stock_conv), x, w),
            lambda: stock_conv(x, w),
        ),
        "nnx.Conv": (lambda: ours(x), lambda: flaxs(x)),
    }
    for name, calls in pairs.items():
        own, stock = (1e6 * each for each in median_seconds(*calls, rounds=10, repeat=100))
        print(f"A tiny eager call, {name}: {own:.0f} us; stock {stock:.0f} us")


def scan() -> None:
    x, filters = normal(4, 28, 28, 64), normal(6, 3, 3, 64, 64) / 24

    def loss(conv: Callable[..., Array], unroll: bool, filters: Array, x: Array) -> Array:
        return lax.scan(lambda x, w: (jnp.tanh(conv(x, w)), None), x, filters, unroll=unroll)[
            0
        ].sum()

    for name, conv in (("jaxconv", jaxconv.conv), ("lax", stock_conv)):
        gradients = [jax.grad(functools.partial(loss, conv, unroll)) for unroll in (False, True)]
        calls = [functools.partial(jax.jit(each), filters, x) for each in gradients]
        looped, unrolled = median_seconds(*calls, rounds=5)
        print(
            f"A gradient in scan, {name}: {1e3 * looped:.1f} ms, {looped / unrolled:.2f}x unrolled"
        )


def three_passes(x: Array, w: Array, groups: int) -> Any:
    y = jaxconv.fprop(x, w, groups=groups)
    return jaxconv.dgrad(y, w, x.shape, groups=groups), jaxconv.wgrad(x, y, w.shape, groups=groups)


def tenfold() -> None:
    shapes = [(2, 56, 56, 64), (20, 56, 56, 64), (2, 177, 177, 64)]
    for name, size, groups in (("dense 3x3", 3, 1), ("dense 5x5", 5, 1), ("depthwise 7x7", 7, 64)):
        w = normal(size, size, 64 // groups, 64)
        run = jax.jit(functools.partial(three_passes, groups=groups))
        inputs = [normal(*shape) for shape in shapes]
        base, batch, image = median_seconds(
            *(functools.partial(run, x, w) for x in inputs), repeat=3
        )
        plans = [jaxconv.explain(x, w, groups=groups) for x in inputs]
        scratch = max(
            p.scratch_bytes for each in plans for p in (each.fprop, each.dgrad, each.wgrad)
        )
        print(
            f"Ten times the input, {name}: batch {batch / base:.1f}x, image {image / base:.1f}x; "
            f"scratch at most {scratch / 2**20:.1f} MiB"
        )


def serve_layers() -> None:
    """For each name that comes in, prints the seconds of one turn of that layer."""
    calls: dict[str, list[Any]] = {
        "a plain matrix product": [functools.partial(jax.jit(jnp.dot), *[normal(1024, 1024)] * 2)]
    }
    for layer in layers.read(layers.DEFAULT_FILE, gpu=False):
        if layer.name in COMPUTE_BOUND:
            arrays = {name: normal(*getattr(layer.case, name)) for name in "xwy"}
            calls[layer.name] = [runner.result for runner in contenders.ours(layer, arrays)]
    for line in sys.stdin:
        turn = calls[line.strip()]
        # Turns are long, since their first calls find cold caches and a sleeping core.
        repeat = max(3, int(0.15 / sum(median_seconds(*turn, rounds=1))))
        print(sum(median_seconds(*turn, rounds=1, repeat=repeat)), flush=True)


def threads() -> None:
    """XLA sizes its pool when it starts, so each count of cores has a process of its own."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        sys.exit("Comparing threads needs two cores.")
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    commands = [
        ["taskset", "-c", ",".join(map(str, cores[:n])), sys.executable, __file__, "serve"]
        for n in (1, 2)
    ]

    def turn(server: Any, name: str) -> float:
        print(name, file=server.stdin, flush=True)
        return float(server.stdout.readline())

    with (
        subprocess.Popen(commands[0], **pipes) as one,
        subprocess.Popen(commands[1], **pipes) as two,
    ):
        for name in (*COMPUTE_BOUND, "a plain matrix product"):
            ratio = statistics.median(turn(one, name) / turn(two, name) for _ in range(11))
            print(f"Two threads over one, {name}: {ratio:.2f}x")


if __name__ == "__main__":
    for measure in (
        [serve_layers]
        if sys.argv[1:] == ["serve"]
        else [tiny_call, tiny_eager_calls, scan, tenfold, threads]
    ):
        measure()
