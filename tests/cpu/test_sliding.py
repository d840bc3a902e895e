"""The sliding kernels take narrow layers in half vectors, and small groups two lines at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import candidates_for, check_exact

from jaxconv._runtime import backends


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float64, np.int8])
@pytest.mark.parametrize(
    "text",
    [
        "2x9x30x8 k3 g8 p1",
        "1x8x19x12 k5 g3 s2 p2",
        "1x9x15x40 k3 g5 p1",
        "1x10x31x32 k5 g16 s2 p2",
        "1x9x16x16 k7 g4 p3",
    ],
)
def test_it_is_exact(isa, text, dtype):
    with jax.enable_x64(dtype == np.float64):
        check_exact(text, dtype)


@pytest.mark.parametrize("isa_name", backends.CPU.module.built_isas())
@pytest.mark.parametrize("channels", [7, 8, 15])
def test_avx512_takes_what_avx2_does(isa_name, channels):
    text = f"1x9x30x{channels} k3 g{channels}"
    listed = candidates_for(backends.CPU, "fprop", text, [2, isa_name])
    (sliding,) = (each for each in listed if each.variant == "sliding")
    least = 8 if isa_name.startswith("avx") else 16 if isa_name == "wide" else 4
    assert bool(sliding.refusal) == (channels < least)
