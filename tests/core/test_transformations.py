"""Every transformation stays in our kernels, and agrees with the same one applied to lax."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_exact, assert_trees_exact, calls_in, integers
from jax import lax

import jaxconv

OPTIONS = {"stride": 2, "padding": 1, "groups": 2}
SHAPES = {"x": (2, 5, 4), "w": (3, 2, 6), "y": (2, 3, 6)}


def stock(x, w, conv=lax.conv_general_dilated):
    numbers = ("NWC", "WIO", "NWC")
    return conv(x, w, (2,), [(1, 1)], None, None, numbers, 2, precision="highest")


def stock_dgrad(dy, w):
    return jax.linear_transpose(lambda x: stock(x, w), jnp.ones(SHAPES["x"]))(dy)[0]


def stock_wgrad(x, dy):
    return jax.linear_transpose(lambda w: stock(x, w), jnp.ones(SHAPES["w"]))(dy)[0]


def fused(function, forward_mode):
    return functools.partial(function, activation="relu", forward_mode=forward_mode, **OPTIONS)


def with_residual(forward_mode):
    return lambda x, w, residual: fused(jaxconv.conv, forward_mode)(x, w, residual=residual)


def relu_of(function):
    return lambda a, b, bias: jax.nn.relu(function(a, b) + bias)


def blas(function, *shape):
    return lambda a, b, c: function(a, b, *shape, alpha=2, beta=-1, c=c, **OPTIONS)


def blas_of(function):
    return lambda a, b, c: 2 * function(a, b) - c


X, W, Y = SHAPES.values()
drop_in = functools.partial(stock, conv=jaxconv.conv_general_dilated)
# By name: ours, the same in lax, and the shapes of the three arguments.
REVERSE_ONLY = {
    "conv": (fused(jaxconv.conv, False), relu_of(stock), (X, W, 6)),
    "residual_reverse": (with_residual(False), relu_of(stock), (X, W, Y)),
    "conv_transpose": (fused(jaxconv.conv_transpose, False), relu_of(stock_dgrad), (Y, W, 4)),
}
BOTH_MODES = {
    "conv_forward_mode": (fused(jaxconv.conv, True), relu_of(stock), (X, W, 6)),
    "residual": (with_residual(True), relu_of(stock), (X, W, Y)),
    "fprop": (blas(jaxconv.fprop), blas_of(stock), (X, W, Y)),
    "dgrad": (blas(jaxconv.dgrad, X), blas_of(stock_dgrad), (Y, W, X)),
    "wgrad": (blas(jaxconv.wgrad, W), blas_of(stock_wgrad), (X, Y, W)),
    "drop_in": (relu_of(drop_in), relu_of(stock), (X, W, 6)),
    "accelerate": (jaxconv.accelerate(jax.jit(relu_of(stock))), relu_of(stock), (X, W, 6)),
}
FUNCTIONS = REVERSE_ONLY | BOTH_MODES
ALL = (0, 1, 2)


def loss(f):
    return lambda *args: jnp.square(f(*args)).sum()


def penalty(f):
    return jax.grad(lambda *args: jnp.abs(jax.grad(loss(f))(*args)).sum(), ALL)


def scanned(f):
    def total(a, *rest):
        return lax.scan(lambda sum_, a: (sum_ + loss(f)(a, *rest), None), 0.0, jnp.stack([a, -a]))[
            0
        ]

    return jax.grad(total, ALL)


def looped(f):
    def run(a, *rest):
        def body(state):
            return state[0] + 1, state[1] + jax.grad(loss(f))(a + state[0], *rest)

        return lax.while_loop(lambda state: state[0] < 2, body, (0, a))[1]

    return run


REVERSE = {
    "grad": lambda f: jax.grad(loss(f), ALL),
    "penalty": penalty,
    "jacrev": lambda f: jax.jacrev(f, ALL),
    "hessian": lambda f: jax.hessian(loss(f), (0, 1)),
    "remat": lambda f: jax.grad(loss(jax.checkpoint(f)), ALL),
    "scan": scanned,
    "while": looped,
}
FORWARD = {
    "jvp": lambda f: lambda *args: jax.jvp(f, args, tuple(arg + 1 for arg in args)),
    "jvp_of_addend": lambda f: lambda a, b, c: jax.jvp(functools.partial(f, a, b), (c,), (c,)),
    "jacfwd": lambda f: jax.jacfwd(f, ALL),
    "linearize": lambda f: lambda *args: jax.linearize(f, *args)[1](*args),
}


def check(transform, name, arguments=None):
    ours, theirs, shapes = FUNCTIONS[name]
    arguments = arguments or list(map(jnp.asarray, integers(0, *shapes)))
    compiled = jax.jit(transform(ours)).lower(*arguments)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(transform(theirs))(*map(np.asarray, arguments))
    assert_trees_exact(compiled.compile()(*arguments), expected)
    assert calls_in(compiled.as_text())
    return compiled.as_text()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("transform", REVERSE)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_reverse_mode(name, transform):
    check(REVERSE[transform], name)


@pytest.mark.parametrize("transform", FORWARD)
@pytest.mark.parametrize("name", BOTH_MODES)
def test_forward_mode(name, transform):
    check(FORWARD[transform], name)


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("name", ["fprop", "dgrad", "wgrad"])
def test_linear_transpose(name, index):
    def transform(f):
        def transposed(a, b, c):
            def linear(operand, c):
                return f(a, operand, c) if index else f(operand, b, c)

            return jax.linear_transpose(linear, (a, b)[index], c)(c)

        return transposed

    check(transform, name)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_without_jit(name):
    ours, theirs, shapes = FUNCTIONS[name]
    arguments = integers(0, *shapes)
    with jax.disable_jit():
        gradients = jax.grad(loss(ours), ALL)(*arguments)
    assert_trees_exact(gradients, jax.jit(jax.grad(loss(theirs), ALL))(*arguments))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("switch", "weight"), [(jax.debug_nans, 0), (jax.debug_infs, 1e30)])
def test_jaxs_debugging_switches_name_the_pass(switch, weight, wrap):
    x, w = jnp.array([[1e30 if weight else np.inf]]), jnp.full((1, 1, 1), weight, np.float32)
    with switch(True):
        assert wrap(jaxconv.conv)(jnp.ones((1, 1)), jnp.ones((1, 1, 1))) == 1
        with pytest.raises(FloatingPointError, match="jaxconv's fprop"):
            wrap(jaxconv.conv)(x, w)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_tracer_leaks(name):
    with jax.check_tracer_leaks():
        check(REVERSE["grad"], name)


def mapped_arguments(shapes, *levels):
    """`levels` are pairs of in_axes and a size, the innermost first."""
    shapes = [list(np.atleast_1d(shape)) for shape in shapes]
    for in_axes, size in levels:
        for shape, axis in zip(shapes, in_axes, strict=True):
            if axis is not None:
                shape.insert(axis, size)
    return list(map(jnp.asarray, integers(0, *shapes)))


@pytest.mark.parametrize("in_axes", list(itertools.product([None, 1], repeat=3))[1:], ids=str)
@pytest.mark.parametrize("name", ["conv", "conv_transpose", "residual", "fprop", "dgrad", "wgrad"])
def test_vmap_is_one_call(backend, name, in_axes):
    arguments = mapped_arguments(FUNCTIONS[name][2], (in_axes, 3))
    text = check(lambda f: jax.vmap(f, in_axes), name, arguments)
    assert calls_in(text).total() == 1
    assert "while" not in text


@pytest.mark.sampled(5)
@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 0, 0), (0, 0, 0)], ids=str)
@pytest.mark.parametrize("name", ["conv", "conv_transpose", "drop_in", "accelerate"])
def test_mapped_gradients_are_one_call_per_pass(name, in_axes):
    arguments = mapped_arguments(FUNCTIONS[name][2], (in_axes, 20))
    for transform in (
        lambda f: jax.vmap(jax.grad(loss(f), ALL), in_axes),
        lambda f: jax.grad(loss(jax.vmap(f, in_axes)), ALL),
    ):
        text = check(transform, name, arguments)
        assert calls_in(text) == {"fprop": 1, "dgrad": 1, "wgrad": 1}
        assert "while" not in text


@pytest.mark.parametrize(
    "levels", list(itertools.permutations([(1, None, None), (None, 0, 0)])), ids=str
)
@pytest.mark.parametrize("name", ["conv", "wgrad"])
def test_nested_vmap(backend, name, levels):
    inner, outer = levels
    arguments = mapped_arguments(FUNCTIONS[name][2], (inner, 3), (outer, 2))
    check(lambda f: jax.grad(loss(jax.vmap(jax.vmap(f, inner), outer)), ALL), name, arguments)


@pytest.mark.parametrize("batch", ["2", "b"])
@pytest.mark.parametrize("name", ["conv", "conv_transpose", "drop_in", "accelerate"])
def test_export_round_trips(backend, name, batch):
    ours, _, (first, *rest) = FUNCTIONS[name]
    step = jax.jit(jax.value_and_grad(loss(ours), ALL))
    shapes = [(*jax.export.symbolic_shape(batch), *first[1:]), rest[0], (rest[1],)]
    export = jax.export.export(step, disabled_checks=jaxconv.export_checks())
    exported = export(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    assert len(calls_in(exported.mlir_module())) == 3
    restored = jax.export.deserialize(exported.serialize())
    for size in [2] if batch == "2" else [1, 5]:
        arguments = integers(0, (size, *first[1:]), *rest)
        assert_trees_exact(restored.call(*arguments), step(*arguments))


def test_the_passes_take_a_symbolic_batch():
    def round_trip(x, w):
        y = jaxconv.fprop(x, w, padding_mode="circular")
        return jaxconv.wgrad(jaxconv.dgrad(y, w, x.shape, beta=1, c=x), y, w.shape)

    x, w = integers(0, (3, 5, 4), (3, 4, 2))
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 5, 4"), x.dtype)
    export = jax.export.export(jax.jit(round_trip), disabled_checks=jaxconv.export_checks())
    assert_exact(export(symbolic, w).call(x, w), round_trip(x, w))
    with pytest.raises(ValueError, match="cannot extend the symbolic axes"):
        export(jax.ShapeDtypeStruct(jax.export.symbolic_shape("3, n, 4"), x.dtype), w)
