"""Digests that tie a card's verdict to the sources. As a script, it prints wgmma's."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def _digest(files: Iterable[Path]) -> str:
    """Comments, spacing and the files' names do not count in C++, since they change no kernel."""
    digests = []
    for file in files:
        text = file.read_text(encoding="utf-8")
        if file.suffix != ".py":
            text = re.sub(r"#include .*|//.*|\\\n|\s", "", text)
        digests.append(hashlib.sha256(text.encode()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def wgmma_sources(root: Path = ROOT) -> set[Path]:
    """The kernel, the tensor maps that it is given, and every header of ours that they include."""
    folders = (root / "cpp", root / "cpp/cuda/kernels")
    waiting = [root / "cpp/cuda/algorithms/wgmma" / name for name in ("wgmma.cu", "tensor_map.cc")]
    found = set()
    while waiting:
        if (file := waiting.pop()) not in found:
            found.add(file)
            names = re.findall(r'#include [<"](.+?)[">]', file.read_text(encoding="utf-8"))
            waiting += filter(Path.is_file, (each / name for each in folders for name in names))
    return found


def of_wgmma(root: Path = ROOT) -> str:
    return _digest(wgmma_sources(root))


def of_everything(root: Path = ROOT) -> str:
    return _digest([*filter(Path.is_file, root.glob("cpp/**/*")), *root.glob("jaxconv/**/*.py")])


if __name__ == "__main__":
    print(of_wgmma())
