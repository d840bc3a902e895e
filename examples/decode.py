"""Decodes a photograph with Stable Diffusion's autoencoder, under `enable` and in stock JAX."""

import argparse
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import skimage
from huggingface_hub import hf_hub_download
from jax import Array, lax

import jaxconv

MODEL = "stabilityai/sd-vae-ft-mse"
GROUPS = 32

Weights = Mapping[str, Array]  # under the checkpoint's names, and in PyTorch's layout


def conv(weights: Weights, name: str, x: Array, stride: int = 1) -> Array:
    w, numbers = weights[f"{name}.weight"], ("NHWC", "OIHW", "NHWC")
    y = lax.conv_general_dilated(x, w, (stride, stride), "SAME", dimension_numbers=numbers)
    return y + weights[f"{name}.bias"]


def norm(weights: Weights, name: str, x: Array) -> Array:
    groups = jax.nn.standardize(x.reshape(*x.shape[:-1], GROUPS, -1), (1, 2, 4), epsilon=1e-6)
    return groups.reshape(x.shape) * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def block(weights: Weights, name: str, x: Array) -> Array:
    y = x
    for n in (1, 2):
        y = conv(weights, f"{name}.conv{n}", jax.nn.silu(norm(weights, f"{name}.norm{n}", y)))
    return y + (x if x.shape == y.shape else conv(weights, f"{name}.conv_shortcut", x))


def attention(weights: Weights, name: str, x: Array) -> Array:
    def dense(part: str, rows: Array) -> Array:
        return rows @ weights[f"{name}.{part}.weight"].T + weights[f"{name}.{part}.bias"]

    rows = norm(weights, f"{name}.group_norm", x).reshape(len(x), -1, 1, x.shape[-1])
    mixed = jax.nn.dot_product_attention(*(dense(each, rows) for each in ("query", "key", "value")))
    return x + dense("proj_attn", mixed).reshape(x.shape)


def middle(weights: Weights, name: str, x: Array) -> Array:
    x = attention(weights, f"{name}.attentions.0", block(weights, f"{name}.resnets.0", x))
    return block(weights, f"{name}.resnets.1", x)


def numbered(weights: Weights, prefix: str) -> Iterator[str]:
    names = (f"{prefix}.{n}" for n in itertools.count())
    return itertools.takewhile(lambda name: any(k.startswith(f"{name}.") for k in weights), names)


def encode(weights: Weights, image: Array) -> Array:
    x = conv(weights, "encoder.conv_in", image)
    for level in numbered(weights, "encoder.down_blocks"):
        for name in numbered(weights, f"{level}.resnets"):
            x = block(weights, name, x)
        for name in numbered(weights, f"{level}.downsamplers"):
            x = conv(weights, f"{name}.conv", x, stride=2)
    x = jax.nn.silu(norm(weights, "encoder.conv_norm_out", middle(weights, "encoder.mid_block", x)))
    means, _ = jnp.split(conv(weights, "quant_conv", conv(weights, "encoder.conv_out", x)), 2, -1)
    return means


def decode(weights: Weights, latents: Array) -> Array:
    x = conv(weights, "decoder.conv_in", conv(weights, "post_quant_conv", latents))
    x = middle(weights, "decoder.mid_block", x)
    for level in numbered(weights, "decoder.up_blocks"):
        for name in numbered(weights, f"{level}.resnets"):
            x = block(weights, name, x)
        for name in numbered(weights, f"{level}.upsamplers"):
            large = jax.image.resize(x, np.multiply(x.shape, [1, 2, 2, 1]), "nearest")
            x = conv(weights, f"{name}.conv", large)
    return conv(weights, "decoder.conv_out", jax.nn.silu(norm(weights, "decoder.conv_norm_out", x)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, default=Path("decoded.png"), help="to write")
    picture = parser.parse_args().picture
    checkpoint = hf_hub_download(MODEL, "diffusion_pytorch_model.safetensors")
    weights = jax.device_put(safetensors.numpy.load_file(checkpoint))
    photograph = skimage.data.chelsea()[20:276, 100:356]

    jaxconv.enable()
    latents = jax.jit(encode)(weights, photograph[None].astype(np.float32) / 127.5 - 1)
    if not jaxconv.compare(jax.jit(decode), weights, latents).agrees:
        parser.exit(1, "The two decoded images differ by more than rounding.\n")
    image = np.asarray(jax.jit(decode)(weights, latents))[0]
    decoded = np.round(127.5 * (image.clip(-1, 1) + 1)).astype(np.uint8)
    skimage.io.imsave(picture, np.hstack([photograph, decoded]))
    quality = skimage.metrics.peak_signal_noise_ratio(photograph, decoded)
    print(f"{picture} has the photograph and its decoded image, with a PSNR of {quality:.1f} dB.")


if __name__ == "__main__":
    main()
