"""Anyone can reach the handlers through `jax.ffi.ffi_call`, so they check everything themselves."""

import jax
import numpy as np
import pytest
from checks import assert_exact

import jaxconv
from jaxconv._core.problem import Pass
from jaxconv._runtime import backends

X, W = np.ones((1, 5, 4), np.float32), np.ones((3, 4, 2), np.float32)
Y = np.ones((1, 3, 2), np.float32)
ATTRIBUTES = {
    "stride": np.array([1]),
    "dilation": np.array([1]),
    "pad": np.array([0]),
    "groups": np.int64(1),
    "flip": False,
    "highest_precision": False,
    "algorithm": "auto",
    "alpha": np.float64(1),
    "beta": np.float64(0),
    "activation": "none",
}
BY_VERSION = {
    1: {"has_bias": False},
    2: {
        "addends": "",
        "extension": np.array([], int),
        "borders": np.array([], int),
        "insists": False,
        "channels_first": False,
        "transposed_filter": False,
    },
}


def call(
    backend,
    operands=(X, W),
    shape=(1, 3, 2),
    dtype=np.float32,
    pass_=Pass.fprop,
    version=2,
    **changes,
):
    native = backends.for_platform("cuda" if backend.backend == "gpu" else "cpu")
    results = [jax.ShapeDtypeStruct(shape, dtype)]
    results += [jax.ShapeDtypeStruct((1,), np.uint8)] * native.is_cuda
    attributes = {
        k: v for k, v in (ATTRIBUTES | BY_VERSION[version] | changes).items() if v is not None
    }
    outputs = jax.ffi.ffi_call(native.target(pass_.name, version), results)(*operands, **attributes)
    return np.asarray(outputs[0])


@pytest.mark.parametrize("version", BY_VERSION)
def test_a_valid_call(backend, version):
    assert_exact(call(backend, version=version), np.full((1, 3, 2), 12))


def test_wgrad_fits_any_workspace(backend):
    x = np.ones((1, 50000, 1), np.float32)
    assert_exact(call(backend, (x, x), (1, 1, 1), pass_=Pass.wgrad), [[[50000]]])


@pytest.mark.parametrize("algorithm", ["auto", "mma", "wgmma"])
def test_fprop_fits_any_workspace(target, algorithm):
    """Programs that an earlier release exported have almost none."""
    x, w = np.ones((1, 50, 16), np.float32), np.ones((3, 16, 8), np.float32)
    able = jaxconv.explain(x, w).fprop.able
    algorithm = algorithm if any(name.startswith(algorithm) for name in able) else "auto"
    assert_exact(call(target, (x, w), (1, 48, 8), algorithm=algorithm), np.full((1, 48, 8), 48))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"operands": (X,)}, "operand is missing"),
        ({"operands": (X, W, X)}, "more operands"),
        ({"operands": (X, W[0])}, "two channel axes"),
        ({"shape": (3, 2)}, "same rank"),
        ({"operands": (X, W[:, :3])}, "w must end in"),
        ({"operands": (X, W[:0])}, "kernel extents"),
        ({"operands": (X, W.astype(np.float16))}, "same type"),
        ({"operands": (X > 0, W > 0)}, "must be float32"),
        ({"operands": (X[None], np.stack([W, W])), "shape": (1, 1, 3, 2)}, "leading axes"),
        ({"shape": (2, 3, 2)}, "same batch"),
        ({"dtype": np.float16}, "result must have"),
        ({"stride": np.array([0])}, "stride must be"),
        ({"stride": None}, "attribute 'stride'"),
        ({"groups": "many"}, "attribute 'groups'"),
        ({"dilation": np.array([1, 1])}, "one entry per spatial axis"),
        ({"pad": np.array([2**40])}, "pad must be"),
        ({"groups": np.int64(3)}, "groups must"),
        ({"algorithm": "fft"}, "'fft' cannot run this; these can: direct"),
        ({"activation": "tanh"}, "unknown activation 'tanh'"),
        ({"operands": (X, W, X), "version": 1, "has_bias": True}, "bias must have one element"),
        ({"operands": (X, W, X), "version": 1, "beta": np.float64(1)}, "c must have"),
        ({"operands": (X, W, X), "addends": "residual"}, "residual must have the result's shape"),
        ({"operands": (X, W, X), "addends": "mask"}, "name is unknown"),
        ({"operands": (X, W, Y, Y), "addends": "c residual"}, "residual must not come with"),
        ({"operands": (X, W, X), "addends": "scale"}, "scale must have one element"),
        ({"addends": "bias"}, "operand is missing"),
        ({"extension": np.array([1])}, "two widths per spatial axis"),
        ({"borders": np.array([1, 1])}, "borders must have one entry"),
        ({"borders": np.array([5])}, "constant border needs fprop in int8"),
        ({"borders": np.array([9])}, "border is unknown"),
        ({"transposed_filter": True}, "w must end in"),
        ({"transposed_filter": True, "operands": (X, W[0, 0])}, "two channel axes"),
        (
            {"transposed_filter": True, "operands": (X, W[:, :2]), "groups": np.int64(2)},
            "transposed filter needs fprop or dgrad of one group",
        ),
        (
            {"transposed_filter": True, "operands": (X, W.mT), "algorithm": "direct"},
            "('direct' cannot run this|take no transposed filter)",
        ),
        ({"channels_first": True, "shape": (3,)}, "spatial axes and a channel axis"),
        (
            {"channels_first": True, "operands": (X.mT, W), "shape": (1, 2, 3)},
            "(first, it needs rows that fill a vector|need the channels last)",
        ),
    ],
)
def test_invalid_calls_are_errors(backend, changes, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"jaxconv: .*{message}"):
        call(backend, **changes)


