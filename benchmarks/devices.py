"""Times a training step under `enable` on two CPU devices, and of four models under `vmap`.

Each stands beside the spelling of the same work that is easiest for the kernels.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox
import jax
import numpy as np
from flax import linen
from jax import Array, P, lax

import jaxconv
from jaxconv._runtime import backends
from jaxconv._tools.bench import race

MODELS = 4


class Blocks(linen.Module):
    widths: tuple[int, ...]
    norm: Callable[[], linen.Module] | None = None

    @linen.compact
    def __call__(self, x: Array) -> Array:
        for width in self.widths:
            x = linen.Conv(width, (3, 3))(x)
            x = linen.silu(self.norm()(x)) if self.norm else linen.relu(x)
        return x


class Critic(linen.Module):
    @linen.compact
    def __call__(self, x: Array) -> Array:
        for width in (16, 32, 32):
            x = linen.max_pool(linen.Conv(width, (3, 3))(x), (3, 3), (2, 2), "SAME")
            x += linen.Conv(width, (3, 3))(linen.relu(linen.Conv(width, (3, 3))(linen.relu(x))))
        return linen.Dense(1)(linen.relu(x).reshape(len(x), -1))


def in_flax(model: linen.Module, shape: tuple[int, ...]) -> tuple[Any, Any, Any]:
    """Its function of the parameters and the images, and those two."""
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    return model.apply, model.init(jax.random.key(0), x[:1]), x


def in_equinox(inputs: int, batch: int) -> tuple[Any, Any, Any]:
    x = np.random.default_rng(0).standard_normal((batch, inputs, 32, 32), np.float32)
    layers = equinox.nn.Conv2d(inputs, 32, 3, key=jax.random.key(0)), equinox.nn.GroupNorm(8, 32)
    return lambda own, x: jax.vmap(lambda a: jax.nn.silu(own[1](own[0](a))))(x), layers, x


def gradient(apply: Any) -> Any:
    return jax.grad(lambda params, x: (apply(params, x) ** 2).sum())


def on_two_devices(apply: Any, params: Any, x: Any) -> list[Callable[[], Any]]:
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
    params = jax.device_put(params, jax.NamedSharding(mesh, P()))
    x = jax.device_put(x, jax.NamedSharding(mesh, P("batch")))

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("batch")), out_specs=P(), check_vma=False)
    def by_hand(params: Any, x: Array) -> Any:
        return lax.psum(gradient(apply)(params, x), "batch")

    return [functools.partial(jax.jit(each), params, x) for each in (by_hand, gradient(apply))]


def as_an_ensemble(apply: Any, params: Any, x: Any) -> list[Callable[[], Any]]:
    stacked = jax.tree.map(lambda each: np.stack([each] * MODELS), params)
    shares = x.reshape(MODELS, -1, *x.shape[1:])
    return [
        functools.partial(jax.jit(gradient(apply)), *jax.device_put((params, x))),
        functools.partial(jax.jit(jax.vmap(gradient(apply))), *jax.device_put((stacked, shares))),
    ]


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 2)
    groups = functools.partial(linen.GroupNorm, 8)
    models = {
        "GroupNorm block": in_flax(Blocks((32,), groups), (32, 32, 32, 32)),
        "three GroupNorm blocks": in_flax(Blocks((32, 32, 64), groups), (32, 32, 32, 3)),
        "three LayerNorm blocks": in_flax(Blocks((64, 64, 64), linen.LayerNorm), (32, 16, 16, 8)),
        "four ReLU layers": in_flax(Blocks((16, 16, 32, 32)), (64, 20, 20, 4)),
        "residual critic": in_flax(Critic(), (32, 64, 64, 3)),
        "Equinox stem": in_equinox(3, 32),
        "Equinox block": in_equinox(32, 32),
    }
    jaxconv.enable()
    print(backends.CPU.describe())
    print(f"{'':<26}{'shard_map, ms':>15}{'jit':>8}{'one model, ms':>18}{'vmap':>8}")
    for name, model in models.items():
        pairs = (race.alternated(way(*model), 21) for way in (on_two_devices, as_an_ensemble))
        cells = "   ".join(f"{1e3 * best:15.2f}{other / best:7.2f}x" for best, other in pairs)
        print(f"{name:<26}{cells}", flush=True)


if __name__ == "__main__":
    main()
