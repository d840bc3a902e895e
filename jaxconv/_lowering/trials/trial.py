"""Runs a subject's candidates on random data: checks each, and then times the sound ones."""

import dataclasses
import functools
import statistics
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax import Array

from jaxconv._lowering.trials import samples
from jaxconv._lowering.trials.rig import Call, Rig
from jaxconv._lowering.trials.subjects import LOOSEST, Subject
from jaxconv._runtime import clock, store
from jaxconv._runtime.backend import Backend
from jaxconv._runtime.compiler import CompileError

ONE_MORE_PASS = "one more pass"  # over the result, which is timed like a candidate
XLA_IN_OUR_LAYOUT = "xla in our layout"  # likewise, where XLA prefers another

_MAX_CALLS_PER_TURN = 50
_HOPELESS = 3  # a candidate this many times slower than the best gets no more turns
_LEAST_NOISE = 0.02  # of a time, however well its turns agree


@dataclasses.dataclass(frozen=True)
class Outcome:
    turns: dict[str, list[float]]  # the seconds of one call, in each
    dropped: dict[str, str]  # and why
    surcharge: float = 0  # the seconds that a program spends more if one of our kernels wins
    transposes: float | None = None  # what XLA takes longer in our layout, if it prefers another

    @property
    def seconds(self) -> dict[str, float]:
        return {name: statistics.median_low(times) for name, times in self.turns.items()}

    def winner(self, planned: str) -> store.Winner:
        """A gain within the noise is none: not over the planner's choice, and not over XLA."""
        seconds = self.seconds
        own = min(
            (name for name in seconds if name != "xla"),
            key=lambda name: seconds[name] * (1 - _LEAST_NOISE * (name == planned)),
            default=None,
        )
        if own and ("xla" not in seconds or self._beats_xla(own)):
            winner = store.Winner(own, _rounded(seconds[own]))
        else:
            winner = store.Winner("xla", _rounded(seconds["xla"]), own)
        if not own or self.transposes is None:
            return winner
        lead = seconds["xla"] - seconds[own] - self.surcharge
        return winner._replace(lead=_rounded(lead), transposes=_rounded(self.transposes))

    def warn_of_dropped(self, subject: Subject) -> None:
        for name, reason in self.dropped.items():
            if name != "xla":
                message = f"jaxconv dropped {name} for {subject}, because {reason}"
                warnings.warn(message, stacklevel=4)

    def _beats_xla(self, own: str) -> bool:
        seconds = self.seconds
        scatter = sum(
            statistics.median(abs(each - seconds[name]) for each in self.turns[name])
            for name in (own, "xla")
        )
        noise = max(2 * scatter, _LEAST_NOISE * seconds["xla"])
        return seconds[own] + self.surcharge + noise < seconds["xla"]


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.3g}")


def run(
    subject: Subject, device: Any, algorithms: Sequence[str], judge: Literal["direct", "xla"]
) -> Outcome:
    """With XLA as the judge, its ordinary result serves, and a precise one settles disputes."""
    rig = Rig(subject, device)
    operands, programs = rig.prepare(algorithms)
    precise = functools.cache(functools.partial(rig.precise_results, judge, operands))
    bound = subject.promised_error
    if judge == "xla":  # which makes no such promise itself
        bound = max(bound, min(10 * bound, LOOSEST))

    sound: dict[str, Any] = {}
    dropped: dict[str, str] = {}
    with rig.context():
        stock = rig.call(programs["xla"].result(), operands) if judge == "xla" else None
        quick = stock() if stock else precise()
        for name, program in programs.items():
            if stock and name == "xla":
                sound[name] = program.result()
                continue
            try:
                fault = _fault(rig.call(program.result(), operands), quick, precise, bound, judge)
            except (jax.errors.JaxRuntimeError, CompileError) as error:
                if "RESOURCE_EXHAUSTED" in str(error) and judge == "xla":
                    raise  # which says nothing about the kernel
                fault = f"it failed: {first_line(error)}"
            if fault:
                dropped[name] = fault
            else:
                sound[name] = program.result()
        del quick, precise, stock
        if "xla" in sound and subject.backend.is_cuda and rig.changes_the_layout(sound["xla"]):
            sound[XLA_IN_OUR_LAYOUT] = rig.in_our_layout()
        copies = rig.cold_copies(operands)
        calls = {name: rig.in_turns(program, copies) for name, program in sound.items()}
        turns, transposes = _take_turns(calls, subject.backend, device), None
        if pinned := turns.pop(XLA_IN_OUR_LAYOUT, None):
            transposes = max(statistics.median_low(pinned) - statistics.median_low(turns["xla"]), 0)
        return Outcome(turns, dropped, _surcharge(subject, device), transposes)


def first_line(error: Exception) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0]


def _fault(
    call: Call, quick: Sequence[Array], precise: Call, bound: float, judge: str
) -> str | None:
    results, again = call(), call()

    def compared(references: Sequence[Array]) -> tuple[float, bool]:
        found = jax.device_get(list(map(samples.compare, results, again, references)))
        return np.max([distance for distance, _ in found]), all(same for _, same in found)

    distance, repeats = compared(quick)
    if not distance <= bound:
        distance, _ = compared(precise())
    if not distance <= bound:
        reference = "XLA's result" if judge == "xla" else "the direct kernel"
        return f"it is {distance:.1e} from {reference}, above {bound:.0e}"
    return None if repeats else "two calls gave different bits"


def _surcharge(subject: Subject, device: Any) -> float:
    count, spec = subject.extra_pass
    if not count:
        return 0
    result = samples.random(0, *spec, device)
    call = functools.partial(samples.rectified.lower(result).compile(), result)
    jax.block_until_ready(call())
    (times,) = _take_turns({ONE_MORE_PASS: call}, subject.backend, device).values()
    return count * statistics.median_low(times)


def _take_turns(
    calls: dict[str, Callable[[], Any]], backend: Backend, device: Any
) -> dict[str, list[float]]:
    """Calls go in batches, since waiting for each one would hide a short kernel."""
    turns, turn_seconds = (3, 0.001) if backend.is_cuda else (7, 0.005)
    seconds = {
        name: [clock.seconds_per_call(call, 1, backend, device)] for name, call in calls.items()
    }
    for turn in range(turns):
        best = min(map(min, seconds.values()), default=0)
        for name, times in seconds.items():
            # A short first call may have been unlucky, so it gets another.
            if min(times) > _HOPELESS * best and (turn > 0 or min(times) > 10 * turn_seconds):
                continue
            count = int(np.clip(turn_seconds / min(times), 1, _MAX_CALLS_PER_TURN))
            times.append(clock.seconds_per_call(calls[name], count, backend, device))
    return {name: times[1:] or times for name, times in seconds.items()}