@pytest.mark.parametrize(
    ("pass_", "operands", "results", "message"),
    [
        (Pass.fprop, (X, W), (Y, Y), "for each sample and channel"),
        (Pass.fprop, (X, W), (Y, Y[:, :2].astype(np.float16)), "must be float32"),
        (Pass.dgrad, (Y, W), (X, X[:, :2]), "moments need fprop"),
        (Pass.fprop, (X[:0], W), (Y[:0], Y[:0, :2]), "not empty"),
        (Pass.fprop, (X, W), (Y, Y[:, :2], Y), "one result, and perhaps"),
    ],
)
def test_invalid_moments_are_errors(pass_, operands, results, message):
    specs = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in results]
    function = jax.ffi.ffi_call(backends.CPU.target(pass_.name), specs, has_side_effect=True)
    with (
        jax.default_device(jax.devices("cpu")[0]),
        pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"jaxconv: .*{message}"),
    ):
        jax.block_until_ready(function(*operands, **ATTRIBUTES, **BY_VERSION[2]))


FUSED = {"has_tail": False, "tail_operands": np.int64(0), "is_prepared": False, "taps_last": False}
BYTES, ZERO, SUMS = (X.astype(np.int8), W.astype(np.int8)), np.int8(3), Y.astype(np.int32)
CONSTANT = {"borders": np.array([5])}
CLIP, FILTER = np.ones((1, 2, 3, 3, 4), np.float32), np.ones((3, 1, 1, 4, 4), np.float32)
VIDEO = {"stride": np.ones(3, int), "dilation": np.ones(3, int), "pad": np.zeros(3, int)}


def call_fused(name, operands, result, changes):
    spec = jax.ShapeDtypeStruct(result.shape, result.dtype)
    function = jax.ffi.ffi_call(backends.CPU.target(name), spec, has_side_effect=True)
    with jax.default_device(jax.devices("cpu")[0]):
        return np.asarray(function(*operands, **ATTRIBUTES | BY_VERSION[2] | FUSED | changes))


@pytest.mark.parametrize(
    ("name", "operands", "changes", "expected"),
    [
        ("filled_fprop", (*BYTES, ZERO), CONSTANT | {"pad": np.array([1])}, [20, 12, 12]),
        ("centred_fprop", (*BYTES, ZERO), CONSTANT | {"pad": np.array([1])}, [-16, -24, -24]),
        ("filled_fprop", (np.uint8(X), BYTES[1], ZERO), CONSTANT, [-127 * 12] * 3),
    ],
)
def test_a_valid_call_with_a_fill(name, operands, changes, expected):
    assert_exact(call_fused(name, operands, SUMS, changes)[0, :, 0], expected)


@pytest.mark.parametrize(
    ("name", "operands", "result", "changes", "message"),
    [
        ("filled_fprop", BYTES, SUMS, {}, "more operands than"),
        ("filled_fprop", (X, W, ZERO), Y, {}, "for operands of 8 bits"),
        ("filled_fprop", (*BYTES, np.int32(3)), SUMS, {}, "one int8"),
        ("filled_fprop", (*BYTES, np.int8([])), SUMS, {}, "one int8"),
        ("filled_fprop", (*BYTES, ZERO), SUMS, {"pad": np.array([1])}, "padded with zeros"),
        ("filled_fprop", (*BYTES, ZERO), SUMS, {"pad": np.array([-1])}, "padded with zeros"),
        ("filled_fprop", (BYTES[0][:0], BYTES[1], ZERO), SUMS[:0], {}, "may be empty"),
        ("filled_fprop", (np.uint8(X), BYTES[1], ZERO), SUMS, {}, "needs a constant border"),
        ("filled_fprop", (np.uint8(X), np.uint8(W), ZERO), SUMS, CONSTANT, "must be float32"),
        ("filled_fprop", (*BYTES, ZERO), SUMS, CONSTANT | {"algorithm": "direct"}, "cannot run"),
        ("centred_fprop", (*BYTES, ZERO), SUMS, {"alpha": np.float64(2)}, "no alpha"),
        ("fused_fprop", (np.uint8(X), BYTES[1]), SUMS, CONSTANT, "must be float32"),
        ("fused_wgrad", (X, Y), W, {"is_prepared": True}, "wgrad takes no tail"),
        ("fused_wgrad", (X, Y), W, {"tail_operands": np.int64(-1)}, "more operands than"),
        ("cached_fprop", (X, W, X), Y, {}, "three spatial axes"),
        ("cached_fprop", (CLIP, FILTER), CLIP, VIDEO, "must be frames of x"),
        ("cached_fprop", (CLIP, FILTER, CLIP[..., :2]), CLIP, VIDEO, "must be frames of x"),
        ("cached_fprop", (CLIP, FILTER, np.float16(CLIP)), CLIP, VIDEO, "must be frames of x"),
        ("cached_wgrad", (CLIP, CLIP, CLIP[:0]), FILTER, VIDEO, "must be frames of x"),
        ("cached_fprop", (CLIP[:0], FILTER, CLIP[:0]), CLIP[:0], VIDEO, "must not be empty"),
    ],
)
def test_invalid_fused_calls_are_errors(name, operands, result, changes, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"jaxconv: .*{message}"):
        call_fused(name, operands, result, changes)
