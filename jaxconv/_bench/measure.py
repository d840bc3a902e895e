"""Times one layer, with the contenders taking turns."""

import dataclasses
import statistics
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv._bench import contenders
from jaxconv._bench.contenders import Runner
from jaxconv._bench.layers import Layer
from jaxconv._problem import Pass, accumulator

_TURN_SECONDS = 0.03
_MAX_CALLS_PER_TURN = 50
_ENOUGH_SECONDS = 1.0  # a slow runner stops taking turns once it has had this long
_PAUSE_SECONDS = 0.02  # lets the last contender's threads stop spinning

# Relative L2 differences. They allow for the peers, some of which sum less accurately than we do.
_TOLERANCES = {"float64": 1e-12, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
_TF32_TOLERANCE = 2e-3


@dataclasses.dataclass(frozen=True)
class Measurement:
    layer: Layer
    bytes: int  # of x, w and y
    seconds: dict[str, dict[str, float]]  # by contender, then by pass

    def total(self, contender: str) -> float:
        return sum(self.seconds[contender].values())

    def speedup(self, peer: str) -> float:
        """Over a peer, or over the "best" of them."""
        peers = [each for each in self.seconds if each != "jaxconv"] if peer == "best" else [peer]
        return min(map(self.total, peers)) / self.total("jaxconv")


class DisagreementError(RuntimeError):
    pass


def measure(
    layer: Layer, dtype: str, peers: Sequence[str], algorithm: str, rounds: int
) -> Measurement:
    # Repeating a prime number of values is as good as drawing them all, and far quicker.
    values = np.random.default_rng(0).standard_normal(1_000_003).astype(jnp.dtype(dtype))
    arrays = {
        name: jnp.asarray(np.resize(np.roll(values, 300_000 * index), getattr(layer, name)))
        for index, name in enumerate("xwy")
    }
    runners = contenders.ours(layer, arrays, algorithm)
    for peer in peers:
        runners += contenders.PEERS[peer](layer, arrays)
    _warm_up_and_check(layer, dtype, runners)

    samples: dict[Runner, list[float]] = {runner: [] for runner in runners}
    for _ in range(rounds):
        for runner, times in samples.items():
            if sum(times) >= _ENOUGH_SECONDS:
                continue
            time.sleep(_PAUSE_SECONDS)
            (first,) = runner.seconds(1)
            calls = min(int(_TURN_SECONDS / first), _MAX_CALLS_PER_TURN)
            times += runner.seconds(calls) if calls else [first]

    seconds: dict[str, dict[str, float]] = {}
    for runner, times in samples.items():
        passes = seconds.setdefault(runner.contender, {})
        name = runner.pass_.name
        passes[name] = min(statistics.median(times), passes.get(name, np.inf))
    return Measurement(layer, layer.elements * jnp.dtype(dtype).itemsize, seconds)


@jax.jit
def _difference(ours: Array, theirs: Array) -> Array:
    ours, theirs = (each.astype(accumulator(each.dtype)) for each in (ours, theirs))
    return jnp.sqrt(jnp.square(ours - theirs).sum() / jnp.square(theirs).sum())


def _warm_up_and_check(layer: Layer, dtype: str, runners: Sequence[Runner]) -> None:
    uses_tf32 = dtype == "float32" and jax.default_backend() == "gpu"
    tolerance = _TF32_TOLERANCE if uses_tf32 else _TOLERANCES[dtype]
    for pass_ in Pass:
        own, *peers = (runner for runner in runners if runner.pass_ is pass_)
        result = own.result()
        for peer in peers:
            difference = float(_difference(result, peer.result()))
            if not difference <= tolerance:
                raise DisagreementError(
                    f"{layer.name} {pass_.name}: jaxconv and {peer.contender} differ by "
                    f"{difference:.1e}, more than {tolerance:.0e}"
                )
