"""Makes the processes of a distributed job choose alike, through JAX's coordination service.

The first answer to a question stands. No process waits for another, since a program may be compiled
by only some of them.
"""

import jax
from jax._src import distributed  # JAX has no public way to the service's store

_PREFIX = "jaxconv/routes/"


def is_distributed() -> bool:
    return distributed.global_state.client is not None


def look_up(question: str) -> str | None:
    client = distributed.global_state.client
    assert client is not None
    try:
        return str(client.key_value_try_get(_PREFIX + question))
    except jax.errors.JaxRuntimeError as error:
        if "NOT_FOUND" not in str(error):
            raise
        return None


def propose(question: str, answer: str) -> str:
    """Returns the answer that stands."""
    client = distributed.global_state.client
    assert client is not None
    try:
        client.key_value_set(_PREFIX + question, answer)
    except jax.errors.JaxRuntimeError:
        if (earlier := look_up(question)) is None:
            raise
        return earlier
    return answer
