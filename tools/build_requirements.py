"""Prints what jaxconv needs to build and to run, one requirement per line.

The Makefile installs these for good, so that it can rebuild only what changed.
"""

import tomllib
from pathlib import Path

from scikit_build_core.build import get_requires_for_build_wheel

project = tomllib.loads(Path("pyproject.toml").read_text())
declared = [*project["build-system"]["requires"], *project["project"]["dependencies"]]
print("\n".join([*declared, *get_requires_for_build_wheel()]))
