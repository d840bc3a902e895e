"""Where the stages of `make gpu-check` run their commands."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from gpu_results import ROOT, Record, Result

PYTHON = sys.executable


@dataclasses.dataclass(frozen=True)
class Setting:
    record: Record
    work: Path
    layers: Path
    models: list[str]
    capability: str  # as "90"
    emulated: bool

    @property
    def site(self) -> Path:
        return self.work / "site"

    def run(
        self,
        command: list[str],
        deadline: float,
        environment: dict[str, str] | None = None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> tuple[int | None, str]:
        """Returns the exit status, or None if the time ran out, and the output, which it logs."""
        search_path = os.pathsep.join(filter(None, [str(self.site), os.environ.get("PYTHONPATH")]))
        common = {"PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1", "JAX_PLATFORMS": "cuda,cpu"}
        if self.emulated:
            common |= {"JAX_PLATFORMS": "cpu", "JAXCONV_EMULATE": f"sm_{self.capability}"}
        with tempfile.TemporaryFile("w+", errors="replace") as stream:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=os.environ | common | (environment or {}),
                stdout=stream,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that its children can be ended with it
            )
            try:
                while (status := process.poll()) is None and time.monotonic() < deadline:
                    time.sleep(0.2)
                    meanwhile()
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            stream.seek(0)
            output = stream.read()
        with self.record.file.with_suffix(".log").open("a") as log:
            log.write(f"$ {' '.join(command)}\n{output}\n")
        return status, output

    @property
    def card_only(self) -> dict[str, str]:
        """For commands that would spend their time on the CPU too, or all its memory on one GPU."""
        platforms = "cpu" if self.emulated else "cuda"
        return {
            "JAX_PLATFORMS": platforms,
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "JAXCONV_AUTOTUNE": "off",
        }


def verdict(status: int | None, output: str) -> Result:
    word = {0: "passed", None: "timed out"}.get(status, "failed")
    return {"status": word, "detail": (output.strip().splitlines() or [""])[-1]}
