"""A generated kernel, from its source to the attributes of its custom call."""

import dataclasses
import hashlib
from typing import Any

from jaxconv._lowering.generated import source
from jaxconv._runtime import binaries
from jaxconv._runtime.backend import Backend
from jaxconv._runtime.compiler import Binary, CompileError


def refusal(backend: Backend) -> str | None:
    """Why no kernel can be generated."""
    try:
        _ = backend.compiler().identity
    except CompileError as error:
        return str(error)
    return None


@dataclasses.dataclass(frozen=True)
class Code:
    backend: Backend
    instance: source.Instance
    tails: str
    entries: tuple[source.Entry, ...]

    def text(self, is_roomy: bool = False) -> str:
        return source.unit(self.instance, self.tails, self.entries, is_roomy)

    def start(self) -> None:
        """It is compiled in the background."""
        binaries.requested(self.backend.compiler(), self.text())

    def binary(self) -> Binary:
        """Raises CompileError."""
        for is_roomy in (False, True):
            binary = binaries.requested(self.backend.compiler(), self.text(is_roomy)).result()
            if not binary.spills:
                break
        return binary

    def attributes(self) -> dict[str, Any]:
        """Those of cpp/cuda/runtime/generated.h."""
        image = self.binary().image
        return {
            "image": image,
            # Two kernels may compile to the same image, and the handler must tell them apart.
            "digest": hashlib.sha256(self.instance.kernel.encode() + image).hexdigest(),
            "kernel": self.instance.kernel,
            "entries": " ".join(each.name for each in self.entries),
        }
