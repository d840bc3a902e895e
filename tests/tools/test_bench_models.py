"""`bench models` works, and compares like with like. What it measures is not tested."""

import json
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from checks import output_of, python

from jaxconv._tools.bench.models import contest, in_flax, profile
from jaxconv._tools.bench.models.networks import NETWORKS

PUBLISHED_PARAMETERS = {"resnet18": 11_689_512, "resnet50": 25_557_032, "mobilenet_v2": 3_504_872}
DECODERS = ["image_vae", "world_model", "video_vae", "ssim"]
SIZES = {"vnet": 16, "image_vae": 2, "video_vae": 6, "world_model": 2}


def flax_parameters(name):
    model = in_flax.Model(NETWORKS[name], trains=False)
    variables = jax.eval_shape(
        model.init,
        jax.random.key(0),
        np.ones(NETWORKS[name].shape(1, SIZES.get(name, 32)), np.float32),
    )
    return sum(each.size for each in jax.tree.leaves(variables["params"]))


@pytest.mark.parametrize("name", PUBLISHED_PARAMETERS)
def test_the_known_networks_have_their_sizes(name):
    assert flax_parameters(name) == PUBLISHED_PARAMETERS[name]


@pytest.mark.needs("torch")
@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "name",
    ["mobilenet_v2", "convnext", "unet", "darknet", "squeeze_excite", "wavenet", "vnet", *DECODERS],
)
def test_pytorch_trains_the_same_network(name):
    import torch

    from jaxconv._tools.bench.models import in_torch

    images = np.random.default_rng(0).standard_normal(
        NETWORKS[name].shape(2, SIZES.get(name, 64)), np.float32
    )
    step = in_torch.step_in(NETWORKS[name], images, True, torch.channels_last)
    assert step.parameters == flax_parameters(name)
    assert step.run() > step.run()


def test_the_command_reports_times_memory_and_a_profile(tmp_path):
    options = ["--peers", "jax", "--rounds", 1, "--profile", "--json", tmp_path / "results.json"]
    options += ["--chart", tmp_path / "chart.svg"]
    printed = output_of("-m", "jaxconv", "bench", "models", "vgg", "inference", *options)
    result = json.loads((tmp_path / "results.json").read_text())["inference"]["vgg"]
    assert list(result["seconds"]) == list(result["peak_bytes"]) == ["jaxconv", "jax"]
    assert {"fused_fprop", "max_pool"} <= result["profile"].keys()
    assert "geometric mean" in printed
    speedup = result["seconds"]["jax"] / result["seconds"]["jaxconv"]
    assert f">{speedup:.2f}<" in (tmp_path / "chart.svg").read_text()

    command = "-m", "jaxconv", "bench", "models", "vgg", "inference", *options[:-2], "--resume"
    assert output_of(*command) == printed
    assert "needs results in bfloat16" in python(*command, "--dtype=bfloat16").stderr


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("exit(3)", ChildProcessError, "vgg jaxconv training failed"),
        ("say(1, len(argv[2]))", ValueError, "another result"),
        ("say(len(argv[2]), 1)", ValueError, "number of param"),
    ],
)
def test_a_contender_that_fails_or_differs_is_not_timed(monkeypatch, code, error, message):
    prelude = "from json import dumps; from sys import argv"
    prelude += "; say = lambda n, y: print(dumps({'parameters': n, 'observed': {'results': [y]}}))"
    monkeypatch.setattr(contest, "WORKER", [sys.executable, "-c", f"{prelude}; {code}"])
    with pytest.raises(error, match=message):
        contest.on_the_cpu("vgg", "training", "float32", ["jax"], rounds=1, profiles=False)


def test_an_unknown_model_lists_the_known_ones():
    run = python("-m", "jaxconv", "bench", "models", "alexnet")
    assert (run.returncode, "resnet18, resnet50" in run.stderr) == (1, True)


def test_on_a_gpu_a_profile_lists_kernels_by_name():
    def line(name, *kernels):
        events = [SimpleNamespace(name=each, duration_ns=3e9) for each in kernels]
        return SimpleNamespace(name=name, events=events)

    ours = "void jaxconv::cuda::(anonymous namespace)::mma_kernel<float, 128>(jaxconv::Job)"
    lines = [line("Stream #13(Compute)", ours, "loop_add_fusion_3", "loop_add_fusion")]
    card = SimpleNamespace(name="/device:GPU:0", lines=[*lines, line("XLA Ops", "add")])
    host = SimpleNamespace(name="/host:CPU", lines=[line("python", "main")])
    found = profile.by_kind(SimpleNamespace(planes=[host, card]), "")
    assert list(found.items()) == [("loop_add_fusion", 2), ("jaxconv::cuda::mma_kernel", 1)]
