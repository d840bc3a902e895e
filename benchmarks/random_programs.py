"""Races the tests' random programs against stock JAX, and lists those that are over a limit."""

import argparse
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv._tools.bench import race

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "random_programs"))
from edges import EdgeProgram
from generator import Program


def drawn(seed: int) -> tuple[str, Any, Any]:
    """Its name, the function and the arguments."""
    rng = np.random.default_rng([seed, 4])
    program = EdgeProgram(seed) if seed % 8 == 7 else Program(seed, growth=rng.choice([1, 4, 16]))
    way = str(rng.choice(["values", "gradients", "ensemble"], p=[0.45, 0.45, 0.1]))

    def loss(params: Any, x: Any) -> Any:
        return sum(jnp.square(each.astype(np.float32)).sum() for each in program(params, x))

    function = jax.value_and_grad(loss, (0, 1)) if way == "gradients" else program
    arguments = program.params, program.x
    if way == "ensemble":
        function, arguments = (
            jax.vmap(program),
            jax.tree.map(lambda a: np.stack([a, -a]), arguments),
        )
    shape = "x".join(map(str, program.x.shape))
    return f"{seed}: {way} of {program.dtype} {shape}", function, arguments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, help="default: the range below")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=200)
    options, table = parser.parse_args(), race.Table()
    for seed in options.seeds or range(options.first, options.first + options.count):
        name, function, arguments = drawn(seed)
        found = race.run(function, arguments, checks=False)  # The tests know where kinks lie.
        table.add(name, found, is_shown=bool(options.seeds or (found and found.faults)))
        if seed % 50 == 0:
            jax.clear_caches()
    table.close()


if __name__ == "__main__":
    main()
