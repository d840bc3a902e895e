"""Every CUDA kernel that runs a tail gives the formula's values, which whole numbers make exact."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import EMULATOR, assert_trees_exact, in_one_program, integers, task_of
from programs import normal

from jaxconv._core.curve import Curve
from jaxconv._core.pooling import MaxPool, MaxPoolGradient
from jaxconv._core.tail import IMAGES, VECTORS, Step, Tail, Tailed
from jaxconv._lowering import ffi, tails
from jaxconv._lowering.decision import Basis, Route
from jaxconv._runtime import backends
from jaxconv._tools.case import Case

EVERY_STEP = frozenset(Step) - {Step.none}
RELU6, LEAKY = Curve("ramp", 0, 6, 0, True), Curve("ramp", 2, math.inf, 1)
rounding = functools.partial(Tail, roundings=EVERY_STEP)
TAILS = {
    "forwards": rounding((*VECTORS, "addend"), RELU6, keeps_before=Step.affine, sums=2),
    "backwards, by sample": rounding(
        (*VECTORS[1:], "addend", "input"),
        RELU6,
        pulls_back=True,
        keeps_before=Step.curve,
        sums=3,
        by_sample=True,
    ),
    "gated": rounding(("centre", "scale", *IMAGES), LEAKY, pulls_back=True, adds_late=True, sums=3),
    "light": rounding(VECTORS, RELU6, roundings=EVERY_STEP - {Step.curve}, sums=2, by_sample=True),
    "no sums": Tail(("scale",), LEAKY, roundings=frozenset({Step.affine}), by_sample=True),
}
# With the kernels that must take them.
LAYERS = {
    "3x9x7x8 k3 o72 p1": {"wgmma", "mma", "mma/halo"},
    "2x11x9x16 k3x2 o24 s2 p1": {"wgmma", "mma", "mma/halo"},
    "2x150x64 k2 o136 g2": {"mma"},
    "2x9x18x72 k3 g72 p1": {"depthwise/strips", "depthwise/halo", "mma/halo"},
    "3x10x9x12 k3 s2 g12 p1": {"depthwise/strips", "depthwise/halo"},
    "2x6x5x4x32 k2 g8 d2 p1": {"depthwise/strips", "mma/halo", "mma"},
    "2x12x12x4 k4 o8 s4": {"mma"},
}


def backend_now():
    return backends.for_platform(
        "cuda" if jax.config.jax_default_device.platform == "gpu" else "cpu"
    )


def operands_for(tail, shape, dtype):
    """Vectors come in both types, and by sample or not."""
    arrays = []
    for seed, name in enumerate(tail.names):
        rows = shape[0] if tail.by_sample and name != "shift" else 1
        own = (rows, shape[-1]) if name in VECTORS else shape
        arrays += integers(seed, own, dtype=np.float32 if name == "centre" else dtype)
    return arrays


def run(head, tail, own, others):
    """The results of each kernel, by its name."""
    work = Tailed(head, tail, tuple((each.shape, each.dtype) for each in (*own, *others)))
    backend = backend_now()
    names = [each.full_name for each in tails.eligible(work, backend)]

    def call(name, *arrays):
        return tails.call(Route(backend, name, Basis.asked), work, *arrays)

    return dict(in_one_program(call, names, *own, *others))


def check_pass(name, text, dtype, tail):
    case = Case.parse(text)
    x, w, dy = arrays = [np.sign(each).astype(dtype) for each in case.integers()]
    sums = case.expected(*arrays)[name == "dgrad"].astype(dtype)
    others = operands_for(tail, sums.shape, dtype)
    found = run(task_of(name, text, dtype), tail, (x if name == "fprop" else dy, w), others)
    expected = jax.jit(tail.reference)(sums, *others)
    for results in found.values():
        assert_trees_exact(results, expected)
    return {*found, *(each.partition("/")[0] for each in found)}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("text", LAYERS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float16"])
@pytest.mark.parametrize("name", ["fprop", "dgrad"])
@pytest.mark.parametrize("tail", TAILS)
def test_every_kernel(cuda, tail, name, dtype, text):
    absent = set() if backend_now().hardware()[0] == 90 else {"wgmma"}
    assert check_pass(name, text, dtype, TAILS[tail]) >= LAYERS[text] - absent


@pytest.mark.on_emulator
@pytest.mark.parametrize("backwards", [False, True])
def test_blocks_that_take_many_tiles_add_them_all(backwards):
    EMULATOR.module.use_architecture("sm_90", multiprocessors=1)
    EMULATOR.module.set_options(backwards=backwards)
    ran = check_pass("fprop", "2x20x19x8 k2 o80", "bfloat16", TAILS["gated"])
    assert ran >= {"wgmma/128x256", "wgmma/256x64", "mma/halo"}


POOLS = {
    "overlapping": ((3, 11, 10, 72), MaxPool((3, 3), (2, 2), (1, 1), ((1, 1), (0, 1)))),
    "with gaps": ((2, 300, 4), MaxPool((2,), (3,), (1,), ((0, 0),))),
    "three axes": (
        (2, 4, 5, 6, 8),
        MaxPool((2, 3, 2), (2, 1, 2), (1, 1, 1), ((0, 0), (1, 1), (0, 0))),
    ),
}


def check_pool(name, dtype, tail):
    shape, pool = POOLS[name]
    (x,) = integers(7, shape, dtype=dtype)
    x[0, :3], x[1, 1, ..., 0] = -np.inf, np.inf
    (dy,) = integers(8, pool.results(x)[0][0], dtype=dtype)
    head, others = MaxPoolGradient(pool), operands_for(tail, shape, dtype)
    expected = jax.jit(
        lambda x, dy, *rest: tail.reference(*head.reference(tail.pooled(x, *rest), dy), *rest)
    )
    (found,) = run(head, tail, (x, dy), others).values()
    assert_trees_exact(found, expected(x, dy, *others))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    "tail",
    [Tail(), dataclasses.replace(TAILS["backwards, by sample"], rectifies=True), TAILS["gated"]],
    ids=str,
)
def test_max_poolings_gradient(cuda, tail, dtype, name):
    check_pool(name, dtype, tail)


def through(tail, v, *others):
    """A depthwise layer that only copies, so that the tail gets v."""
    head = task_of("fprop", f"{'x'.join(map(str, v.shape))} k1 g4")
    return run(head, tail, (v, np.ones((1, 1, 4), np.float32)), others)["depthwise/strips"]


CURVES = {
    Curve("logistic_gate", 1): jax.nn.silu,
    Curve("logistic_gate", 1.5957691216, 0.0713548163): jax.nn.gelu,
    Curve("normal_gate"): lambda z: jax.nn.gelu(z, False),
    Curve("hard_gate"): jax.nn.hard_swish,
    Curve("elu", 0.5): lambda z: jax.nn.elu(z, 0.5),
    Curve("ramp", 0.1, math.inf, 1): lambda z: jax.nn.leaky_relu(z, 0.1),
    RELU6: jax.nn.relu6,
}


@pytest.mark.parametrize("curve", CURVES, ids=lambda each: each.kind)
def test_a_curve_is_jaxs_own(cuda, curve):
    sizes = np.geomspace(1e-12, 1e9, 124)
    unusual = [0, 3, -3, 6, np.inf, -np.inf, np.nan, 1]
    z = np.float32([*np.linspace(-9, 9, 256), *sizes, *-sizes, *unusual]).reshape(1, -1, 4)
    (v,) = normal(0, z.shape)
    with jax.enable_x64():
        value, slope = jax.device_get(jax.jvp(CURVES[curve], [np.float64(z)], [np.float64(v)]))
    (forwards,) = through(Tail(curve=curve), z)
    (backwards,) = through(Tail(("gate",), curve, pulls_back=True), v, z)
    for found, expected, unit in ((forwards, value, z), (backwards, slope, v)):
        finite = np.isfinite(z)
        assert (abs(found[finite] - expected[finite]) <= 3e-6 * abs(unit[finite])).all()
    np.testing.assert_array_equal(forwards[~finite], value[~finite])


def test_a_nan_stays_in_its_own_samples_sums(cuda):
    v = np.ones((2, 5, 4), np.float32)
    v[1, 0, 2] = np.nan
    _, sums = through(Tail(sums=1, by_sample=True), v)
    np.testing.assert_array_equal(sums[:, 0], v.sum(1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sums": 4}, "at most 3 sums"),
        ({"sums": 2}, "sums must be float32, of shape"),
        ({"by_sample": True}, "sums must be float32, of shape"),
        ({"tail_operands": "gate"}, "images must have the result's size"),
        ({"tail_operands": ""}, "more operands"),
        ({"curve": "swirl"}, "unknown curve"),
        ({"curve": "elu", "pulls_back": True}, "needs a gate or an input"),
        ({"keeps_before": 1}, "kept only before"),
        ({"activation": "relu"}, "no other epilogue"),
        ({"algorithm": "direct"}, "cannot run this"),
    ],
)
def test_a_call_that_is_wrong_is_refused(cuda, monkeypatch, change, message):
    call = ffi.call

    def changed(target, operands, results, attributes, **options):
        return call(target, operands, results, attributes | change, **options)

    monkeypatch.setattr(ffi, "call", changed)
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        through(Tail(("bias",), sums=1), jnp.ones((2, 5, 4)), jnp.ones((1, 4)))
