"""The `check` command."""

import argparse
import concurrent.futures
import json
import math
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from jaxconv._runtime import devices
from jaxconv._tools.case import Case
from jaxconv._tools.check.worker import SUBJECTS

WORKER = [sys.executable, "-m", "jaxconv._tools.check.worker"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "algorithms", nargs="*", help=f"any of {', '.join(SUBJECTS)} (default: all)"
    )
    parser.add_argument(
        "--problem", action="append", default=[], help="check this instead, as `explain` writes it"
    )
    parser.add_argument(
        "--timeout", type=float, default=300, help="seconds per algorithm (default: 300)"
    )


def rows_for(algorithm: str, timeout: float, problems: Sequence[str] = ()) -> list[dict[str, Any]]:
    """The worker's last word on each device, and what became of it if it did not finish."""
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | dict(os.environ)
    ending: tuple[str, str] | None
    try:
        process = subprocess.run(
            [*WORKER, *(f"--problem={each}" for each in problems), algorithm],
            capture_output=True,
            timeout=timeout,
            env=environment,
            check=False,
        )
    except subprocess.TimeoutExpired as expired:
        output, ending = expired.stdout or b"", ("TIMED OUT", f"no end after {timeout:g} s")
    else:
        output, ending = process.stdout, _ending(process.returncode, process.stderr)

    whole_lines = output.split(b"\n")[:-1]
    lines = [json.loads(line) for line in whole_lines if line.startswith(b'{"device"')]
    rows = list({line["device"]: line for line in lines}.values())
    if ending:
        if not rows or rows[-1]["status"] != "running":
            rows.append({"device": "unknown", "checked": 0, "detail": ""})
        status, cause = ending
        rows[-1] |= {
            "status": status,
            "detail": ", in ".join(filter(None, [cause, rows[-1]["detail"]])),
        }
    return rows


def _ending(status: int, errors: bytes) -> tuple[str, str] | None:
    if status < 0:
        return "CRASHED", signal.strsignal(-status) or f"signal {-status}"
    lines = errors.decode(errors="replace").strip().splitlines()
    causes = [line for line in lines if "Error" in line and not line.startswith(" ")] or lines
    return ("FAILED", causes[-1] if causes else f"exit status {status}") if status else None


def run(arguments: argparse.Namespace) -> None:
    if unknown := [name for name in arguments.algorithms if name not in SUBJECTS]:
        raise ValueError(f"algorithms are {', '.join(SUBJECTS)}; got {unknown[0]!r}")
    if not 0 < arguments.timeout < math.inf:
        raise ValueError(f"--timeout must be a positive number of seconds, got {arguments.timeout}")
    problems = [Case.parse(text).text for text in arguments.problem]

    print(f"{'algorithm':<15}{'result':<11}{'calls':>5}  device", flush=True)
    statuses = []
    subjects = arguments.algorithms or SUBJECTS
    with concurrent.futures.ThreadPoolExecutor(devices.cpu_cores()) as pool:
        tables = pool.map(
            lambda each: rows_for(each, min(arguments.timeout, 1e6), problems), subjects
        )
        for subject, rows in zip(subjects, tables, strict=True):
            for row in rows:
                statuses.append(row["status"])
                line = f"{subject:<15}{row['status']:<11}{row['checked']:5d}  {row['device']}"
                print(f"{line}: {row['detail']}" if row["detail"] else line, flush=True)
    if set(statuses) - {"ok", "absent"}:
        sys.exit(
            "\nSome kernels cannot be trusted here. Report this, with `python -m jaxconv info`."
        )
    if "ok" not in statuses:
        sys.exit("\nNothing was checked: no device here has these algorithms.")
    print("\nEvery result was right. An absent algorithm is one that the device does not have.")
