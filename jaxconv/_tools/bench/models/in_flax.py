"""The networks in stock Flax layers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from jax import Array

import jaxconv
from jaxconv._tools.bench.models.networks import Network
from jaxconv._tools.bench.models.step import LEARNING_RATE, MOMENTUM, Step


class Model(linen.Module):
    network: Network
    trains: bool

    @linen.compact
    def __call__(self, x: Array) -> Array:
        return self.network.apply(_Layers(self), x)


class _Layers:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.scales = 0

    def channels(self, x: Array) -> int:
        return x.shape[-1]

    def conv(
        self, x: Array, width: int, size: int, stride: int = 1, groups: int = 1, bias: bool = False
    ) -> Array:
        options: Any = {"padding": size // 2 * (size % 2), "feature_group_count": groups}
        return linen.Conv(width, (size, size), stride, use_bias=bias, **options)(x)

    def upsample(self, x: Array, width: int) -> Array:
        return linen.ConvTranspose(width, (2, 2), (2, 2))(x)

    def dense(self, x: Array, width: int) -> Array:
        return linen.Dense(width)(x)

    def batch_norm(self, x: Array) -> Array:
        return linen.BatchNorm(use_running_average=not self.model.trains)(x)

    def group_norm(self, x: Array, groups: int) -> Array:
        return linen.GroupNorm(groups)(x)

    def layer_norm(self, x: Array) -> Array:
        return linen.LayerNorm()(x)

    def layer_scale(self, x: Array) -> Array:
        self.scales += 1
        return x * self.model.param(f"scale_{self.scales}", linen.initializers.ones, x.shape[-1:])

    def activate(self, name: str, x: Array) -> Array:
        return getattr(jax.nn, name)(x)

    def max_pool(self, x: Array, size: int) -> Array:
        return linen.max_pool(x, (size, size), (2, 2), [(size // 2 * (size % 2),) * 2] * 2)

    def mean(self, x: Array) -> Array:
        return x.mean((1, 2))

    def concatenate(self, a: Array, b: Array) -> Array:
        return jnp.concatenate([a, b], -1)


def _variables(model: Model, images: Array) -> Any:
    """From NumPy, since compiling Flax's initialisers would take longer than the benchmark."""
    rng = np.random.default_rng(0)

    def fill(path: Any, like: Any) -> Array:
        name = path[-1].key
        if name == "kernel":
            values = rng.standard_normal(like.shape, np.float32) / np.prod(like.shape[:-1]) ** 0.5
            return jax.device_put(values.astype(np.float32))
        return jax.device_put(np.full(like.shape, name not in ("bias", "mean"), np.float32))

    return jax.tree.map_with_path(fill, jax.eval_shape(model.init, jax.random.key(0), images))


def step(network: Network, images: np.ndarray, trains: bool, accelerates: bool) -> Step:
    model, inputs = Model(network, trains), jax.device_put(images)
    apply: Callable[..., Any] = jaxconv.accelerate(model.apply) if accelerates else model.apply
    variables = _variables(model, inputs)
    params = variables.pop("params")
    parameters = sum(each.size for each in jax.tree.leaves(params))
    if not trains:
        arguments = {"params": params, **variables}, inputs
        infer = jax.jit(apply).lower(*arguments).compile()
        return Step(lambda: np.asarray(infer(*arguments)), parameters, infer.as_text())

    def loss(params: Any, statistics: Any, inputs: Array) -> tuple[Array, Any]:
        outputs, statistics = apply({"params": params, **statistics}, inputs, mutable="batch_stats")
        return jnp.square(outputs - 1).mean(), statistics

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state: Any, inputs: Array) -> tuple[Array, Any]:
        params, statistics, momenta = state
        (value, statistics), gradients = jax.value_and_grad(loss, has_aux=True)(
            params, statistics, inputs
        )
        momenta = jax.tree.map(lambda old, new: MOMENTUM * old + new, momenta, gradients)
        params = jax.tree.map(lambda old, move: old - LEARNING_RATE * move, params, momenta)
        return value, (params, statistics, momenta)

    state = params, variables, jax.device_put(jax.tree.map(np.zeros_like, params))
    compiled = update.lower(state, inputs).compile()

    def train() -> np.ndarray:
        nonlocal state
        value, state = jax.block_until_ready(compiled(state, inputs))
        return np.asarray(value)

    return Step(train, parameters, compiled.as_text())
