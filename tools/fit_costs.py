"""Fits the CPU's cost model to this machine's instruction set, or reports the model's regret.

Both time every candidate of random layers. `fit` writes cpp/cpu/support/rates_<isa>.inc, so build
again before `regret`, which draws other layers. JAXCONV_ISA chooses the instruction set.
"""

import argparse
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from tqdm import tqdm

import jaxconv
from jaxconv._core.notation import notation
from jaxconv._core.problem import Pass
from jaxconv._core.task import Task
from jaxconv._lowering import coverage, execution
from jaxconv._lowering.decision import Basis, Route
from jaxconv._lowering.trials import samples
from jaxconv._runtime import backends, clock
from jaxconv._runtime.backend import Candidate
from jaxconv._tools.bench import contenders, random_layers

FOLDER = Path(__file__).parents[1] / "cpp" / "cpu" / "support"
TERMS = ("products", "images", "filter", "bookkeeping", "memory")  # of Work, in costs.h
HOPELESS = 8  # times the best estimate: such a candidate is not timed
PULL = 0.3  # of each rate's logarithm toward zero, which decides where the layers do not
DRIFT = 0.7  # the share of a pass's mean error that is forgiven, since only the order matters


class Timed(NamedTuple):
    task: Task
    candidates: list[Candidate]
    seconds: np.ndarray


def tasks(count: int, seed: int) -> Iterator[Task]:
    for layer, dtype in tqdm(random_layers.drawn(count, seed), total=count, unit="layer"):
        x, w = (
            jax.ShapeDtypeStruct(each, jnp.dtype(dtype)) for each in (layer.case.x, layer.case.w)
        )
        traced = jax.make_jaxpr(functools.partial(jaxconv.fprop, **layer.case.options))(x, w)
        task = next(each.params["task"] for each in traced.eqns if "task" in each.params)
        yield from map(task.plain, contenders.passes(task.dtype))


def timed(task: Task) -> Timed:
    """The least of several turns, since a busy machine only ever adds time."""
    device = jax.devices("cpu")[0]
    listed = [each for each in coverage.eligible(task, backends.CPU, device) if each.automatic]
    limit = HOPELESS * min(each.cycles for each in listed)
    listed = [each for each in listed if each.cycles <= limit]
    arrays = [samples.random(i, a.shape, a.dtype, device) for i, a in enumerate(task.operands)]
    routes = (Route(backends.CPU, each.full_name, Basis.asked) for each in listed)
    calls = [functools.partial(jax.jit(execution.function(task, r)), *arrays) for r in routes]
    turns = [[min(clock.host_seconds(call, 2)) for call in calls] for _ in range(5)]
    jax.clear_caches()
    return Timed(task, listed, np.min(turns, 0))


def fitted(passes: list[Timed]) -> dict[tuple[str, Pass], Any]:
    """Least squares in the logarithms of the times, with the clock and a call's overhead free."""
    rows = [
        (number, (each.variant or each.algorithm, one.task.pass_), each.facts, seconds)
        for number, one in enumerate(passes)
        for each, seconds in zip(one.candidates, one.seconds, strict=True)
        if each.algorithm != "direct"
    ]
    numbers, keys, facts, seconds = zip(*rows, strict=True)
    kernels = sorted(set(keys), key=str)
    kernel_of, pass_of = np.array([kernels.index(key) for key in keys]), np.array(numbers)
    work = np.array([[f[term] / min(f["threads"], f["items"]) for term in TERMS] for f in facts])
    sizes = np.maximum(np.bincount(pass_of), 1)

    def errors(logs: np.ndarray) -> np.ndarray:
        cycle, overhead, *rates = np.exp(logs)
        cycles = (np.reshape(rates, (-1, len(TERMS)))[kernel_of] * work).sum(1)
        error = np.log((1e-9 * cycle * cycles + 1e-5 * overhead) / seconds)
        error -= DRIFT * (np.bincount(pass_of, error) / sizes)[pass_of]
        return np.concatenate([error, PULL * logs[2:]])

    start = np.zeros(2 + len(kernels) * len(TERMS))
    logs = scipy.optimize.least_squares(errors, start, loss="soft_l1", f_scale=0.3).x
    return dict(zip(kernels, np.exp(logs[2:]).reshape(-1, len(TERMS)), strict=True))


def write_rates(passes: list[Timed]) -> None:
    device = backends.CPU.describe(jax.devices("cpu")[0])
    lines = [f"// By tools/fit_costs.py, from {len(passes)} passes on {device}."]
    for (kernel, pass_), rates in fitted(passes).items():
        figures = ", ".join(f"{rate:.2f}" for rate in rates)
        lines.append(f'{{"{kernel}", k{pass_.name.title()}, {{{figures}}}}},')
    path = FOLDER / f"rates_{backends.CPU.module.current_isa()}.inc"
    path.write_text("\n".join(lines) + "\n")
    print(f"Wrote {path}")


def print_regret(passes: list[Timed]) -> None:
    """How much longer the model's choice takes than the fastest candidate."""
    rows = []
    for task, listed, seconds in passes:
        chosen, fastest = np.argmin([each.cycles for each in listed]), seconds.argmin()
        names = f"{listed[chosen].full_name} for {listed[fastest].full_name}"
        text = f"{task.pass_.name} of {notation(task)} in {task.dtype}: {names}"
        rows.append((seconds[chosen] / seconds[fastest], f"{1e3 * seconds[chosen]:.3f} ms, {text}"))
    for ratio, text in sorted(rows, reverse=True)[:10]:
        print(f"{ratio:.2f}x, {text}")
    ratios = np.array([ratio for ratio, _ in rows])
    print(f"The mean regret is {ratios.mean() - 1:.1%} over {len(rows)} passes.")
    print(f"{(ratios >= 1.5).sum()} of them reach 1.5x.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["fit", "regret"])
    parser.add_argument("--layers", type=int, default=400)
    arguments = parser.parse_args()
    jaxconv.keep_memory()
    jax.config.update("jax_enable_x64", True)
    is_fit = arguments.action == "fit"
    passes = list(map(timed, tasks(arguments.layers, seed=100 if is_fit else 200)))
    print_regret(passes)
    if is_fit:
        write_rates(passes)


if __name__ == "__main__":
    main()
