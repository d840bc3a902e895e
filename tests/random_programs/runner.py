"""Checks random programs against float64, and counts the rules that they make fire.

python tests/random_programs/runner.py FIRST_SEED COUNT [cpu | emulator]
"""

import collections
import contextlib
import dataclasses
import multiprocessing
import sys
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path

if __name__ in ("__main__", "__mp_main__"):
    sys.path[:0] = [
        str(Path(__file__).parents[n] / each) for n, each in ((2, ""), (1, ""), (1, "support"))
    ]
    import conftest  # noqa: F401

import jax
import jax.numpy as jnp
import numpy as np
from edges import EdgeProgram
from generator import Kind, Program
from jax.sharding import AxisType
from oracle import Oracle

import jaxconv
from jaxconv._rewrite import hook, log
from jaxconv._runtime import backends

WAYS = {"values": 25, "gradients": 33, "vmap": 7, "ensemble": 8, "sharded": 17, "shard_map": 4}
WAYS |= {"export": 6}
REDRAWS = 3  # A value that rounding takes across a kink explains one draw, but not all of them.


@dataclasses.dataclass
class Tally:
    programs: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    rules: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    excused: collections.Counter = dataclasses.field(default_factory=collections.Counter)

    def add(self, other):
        for name, counts in vars(other).items():
            getattr(self, name).update(counts)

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

    def stocks_results(self, traced, arguments):
        """On one device, since XLA fails to partition some of these programs."""
        return results_of(self.compiled(traced, None, is_shared=False), arguments)

    def compiled(self, traced, algorithm, is_shared=True):
        """Under `enable` with that algorithm, or without one in stock JAX."""
        with hook.rerouting(algorithm):
            if self.way == "export" and algorithm:
                jitted = jax.jit(jaxconv.accelerate(self.function, algorithm=algorithm))
                export = jax.export.export(jitted, disabled_checks=jaxconv.export_checks())
                return export(*self.arguments).call
            if self.way == "sharded" and is_shared:
                traced = self.sharded()
            elif self.way == "shard_map":
                traced = self.mapped_over_two_devices().trace(*self.arguments)
            return traced.lower().compile()

    def mapped_over_two_devices(self):
        def own_share(*arguments):
            results = self.each(*jax.tree.map(lambda each: each[0], arguments))
            return jax.tree.map(lambda each: each[None], results)

        specs = {"in_specs": jax.P("a"), "out_specs": jax.P("a")}
        return jax.jit(jax.shard_map(own_share, mesh=mesh_of(1), check_vma=False, **specs))

    def sharded(self):
        """Traced with one or two axes of the image sharded, and perhaps some of the parameters."""
        rng, (params, x) = np.random.default_rng([self.program.seed, 3]), self.arguments

        def spec_for(array, names, but=None):
            even = [axis for axis, n in enumerate(array.shape) if n % 2 == 0 and axis != but]
            chosen = dict(zip(rng.permutation(even).tolist(), names, strict=False))
            return jax.P(*map(chosen.get, range(array.ndim)))

        # On four devices, stock XLA crashes for some grouped layers whose channels are sharded.
        spec = spec_for(x, "ab", but=1 if self.program.starts_planar else x.ndim - 1)
        axes = 2 if "b" in spec and rng.random() < 0.5 else 1
        share = rng.choice([0, 0.5]) if axes == 1 else 0
        specs = [spec_for(each, "a" * int(rng.random() < share)) for each in params]
        specs = specs, spec if axes == 2 else spec_for(x, "a")

        def traced_in(mode):
            mesh = mesh_of(axes, mode)
            shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
            return jax.jit(self.function, in_shardings=shardings).trace(
                *jax.device_put(self.arguments, shardings)
            )

        # In explicit mode, JAX refuses many of these programs.
        with contextlib.suppress(Exception):
            if rng.random() < 0.5:
                return traced_in(AxisType.Explicit)
        return traced_in(AxisType.Auto)


