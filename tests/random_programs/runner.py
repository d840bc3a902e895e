"""Checks random programs against float64, and counts the rules that they make fire.

python tests/random_programs/runner.py FIRST_SEED COUNT [cpu | emulator]
"""

import collections
import dataclasses
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[:0] = [
        str(Path(__file__).parents[n] / each) for n, each in ((2, ""), (1, ""), (1, "support"))
    ]
    import conftest  # noqa: F401

import jax
import jax.numpy as jnp
import numpy as np
from generator import EdgeProgram, Kind, Program
from oracle import Oracle

import jaxconv
from jaxconv._rewrite import hook, log
from jaxconv._runtime import backends

WAYS = {"values": 30, "gradients": 40, "vmap": 7, "ensemble": 5, "sharded": 8, "shard_map": 4}
WAYS |= {"export": 6}
REDRAWS = 3  # A value that rounding takes across a kink explains one draw, but not all of them.


@dataclasses.dataclass
class Tally:
    programs: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    rules: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    excused: collections.Counter = dataclasses.field(default_factory=collections.Counter)

    def __str__(self):
        lines = [f"{self.programs.total()} programs: {dict(self.programs)}"]
        lines += [f"{count:8} {excuse}" for excuse, count in self.excused.items()]
        lines += [f"{self.rules[rule]:8} {rule.value}" for rule in log.Rule]
        return "\n".join(lines)


def with_gradients(function):
    def run(params, x):
        results, pullback = jax.vjp(function, params, x)
        weights = [(np.arange(y.size) % 3).reshape(y.shape).astype(y.dtype) for y in results]
        return results, pullback(weights)

    return run


