"""A source build is for the machine's own cards."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from checks import ROOT

ALL = "75-real;80-real;90"


@pytest.mark.needs("cuda_build")
@pytest.mark.parametrize(
    ("cards", "architectures"),
    [("9.0 9.0", "90"), ("8.6 12.0", "86;120"), ("8.6 6.1", ALL), ("failed", ALL), ("", ALL)],
)
def test_the_cards_choose_the_architectures(tmp_path, cards, architectures):
    for name, lines in {"nvidia-smi": cards, "nvcc": "sm_75 sm_86 sm_90 sm_120"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\nprintf '%s\\n' {lines}\n")
        (tmp_path / name).chmod(0o755)
    script = tmp_path / "ask.cmake"
    script.write_text(
        f'include("{ROOT}/cmake/cards.cmake")\n'
        'architectures_of_cards(found nvcc)\nmessage(STATUS "${found}")\n'
    )
    path = os.pathsep.join(map(str, [tmp_path, Path(sys.executable).parent, os.environ["PATH"]]))
    printed = subprocess.check_output(["cmake", "-P", script], env={"PATH": path}, text=True)
    assert printed == f"-- {architectures}\n"
