"""The `info` command: what a bug report needs, even where JAX cannot start."""

import argparse
import importlib.metadata
import os
import platform
import sys

import jax

from jaxconv._lowering import coverage
from jaxconv._runtime import backends, devices, store

_PACKAGES = ("jaxconv", "jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "flax", "numpy")
_PREFIXES = ("JAXCONV_", "JAX_", "XLA_", "CUDA_VISIBLE_DEVICES")


def _versions() -> str:
    found = []
    for name in _PACKAGES:
        try:
            found.append(f"{name} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            continue
    return ", ".join(found)


def _jax_devices() -> str:
    try:
        return ", ".join(f"{each} ({each.device_kind})" for each in jax.local_devices())
    except (RuntimeError, AssertionError) as error:
        return f"JAX cannot start: {error!r}"


def _gpus() -> str:
    try:
        cards = devices.gpus()
    except AssertionError:
        cards = []
    if not cards:
        return "none"
    names = ", ".join(f"{c.device_kind} (compute capability {c.compute_capability})" for c in cards)
    refusal = coverage.platform_refusal("cuda")
    return f"{names}; {cards[0].client.platform_version}; {refusal.reason if refusal else 'served'}"


def _autotune_file() -> str:
    try:
        state = f"{len(store.winners_in(store.read(store.path())))} winners"
    except store.UnusableFileError as error:
        state = str(error)
    return f"{store.path()}: {state}"


def run(_: argparse.Namespace) -> None:
    built = ", ".join(backends.BUILT)
    variables = [
        f"{name}={value}" for name, value in os.environ.items() if name.startswith(_PREFIXES)
    ]
    facts = {
        "packages": _versions(),
        "python": f"{platform.python_version()} at {sys.executable}",
        "system": platform.platform(),
        "build": f"{built}; against jaxlib {backends.CPU.module.jaxlib_version}",
        "cpu": backends.CPU.describe(),
        "instruction sets": ", ".join(backends.CPU.module.isas()),
        "jax devices": _jax_devices(),
        "gpus": _gpus(),
        "autotune file": _autotune_file(),
        "environment": " ".join(sorted(variables)) or "no variables set",
    }
    for name, fact in facts.items():
        print(f"{name:<18}{fact}")
