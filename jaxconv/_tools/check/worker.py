"""Checks subjects on each kind of device, and prints a line of JSON as each row changes.

It has a process of its own, so a kernel that crashes or hangs still leaves its last line.
"""

import argparse
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxconv._api.arguments import KERNELS
from jaxconv._lowering import coverage
from jaxconv._runtime import backends, devices
from jaxconv._tools.check import calls, generated

SUBJECTS = (*KERNELS, "causal", "pooling", "masks", "clock")


def batches(
    subject: str, device: Any, types: Sequence[str] = calls.TYPES, problems: Sequence[str] = ()
) -> Iterator[calls.Batch]:
    others = {
        "masks": calls.masks(device),
        "causal": itertools.chain(calls.streams(device, types), generated.streams(device, types)),
        "pooling": generated.pooling(device, types),
    }
    kinds = calls.convolutions, generated.passes
    kernels = (batch for kind in kinds for batch in kind(subject, device, types, problems))
    return others.get(subject, kernels)


def check(
    subject: str, device: Any, types: Sequence[str] = calls.TYPES, problems: Sequence[str] = ()
) -> None:
    backend = backends.for_device(device)
    checked = 0

    def report(status: str, detail: str = "") -> None:
        row = {
            "device": backend.describe(device) if backend else device.device_kind,
            "checked": checked,
        }
        print(json.dumps(row | {"status": status, "detail": detail}), flush=True)

    if refusal := coverage.platform_refusal(devices.platform(device)):
        return report("UNSERVED", refusal.reason)
    report("running")
    if subject == "clock":
        waits = calls.clock_waits(device)
        checked = int(bool(waits))
        return report("absent" if waits is None else "ok" if waits else "WRONG")

    for batch in batches(subject, device, types, problems):
        report("running", batch.place)
        for call, result in zip(batch.calls, batch.results(), strict=True):
            if wrong := call.wrong_elements(np.asarray(result)):
                return report(
                    "WRONG", f"{wrong} of {result.size} elements in {call.name}, {batch.place}"
                )
            checked += 1
    return report("ok" if checked else "absent")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("subjects", nargs="+", choices=SUBJECTS)
    parser.add_argument("--types", nargs="+", choices=calls.TYPES, default=calls.TYPES)
    parser.add_argument("--problem", action="append", default=[])
    arguments = parser.parse_args()

    jax.config.update("jax_enable_x64", True)
    cards = {each.device_kind: each for each in devices.gpus()}
    try:
        cpus = jax.local_devices(backend="cpu")[:1]
    except RuntimeError:  # JAX_PLATFORMS may leave the CPU out
        cpus = []
    for subject in arguments.subjects:
        for device in (*cpus, *cards.values()):
            check(subject, device, arguments.types, arguments.problem)


if __name__ == "__main__":
    main()
