"""What XLA would merge, hoist, fold or slice is not done again and again by a kernel of ours."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import integers, lowered
from jax import lax
from programs import assert_like_stock, conv, enabled, kernels_in, normal, with_gradients

from jaxconv import accelerate, report

pytestmark = pytest.mark.uses_lax

X, W = normal(0, (2, 16, 16, 8), (3, 3, 8, 8))


def operations(function, *arrays):
    return [each.operation for each in report(accelerate(function), *arrays).rows]


def temporary_bytes(function, *arrays):
    return function.lower(*arrays).compile().memory_analysis().temp_size_in_bytes


def turned(step, h, turns=5):
    return lax.scan(lambda h, _: (step(h), None), h, length=turns)[0]


LOOPS = {
    "scan": turned,
    "while": lambda step, h: lax.while_loop(
        lambda state: state[0] < 3, lambda state: (state[0] + 1, step(state[1])), (0, h)
    )[1],
    "nested": lambda step, h: turned(jax.jit(lambda h: turned(step, h, 2)), h, 2),
    "in a call": lambda step, h: jax.jit(lambda h: turned(step, h))(h),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_layer_that_does_not_change_leaves_its_loop(name):
    def driven(h, x, w):
        return LOOPS[name](lambda h: jnp.tanh(conv(jax.nn.relu(conv(x, w)), w) / 64 + h / 2), h)

    assert_like_stock(driven, X, X, W)
    text = enabled(driven).lower(X, X, W).compile().as_text()
    assert text.count('custom_call_target="jaxconv') == 2
    assert text.split("\nENTRY")[1].count('custom_call_target="jaxconv') == 2


def test_the_gradient_of_a_loop_with_such_a_layer():
    def driven(h, x, w):
        return turned(lambda h: jnp.tanh((conv(x, w) + conv(h, w)) / 16), h)

    assert_like_stock(with_gradients(driven), X, X, W)


def test_a_loop_of_no_turn_runs_nothing():
    def idle(h, x, w):
        return turned(lambda h: conv(x, w) + h, h, 0)

    assert not kernels_in(accelerate(idle), X, X, W)


def test_steady_arithmetic_in_a_loop_is_left_to_xla():
    def driven(h, x, w):
        return turned(lambda h: conv(h, w) / 9 + jnp.sin(x) * jnp.exp(x / 4), h)

    assert operations(driven, X, X, W) == ["fprop + 2 steps"]


def test_a_maximum_that_leaves_a_loop_has_the_bits_of_its_operand():
    def gaps(h, x, w):
        def step(h):
            z = jnp.tanh(conv(x, w) / 8)
            peaks = lax.reduce_window(z, -np.inf, lax.max, (1, 2, 2, 1), (1, 1, 1, 1), "SAME")
            return jnp.sqrt(peaks - z + 0 * h)

        return turned(step, h)

    assert np.isfinite(enabled(gaps)(X, X, W)).all()


def against_a_target(x, w):
    return conv(x, w) - jax.nn.relu(conv(jnp.tanh(conv(np.asarray(X), W)), W))


@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: lambda x, w: turned(lambda x: f(x / 9, w), x)]
)
def test_layers_of_constants_are_computed_while_compiling(wrap):
    function = wrap(against_a_target)
    assert_like_stock(function, X, W)
    assert "stablehlo.convolution" not in lowered(accelerate(function), X, W)
    assert kernels_in(accelerate(function), X, W).total() == 1
    rows = report(accelerate(function), X, W).rows
    assert [each.runs for each in rows].count("constant") == 2


def test_on_a_gpu_xla_folds_them(cuda):
    rows = report(accelerate(against_a_target), X, W).rows
    assert sum("operands are constants" in each.reason for each in rows if each.runs == "lax") == 2


@pytest.mark.parametrize(("rows", "is_folded"), [(5000, True), (6000, False)])
def test_a_huge_result_is_not_made_a_constant(rows, is_folded):
    (row,) = report(accelerate(lambda: conv(jnp.ones((1, rows, 1000, 8)), W))).rows
    assert (row.runs == "constant") == is_folded


@pytest.mark.parametrize(
    ("part", "operation"),
    [
        (lambda y: y[:, -1], "fprop"),
        (lambda y: y[:, ::4, ::2], "fprop"),
        (lambda y: y[:, jnp.array([1, 5])], "fprop"),
        (lambda y: y[:, 1:], "fprop + 1 step"),
        (lambda y: y[..., :4] * y[..., 4:], "fprop + 1 step"),
    ],
)
def test_only_what_is_mostly_read_joins_a_tail(part, operation):
    def function(x, w):
        return part(jnp.tanh(conv(x, w)))

    assert operations(function, X, W) == [operation]
    assert_like_stock(function, X, W)


@pytest.mark.parametrize("count", [2, 3, 64])
def test_many_branches_are_not_stored(count):
    def distances(x, w):
        y = conv(x, w) + 1
        return [abs(y - n / 8).min((1, 2)) for n in range(count)]

    assert_like_stock(distances, *integers(0, X.shape, W.shape))
    assert temporary_bytes(enabled(distances), X, W) < (2.5 if count == 2 else 1.5) * X.nbytes


@pytest.mark.parametrize(
    ("shape", "operation"),
    [((100, 3, 32), "fprop"), ((100, 8, 32), "fprop + 1 sum"), ((60, 3, 32), "fprop + 1 sum")],
)
def test_many_tiny_samples_are_summed_by_xla(shape, operation):
    assert operations(lambda x, w: conv(x, w).sum(1), *normal(0, shape, (1, 32, 32))) == [operation]


def dense(x, w, matrix):
    return jnp.tanh(conv(x, w)) @ matrix


@pytest.mark.parametrize(("rows", "width", "layers"), [(8, 512, 1), (32, 512, 2), (8, 32, 2)])
def test_a_large_matrix_for_few_rows_stays_with_xla(rows, width, layers):
    assert len(operations(dense, *normal(0, (1, rows, 8), (3, 8, 128), (128, width)))) == layers


def test_a_dense_layers_gradient_is_not_transposed():
    gradient = jax.grad(lambda *arrays: jnp.square(dense(*arrays)).sum(), 2)
    arrays = normal(0, (1, 32, 8), (3, 8, 24), (24, 40))
    assert_like_stock(gradient, *arrays)
    assert "tensor<40x24xf32>" not in lowered(accelerate(gradient), *arrays)


@pytest.mark.parametrize("window", [(1, 2, 1, 1), (1, 1, 2, 1), (1, 2, 1, 1, 1), (1, 2, 1, 2, 1)])
def test_pooling_along_some_axes_needs_no_transposes(window):
    def pooled(x):
        return lax.reduce_window(x, -np.inf, lax.max, window, window, "VALID")

    step, (x,) = with_gradients(pooled), normal(0, (2, *[12] * (len(window) - 2), 16))
    assert_like_stock(step, x)
    assert kernels_in(accelerate(step), x) == {"max_pool": 1, "max_pool_gradient": 1}
    assert "stablehlo.transpose" not in lowered(accelerate(step), x)


def test_a_sum_in_two_steps_is_one_sum_of_a_tail():
    def total(x, w):
        return conv(x, w).sum(0).transpose(2, 0, 1)[None].sum(0).sum((1, 2))

    assert operations(total, X, W) == ["fprop + 1 sum"]
    assert_like_stock(total, X, W)
