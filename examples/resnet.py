"""Classifies a photograph with a pretrained ResNet-18, in jaxconv, in stock Flax and in int8."""

import argparse
import json
import statistics
import sys
import timeit
from pathlib import Path
from types import ModuleType

import jax
import numpy as np
import safetensors.numpy
import skimage
from flax import nnx
from huggingface_hub import hf_hub_download
from jax import Array

import jaxconv.nnx

WEIGHTS = "timm/resnet18.a1_in1k"
CLASS_NAMES = "microsoft/resnet-50"  # its configuration names ImageNet's classes
TOLERANCE = 1e-4


def conv_and_norm(
    layers: ModuleType, inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs
) -> tuple[nnx.Module, nnx.Module]:
    options = {"padding": size // 2, "use_bias": False, "precision": "highest"}
    conv = layers.Conv(inputs, outputs, (size, size), stride, rngs=rngs, **options)
    return conv, nnx.BatchNorm(outputs, use_running_average=True, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, layers: ModuleType, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        stride = outputs // inputs
        self.conv1, self.bn1 = conv_and_norm(layers, inputs, outputs, 3, stride, rngs)
        self.conv2, self.bn2 = conv_and_norm(layers, outputs, outputs, 3, 1, rngs)
        shortcut = conv_and_norm(layers, inputs, outputs, 1, stride, rngs) if stride > 1 else ()
        self.downsample = nnx.List(shortcut)

    def __call__(self, x: Array) -> Array:
        y = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        for layer in self.downsample:
            x = layer(x)
        return nnx.relu(x + y)


class ResNet18(nnx.Module):
    """`layers` is `jaxconv.nnx` or `flax.nnx`. The attributes have the checkpoint's names."""

    def __init__(self, layers: ModuleType, rngs: nnx.Rngs) -> None:
        def stage(inputs: int, outputs: int) -> nnx.List:
            return nnx.List(Block(layers, each, outputs, rngs) for each in (inputs, outputs))

        self.conv1, self.bn1 = conv_and_norm(layers, 3, 64, 7, 2, rngs)
        self.layer1, self.layer2 = stage(64, 64), stage(64, 128)
        self.layer3, self.layer4 = stage(128, 256), stage(256, 512)
        self.fc = nnx.Linear(512, 1000, precision="highest", rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = nnx.max_pool(nnx.relu(self.bn1(self.conv1(x))), (3, 3), (2, 2), [(1, 1), (1, 1)])
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return self.fc(x.mean((1, 2)))


def pretrained(layers: ModuleType, weights: dict[str, np.ndarray]) -> ResNet18:
    names = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
    model = nnx.eval_shape(lambda: ResNet18(layers, nnx.Rngs(0)))
    for (*path, name), variable in nnx.to_flat_state(nnx.state(model)):
        value = weights[".".join([*map(str, path), names.get(name, name)])]
        order = (*range(2, value.ndim), 1, 0) if name == "kernel" else (0,)  # from PyTorch's
        variable.set_value(jax.device_put(value.transpose(order)))
    return model


def prepared(photograph: np.ndarray) -> np.ndarray:
    """The central square, at the size and with the statistics that the model was trained on."""
    if photograph.ndim == 2:
        photograph = photograph[..., None]
    rgb = photograph[..., :3] if photograph.shape[-1] >= 3 else photograph[..., [0, 0, 0]]
    side = max(int(0.95 * min(rgb.shape[:2])), 1)
    top, left = ((size - side) // 2 for size in rgb.shape[:2])
    square = skimage.transform.resize(
        rgb[top : top + side, left : left + side], (224, 224), order=3
    )
    return ((square - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype(np.float32)[None]


def in_int8(model: ResNet18, image: np.ndarray) -> ResNet18:
    import qwix

    rules = [qwix.QuantizationRule(weight_qtype="int8", act_qtype="int8")]
    return qwix.quantize_model(model, qwix.PtqProvider(rules), image)


def classify(model: ResNet18, image: np.ndarray) -> tuple[np.ndarray, float]:
    """The logits, and the median time of a call. The weights are constants, as in serving."""
    forward = jax.jit(lambda image: model(image))
    logits = np.asarray(forward(image))[0]
    times = timeit.repeat(lambda: forward(image).block_until_ready(), number=1, repeat=20)
    return logits, statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", nargs="?", type=Path, help="default: scikit-image's cat")
    path = parser.parse_args().photograph
    try:
        photograph = skimage.io.imread(path) if path else skimage.data.chelsea()
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {path} as a picture: {str(error).splitlines()[0]}")
    if photograph.ndim not in (2, 3):
        parser.error(f"{path} must hold one picture, got an array of shape {photograph.shape}")

    weights = safetensors.numpy.load_file(hf_hub_download(WEIGHTS, "model.safetensors"))
    names = json.loads(Path(hf_hub_download(CLASS_NAMES, "config.json")).read_bytes())["id2label"]
    image = prepared(photograph)
    stock_logits, stock_seconds = classify(pretrained(nnx, weights), image)
    jaxconv.enable()
    logits, seconds = classify(pretrained(jaxconv.nnx, weights), image)
    int8_logits, int8_seconds = classify(in_int8(pretrained(nnx, weights), image), image)

    probabilities = np.asarray(jax.nn.softmax(logits))
    int8_probabilities = np.asarray(jax.nn.softmax(int8_logits))
    print("float32    int8")
    for index in np.argsort(-logits)[:3]:
        print(f"{probabilities[index]:7.1%} {int8_probabilities[index]:7.1%}  {names[str(index)]}")
    error = np.linalg.norm(logits - stock_logits) / np.linalg.norm(stock_logits)
    times = {"jaxconv": seconds, "in int8": int8_seconds, "stock Flax": stock_seconds}
    print("\n" + ", ".join(f"{name} {1e3 * each:.1f} ms" for name, each in times.items()))
    print(f"The logits differ by a relative error of {error:.1e}.")
    if not error <= TOLERANCE:
        sys.exit(f"That is more than {TOLERANCE:.0e}.")
    if int8_logits.argmax() not in np.argsort(-logits)[:3]:
        sys.exit("The model in int8 gives another answer.")


if __name__ == "__main__":
    main()
