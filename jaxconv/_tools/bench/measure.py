"""Times one layer, with the contenders taking turns."""

import concurrent.futures
import dataclasses
import statistics
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxconv
from jaxconv._core.problem import Pass
from jaxconv._lowering.trials import samples
from jaxconv._runtime import backends, devices
from jaxconv._runtime.clock import host_seconds
from jaxconv._tools.bench import contenders
from jaxconv._tools.bench.contenders import Runner
from jaxconv._tools.bench.layers import Layer
from jaxconv._tools.bench.timers import Timer, TimerChangedError

_MAX_CALLS_PER_TURN = 50
_ENOUGH_SECONDS = 1.0  # a slow runner stops taking turns once it has had this long
_PAUSE_SECONDS = 0.02  # lets the last contender's threads stop spinning

# Relative L2 differences. They allow for the peers, some of which sum less accurately than we do.
_TOLERANCES = {"float64": 1e-12, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2, "int8": 0}
_TF32_TOLERANCE = 2e-3


@dataclasses.dataclass(frozen=True)
class Measurement:
    layer: Layer
    bytes: int  # of x, w and y
    seconds: dict[str, dict[str, float]]  # by contender, then by pass
    candidates: dict[str, dict[str, float]]  # likewise, for "native" and each kernel
    choices: dict[str, str]  # what jaxconv ran, by pass
    compile_seconds: dict[str, float]  # jaxconv's, by pass, with any trial
    timer: str
    faults: list[str]  # of candidates, which were then not timed

    def total(self, contender: str) -> float:
        return sum(self.seconds[contender].values())

    def speedup(self, peer: str) -> float:
        """Over a peer, or over the "best" of them."""
        peers = [each for each in self.seconds if each != "jaxconv"] if peer == "best" else [peer]
        return min(map(self.total, peers)) / self.total("jaxconv")


class DisagreementError(RuntimeError):
    pass


def measure(
    layer: Layer, dtype: str, peers: Sequence[str], algorithm: str, rounds: int, timer: Timer,
    candidates: Sequence[str] = (),
) -> Measurement:  # fmt: skip
    def random(seed: int, name: str) -> Array:
        return samples.random(seed, layer.shape(name), jnp.dtype(dtype), jax.devices()[0])

    with concurrent.futures.ThreadPoolExecutor(devices.cpu_cores()) as pool:
        arrays = dict(zip("xwy", pool.map(random, range(3), "xwy"), strict=True))
        own = contenders.ours(layer, arrays, algorithm)
        others = [each for peer in peers for each in contenders.PEERS[peer](layer, arrays)]
        kernels = contenders.candidates(layer, arrays, candidates) if candidates else []
        # Those that may time something as they compile must have the device to themselves.
        warming = [pool.submit(_difference, each, each) for each in arrays.values()]
        warming += [
            pool.submit(each.compile) for each in others + kernels if each.contender != "native"
        ]
        for each in warming:
            jax.block_until_ready(each.result())
    compile_seconds = {each.pass_.name: host_seconds(each.compile, 1)[0] for each in own}
    if disagreements := _warm_up_and_check(layer, dtype, own, others):
        raise DisagreementError(next(iter(disagreements.values())))
    faults = _warm_up_and_check(layer, dtype, own, kernels)
    others += [each for each in kernels if each not in faults]

    try:
        turns = _take_turns(own + others, rounds, timer)
    except TimerChangedError:  # times by different methods do not compare
        turns = _take_turns(own + others, rounds, timer)
    seconds: dict[str, dict[str, float]] = {}
    for runner, times in turns.items():
        passes = seconds.setdefault(runner.contender, {})
        name = runner.pass_.name
        passes[name] = min(statistics.median(times), passes.get(name, np.inf))
    main = {name: seconds.pop(name) for name in ("jaxconv", *peers)}
    nbytes = layer.elements * jnp.dtype(dtype).itemsize
    return Measurement(
        layer,
        nbytes,
        main,
        seconds,
        _choices(layer, arrays, algorithm),
        compile_seconds,
        timer.name,
        list(faults.values()),
    )


def _take_turns(runners: Sequence[Runner], rounds: int, timer: Timer) -> dict[Runner, list[float]]:
    seconds: dict[Runner, list[float]] = {runner: [] for runner in runners}
    for _ in range(rounds):
        for runner, times in seconds.items():
            if sum(times) >= _ENOUGH_SECONDS:
                continue
            if not timer.on_device:
                time.sleep(_PAUSE_SECONDS)
            (first,) = runner.seconds(timer, 1)
            calls = min(int(timer.turn_seconds / first), _MAX_CALLS_PER_TURN)
            times += runner.seconds(timer, calls) if calls else [first]
    return seconds


def _choices(layer: Layer, arrays: dict[str, Array], algorithm: str) -> dict[str, str]:
    explanation = jaxconv.explain(arrays["x"], arrays["w"], algorithm=algorithm, **layer.options)
    chosen = {pass_.name: getattr(explanation, pass_.name) for pass_ in Pass}
    return {
        name: "/".join(filter(None, (each.algorithm, each.variant)))
        for name, each in chosen.items()
    }


@jax.jit
def _difference(ours: Array, theirs: Array) -> Array:
    ours, theirs = (
        each.astype(jnp.promote_types(each.dtype, np.float32)) for each in (ours, theirs)
    )
    return jnp.sqrt(jnp.square(ours - theirs).sum() / jnp.square(theirs).sum())


def _warm_up_and_check(
    layer: Layer, dtype: str, own: Sequence[Runner], others: Sequence[Runner]
) -> dict[Runner, str]:
    """Those of the others that disagree with ours, and by how much."""
    uses_tf32 = dtype == "float32" and backends.runs_cuda(jax.devices()[0])
    tolerance = _TF32_TOLERANCE if uses_tf32 else _TOLERANCES[dtype]
    disagreements = {}
    for ours in own:
        result = ours.result()
        for other in (each for each in others if each.pass_ is ours.pass_):
            difference = float(_difference(result, other.result()))
            if not difference <= tolerance:
                disagreements[other] = (
                    f"{layer.name} {ours.pass_.name}: jaxconv and {other.contender} differ by "
                    f"{difference:.1e}, more than {tolerance:.0e}"
                )
    return disagreements
