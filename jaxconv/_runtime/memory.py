"""`keep_memory`: gives each of XLA's steps the large blocks that the step before has freed."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator

import jaxlib

from jaxconv._runtime import backends


def keep_memory() -> bool:
    """Keeps a few of the large blocks that XLA frees on the CPU, and returns whether that works.

    XLA allocates a step's temporaries as one block, which the C library maps and unmaps on every
    step. The page faults can take most of a training step's time. This keeps up to 256 MiB, or
    twice the largest block that recurs, and changes nothing for other libraries. It may be called
    at any time. Where it cannot work, as with a C library other than glibc, it warns.
    """
    if cause := _obstacle():
        warnings.warn(f"jaxconv.keep_memory() has no effect, because {cause}", stacklevel=2)
    keep_if_possible()
    return not cause


def keep_if_possible() -> None:
    backends.CPU.module.set_keeping(not _obstacle())


@contextlib.contextmanager
def keeping(keeps: bool) -> Iterator[None]:
    """Switches it on or off for a while, without a warning."""
    before = backends.CPU.module.set_keeping(keeps and not _obstacle())
    try:
        yield
    finally:
        backends.CPU.module.set_keeping(before)


@functools.cache
def _obstacle() -> str:
    return str(backends.CPU.module.keep_large_blocks(os.path.join(jaxlib.__path__[0], "")))
