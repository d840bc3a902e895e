"""The file of winners: `{"version": 1, "winners": {device: {build: {problem: entry}}}}`.

An entry is `{"algorithm": name, "seconds": time of one call}`. If XLA won, `"native"` names the
fastest of our own kernels. Where XLA prefers another layout than ours, `"lead"` has the seconds by
which our kernel is ahead, and `"transposes"` those that XLA takes longer in our layout. Readers
need no lock, because the file is only ever replaced whole.
"""

import functools
import json
import os
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

VERSION = 1
PATH_VARIABLE = "JAXCONV_AUTOTUNE_FILE"


class Key(NamedTuple):
    device: str
    build: str
    problem: str


class Winner(NamedTuple):
    algorithm: str
    seconds: float
    native: str | None = None
    lead: float | None = None
    transposes: float | None = None


class UnusableFileError(Exception):
    pass


# Winners that could not be written still serve this process.
_unsaved: dict[Path, dict[Key, Winner]] = {}


def cache_folder() -> Path:
    default = os.path.expanduser("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or default, "jaxconv")


def path() -> Path:
    if chosen := os.environ.get(PATH_VARIABLE):
        return Path(os.path.expanduser(chosen))
    return cache_folder() / "autotune.json"


def read(file: Path) -> dict[str, Any]:
    """The whole document, which is empty if there is no file."""
    try:
        document = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {"version": VERSION, "winners": {}}
    except (OSError, ValueError, RecursionError) as error:
        raise UnusableFileError(f"cannot be read ({error})") from None
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version != VERSION:
        raise UnusableFileError(f"has format version {version!r:.40}, and not {VERSION}")
    winners_in(document)
    return document


def winners_in(document: dict[str, Any]) -> dict[Key, Winner]:
    try:
        winners = {
            Key(device, build, problem): Winner(
                entry["algorithm"],
                float(entry["seconds"]),
                entry.get("native"),
                *(float(entry[name]) for name in ("lead", "transposes") if "lead" in entry),
            )
            for device, builds in document["winners"].items()
            for build, problems in builds.items()
            for problem, entry in problems.items()
        }
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise UnusableFileError(f"is damaged ({error!r})") from None
    if not all(
        isinstance(each.algorithm, str) and isinstance(each.native, str | None)
        for each in winners.values()
    ):
        raise UnusableFileError("is damaged (an algorithm is not a name)")
    return winners


@functools.lru_cache(maxsize=1)
def _load(file: Path, _stamp: tuple[int, ...]) -> dict[Key, Winner]:
    try:
        return winners_in(read(file))
    except UnusableFileError as error:
        warnings.warn(
            f"jaxconv's autotune file {file} {error}. It is ignored and left as it is; delete it, "
            f"or set {PATH_VARIABLE} to another path",
            stacklevel=2,
        )
        return {}


def winners() -> dict[Key, Winner]:
    """The file is read again, and warned about again, only when it has changed."""
    file = path()
    try:
        status = file.stat()
    except OSError:
        saved = {}
    else:
        saved = _load(file, (status.st_ino, status.st_mtime_ns, status.st_size))
    return saved | _unsaved[file] if file in _unsaved else saved


def remember(key: Key, winner: Winner) -> None:
    file = path()
    try:
        target = Path(os.path.realpath(file))  # a link to the file stays a link
        with FileLock(f"{target}.lock"):  # or two writers could lose each other's entries
            document = read(target)
            problems = document["winners"].setdefault(key.device, {}).setdefault(key.build, {})
            problems[key.problem] = {
                name: value for name, value in winner._asdict().items() if value is not None
            }
            _replace(target, json.dumps(document, indent=1) + "\n")
    except (UnusableFileError, OSError) as error:
        first = file not in _unsaved
        _unsaved.setdefault(file, {})[key] = winner
        if first:
            cause = (
                error if isinstance(error, UnusableFileError) else f"cannot be written ({error})"
            )
            warnings.warn(
                f"jaxconv's autotune file {file} {cause}. It is left as it is, and the winners "
                "last only as long as this process",
                stacklevel=3,
            )


def _replace(file: Path, text: str) -> None:
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=f".{file.name}.") as folder:
        draft = Path(folder, file.name)
        with draft.open("w", encoding="utf-8") as stream:
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)
