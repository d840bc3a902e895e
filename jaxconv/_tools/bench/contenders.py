"""Each contender's way to run the three passes of a layer, and the clock that times it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

import jaxconv
from jaxconv._core.problem import Pass
from jaxconv._runtime.clock import host_seconds
from jaxconv._tools.bench.layers import Layer
from jaxconv._tools.bench.timers import Timer


@dataclasses.dataclass(frozen=True)
class Runner:
    contender: str
    pass_: Pass
    result: Callable[[], Any]  # runs once, and gives an array in the layer's layout
    seconds: Callable[[Timer, int], list[float]]  # runs this many times
    compile: Callable[[], Any] = lambda: None


def passes(dtype: np.dtype) -> list[Pass]:
    """Integers have no gradients."""
    return [Pass.fprop] if dtype == np.int8 else list(Pass)


def _jax_runner(contender: str, pass_: Pass, function: Any, arrays: dict[str, Array]) -> Runner:
    operands = [arrays[name] for name in pass_.operands]
    compiled = functools.cache(lambda: jax.jit(function).lower(*operands).compile())
    return Runner(
        contender,
        pass_,
        lambda: compiled()(*operands),
        lambda timer, count: timer.seconds(compiled(), operands, count),
        compiled,
    )


def copy_bandwidth(timer: Timer) -> float:
    """Bytes read and written per second by an elementwise pass over an array beyond any cache."""
    array = jax.numpy.ones(2**26, np.float32)
    runner = _jax_runner("copy", Pass.fprop, lambda x, _: -x, {"x": array, "w": array})
    runner.result()
    return 2 * array.nbytes / min(runner.seconds(timer, 5))


def tune(layer: Layer, dtype: str) -> None:
    x, w = (
        jax.ShapeDtypeStruct(shape, jax.numpy.dtype(dtype))
        for shape in (layer.case.x, layer.case.w)
    )
    jaxconv.autotune(jaxconv.fprop, x, w, **layer.case.options)


def _own_runner(
    contender: str, pass_: Pass, layer: Layer, arrays: dict[str, Array], algorithm: str
) -> Runner:
    shape = {
        Pass.fprop: {},
        Pass.dgrad: {"x_shape": layer.shape("x")},
        Pass.wgrad: {"w_shape": layer.shape("w")},
    }
    function = functools.partial(
        getattr(jaxconv, pass_.name), **shape[pass_], **layer.options, algorithm=algorithm
    )
    return _jax_runner(contender, pass_, function, arrays)


def ours(
    layer: Layer, arrays: dict[str, Array], algorithm: str = "auto", contender: str = "jaxconv"
) -> list[Runner]:
    return [
        _own_runner(contender, each, layer, arrays, algorithm) for each in passes(arrays["x"].dtype)
    ]


def candidates(layer: Layer, arrays: dict[str, Array], algorithms: Sequence[str]) -> list[Runner]:
    """Every kernel of these algorithms, and `"native"`."""
    explanation = jaxconv.explain(arrays["x"], arrays["w"], **layer.options)
    kernels = [
        _own_runner(name, pass_, layer, arrays, name)
        for pass_ in passes(arrays["x"].dtype)
        for name in dict.fromkeys(getattr(explanation, pass_.name).able)
        if name.partition("/")[0] in algorithms
    ]
    return kernels + ours(layer, arrays, "native", "native")


def stock_jax(layer: Layer, arrays: dict[str, Array]) -> list[Runner]:
    """lax's convolution, and the gradients that JAX derives from it.

    A transposed layer is also run through `lax.conv_transpose`, which has no groups.
    """
    geometry, spatial = layer.case.geometry, "UVWXYZ"[: layer.case.rank]
    image, filter_ = (
        (f"NC{spatial}", f"OI{spatial}")
        if layer.channels_first
        else (f"N{spatial}C", f"{spatial}IO")
    )
    common: dict[str, Any] = {
        "rhs_dilation": geometry.dilation,
        "dimension_numbers": (image, filter_, image),
        "preferred_element_type": np.int32 if arrays["x"].dtype == np.int8 else None,
    }

    def conv(x: Array, w: Array) -> Array:
        return lax.conv_general_dilated(
            x, w, geometry.stride, geometry.pads, feature_group_count=geometry.groups, **common
        )

    def conv_transpose(y: Array, w: Array) -> Array:
        axes = zip(layer.case.w, geometry.dilation, geometry.pads, strict=False)
        pads = [((k - 1) * dilation - low,) * 2 for k, dilation, (low, _) in axes]
        return lax.conv_transpose(y, w, geometry.stride, pads, transpose_kernel=True, **common)

    runners = _derived_from(Pass.fprop, conv, arrays)
    if layer.transposed and geometry.groups == 1:
        runners += _derived_from(Pass.dgrad, conv_transpose, arrays)
    return runners


def _derived_from(
    primal: Pass, forward: Callable[..., Array], arrays: dict[str, Array]
) -> list[Runner]:
    def function(pass_: Pass, *operands: Array) -> Array:
        if pass_ is primal:
            return forward(*operands)
        known = dict(zip(pass_.operands, operands, strict=True))

        def linear(unknown: Array) -> Array:
            return forward(*(known.get(name, unknown) for name in primal.operands))

        like = arrays[pass_.result]
        transposed = jax.linear_transpose(linear, jax.ShapeDtypeStruct(like.shape, like.dtype))
        return transposed(known[primal.result])[0]

    wanted = passes(arrays["x"].dtype)
    return [_jax_runner("jax", each, functools.partial(function, each), arrays) for each in wanted]


def pytorch(layer: Layer, arrays: dict[str, Array]) -> list[Runner]:
    """Two runners per pass, one for each memory format."""
    return [runner for last in (False, True) for runner in _pytorch_format(layer, arrays, last)]


def _pytorch_format(layer: Layer, arrays: dict[str, Array], channels_last: bool) -> list[Runner]:
    import torch

    # PyTorch has no channels-last format for one spatial axis, so that gets a second of extent 1.
    lift = (1,) if channels_last and layer.case.rank == 1 else ()
    rank = layer.case.rank + len(lift)
    image = (0, rank + 1, *range(1, rank + 1))
    orders = {"x": image, "y": image, "w": (rank + 1, rank, *range(rank))}
    last_format = torch.channels_last_3d if rank == 3 else torch.channels_last
    memory_format = last_format if channels_last else torch.contiguous_format
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"

    def tensor(name: str) -> Any:
        array, split = arrays[name], int(name != "w")
        shape = (*array.shape[:split], *lift, *array.shape[split:])
        values = torch.from_numpy(np.array(array, np.float64).reshape(shape)).permute(orders[name])
        values = values.to(device, getattr(torch, array.dtype.name))
        return values.contiguous(memory_format=memory_format)

    primal = Pass.dgrad if layer.transposed else Pass.fprop
    source, w, gradient = map(tensor, (*primal.operands, primal.result))
    own = layer.case.geometry
    geometry = (
        [*lift, *own.stride],
        [0] * len(lift) + [low for low, _ in own.pads],
        [*lift, *own.dilation],
        layer.transposed,
        [0] * rank,
        own.groups,
    )

    def call(pass_: Pass) -> Any:
        if pass_ is primal:
            return torch.ops.aten.convolution(source, w, None, *geometry)
        index = primal.operands.index(pass_.result)
        wanted = [each == index for each in range(3)]
        return torch.ops.aten.convolution_backward(gradient, source, w, None, *geometry, wanted)[
            index
        ]

    def result(pass_: Pass) -> np.ndarray:
        values = call(pass_).double().cpu().numpy().transpose(np.argsort(orders[pass_.result]))
        return values.reshape(arrays[pass_.result].shape)

    def seconds(pass_: Pass, _timer: Timer, count: int) -> list[float]:
        if device == "cpu":
            return host_seconds(lambda: call(pass_), count)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(count):
            call(pass_)
        end.record()
        end.synchronize()
        return [start.elapsed_time(end) / 1e3 / count]

    return [
        Runner("torch", each, functools.partial(result, each), functools.partial(seconds, each))
        for each in Pass
    ]


PEERS = {"jax": stock_jax, "torch": pytorch}
