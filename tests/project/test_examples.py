"""The examples, shortened."""

import re
import sys

import decode
import denoise
import jax
import numpy as np
import pytest
import resnet
import sequences
import skimage
from checks import EMULATOR, calls_in, relative_error
from flax import nnx

import jaxconv.nnx


@pytest.mark.parametrize(
    "platform", ["cpu", pytest.param("cuda", marks=pytest.mark.needs("cuda_build"))]
)
def test_the_training_step_holds_only_our_convolutions(platform):
    graph, state = nnx.split(denoise.new_model(steps=100))

    def step(state, noisy, clean):
        objects = nnx.merge(graph, state, copy=True)
        denoise.train_step("jaxconv", *objects, noisy, clean)
        return nnx.state(objects)

    traced = jax.jit(step).trace(state, *next(denoise.batches()))
    calls = calls_in(traced.lower(lowering_platforms=(platform,)).as_text())
    assert calls.keys() == {"fprop", "dgrad", "wgrad"}


def test_the_demo_learns_as_stock_flax_does(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(denoise, "BATCH", 4)
    picture = tmp_path / "denoised.png"
    monkeypatch.setattr(sys, "argv", ["denoise.py", "--steps", "100", "--picture", str(picture)])
    denoise.main()
    printed = capsys.readouterr().out
    losses = np.array(re.findall(r"loss, step \d+ +(\S+) +(\S+)", printed), float)
    assert losses.shape == (3, 2)
    np.testing.assert_allclose(losses[:, 0], losses[:, 1], rtol=1e-3)
    noisy, denoised = map(float, re.findall(r"(\S+) dB", printed))
    assert denoised > noisy + 5
    assert skimage.io.imread(picture).shape == (300, 3 * 450, 3)


@pytest.mark.on_emulator
def test_the_demo_trains_through_the_cuda_kernels(monkeypatch):
    EMULATOR.emulate("sm_90")
    monkeypatch.setattr(denoise, "BATCH", 2)
    monkeypatch.setattr(denoise, "PATCH", 8)
    EMULATOR.module.take_counts()
    ours, stock = (denoise.train(name, steps=20, stop=4)[1] for name in ("jaxconv", "stock Flax"))
    assert EMULATOR.module.take_counts()["launches"] >= 4 * 3 * 11
    np.testing.assert_allclose(ours, stock, rtol=1e-3)


def test_the_resnet_matches_stock_flax():
    image = resnet.prepared(skimage.data.camera())
    ours, stock = (resnet.ResNet18(layers, nnx.Rngs(0)) for layers in (jaxconv.nnx, nnx))
    forward = nnx.jit(lambda model: model(image))
    assert relative_error(forward(ours), forward(stock)) < resnet.TOLERANCE


def small_autoencoder():
    """Random weights for a decoder of two levels, under the checkpoint's names."""
    layers = {"post_quant_conv": (4, 4, 1, 1), "decoder.conv_in": (32, 4, 3, 3)}
    layers |= {"decoder.conv_norm_out": (32,), "decoder.conv_out": (3, 32, 3, 3)}
    layers["decoder.up_blocks.0.upsamplers.0.conv"] = (32, 32, 3, 3)
    for part in ("mid_block.resnets.0", "mid_block.resnets.1", "up_blocks.0.resnets.0"):
        for n in (1, 2):
            layers |= {f"decoder.{part}.norm{n}": (32,), f"decoder.{part}.conv{n}": (32, 32, 3, 3)}
    for part in ("group_norm", "query", "key", "value", "proj_attn"):
        layers[f"decoder.mid_block.attentions.0.{part}"] = (32,) * (1 + (part != "group_norm"))
    rng = np.random.default_rng(0)
    return {
        f"{name}.{kind}": rng.standard_normal(shape, np.float32) / np.prod(shape[1:]) ** 0.5
        for name, whole in layers.items()
        for kind, shape in (("weight", whole), ("bias", whole[:1]))
    }


def test_the_decoder_matches_stock_jax_with_its_upsampling_folded():
    weights = jax.tree.map(np.float32, small_autoencoder())
    latents = np.random.default_rng(1).standard_normal((1, 20, 20, 4), np.float32)
    ours = jax.jit(jaxconv.accelerate(decode.decode))
    assert "k4 s2" in str(jaxconv.report(ours, weights, latents))
    assert relative_error(ours(weights, latents), jax.jit(decode.decode)(weights, latents)) < 1e-4


def test_a_model_of_packed_sequences_learns_to_count(capsys):
    sequences.main()
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "[1, 3] goes on with [5, 7, 9, 11, 13, 15]",
        "[15, 14, 13] goes on with [12, 11, 10, 9, 8, 7]",
    ]
