"""Prints what pip would put in an isolated build environment, one requirement per line.

The Makefile installs these for good, so that it can rebuild only what changed.
"""

import tomllib
from pathlib import Path

from scikit_build_core.build import get_requires_for_build_wheel

declared = tomllib.loads(Path("pyproject.toml").read_text())["build-system"]["requires"]
print("\n".join([*declared, *get_requires_for_build_wheel()]))