def mesh_of(axes, mode=AxisType.Auto):
    devices = jax.devices("cpu")[: 2**axes]
    return jax.make_mesh((2,) * axes, tuple("ab"[:axes]), (mode,) * axes, devices=devices)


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
        if compiles_in_stock_jax(seed, for_cuda):
            raise
        tally.excused["programs do not compile in stock JAX either"] += 1
        return
    tally.rules.update(noted.rules.keys())
    fault = (check_whole if case.program.kind is Kind.whole else check_rounded)(
        case, traced, ours, tally
    )
    if fault and case.way == "sharded" and is_stocks_own(case, traced, ours):
        tally.excused["results are stock JAX's, which is itself off"] += 1
        return
    assert not fault, f"{case}: {fault}"


def is_stocks_own(case, traced, ours):
    """XLA partitions some grouped convolutions wrongly, and small ones stay with it."""
    found, stock = (results_of(f, case.arguments) for f in (ours, case.compiled(traced, None)))
    return all(is_near(a, b, bound_for(b, 1e-4)) for a, b in zip(found, stock, strict=True))


def compiles_in_stock_jax(seed, for_cuda):
    case = Case(seed, for_cuda)
    try:
        case.compiled(jax.jit(case.function).trace(*case.arguments), None)
    except jax.errors.JaxRuntimeError:
        return False
    return True


def check_whole(case, traced, ours, tally):
    """Beside float64 it asks stock JAX, for what is finite and for the signs of zeros."""
    arguments = case.arguments
    exact = Oracle()(traced.jaxpr, *jax.tree.leaves(arguments))
    found, stock = results_of(ours, arguments), case.stocks_results(traced, arguments)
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
            stock = case.stocks_results(traced, arguments)
            if not all(map(is_as_finite, found, stock)):
                return "a result is not finite"
            tally.excused["results are stock JAX's, which is itself off"] += 1
            return None
        bounds = [bound_for(each, max(5e-5, 2 * eps)) for each in exact]
        if not all(map(is_near, found, exact, bounds)):
            # Where a sum cancels, its error goes by its terms, which only noise can show.
            noisy = Oracle(noise=max(2e-6, eps / 2))(traced.jaxpr, *leaves)
            drifts = (np.abs(a - b)[np.isfinite(a - b)] for a, b in zip(noisy, exact, strict=True))
            # The zeros that a crop leaves in a gradient say nothing of its other elements.
            usual = (np.quantile([0, *each[each > 0]], 0.9) for each in drifts)
            bounds = [a + 8 * b for a, b in zip(bounds, usual, strict=True)]
        wrong = [
            n for n, each in enumerate(zip(found, exact, bounds, strict=True)) if not is_near(*each)
        ]
        if not wrong:
            tally.excused["programs needed other arguments, for a kink"] += draw > 0
            return None
        stock = case.stocks_results(traced, arguments)
        if all(is_near(found[n], stock[n], bounds[n]) for n in wrong):
            tally.excused["results are stock JAX's, which is itself off"] += 1
            return None
        fault = (
            f"result {wrong[0]} is off by {np.nanmax(np.abs(found[wrong[0]] - exact[wrong[0]]))}"
        )
        fault += f", for a bound of {bounds[wrong[0]]}"
        arguments = case.drawn()
    return fault


def checked(seed, for_cuda):
    """Its tally, and what is wrong with it."""
    tally = Tally()
    if for_cuda:
        backends.BUILT["emulator"].emulate("sm_90")
    if seed % 100 == 0:  # Every program has shapes of its own, so the caches only grow.
        jax.clear_caches()
    try:
        check(seed, for_cuda, tally)
    except Exception as error:
        return tally, f"{error!r:.300}"
    return tally, None


class Worker:
    """Another process, since XLA aborts on a few programs. For those it gives None."""

    def __init__(self):
        self._pool = None

    def __call__(self, function, *arguments):
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            self._pool = None
            return None


def main(first, count, target="cpu"):
    tally, wrong, worker, for_cuda = Tally(), 0, Worker(), target == "emulator"
    for seed in range(int(first), int(first) + int(count)):
        own, fault = worker(checked, seed, for_cuda) or (Tally(), "it ends its process")
        if not own.programs and worker(compiles_in_stock_jax, seed, for_cuda) is None:
            own.excused["programs make stock JAX abort"], fault = 1, None
        tally.add(own)
        if fault:
            wrong += 1
            print(f"{seed}: {fault}", flush=True)
    print(f"{tally}\n{wrong} are wrong.")
    return wrong > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
