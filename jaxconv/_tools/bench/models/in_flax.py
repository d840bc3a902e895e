"""The networks in stock Flax layers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from jax import Array

from jaxconv._tools.bench.models.layers import SSIM_WINDOW, similarity
from jaxconv._tools.bench.models.networks import Network
from jaxconv._tools.bench.models.step import LEARNING_RATE, MOMENTUM, Step


class Model(linen.Module):
    network: Network
    trains: bool

    @linen.compact
    def __call__(self, x: Array) -> Array:
        return self.network.apply(_Layers(self, x.dtype), x)


class _Layers:
    """They compute in the images' type, whatever the parameters have."""

    def __init__(self, model: Model, dtype: np.dtype) -> None:
        self.model, self.dtype = model, dtype
        self.scales = self.position = 0
        self.layers: list[linen.Module] = []
        self.caches: dict[int, Array] = {}

    def _next(self, kind: Callable[..., linen.Module], *args: Any, **kwargs: Any) -> Any:
        """A later chunk of a clip meets the layers that the first one made."""
        if self.position == len(self.layers):
            self.layers.append(kind(*args, dtype=self.dtype, **kwargs))
        self.position += 1
        return self.layers[self.position - 1]

    def channels(self, x: Array) -> int:
        return x.shape[-1]

    def conv(
        self,
        x: Array,
        width: int,
        size: int,
        stride: int = 1,
        groups: int = 1,
        bias: bool = False,
        dilation: int = 1,
    ) -> Array:
        options: Any = {"padding": size // 2 * (size % 2) * dilation, "kernel_dilation": dilation}
        options["feature_group_count"] = groups
        return self._next(
            linen.Conv, width, (size,) * (x.ndim - 2), stride, use_bias=bias, **options
        )(x)

    def upsample(self, x: Array, width: int) -> Array:
        twos = (2,) * (x.ndim - 2)
        return self._next(linen.ConvTranspose, width, twos, twos)(x)

    def repeat(self, x: Array) -> Array:
        return x.repeat(2, 1).repeat(2, 2)

    def resize(self, x: Array) -> Array:
        batch, height, width, channels = x.shape
        return jax.image.resize(x, (batch, 2 * height, 2 * width, channels), "nearest")

    def dense(self, x: Array, width: int) -> Array:
        return self._next(linen.Dense, width)(x)

    def batch_norm(self, x: Array) -> Array:
        return self._next(linen.BatchNorm, use_running_average=not self.model.trains)(x)

    def group_norm(self, x: Array, groups: int) -> Array:
        return self._next(linen.GroupNorm, groups)(x)

    def layer_norm(self, x: Array) -> Array:
        return self._next(linen.LayerNorm)(x)

    def rms_norm(self, x: Array) -> Array:
        return self._next(linen.RMSNorm)(x)

    def layer_scale(self, x: Array) -> Array:
        self.scales += 1
        scale = self.model.param(f"scale_{self.scales}", linen.initializers.ones, x.shape[-1:])
        return x * scale.astype(self.dtype)

    def activate(self, name: str, x: Array) -> Array:
        return jax.nn.leaky_relu(x, 0.1) if name == "leaky" else getattr(jax.nn, name)(x)

    def max_pool(self, x: Array, size: int) -> Array:
        return linen.max_pool(x, (size, size), (2, 2), [(size // 2 * (size % 2),) * 2] * 2)

    def mean(self, x: Array) -> Array:
        return x.mean((1, 2))

    def gate(self, x: Array, factors: Array) -> Array:
        return x * factors[:, None, None]

    def concatenate(self, a: Array, b: Array) -> Array:
        return jnp.concatenate([a, b], -1)

    def attend(self, query: Array, key: Array, value: Array) -> Array:
        q, k, v = (each.reshape(len(each), -1, 1, each.shape[-1]) for each in (query, key, value))
        return linen.dot_product_attention(q, k, v).reshape(value.shape)

    def ssim(self, a: Array, b: Array) -> Array:
        def along(x: Array, axis: int) -> Array:
            lines, taps = jnp.moveaxis(x, axis, -1), SSIM_WINDOW.astype(x.dtype)
            each_line = jax.vmap(lambda line: jnp.convolve(line, taps, "valid"))
            y = each_line(lines.reshape(-1, x.shape[axis]))
            return jnp.moveaxis(y.reshape(*lines.shape[:-1], -1), -1, axis)

        return similarity(lambda x: along(along(x, 1), 2), a, b).mean((1, 2, 3))

    def by_chunks(self, decode: Callable[[Array], Array], clip: Array, frames: int) -> Array:
        first, results = self.position, []
        for start in range(0, clip.shape[1], frames):
            self.position = first
            results.append(decode(clip[:, start : start + frames]))
        return jnp.concatenate(results, 1)

    def by_frames(self, layer: Callable[[Array], Array], clip: Array) -> Array:
        frames = layer(clip.reshape(-1, *clip.shape[2:]))
        return frames.reshape(*clip.shape[:2], *frames.shape[1:])

    def causal_conv(self, clip: Array, width: int) -> Array:
        cache = self.caches.get(self.position)
        x = jnp.concatenate([clip[:, :1].repeat(2, 1) if cache is None else cache, clip], 1)
        self.caches[self.position] = x[:, -2:]
        x = jnp.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)])
        return self._next(linen.Conv, width, (3, 3, 3), padding="VALID")(x)


def program(network: Network, images: Any, trains: bool) -> tuple[Any, Any]:
    """The jitted function of a state and the images, and that state's shapes.

    Training keeps its parameters in float32, and serving has them in the images' type.
    """
    model = Model(network, trains)
    statistics = jax.eval_shape(model.init, jax.random.key(0), images)
    params = statistics.pop("params")
    if not trains:
        params = jax.tree.map(lambda each: each.update(dtype=images.dtype), params)
        return jax.jit(model.apply), {"params": params, **statistics}

    def loss(params: Any, statistics: Any, inputs: Array) -> tuple[Array, Any]:
        outputs, statistics = model.apply(
            {"params": params, **statistics}, inputs, mutable="batch_stats"
        )
        return jnp.square(outputs.astype(np.float32) - 1).mean(), statistics

    def update(state: Any, inputs: Array) -> tuple[Array, Any]:
        (value, statistics), gradients = jax.value_and_grad(loss, has_aux=True)(
            state["params"], state["statistics"], inputs
        )
        momenta = jax.tree.map(lambda old, new: MOMENTUM * old + new, state["momenta"], gradients)
        params = jax.tree.map(lambda old, by: old - LEARNING_RATE * by, state["params"], momenta)
        return value, {"params": params, "statistics": statistics, "momenta": momenta}

    state = {"params": params, "statistics": statistics, "momenta": params}
    return jax.jit(update, donate_argnums=0), state


def filled(shapes: Any) -> Any:
    """From NumPy, since compiling Flax's initialisers would take longer than the benchmark."""
    rng = np.random.default_rng(0)

    def fill(path: Any, like: Any) -> Array:
        name = "bias" if path[0].key == "momenta" else path[-1].key
        if name == "kernel":
            values = rng.standard_normal(like.shape, np.float32) / np.prod(like.shape[:-1]) ** 0.5
            return jax.device_put(values.astype(like.dtype))
        return jax.device_put(np.full(like.shape, name not in ("bias", "mean"), like.dtype))

    return jax.tree.map_with_path(fill, shapes)


def _ready(value: Array) -> Array:
    """All results of a program are ready together."""
    return value.block_until_ready()


def step(network: Network, images: np.ndarray, trains: bool, is_frozen: bool = False) -> Step:
    """A frozen model closes over its weights."""
    function, shapes = program(network, images, trains)
    state, inputs = filled(shapes), jax.device_put(images)
    parameters = sum(each.size for each in jax.tree.leaves(shapes["params"]))
    if is_frozen:
        frozen = jax.jit(functools.partial(function, state)).lower(inputs).compile()
        return Step(lambda: frozen(inputs), parameters, _ready, frozen.as_text())
    compiled = function.lower(state, inputs).compile()
    if not trains:
        return Step(lambda: compiled(state, inputs), parameters, _ready, compiled.as_text())

    def train() -> Array:
        nonlocal state
        value, state = compiled(state, inputs)
        return value

    return Step(train, parameters, _ready, compiled.as_text(), lambda: state["momenta"])
