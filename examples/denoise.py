"""Trains a small U-Net to denoise photographs, as stock Flax code under `jaxconv.accelerate`."""

import argparse
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import skimage
from flax import nnx
from jax import Array
from tqdm import tqdm

import jaxconv

NOISE = 25 / 255
BATCH, PATCH = 16, 32
COMPARED_STEPS = 12


class Block(nnx.Module):
    """A residual block: depthwise, normalisation, then two pointwise layers."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.spatial = nnx.Conv(width, width, (5, 5), feature_group_count=width, rngs=rngs)
        self.norm = nnx.GroupNorm(width, num_groups=8, rngs=rngs)
        self.expand = nnx.Conv(width, 2 * width, (1, 1), rngs=rngs)
        self.project = nnx.Conv(
            2 * width, width, (1, 1), kernel_init=nnx.initializers.zeros, rngs=rngs
        )

    def __call__(self, x: Array) -> Array:
        return x + self.project(nnx.silu(self.expand(self.norm(self.spatial(x)))))


class UNet(nnx.Module):
    """Stock Flax: it knows nothing of jaxconv."""

    def __init__(self, rngs: nnx.Rngs, width: int = 32) -> None:
        self.stem = nnx.Conv(3, width, (3, 3), rngs=rngs)
        self.encode = nnx.Conv(width, width, (3, 3), rngs=rngs)
        self.down = nnx.Conv(width, 2 * width, (3, 3), rngs=rngs)
        self.middle = nnx.Sequential(*(Block(2 * width, rngs) for _ in range(2)))
        self.up = nnx.ConvTranspose(2 * width, width, (2, 2), strides=2, rngs=rngs)
        self.decode = nnx.Conv(width, width, (3, 3), rngs=rngs)
        self.head = nnx.Conv(width, 3, (3, 3), kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, noisy: Array) -> Array:
        skip = nnx.relu(self.encode(nnx.relu(self.stem(noisy - 0.5))))
        x = self.middle(nnx.relu(self.down(nnx.max_pool(skip, (2, 2), (2, 2)))))
        return noisy - self.head(nnx.relu(self.decode(nnx.relu(self.up(x) + skip))))


def stock_loss(model: UNet, noisy: Array, clean: Array) -> Array:
    return jnp.square(model(noisy) - clean).mean()


# `jaxconv.enable()` would do the same, but to both of them.
LOSSES = {"stock Flax": stock_loss, "jaxconv": jaxconv.accelerate(stock_loss)}


@nnx.jit(static_argnums=0)
def train_step(
    name: str, model: UNet, optimizer: nnx.Optimizer, noisy: Array, clean: Array
) -> Array:
    loss, gradients = nnx.value_and_grad(LOSSES[name])(model, noisy, clean)
    optimizer.update(model, gradients)
    return loss


def new_model(steps: int) -> tuple[UNet, nnx.Optimizer]:
    model = UNet(nnx.Rngs(0))
    schedule = optax.warmup_cosine_decay_schedule(3e-4, 3e-3, steps // 20, steps)
    return model, nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)


def add_noise(clean: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return clean + NOISE * rng.standard_normal(clean.shape, np.float32)


def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
    data = skimage.data
    photographs = [data.astronaut(), data.coffee(), data.rocket(), data.immunohistochemistry()]
    rng = np.random.default_rng(0)

    def patch() -> np.ndarray:
        photograph = photographs[rng.integers(len(photographs))]
        top, left = (rng.integers(size - PATCH) for size in photograph.shape[:2])
        return np.rot90(photograph[top : top + PATCH, left : left + PATCH], rng.integers(4))

    while True:
        clean = skimage.img_as_float32(np.stack([patch() for _ in range(BATCH)]))
        yield add_noise(clean, rng), clean


def train(name: str, steps: int, stop: int) -> tuple[UNet, list[float], float]:
    """Runs the first `stop` of `steps` steps. Returns the model, its losses and the step time."""
    model, optimizer = new_model(steps)
    losses, seconds = [], []
    data = batches()
    with tqdm(range(stop), desc=f"{name:>11}", unit="step") as progress:
        for _ in progress:
            noisy, clean = next(data)
            start = time.perf_counter()
            losses.append(float(train_step(name, model, optimizer, noisy, clean)))
            seconds.append(time.perf_counter() - start)
            progress.set_postfix(loss=f"{losses[-1]:.5f}", refresh=False)
    return model, losses, statistics.median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--picture", type=Path, default=Path("denoised.png"))
    arguments = parser.parse_args()
    if arguments.steps < COMPARED_STEPS:
        parser.error(f"--steps must be at least {COMPARED_STEPS}, got {arguments.steps}")
    if arguments.picture.suffix != ".png" or not arguments.picture.parent.is_dir():
        parser.error(f"--picture must be a .png in a folder that exists, got {arguments.picture}")

    print(f"Training on {jax.devices()[0].device_kind}.")
    _, stock_losses, stock_step = train("stock Flax", arguments.steps, COMPARED_STEPS)
    model, losses, step = train("jaxconv", arguments.steps, arguments.steps)

    clean = skimage.img_as_float32(skimage.data.chelsea())[:, :450]  # the U-Net needs even sizes
    noisy = add_noise(clean, np.random.default_rng(1))
    denoise = nnx.jit(jaxconv.accelerate(UNet.__call__))
    before, after = np.clip(noisy, 0, 1), np.clip(np.asarray(denoise(model, noisy[None])[0]), 0, 1)
    skimage.io.imsave(arguments.picture, skimage.img_as_ubyte(np.hstack([before, after, clean])))

    print(f"\n{'':<16}{'jaxconv':>12}{'stock Flax':>12}")
    for index in (0, COMPARED_STEPS // 2 - 1, COMPARED_STEPS - 1):
        print(f"{f'loss, step {index + 1}':<16}{losses[index]:12.6f}{stock_losses[index]:12.6f}")
    ratio = stock_step / step
    print(f"{'step time, ms':<16}{1e3 * step:12.1f}{1e3 * stock_step:12.1f}   {ratio:.1f}x")
    psnr = [skimage.metrics.peak_signal_noise_ratio(clean, each) for each in (before, after)]
    print(
        f"\nPSNR on a photograph it never saw: {psnr[0]:.1f} dB noisy, {psnr[1]:.1f} dB denoised."
    )
    print(f"Wrote {arguments.picture}: noisy, denoised and original.")


if __name__ == "__main__":
    jaxconv.keep_memory()
    main()
