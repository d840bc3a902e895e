"""`keep_memory`: stops the C allocator from giving XLA's buffers back after each step."""

import ctypes
import platform
import warnings

import jaxlib

from jaxconv._compat import backends_have_started
from jaxconv._runtime import backends

# mallopt's parameters, from <malloc.h>.
_SETTINGS = {
    1: 0,  # M_MXFAST: a small block that is never merged keeps its large neighbours apart
    -1: -1,  # M_TRIM_THRESHOLD: the heap never shrinks
    -4: 0,  # M_MMAP_MAX: no block gets a mapping of its own, which would end with it
    -8: 1,  # M_ARENA_MAX: a thread's own arena cannot hold more than 64 MiB
}

_is_keeping = False


def keep_memory() -> bool:
    """Makes this process keep the memory that it frees, and returns whether it does so now.

    XLA allocates a step's temporaries as one block, which glibc maps and unmaps on every step. The
    page faults can take half of a training step's time. Call this before JAX first computes
    anything. If it comes later, or the C library is not glibc, it warns and changes nothing.

    The process then holds on to its peak memory, so other programs cannot have what it has freed.
    """
    global _is_keeping
    if _is_keeping:
        return True
    if platform.libc_ver()[0] != "glibc":
        cause = "the C library is not glibc"
    elif backends_have_started():
        cause = "JAX's threads have started; call it before JAX makes its first array"
    else:
        mallopt = ctypes.CDLL(None).mallopt
        _is_keeping = all(mallopt(*setting) == 1 for setting in _SETTINGS.items())
        cause = "the allocator refused a setting"
    if _is_keeping:
        backends.CPU.module.wrap_aligned_allocation(jaxlib.__path__[0])
    else:
        warnings.warn(f"jaxconv.keep_memory() has no effect, because {cause}", stacklevel=2)
    return _is_keeping
