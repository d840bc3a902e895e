"""Runs clang-tidy on the host C++ of a build folder, each file once, on every core."""

import concurrent.futures
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def sources_of(unit: str) -> list[str]:
    """The files of a batch, or else the file itself."""
    if Path(unit).parent.name != "Unity":
        return [unit]
    return re.findall(r'#include "(.+)"', Path(unit).read_text())


def main(build: Path) -> None:
    # A file that is compiled several times, as the kernels are, keeps its first command.
    commands = {
        file: entry | {"file": file, "command": entry["command"].replace(entry["file"], file)}
        for entry in reversed(json.loads((build / "compile_commands.json").read_text()))
        for file in sources_of(entry["file"])
        if file.endswith(".cc")
        and any(Path(file).is_relative_to(ROOT / folder) for folder in ("cpp", "tests"))
    }
    if not commands:
        sys.exit(f"{build} compiles none of this project's files")

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "compile_commands.json").write_text(json.dumps(list(commands.values())))
        tidy = [str(Path(sys.executable).with_name("clang-tidy")), "--quiet", "-p", folder]
        tidy.append("--extra-arg=-Wno-unknown-warning-option")  # the commands may be GCC's
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            statuses = list(pool.map(lambda file: subprocess.call([*tidy, file]), commands))
    sys.exit(any(statuses))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
