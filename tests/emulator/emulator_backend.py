"""Registers the emulator as a back end. An emulator build installs this beside its modules."""

import os

from _jaxconv import emulator

from jaxconv._runtime import backends
from jaxconv._runtime.backend import Backend


class Emulator(Backend):
    """It measures only when it is asked to, since it would lose every race."""

    name, platform = "emulator", "cpu"
    is_cuda = True

    def target(self, operation, version=None):
        return f"{super().target(operation, version)}_emulated"

    def hardware(self, device=None):
        return self.module.device(0)

    def describe(self, device=None):
        return f"the CUDA emulator, as sm_{self.hardware()[0]}"

    def emulate(self, architecture):
        """Programs that are lowered from now on send CPU arrays through the CUDA kernels."""
        self.module.use_architecture(architecture)
        backends.serve("cpu", self)


backend = Emulator(emulator)
backends.register(backend)
if architecture := os.environ.get("JAXCONV_EMULATE"):
    backend.emulate(architecture)
