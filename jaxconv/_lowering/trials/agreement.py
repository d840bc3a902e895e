"""Makes the processes of a distributed job choose alike, through JAX's coordination service.

The first answer to a question stands. No process waits for another, since a program may be compiled
by only some of them.
"""

import jax

from jaxconv._compat import coordination_client

_PREFIX = "jaxconv/routes/"


def look_up(question: str) -> str | None:
    try:
        return str(coordination_client().key_value_try_get(_PREFIX + question))
    except jax.errors.JaxRuntimeError as error:
        if "NOT_FOUND" not in str(error):
            raise
        return None


def propose(question: str, answer: str) -> str:
    """Returns the answer that stands."""
    try:
        coordination_client().key_value_set(_PREFIX + question, answer)
    except jax.errors.JaxRuntimeError:
        if (earlier := look_up(question)) is None:
            raise
        return earlier
    return answer
