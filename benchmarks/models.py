"""Times a whole training step of ResNet-18 and MobileNetV2, on jaxconv's layers and on Flax's."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from jax import Array

import jaxconv.linen
from jaxconv._runtime.clock import median_seconds

CLASSES = 1000


def conv_and_norm(
    conv: Any, x: Array, features: int, size: int, stride: int = 1, groups: int = 1
) -> Array:
    options = {"padding": size // 2, "feature_group_count": groups, "use_bias": False}
    x = conv(features, (size, size), stride, **options)(x)
    return nn.BatchNorm(use_running_average=False)(x)


class ResNet18(nn.Module):
    conv: Any

    @nn.compact
    def __call__(self, x: Array) -> Array:
        layer = functools.partial(conv_and_norm, self.conv)
        x = nn.max_pool(nn.relu(layer(x, 64, 7, 2)), (3, 3), (2, 2), [(1, 1), (1, 1)])
        for features in (64, 64, 128, 128, 256, 256, 512, 512):
            stride = features // x.shape[-1]
            y = layer(nn.relu(layer(x, features, 3, stride)), features, 3)
            x = nn.relu(y + (layer(x, features, 1, stride) if stride > 1 else x))
        return nn.Dense(CLASSES)(x.mean((1, 2)))


class MobileNetV2(nn.Module):
    conv: Any

    @nn.compact
    def __call__(self, x: Array) -> Array:
        layer = functools.partial(conv_and_norm, self.conv)
        x = nn.relu6(layer(x, 32, 3, 2))
        stages = [
            (16, 1, 1),
            (24, 2, 2),
            (32, 3, 2),
            (64, 4, 2),
            (96, 3, 1),
            (160, 3, 2),
            (320, 1, 1),
        ]
        for features, blocks, first_stride in stages:
            for stride in [first_stride] + [1] * (blocks - 1):
                y = x if features == 16 else nn.relu6(layer(x, 6 * x.shape[-1], 1))
                y = nn.relu6(layer(y, y.shape[-1], 3, stride, groups=y.shape[-1]))
                y = layer(y, features, 1)
                x = x + y if x.shape == y.shape else y
        return nn.Dense(CLASSES)(nn.relu6(layer(x, 1280, 1)).mean((1, 2)))


def training_step(model: nn.Module, images: Array, labels: Array) -> Callable[[], Any]:
    """Returns the loss, and the state after one step of SGD with momentum."""
    variables = jax.jit(model.init)(jax.random.key(0), images)
    optimizer = optax.sgd(0.1, momentum=0.9)

    @jax.jit
    def step(params: Any, statistics: Any, momentum: Any, images: Array) -> Any:
        def loss(params: Any) -> Any:
            logits, updated = model.apply(
                {"params": params, "batch_stats": statistics}, images, mutable="batch_stats"
            )
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), updated

        (value, updated), gradients = jax.value_and_grad(loss, has_aux=True)(params)
        updates, momentum = optimizer.update(gradients, momentum)
        return value, optax.apply_updates(params, updates), updated, momentum

    params = variables["params"]
    return functools.partial(step, params, variables["batch_stats"], optimizer.init(params), images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--size", type=int, default=224)
    arguments = parser.parse_args()
    shape = (arguments.batch, arguments.size, arguments.size, 3)
    images = jax.random.normal(jax.random.key(1), shape)
    labels = jax.random.randint(jax.random.key(2), shape[:1], 0, CLASSES)
    for model in (ResNet18, MobileNetV2):
        steps = [
            training_step(model(conv), images, labels) for conv in (jaxconv.linen.Conv, nn.Conv)
        ]
        np.testing.assert_allclose(steps[0]()[0], steps[1]()[0], rtol=1e-3)
        ours, stock = median_seconds(*steps, rounds=3)
        print(
            f"{model.__name__}: jaxconv {1e3 * ours:.0f} ms, stock Flax {1e3 * stock:.0f} ms, "
            f"{stock / ours:.2f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
