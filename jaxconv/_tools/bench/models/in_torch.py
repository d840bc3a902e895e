"""The networks in PyTorch, and exported from there to ONNX Runtime and OpenVINO."""

import functools
import io
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from jaxconv._runtime import clock, devices
from jaxconv._tools.bench.models.layers import SSIM_WINDOW, similarity
from jaxconv._tools.bench.models.networks import Network
from jaxconv._tools.bench.models.step import LEARNING_RATE, MOMENTUM, Step


class Model(nn.Module):
    """Its first call makes the layers, and later calls meet them in the same order."""

    def __init__(self, network: Network, x: Any) -> None:
        super().__init__()
        self.network, self.layers, self.position = network, nn.ModuleList(), 0
        with torch.no_grad():
            self(x[:2])

    def forward(self, x: Any) -> Any:
        self.position = 0
        self.caches: dict[int, Any] = {}
        return self.network.apply(self, x)

    def _next(self, make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.position == len(self.layers):
            self.layers.append(make(*args, **kwargs))
        self.position += 1
        return self.layers[self.position - 1]

    def channels(self, x: Any) -> int:
        return int(x.shape[1])

    def conv(
        self,
        x: Any,
        width: int,
        size: int,
        stride: int = 1,
        groups: int = 1,
        bias: bool = False,
        dilation: int = 1,
    ) -> Any:
        geometry = size, stride, size // 2 * (size % 2) * dilation, dilation, groups
        return self._next(getattr(nn, f"Conv{x.dim() - 2}d"), x.shape[1], width, *geometry, bias)(x)

    def upsample(self, x: Any, width: int) -> Any:
        return self._next(getattr(nn, f"ConvTranspose{x.dim() - 2}d"), x.shape[1], width, 2, 2)(x)

    def repeat(self, x: Any) -> Any:
        return nn.functional.interpolate(x, scale_factor=2)

    resize = repeat

    def dense(self, x: Any, width: int) -> Any:
        return _along_channels(self._next(nn.Linear, x.shape[1], width), x)

    def batch_norm(self, x: Any) -> Any:
        return self._next(nn.BatchNorm2d, x.shape[1])(x)

    def group_norm(self, x: Any, groups: int) -> Any:
        return self._next(nn.GroupNorm, groups, x.shape[1])(x)

    def layer_norm(self, x: Any) -> Any:
        return _along_channels(self._next(nn.LayerNorm, x.shape[1]), x)

    def rms_norm(self, x: Any) -> Any:
        return self.layer_scale(x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-6))

    def layer_scale(self, x: Any) -> Any:
        shape = x.shape[1], *[1] * (x.dim() - 2)
        return x * self._next(lambda: nn.ParameterList([torch.ones(shape)]))[0]

    def activate(self, name: str, x: Any) -> Any:
        if name == "gelu":
            return nn.functional.gelu(x, approximate="tanh")
        if name == "leaky":
            return nn.functional.leaky_relu(x, 0.1, inplace=True)
        options = {"inplace": True} if name in ("relu", "relu6", "elu") else {}
        return getattr(nn.functional, name)(x, **options)

    def max_pool(self, x: Any, size: int) -> Any:
        return nn.functional.max_pool2d(x, size, 2, size // 2 * (size % 2))

    def mean(self, x: Any) -> Any:
        return x.mean((2, 3))

    def gate(self, x: Any, factors: Any) -> Any:
        return x * factors[:, :, None, None]

    def concatenate(self, a: Any, b: Any) -> Any:
        return torch.cat([a, b], 1)

    def attend(self, query: Any, key: Any, value: Any) -> Any:
        rows = (each.flatten(2).transpose(1, 2)[:, None] for each in (query, key, value))
        mixed = nn.functional.scaled_dot_product_attention(*rows)[:, 0]
        return mixed.transpose(1, 2).reshape(value.shape)

    def ssim(self, a: Any, b: Any) -> Any:
        channels = a.shape[1]
        taps = torch.from_numpy(SSIM_WINDOW).to(a).repeat(channels, 1, 1, 1)
        along = functools.partial(nn.functional.conv2d, groups=channels)
        return similarity(lambda x: along(along(x, taps.transpose(2, 3)), taps), a, b).mean(
            (1, 2, 3)
        )

    def by_chunks(self, decode: Callable[[Any], Any], clip: Any, frames: int) -> Any:
        first, results = self.position, []
        for chunk in clip.split(frames, 2):
            self.position = first
            results.append(decode(chunk))
        return torch.cat(results, 2)

    def by_frames(self, layer: Callable[[Any], Any], clip: Any) -> Any:
        frames = layer(clip.transpose(1, 2).flatten(0, 1))
        return frames.unflatten(0, (clip.shape[0], -1)).transpose(1, 2)

    def causal_conv(self, clip: Any, width: int) -> Any:
        cache = self.caches.get(self.position)
        x = torch.cat([*([clip[:, :, :1]] * 2 if cache is None else [cache]), clip], 2)
        self.caches[self.position] = x[:, :, -2:]
        return self._next(nn.Conv3d, x.shape[1], width, 3, padding=(0, 1, 1))(x)


def _along_channels(layer: Any, x: Any) -> Any:
    return layer(x) if x.dim() == 2 else layer(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def _model(network: Network, images: np.ndarray, memory_format: Any) -> tuple[Model, Any, int]:
    torch.manual_seed(0)
    last = {4: torch.channels_last, 5: torch.channels_last_3d}  # One axis has no such format.
    formats = last if memory_format is torch.channels_last else {}

    def laid_out(array: Any) -> Any:
        return array.contiguous(memory_format=formats.get(array.dim(), torch.contiguous_format))

    x = torch.from_numpy(images.astype(np.float32)).movedim(-1, 1)
    model = Model(network, torch.cat([x[:1], -x[:1]]))
    for each in model.parameters():
        each.data = laid_out(each.data)
    return model, laid_out(x), sum(each.numel() for each in model.parameters())


def step_in(
    network: Network,
    images: np.ndarray,
    trains: bool,
    memory_format: Any,
    device: str = "cpu",
    compiles: bool = False,
) -> Step:
    """As in Flax, training keeps its parameters in float32."""
    model, x, parameters = _model(network, images, memory_format)
    dtype = getattr(torch, images.dtype.name)
    model = model.to(device, torch.float32 if trains else dtype).train(trains)
    x = x.to(device, dtype)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM)
    forward = torch.compile(model) if compiles else model

    def train() -> Any:
        optimizer.zero_grad()
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            loss = (forward(x).float() - 1).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    def wait(value: Any) -> Any:
        if device == "cuda":
            torch.cuda.synchronize()
        return value.float()

    enqueue = train if trains else torch.inference_mode()(lambda: forward(x))
    return Step(enqueue, parameters, wait)


def step_on_a_card(network: Network, images: np.ndarray, trains: bool, compiles: bool) -> Step:
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")  # TF32, which JAX has by default
    return step_in(network, images, trains, torch.channels_last, "cuda", compiles)


def step(network: Network, images: np.ndarray, trains: bool, compiles: bool = False) -> Step:
    """On the CPU, in the faster of the two memory formats."""
    torch.set_flush_denormal(True)  # as XLA does
    make = functools.partial(step_in, network, images, trains, compiles=compiles)

    def seconds(memory_format: Any) -> float:
        return clock.median_seconds(make(memory_format).run, rounds=2 if trains else 5)[0]

    return make(min((torch.channels_last, torch.contiguous_format), key=seconds))


def _exported(network: Network, images: np.ndarray) -> tuple[bytes, np.ndarray, int]:
    """The model in ONNX, its input, and the number of its parameters."""
    model, x, parameters = _model(network, images, torch.contiguous_format)
    with io.BytesIO() as file, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (x,), file, input_names=["x"], dynamo=False)
        return file.getvalue(), x.numpy(), parameters


def onnxruntime_step(network: Network, images: np.ndarray) -> Step:
    import onnxruntime

    model, x, parameters = _exported(network, images)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = devices.cpu_cores()
    session = onnxruntime.InferenceSession(model, options)
    return Step(lambda: session.run(None, {"x": x})[0], parameters)


def openvino_step(network: Network, images: np.ndarray) -> Step:
    # Without this module, importing OpenVINO reports nothing to its makers.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    model, x, parameters = _exported(network, images)
    # It would take bfloat16 wherever the CPU has that.
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": devices.cpu_cores()}
    core = openvino.Core()
    request = core.compile_model(core.read_model(model), "CPU", options).create_infer_request()
    return Step(lambda: request.infer([x], share_inputs=True, share_outputs=True)[0], parameters)
