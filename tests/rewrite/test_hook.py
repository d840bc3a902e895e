"""If JAX moves a private name, programs still run, with one clear warning."""

import pytest
from checks import output_of

PROGRAM = """
import warnings, jax, jax.numpy as jnp, jaxconv
from jax._src.interpreters import mlir
from jaxconv import _compat
{damage}
def loss(x, w):
    return jnp.maximum(jax.lax.conv(x, w, (1, 1), "SAME") + 1, 0).sum()

arrays = jnp.ones((2, 32, 9, 9)), jnp.ones((32, 32, 3, 3))
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    steps = [jax.jit(jax.grad(jaxconv.accelerate(loss)))]
    texts = [steps[0].lower(*arrays).as_text()]
    jaxconv.enable(keep_memory=False)
    steps.append(jax.jit(jax.grad(loss)))
    texts.append(steps[1].lower(*arrays).as_text())
    assert [float(step(*arrays).max()) for step in steps] == [288, 288]
print(["@jaxconv_dgrad" in each for each in texts], *(each.message for each in caught), sep="\\n")
"""


MOVED = "_compat._mlir = type('Moved', (), dict(vars(mlir), lower_jaxpr_to_module=0))"


@pytest.mark.parametrize(
    ("damage", "is_rerouted", "words"),
    [
        (MOVED, True, "so they are rerouted but not fused"),
        (f"{MOVED}; del _compat.lowering_rule", False, "so they are left to stock JAX"),
        ("del _compat.plain_body", True, "failed to run the stage 'opening'"),
        ("del _compat.hoisted_constants", False, "so it is left to stock JAX"),
    ],
    ids=["the hook", "the fallback too", "a name that a stage needs", "a name that all need"],
)
def test_a_moved_name(damage, is_rerouted, words):
    printed = output_of("-c", PROGRAM.format(damage=damage), JAXCONV_STRICT="0")
    rerouted, *warnings = printed.splitlines()
    assert rerouted == str([is_rerouted] * 2)
    assert any(words in each for each in warnings)
    assert ("under JAX" in printed) == damage.startswith(MOVED)


def test_importing_changes_nothing_in_jax():
    code = (
        "from jax._src.interpreters import mlir as m; f = m.lower_jaxpr_to_module; import jaxconv"
    )
    assert output_of("-c", f"{code}; print(f is m.lower_jaxpr_to_module)") == "True\n"
