"""The calls that check one subject, each with the result that it must give."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxconv
from jaxconv._api import call as api
from jaxconv._api import geometry
from jaxconv._api.arguments import LAYOUTS
from jaxconv._api.arrays import Layout
from jaxconv._core import operation
from jaxconv._core.problem import Pass, accumulator
from jaxconv._runtime import backends, clock
from jaxconv._tools import reference
from jaxconv._tools.case import Case
from jaxconv._tools.check.problems import PROBLEMS

TYPES: tuple[str, ...] = backends.CPU.module.types
_ALPHA, _BETA = -2, 3
_INEXACT_BOUND = 1e-5  # for Winograd and smooth activations, against the largest value


@dataclasses.dataclass(frozen=True)
class Call:
    name: str
    function: Callable[[dict[str, Array]], Array]
    expected: np.ndarray
    slack: float = 0  # beyond the rounding of the result

    def wrong_elements(self, result: np.ndarray) -> int:
        rounded = self.expected.astype(result.dtype).astype(np.float64)
        slack = self.slack and self.slack + float(jnp.finfo(result.dtype).eps) * np.abs(rounded)
        return int(np.count_nonzero(~(np.abs(result.astype(np.float64) - rounded) <= slack)))


@dataclasses.dataclass(frozen=True)
class Batch:
    """Calls on the same arrays. One program for them all compiles far sooner than one for each."""

    place: str
    arrays: dict[str, Array]
    calls: list[Call]

    def results(self) -> list[Array]:
        return jax.jit(lambda arrays: [call.function(arrays) for call in self.calls])(self.arrays)


def convolutions(
    algorithm: str, device: Any, types: Sequence[str] = TYPES, problems: Sequence[str] = ()
) -> Iterator[Batch]:
    for (index, case), dtype in itertools.product(
        enumerate(map(Case.parse, problems or PROBLEMS)), map(jnp.dtype, types)
    ):
        sharding = jax.sharding.make_single_device_sharding(device)
        arrays = jax.device_put(
            {name: each.astype(dtype) for name, each in solved(case)[0].items()}, sharding
        )
        explanation = jaxconv.explain(arrays["x"], arrays["w"], **case.options)
        calls = [
            call
            for pass_ in Pass
            for name in getattr(explanation, pass_.name).able
            if name.partition("/")[0] == algorithm
            for call in _plain_and_fused(case, pass_, name, dtype, keeps_sums=index % 2 == 1)
        ]
        if calls:
            yield Batch(f"{dtype} {case.text!r}", arrays, calls)


@functools.cache
def solved(case: Case) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The operands and the exact results, by the arrays' names."""
    operands = case.integers(np.float64)
    return dict(zip("xwy", operands, strict=True)), dict(
        zip("yxw", case.expected(*operands), strict=True)
    )


def _plain_and_fused(
    case: Case, pass_: Pass, name: str, dtype: np.dtype, keeps_sums: bool
) -> list[Call]:
    operands, results = solved(case)
    sums, c = results[pass_.result], operands[pass_.result]
    bias = np.arange(sums.shape[-1]) % 7 - 3
    activation = "relu" if dtype == np.int8 else PROBLEMS.get(case.text, "relu")
    epilogue: dict[str, Any] = {"alpha": _ALPHA, "beta": _BETA}
    fused = _ALPHA * sums + _BETA * c
    if pass_ is not Pass.wgrad:
        epilogue |= {"bias": bias.astype(np.int8), "activation": activation}
        fused = reference.activate(activation, fused + bias)

    def function(
        arrays: dict[str, Array], out_dtype: Any = None, bias: Any = None, **epilogue: Any
    ) -> Array:
        layout = Layout.named("channels_last", case.w)
        options: dict[str, Any] = case.options | {"precision": None, "algorithm": name}
        problem = geometry.describe("x", case.x, case.w, layout, **options)
        a, b = (arrays[each] for each in pass_.operands)
        addends = {"bias": bias, "c": arrays[pass_.result]}
        return api.run(pass_, problem, layout, a, b, addends, out_dtype=out_dtype, **epilogue)

    slack = _INEXACT_BOUND * np.abs(sums).max(initial=0)
    is_winograd = name == "winograd"
    is_smooth = pass_ is not Pass.wgrad and activation != "relu"
    out_dtype = accumulator(dtype) if keeps_sums else None
    return [
        Call(f"{name} {pass_.name}", function, sums, slack * is_winograd),
        Call(
            f"{name} {pass_.name} with an epilogue",
            functools.partial(function, out_dtype=out_dtype, **epilogue),
            fused,
            abs(_ALPHA) * slack * (is_winograd or is_smooth),
        ),
    ]


