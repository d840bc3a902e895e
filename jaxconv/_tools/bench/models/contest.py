"""Times the contenders on one network, each in a process of its own."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxconv._tools.bench.models.worker import IN_JAX, ON_A_CARD

WORKER = [sys.executable, "-m", f"{__package__}.worker"]

# How far ours may be from stock's, as a relative L2 error. Both round to 16 bits, or on a GPU to
# TF32, in every layer. A deep network's gradients amplify that, so only their norms are compared.
_TOLERANCES = {
    "bfloat16": {"results": 0.05, "gradient_norms": 0.15},
    "tf32": {"results": 0.01, "gradient_norms": 0.05},
    "float32": {"results": 1e-3, "gradient_norms": 0.01},
}
# What keep_memory does for XLA, for the other frameworks: glibc gives nothing back.
_KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
_PAUSE_SECONDS = 0.1  # lets the last contender's threads stop spinning
_ENOUGH_SECONDS = 5.0  # a slow contender stops taking turns once it has had this long

Result = dict[str, dict[str, Any]]  # Each entry has a value for each contender, but for "profile".


class _Contender:
    def __init__(self, stack: contextlib.ExitStack, words: Sequence[str], on_a_card: bool) -> None:
        """It waits for the first step, so no two of them compile or tune at once."""
        uses_jax = words[1] in IN_JAX
        environment = (
            os.environ | {ON_A_CARD: str(int(on_a_card))} | ({} if uses_jax else _KEEP_MEMORY)
        )
        environment |= {} if on_a_card and uses_jax else {"JAX_PLATFORMS": "cpu"}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._words, self._turns = words, list[dict[str, float]]()
        self._process: Any = stack.enter_context(
            subprocess.Popen([*WORKER, *words], env=environment, **pipes)
        )
        self.facts = self.ask()

    def ask(self, request: str | None = None) -> dict[str, Any]:
        if request:
            print(request, file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise ChildProcessError(f"the run of {' '.join(self._words[:-1])} failed; see above")
        return dict(json.loads(answer))

    def take_turn(self) -> None:
        if len(self._turns) < 2 or sum(each["seconds"] for each in self._turns) < _ENOUGH_SECONDS:
            time.sleep(_PAUSE_SECONDS)
            self._turns.append(self.ask("turn"))

    def enter_times(self, result: Result) -> None:
        name = self._words[1]
        for key in self._turns[0].keys() - {"bytes"}:
            result.setdefault(key, {})[name] = statistics.median(each[key] for each in self._turns)
        result.setdefault("peak_bytes", {})[name] = self._turns[-1]["bytes"]


def _enter_facts(
    result: Result, name: str, contender: str, facts: dict[str, Any], arithmetic: str
) -> None:
    """They must match the others'. PyTorch has weights of its own, so only its size counts."""
    for key, value in facts.items():
        result.setdefault(key, {})[contender] = value
    if len(set(result["parameters"].values())) > 1:
        raise ValueError(
            f"{name} has another number of parameters in each framework: {result['parameters']}"
        )
    stock, ours = (result["observed"].get(each) for each in IN_JAX)
    if not (stock and ours):
        return
    for key in stock:
        distance = np.linalg.norm(np.subtract(ours[key], stock[key])) / np.linalg.norm(stock[key])
        if not distance <= _TOLERANCES[arithmetic][key]:
            raise ValueError(
                f"{name} gives another result under enable: its {key} are {distance:.1e} off"
            )
    result["observed"] = {}


def on_the_cpu(
    name: str, mode: str, dtype: str, peers: Sequence[str], rounds: int, profiles: bool
) -> Result:
    """The contenders take turns, so that a busy machine slows them all alike."""
    result: Result = {}
    with contextlib.ExitStack() as stack:
        contenders = {}
        for each in ("jaxconv", *peers):
            contenders[each] = _Contender(stack, (name, each, mode, dtype), False)
            _enter_facts(result, name, each, contenders[each].facts, dtype)
        for _ in range(rounds):
            for contender in contenders.values():
                contender.take_turn()
        for contender in contenders.values():
            contender.enter_times(result)
        result["profile"] = contenders["jaxconv"].ask("profile")["kinds"] if profiles else {}
    return result


def on_a_card(
    name: str,
    mode: str,
    dtype: str,
    peers: Sequence[str],
    rounds: int,
    profiles: bool,
    result: Result,
) -> Iterator[None]:
    """Each contender that the result lacks has the card to itself. It yields after each of them."""
    for each in dict.fromkeys([*{"jax"}.intersection(peers), "jaxconv", *peers]):
        if each in result.get("seconds", {}):
            continue
        with contextlib.ExitStack() as stack:
            contender = _Contender(stack, (name, each, mode, dtype), True)
            _enter_facts(result, name, each, contender.facts, dtype.replace("float32", "tf32"))
            for _ in range(rounds):
                contender.take_turn()
            contender.enter_times(result)
            yield
            if profiles and each in IN_JAX:  # The profiler turns CUDA graphs off, so it comes last.
                result["profile" if each == "jaxconv" else "stocks_profile"] = contender.ask(
                    "profile"
                )["kinds"]
                yield
