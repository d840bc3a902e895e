"""The examples, shortened."""

import re
import sys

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


def test_a_model_of_packed_sequences_learns_to_count(capsys):
    sequences.main()
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "[1, 3] goes on with [5, 7, 9, 11, 13, 15]",
        "[15, 14, 13] goes on with [12, 11, 10, 9, 8, 7]",
    ]