class Case:
    """A program, with the way in which it is run."""

    def __init__(self, seed, for_cuda=False):
        rng = self.rng = np.random.default_rng([seed, 2])
        self.way = str(rng.choice(list(WAYS), p=np.divide(list(WAYS.values()), 100)))
        self.algorithm = "native" if for_cuda or rng.random() < 0.3 else "auto"
        if not for_cuda and seed % 8 == 7:
            self.program, self.algorithm = EdgeProgram(seed), "auto"
        else:
            self.program = Program(seed, for_cuda, pads_freely=self.algorithm == "native")
        self.function = self.program
        if self.way == "gradients" or (self.way != "values" and rng.random() < 0.5):
            self.function = with_gradients(self.program)
        self.arguments = self.drawn(self.program.params, self.program.x)
        if self.way in ("vmap", "ensemble", "shard_map"):
            self.each = self.function
            self.function = jax.vmap(self.each, (None, 0) if self.way == "vmap" else 0)

    def __str__(self):
        program = self.program
        return f"seed {program.seed} ({program.kind.name}, {self.way}, {self.algorithm})"

    def drawn(self, params=None, x=None):
        """Arguments, which under a map are two of each."""
        program = self.program

        def array(given, like, scale, is_mapped):
            first = program.values(self.rng, like.shape, scale) if given is None else given
            return (
                np.stack([first, program.values(self.rng, like.shape, scale)])
                if is_mapped
                else first
            )

        maps_params = self.way in ("ensemble", "shard_map")
        triples = zip(
            params or [None] * len(program.params), program.params, program.scales, strict=True
        )
        return [array(*each, maps_params) for each in triples], array(
            x, program.x, 1, maps_params or self.way == "vmap"
        )

    def compiled(self, traced, algorithm):
        """Under `enable` with that algorithm, or without one in stock JAX."""
        with hook.rerouting(algorithm):
            if self.way == "export" and algorithm:
                jitted = jax.jit(jaxconv.accelerate(self.function, algorithm=algorithm))
                export = jax.export.export(jitted, disabled_checks=jaxconv.export_checks())
                return export(*self.arguments).call
            if self.way == "sharded" or (self.way == "shard_map" and algorithm):
                traced = self.on_two_devices().trace(*self.arguments)
            return traced.lower().compile()

    def on_two_devices(self):
        mesh = jax.make_mesh(
            (2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")
        )
        if self.way == "shard_map":

            def own_share(*arguments):
                results = self.each(*jax.tree.map(lambda each: each[0], arguments))
                return jax.tree.map(lambda each: each[None], results)

            specs = {"in_specs": jax.P("data"), "out_specs": jax.P("data")}
            return jax.jit(jax.shard_map(own_share, mesh=mesh, check_vma=False, **specs))
        even = [axis for axis, size in enumerate(self.program.x.shape) if size % 2 == 0]
        spec = jax.P(*[None] * even[self.program.seed % len(even)], "data") if even else jax.P()
        return jax.jit(self.function, in_shardings=(None, jax.NamedSharding(mesh, spec)))


def results_of(function, arguments):
    return [np.asarray(each).astype(float) for each in jax.tree.leaves(function(*arguments))]


def is_near(found, expected, bound):
    """Where `expected` is finite."""
    counts = np.isfinite(expected)
    return bool((np.abs(found[counts] - expected[counts]) <= bound).all())


def is_as_finite(found, expected):
    return bool(np.isfinite(found[np.isfinite(expected)]).all())


def bound_for(expected, share):
    return share * np.abs(expected[np.isfinite(expected)]).max(initial=0)


def check(seed, for_cuda=False, tally=None):
    """Raises AssertionError if the program gives a wrong result."""
    case, tally = Case(seed, for_cuda), tally or Tally()
    traced = jax.jit(case.function).trace(*case.arguments)
    tally.programs[case.way] += 1
    try:
        with log.recording() as noted:
            ours = case.compiled(traced, case.algorithm)
    except jax.errors.JaxRuntimeError:
        if compiles_in_stock_jax(case, traced):
            raise
        tally.excused["programs do not compile in stock JAX either"] += 1
        return
    tally.rules.update(noted.rules.keys())
    fault = (check_whole if case.program.kind is Kind.whole else check_rounded)(
        case, traced, ours, tally
    )
    assert not fault, f"{case}: {fault}"


def compiles_in_stock_jax(case, traced):
    try:
        case.compiled(traced, None)
    except jax.errors.JaxRuntimeError:
        return False
    return True


def check_whole(case, traced, ours, tally):
    """Beside float64 it asks stock JAX, for what is finite and for the signs of zeros."""
    arguments = case.arguments
    exact = Oracle()(traced.jaxpr, *jax.tree.leaves(arguments))
    found, stock = (results_of(each, arguments) for each in (ours, case.compiled(traced, None)))
    for place, (a, b, c) in enumerate(zip(found, exact, stock, strict=True)):
        with np.errstate(all="ignore"):
            b = np.where(np.isfinite(b.astype(np.float32)), b, b * np.inf)
        bound = max(bound_for(b, 2e-5), 2e-5)
        if not is_as_finite(a, c):
            return f"result {place} is not finite where stock JAX's is"
        if np.isfinite(a[~np.isfinite(b) & ~np.isfinite(c)]).any():
            return f"result {place} hides a NaN or an infinity"
        expected = np.where(np.isfinite(c), np.where(np.isfinite(b), b, c), np.nan)
        if not is_near(a, expected, bound):
            if not is_near(a, c, bound):
                return f"result {place} is off by {np.nanmax(np.abs(a - expected))}"
            tally.excused["results are stock JAX's, which is itself off"] += 1
        # Stock JAX's own sign varies for a sum of negative zeros, which devices also exchange.
        differs = (a == 0) & (c == 0) & (np.signbit(a) != np.signbit(c))
        differs &= np.signbit(a) != np.signbit(b)
        if place in case.program.images and case.way != "sharded" and differs.any():
            return f"result {place} has a zero of another sign"
    return None


def check_rounded(case, traced, ours, tally):
    eps = float(jnp.finfo(case.program.dtype).eps)
    arguments, fault = case.arguments, None
    for draw in range(1 + REDRAWS):
        leaves, found = jax.tree.leaves(arguments), results_of(ours, arguments)
        exact = Oracle()(traced.jaxpr, *leaves)
        if not all(map(is_as_finite, found, exact)):
            stock = results_of(case.compiled(traced, None), arguments)
            if not all(map(is_as_finite, found, stock)):
                return "a result is not finite"
            tally.excused["results are stock JAX's, which is itself off"] += 1
            return None
        bounds = [bound_for(each, max(5e-5, 2 * eps)) for each in exact]
        if not all(map(is_near, found, exact, bounds)):
            # Where a sum cancels, its error goes by its terms, which only noise can show.
            noisy = Oracle(noise=max(2e-6, eps / 2))(traced.jaxpr, *leaves)
            drifts = (np.abs(a - b)[np.isfinite(a - b)] for a, b in zip(noisy, exact, strict=True))
            bounds = [
                a + 8 * np.quantile([0, *b], 0.9) for a, b in zip(bounds, drifts, strict=True)
            ]
        wrong = [
            n for n, each in enumerate(zip(found, exact, bounds, strict=True)) if not is_near(*each)
        ]
        if not wrong:
            tally.excused["programs needed other arguments, for a kink"] += draw > 0
            return None
        stock = results_of(case.compiled(traced, None), arguments)
        if all(is_near(found[n], stock[n], bounds[n]) for n in wrong):
            tally.excused["results are stock JAX's, which is itself off"] += 1
            return None
        fault = (
            f"result {wrong[0]} is off by {np.nanmax(np.abs(found[wrong[0]] - exact[wrong[0]]))}"
        )
        fault += f", for a bound of {bounds[wrong[0]]}"
        arguments = case.drawn()
    return fault


def main(first, count, target="cpu"):
    tally, wrong = Tally(), 0
    if target == "emulator":
        backends.BUILT["emulator"].emulate("sm_90")
    for seed in range(int(first), int(first) + int(count)):
        try:
            check(seed, target == "emulator", tally)
        except Exception as error:
            wrong += 1
            print(f"{seed}: {error!r:.300}", flush=True)
        if seed % 100 == 99:  # Every program has shapes of its own, so the caches only grow.
            jax.clear_caches()
    print(f"{tally}\n{wrong} are wrong.")
    return wrong > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
