"""Compiles the source of a generated CUDA kernel, with the NVRTC of the user's JAX install."""

import abc
import ctypes
import functools
import hashlib
import importlib.util
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_VERSIONS = (13, 12)
_HOPPER = 90


class CompileError(Exception):
    """Its message is the cause."""


class Binary(NamedTuple):
    image: bytes
    spills: bool  # whether registers ran out, so that it keeps values in local memory


class Compiler(abc.ABC):
    @property
    @abc.abstractmethod
    def identity(self) -> str:
        """Tells apart compilers that may give other code for one source. Raises CompileError."""

    @abc.abstractmethod
    def compile(self, source: str) -> Binary:
        """Raises CompileError."""


@functools.cache
def include_folder() -> Path:
    """That of the headers which are installed beside the extension modules."""
    package = importlib.util.find_spec("_jaxconv")
    assert package is not None
    folders = (Path(each, "include") for each in package.submodule_search_locations or ())
    if not (found := next(filter(Path.is_dir, folders), None)):
        raise CompileError("jaxconv's CUDA headers are not installed")
    return found


@functools.cache
def headers_digest() -> str:
    digest = hashlib.sha256()
    for folder in sorted(include_folder().iterdir()):
        for file in sorted(filter(Path.is_file, folder.rglob("*"))):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


@functools.cache
def _library() -> ctypes.CDLL | None:
    """JAX's own comes in a package of `nvidia`. That of a local CUDA is on the loader's path."""
    namespace = importlib.util.find_spec("nvidia")
    roots = list(map(Path, (namespace and namespace.submodule_search_locations) or ()))
    names = [f"libnvrtc.so.{version}" for version in _VERSIONS]
    packaged = (each for name in names for root in roots for each in root.glob(f"*/lib/{name}"))
    for path in (*packaged, *map(Path, names)):
        try:
            # NVRTC asks the loader for its built-ins by name, and finds them if they are loaded.
            for builtins in (
                path.parent.glob("libnvrtc-builtins.so.*") if path.is_absolute() else ()
            ):
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(path))
        except OSError:
            continue
    return None


class Nvrtc(Compiler):
    def __init__(self, capability: int) -> None:
        self._architecture = f"sm_{capability}{'a' * (capability == _HOPPER)}"

    @functools.cached_property
    def identity(self) -> str:
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("Version", ctypes.byref(major), ctypes.byref(minor))
        return f"NVRTC {major.value}.{minor.value} for {self._architecture}, {headers_digest()}"

    def compile(self, source: str) -> Binary:
        program = ctypes.c_void_p()
        self._call(
            "CreateProgram", ctypes.byref(program), source.encode(), b"tail.cu", 0, None, None
        )
        try:
            log = self._compiled(program, self._options())
            spilled = re.findall(r"(\d+) bytes spill stores", log)
            return Binary(self._result(program, "CUBIN"), any(map(int, spilled)))
        finally:
            self._call("DestroyProgram", ctypes.byref(program))

    def _options(self) -> list[str]:
        folders = (include_folder() / each for each in ("", "cuda/kernels", "cuda/nvrtc"))
        return [
            *(f"--include-path={each}" for each in folders),
            f"--gpu-architecture={self._architecture}",
            "--std=c++20",
            "--device-as-default-execution-space",
            "--ptxas-options=--verbose",
        ]

    def _compiled(self, program: ctypes.c_void_p, options: Sequence[str]) -> str:
        """Returns the log."""
        words = (ctypes.c_char_p * len(options))(*(each.encode() for each in options))
        try:
            self._call("CompileProgram", program, len(options), words)
        except CompileError as error:
            log = self._result(program, "ProgramLog").decode(errors="replace")
            first = next((line for line in log.splitlines() if "error" in line), "")
            raise CompileError(f"{error}: {first.strip()}") from CompileError(log)
        return self._result(program, "ProgramLog").decode(errors="replace")

    def _result(self, program: ctypes.c_void_p, name: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{name}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"Get{name}", program, buffer)
        return buffer.raw

    @staticmethod
    def _call(name: str, *arguments: object) -> None:
        if (library := _library()) is None:
            raise CompileError("NVRTC is not installed; it comes with `pip install 'jax[cuda13]'`")
        if status := getattr(library, f"nvrtc{name}")(*arguments):
            library.nvrtcGetErrorString.restype = ctypes.c_char_p
            raise CompileError(f"NVRTC gave {library.nvrtcGetErrorString(status).decode()}")
