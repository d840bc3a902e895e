"""Stores what a user might keep from a release: exported programs and a file of winners.

With that release importable, run `python tests/released/record.py FOLDER`.
"""

import os
import sys
from pathlib import Path

import jax
import numpy as np

import jaxconv

PROBLEM = "2x9x8x16 k3 o24 s2 p1"
X, W, Y = (2, 9, 8, 16), (3, 3, 16, 24), (2, 5, 4, 24)
GEOMETRY = {"stride": 2, "padding": 1}


def fused(x, w, bias):
    return jaxconv.conv(x, w, bias, activation="relu", **GEOMETRY)


# By name: the function, and the shapes of its float32 operands.
PROGRAMS = {
    "fprop": (lambda x, w: jaxconv.fprop(x, w, **GEOMETRY), X, W),
    "dgrad": (lambda y, w: jaxconv.dgrad(y, w, X, **GEOMETRY), Y, W),
    "wgrad": (lambda x, y: jaxconv.wgrad(x, y, W, algorithm="implicit_gemm", **GEOMETRY), X, Y),
    "bias_and_relu": (fused, X, W, W[-1:]),
    "alpha_and_beta": (
        lambda x, w, c: jaxconv.fprop(x, w, alpha=2, beta=-3, c=c, **GEOMETRY),
        *(X, W, Y),
    ),
    "mapped_filters": (jax.vmap(fused), (2, *X), (2, *W), (2, *W[-1:])),
    "mask": (lambda x, w: jaxconv.boolean.logical_xor(x > 0, w[0, 0, :, 0] > 0), X, W),
    "symbolic_batch": (fused, "b, 9, 8, 16", W, W[-1:]),
}


def main(folder):
    jax.config.update(
        "jax_traceback_in_locations_limit", 0
    )  # which would record this machine's paths
    for name, (function, *shapes) in PROGRAMS.items():
        shapes = [jax.export.symbolic_shape(s) if isinstance(s, str) else s for s in shapes]
        for platform in ("cpu", "cuda"):
            export = jax.export.export(
                jax.jit(function), platforms=[platform], disabled_checks=jaxconv.export_checks()
            )
            program = export(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
            (folder / f"{name}.{platform}.jax").write_bytes(program.serialize())

    os.environ["JAXCONV_AUTOTUNE_FILE"] = str(folder / "autotune.json")
    jaxconv.autotune(jaxconv.conv, np.ones(X, np.float32), np.ones(W, np.float32), **GEOMETRY)
    (folder / "autotune.json.lock").unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
