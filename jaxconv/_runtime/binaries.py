"""Compiles sources side by side, and keeps their binaries in memory and on disk.

A file is named after its compiler and its source, and starts with a digest of the rest. It is only
ever replaced whole, so processes need no lock, and a damaged one is compiled again.
"""

import concurrent.futures
import contextlib
import functools
import hashlib
import os
import tempfile
from pathlib import Path

from jaxconv._runtime import devices, store
from jaxconv._runtime.compiler import Binary, Compiler

MOST_BYTES = 256 << 20
_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    return store.cache_folder() / "kernels"


@functools.lru_cache(maxsize=1024)
def requested(compiler: Compiler, source: str) -> concurrent.futures.Future[Binary]:
    return _pool().submit(_binary, compiler, source, folder())


@functools.cache
def _pool() -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(devices.cpu_cores(), "jaxconv-compiler")


def _binary(compiler: Compiler, source: str, place: Path) -> Binary:
    file = place / hashlib.sha256(f"{compiler.identity}\n{source}".encode()).hexdigest()
    # A cache that cannot be read or written only costs time.
    with contextlib.suppress(OSError):
        content = file.read_bytes()
        digest, rest = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if digest == hashlib.sha256(rest).digest():
            with contextlib.suppress(OSError):
                file.touch()
            return Binary(rest[1:], bool(rest[0]))
    binary = compiler.compile(source)
    with contextlib.suppress(OSError):
        rest = bytes([binary.spills]) + binary.image
        _replace(file, hashlib.sha256(rest).digest() + rest)
        _trim(place)
    return binary


def _replace(file: Path, content: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
        draft.write(content)
    os.replace(draft.name, file)


def _trim(place: Path) -> None:
    """Those that were used last stay. Another process may be removing the same files."""
    found = []
    for file in place.iterdir():
        with contextlib.suppress(FileNotFoundError):
            status = file.stat()
            found.append((status.st_mtime_ns, status.st_size, file))
    total = 0
    for _, size, file in sorted(found, reverse=True):
        if (total := total + size) > MOST_BYTES:
            file.unlink(missing_ok=True)
