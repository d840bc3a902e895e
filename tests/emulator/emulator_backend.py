"""Registers the emulator as a back end. An emulator build installs this beside its modules."""

import functools
import hashlib
import os
import subprocess
import tempfile
import threading
from pathlib import Path

from _jaxconv import emulator

from jaxconv._runtime import backends, compiler
from jaxconv._runtime.backend import Backend


class HostCompiler(compiler.Compiler):
    """Compiles the very text that NVRTC gets, as a library that is linked with the emulator."""

    def __init__(self):
        self._lock = threading.Lock()

    @functools.cached_property
    def identity(self):
        module = hashlib.sha256(Path(emulator.__file__).read_bytes()).hexdigest()
        return f"{emulator.compiler} for {emulator.__file__}, {module}, {compiler.headers_digest()}"

    def compile(self, source):
        with self._lock:
            header = Path(self._precompiled.name, "all.h")
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "kernel.so")
            arguments = "-include", header, "-shared", "-s", "-o", library, emulator.__file__
            self._run(*arguments, "-x", "c++", "-", source=source)
            return compiler.Binary(library.read_bytes(), False)

    @functools.cached_property
    def _precompiled(self):
        """The standard library's headers take longer than a kernel does."""
        folder = tempfile.TemporaryDirectory()
        header = Path(folder.name, "all.h")
        header.write_text('#include <hopper.cuh>\n#include "cuda/kernels/gemm.cuh"\n')
        self._run("-x", "c++-header", header, "-o", f"{header}.gch")
        return folder

    def _run(self, *arguments, source=None):
        include = compiler.include_folder()
        flags = ["-std=c++20", "-fPIC", "-fwrapv", "-ffp-contract=off", "-fno-exceptions", "-pipe"]
        flags += ["-fvisibility-inlines-hidden", "-Wl,--no-as-needed"] * (source is not None)
        flags += [
            "-fsanitize=address,undefined",
            "-fno-sanitize-recover=all",
        ] * emulator.is_sanitized
        command = [
            emulator.compiler,
            *flags,
            f"-I{include / 'emulator'}",
            f"-I{include}",
            *arguments,
        ]
        # The sanitizer's own libraries would only slow the compiler down.
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        run = subprocess.run(command, input=source, text=True, capture_output=True, env=environment)
        if run.returncode:
            raise compiler.CompileError(run.stderr)


class Emulator(Backend):
    """It measures only when it is asked to, since it would lose every race."""

    name, platform = "emulator", "cpu"
    is_cuda = True

    def target(self, operation, version=None):
        return f"{super().target(operation, version)}_emulated"

    def compiler(self):
        return _COMPILER

    def hardware(self, device=None):
        return self.module.device(0)

    def describe(self, device=None):
        return f"the CUDA emulator, as sm_{self.hardware()[0]}"

    def emulate(self, architecture):
        """Programs that are lowered from now on send CPU arrays through the CUDA kernels."""
        self.module.use_architecture(architecture)
        backends.serve("cpu", self)


_COMPILER = HostCompiler()
backend = Emulator(emulator)
backends.register(backend)
if architecture := os.environ.get("JAXCONV_EMULATE"):
    backend.emulate(architecture)