def streams(device: Any, types: Sequence[str] = TYPES) -> Iterator[Batch]:
    """`causal_conv` over two bands of steps, with a state and with segments."""
    rng = np.random.default_rng(0)
    shapes = {"x": (2, 261, 35), "w": (4, 1, 35), "state": (2, 6, 35), "dy": (2, 261, 35)}
    values = {name: rng.choice([-2.0, -1, 1, 2], shape) for name, shape in shapes.items()}
    values["bias"] = np.arange(35) % 7 - 3.5  # keeps z off ReLU's kink
    ids = np.cumsum(rng.random((2, 261)) < 0.1, 1, np.int32)
    expected = reference.causal(**values, ids=ids, dilation=2, activation="relu")

    def results(layout: Any, arrays: dict[str, Array]) -> Array:
        def function(x: Array, w: Array, bias: Array, state: Array) -> Array:
            if is_first := layout == "channels_first":
                x, w, state = x.mT, w.T, state.mT
            y, _ = jaxconv.causal_conv(
                x, w, bias, state=state, segment_ids=ids, previous_id=ids[..., 0],
                dilation=2, groups=35, activation="relu", layout=layout,
            )  # fmt: skip
            return y.mT if is_first else y

        y, pullback = jax.vjp(function, *(arrays[name] for name in ("x", "w", "bias", "state")))
        return jnp.concatenate([each.ravel() for each in (y, *pullback(arrays["dy"]))])

    names = "y", "dx", "dw", "dbias", "dstate"
    flat = np.concatenate([expected[name].ravel() for name in names])
    calls = [Call(f"causal {each}", functools.partial(results, each), flat) for each in LAYOUTS]
    for dtype in (jnp.dtype(name) for name in types if name in operation.TYPES):
        arrays = {name: each.astype(dtype) for name, each in values.items()}
        yield Batch(f"{dtype} {shapes['x']}", jax.device_put(arrays, device), calls)


def masks(device: Any) -> Iterator[Batch]:
    rng = np.random.default_rng(0)
    a, b = rng.random((5, 1, 67)) < 0.5, rng.random((3, 67)) < 0.5

    def call(name: str, *operands: str) -> Call:
        ours, numpys = getattr(jaxconv.boolean, name), getattr(np, name)
        expected = numpys(*({"a": a, "b": b}[each] for each in operands))
        return Call(name, lambda arrays: ours(*(arrays[each] for each in operands)), expected)

    calls = [
        call("logical_not", "a"),
        *(call(f"logical_{name}", "a", "b") for name in ("and", "or", "xor")),
    ]
    yield Batch(f"masks {a.shape} and {b.shape}", jax.device_put({"a": a, "b": b}, device), calls)


def clock_waits(device: Any) -> bool | None:
    """Whether the card's clock, by which trials go, shows a delay. None if the device has none."""
    backend = backends.for_device(device)
    if backend is None or not backend.is_cuda:
        return None
    delay = 1_000_000
    before, after = (clock.stamp(backend, device, each) for each in (0, delay))
    first = clock.nanoseconds(before())
    return clock.nanoseconds(after()) - first >= delay
