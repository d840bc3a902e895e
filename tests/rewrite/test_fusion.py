"""What the rewrite fuses gives the values and the gradients of the program as it was written."""

import functools
import re

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from blocks import ACTIVATIONS, JOINS, NORMS, block, perturbed
from checks import assert_trees_exact, calls_in, integers, lowered
from flax import linen
from jax import lax
from programs import assert_close, check, conv, kernels_in, large_sums_in, normal, with_gradients

import jaxconv
import jaxconv.linen
from jaxconv import accelerate
from jaxconv._rewrite import hook
from jaxconv._runtime import backends
from jaxconv._tools.count import traffic


@pytest.mark.parametrize(("norm", "activation"), list(zip(NORMS, [*ACTIVATIONS][1:], strict=False)))
def test_no_sum_of_a_normalisation_is_left_to_xla(norm, activation):
    function, *arguments = block("conv", norm, "residual", activation, "biased")
    check(function, *arguments)
    assert not large_sums_in(with_gradients(accelerate(function)), *arguments)


@pytest.mark.parametrize("norm", ["batch", "group", "instance"])
def test_the_sums_come_out_of_fprop_and_dgrad(norm):
    function, *arguments = block("conv", norm, "relu", "conv", shape=(2, 12, 12, 32))
    with hook.rerouting("auto"):
        kernels = kernels_in(with_gradients(function), *arguments)
    assert kernels == {"fused_fprop": 1, "fprop": 1, "fused_dgrad": 1, "dgrad": 1, "wgrad": 2}


@pytest.mark.parametrize("policy", [None, jax.checkpoint_policies.dots_saveable])
def test_a_checkpoint_policy_sees_the_convolution(policy):
    function = accelerate(jax.checkpoint(normalised, policy=policy))
    text = lowered(jax.grad(loss(function), 1), *normal(0, *ARGUMENTS))
    assert calls_in(text)["fprop"] == (1 if policy else 2)


@pytest.mark.parametrize("norm", ["batch", "group", "layer"])
def test_normalisation_before_a_convolution(norm):
    # With AVX-512, the activation is a program too.
    programs = 1 + (backends.CPU.module.current_isa() == "avx512")
    kernels = check(*block(norm, "silu", "biased", "residual"))
    assert kernels == {"program": programs, "fused_fprop": 1}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("step", [*ACTIVATIONS, *JOINS])
def test_inference_is_one_kernel(step):
    function, *arguments = block("biased", "running", "residual", step, "residual")
    assert check(function, *arguments) == {"fused_fprop": 1}
    *_, last = re.findall(
        r"stablehlo\.(\w+)", lowered(accelerate(function), *arguments).split("return")[0]
    )
    assert last == "custom_call"


def frozen(x, w, gamma, beta):
    return jax.nn.silu((conv(x, w) - beta) * gamma + 1)


def test_a_scaled_convolution_can_be_transposed():
    x, w, gamma, dy = integers(0, *ARGUMENTS[:3], (2, 5, 6, 6))

    def transposed(wrap):
        return jax.linear_transpose(wrap(lambda x: conv(x, w) * gamma), x)(dy)

    assert_trees_exact(transposed(accelerate), transposed(lambda f: f))


@pytest.mark.parametrize(
    ("x_spec", "w_spec"),
    [
        (jax.P("data"), jax.P()),
        (jax.P(None, None, "data"), jax.P()),
        (jax.P(None, None, None, "data"), jax.P(None, None, "data")),
        (jax.P(), jax.P(None, None, None, "data")),
    ],
    ids=["batch", "pixels", "inputs", "outputs"],
)
def test_a_scale_follows_its_shards(x_spec, w_spec):
    def function(x, w, gamma, beta):
        return jax.nn.relu(conv(x, w) * gamma + beta)

    x, w, *rest = arrays = integers(0, *ARGUMENTS)
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    expected = function(*arrays)
    with jax.set_mesh(mesh):
        sharded = jax.device_put(x, x_spec), jax.device_put(w, w_spec)
        assert_trees_exact(jax.jit(accelerate(function))(*sharded, *rest), expected)


def test_a_planar_layer_keeps_its_layout():
    def function(x, w, gamma):
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=6)
        return jax.nn.relu(y * gamma[:, None, None] - 1)

    arrays = integers(0, (2, 6, 9, 40), (6, 1, 3, 3), 6)
    with jax.checking_leaks():
        assert check(function, *arrays) == {"fprop": 1}
    assert "channels_first = true" in lowered(accelerate(function), *arrays)


@pytest.mark.needs("cuda_build")
def test_what_is_fused_goes_by_the_platform_that_it_is_lowered_for(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    arrays, function = normal(0, *ARGUMENTS), accelerate(normalised, algorithm="native")
    texts = (lowered(function, *arrays, platform=each) for each in ("cpu", "cuda"))
    on_cpu, on_cuda = (set(re.findall(r"@jaxconv_(\w+)_v", each)) for each in texts)
    assert (on_cpu, on_cuda) == ({"fused_fprop", "program", "max_pool"}, {"fprop"})


def test_dense_layers_on_an_image_are_pointwise_convolutions():
    def function(x, w, up, down):
        y = conv(x, w)
        return y + jax.nn.gelu(y @ up + up[0]) @ down, y.mean((1, 2)) @ up

    kernels = check(function, *(arrays := normal(0, *ARGUMENTS[:2], (6, 9), (9, 6))))
    assert kernels == {"fused_fprop": 3}
    assert lowered(with_gradients(accelerate(function)), *arrays).count("dot_general") == 3


@pytest.mark.sampled(4)
@pytest.mark.parametrize("seed", range(48))
def test_generated_blocks(seed):
    rng = np.random.default_rng(seed)
    kinds = [["conv", "biased"], list(NORMS), ["residual", "gate"], list(ACTIVATIONS)]
    steps = [str(rng.choice(kinds[each])) for each in rng.integers(0, 4, rng.integers(2, 6))]
    steps.insert(rng.integers(len(steps)), "biased")
    sizes = rng.integers(3, 9, rng.integers(1, 4))
    shape = (int(rng.integers(1, 4)), *map(int, sizes), int(rng.choice([4, 6, 16, 34])))
    check(*block(*steps, shape=shape), tolerance=2e-4)


@pytest.mark.parametrize("norm", ["batch", "layer"])
def test_bfloat16_stays_narrow(norm):
    steps = "conv", norm, "residual", "silu"
    function, variables, x = block(*steps, dtype=jnp.bfloat16)
    kernels = check(function, variables, x, tolerance=3e-2)
    assert kernels == {"fused_fprop": 1, "program": 1}
    text = lowered(with_gradients(accelerate(function)), variables, x)
    assert not re.search(r"@jaxconv_\w+\(.*x(30|90|6)x20xf32", text)


@pytest.mark.parametrize(
    "activation",
    [
        jnp.tanh,
        jax.nn.gelu,
        functools.partial(jax.nn.gelu, approximate=False),
        jax.nn.mish,
        lax.erf,
    ],
    ids=["tanh", "gelu", "exact gelu", "mish", "erf"],
)
def test_no_step_of_a_derivative_is_left_to_xla(activation):
    """Releases of JAX write these in different primitives."""

    def step(x, w, dy):
        y, pullback = jax.vjp(lambda x: conv(activation(conv(x, w)), w), x)
        return y, *pullback(dy)

    x, w, dy = normal(0, (2, 12, 12, 16), (3, 3, 16, 16), (2, 12, 12, 16))
    program = jax.jit(accelerate(step)).lower(x, w, dy).compile()
    assert_close(program(x, w / 6, dy), step(x, w / 6, dy))
    launches = traffic.launches(program.as_text())
    assert [each.is_ours for each in launches if each.bytes >= 2 * x.nbytes] == [True] * 4


def test_a_function_is_not_known_by_its_name():
    @jax.custom_jvp
    def exp_neg_sq(x):
        return x + 1

    x, w = normal(0, (2, 12, 12, 16), (3, 3, 16, 16))
    exp_neg_sq.defjvps(lambda tangent, *_: tangent)
    assert_close(jax.jit(accelerate(lambda x: exp_neg_sq(conv(x, w))))(x), conv(x, w) + 1)


def test_our_own_layers_are_followed_too():
    assert check(*block("biased", "batch", "relu", layers=jaxconv.linen)) == {"fused_fprop": 1}


@pytest.mark.parametrize("mapped_inside", [True, False])
def test_equinox_with_channels_first(mapped_inside):
    layers = [
        equinox.nn.Conv2d(4, 8, 3, key=jax.random.key(0)),
        equinox.nn.GroupNorm(2, 8),
        equinox.nn.Lambda(jax.nn.silu),
        equinox.nn.MaxPool2d(2, 2),
    ]
    params, static = equinox.partition(equinox.nn.Sequential(layers), equinox.is_array)

    def apply(params, x, wrap=lambda f: f):
        return jax.vmap(wrap(lambda x: equinox.combine(params, static)(x)))(x)

    arguments = perturbed(params), *normal(0, (3, 4, 8, 8))
    ours = accelerate(apply) if mapped_inside else functools.partial(apply, wrap=accelerate)
    assert_close(*(jax.jit(with_gradients(each))(*arguments) for each in (ours, apply)))
    # The variance and the result share the centred image, so programs compute both.
    assert kernels_in(ours, *arguments) == {"fused_fprop": 1, "program": 2, "max_pool": 1}


def as_keras(y, gamma, beta):
    mean = y.mean((0, 1, 2), keepdims=True)
    variance = jnp.square(y).mean((0, 1, 2), keepdims=True) - jnp.square(mean)
    inverse = lax.rsqrt(variance + 1e-3) * gamma
    return y * inverse + (-mean * inverse + beta)


def as_haiku(y, gamma, beta):
    mean, variance = jnp.mean(y, -1, keepdims=True), jnp.var(y, -1, keepdims=True)
    inverse = jnp.broadcast_to(gamma, y.shape) * lax.rsqrt(variance + 1e-5)
    return inverse * (y - jnp.broadcast_to(mean, y.shape)) + jnp.broadcast_to(beta, y.shape)


def as_typed(y, gamma, beta):
    centred = y - y.mean((1, 2), keepdims=True)
    return beta + gamma * (centred / jnp.sqrt((centred**2).mean((1, 2), keepdims=True) + 1e-5))


ARGUMENTS = (2, 5, 6, 4), (3, 3, 4, 6), (6,), (6,)


@pytest.mark.parametrize("norm", [as_keras, as_haiku, as_typed])
def test_other_spellings(norm):
    def function(x, w, *params):
        z = norm(conv(x, w), *params)
        return jax.nn.sigmoid(z) * z

    kernels = check(function, *normal(0, *ARGUMENTS))
    assert kernels["fused_fprop"] == 1
    assert not large_sums_in(with_gradients(accelerate(function)), *normal(0, *ARGUMENTS))


def normalised(x, w, gamma, beta):
    return linen.max_pool(jax.nn.silu(as_typed(conv(x, w), gamma, beta)), (2, 2))


def loss(f):
    return lambda *args: jnp.square(f(*args)).mean()


TRANSFORMS = {
    "second_derivative": lambda f: jax.grad(loss(jax.grad(loss(f), 1)), (0, 2)),
    "hessian": lambda f: jax.hessian(loss(f), 2),
    "jvp": lambda f: lambda *args: jax.jvp(f, args, args),
    "transposed_vjp": lambda f: lambda *a: jax.linear_transpose(jax.vjp(f, *a)[1], f(*a))(a),
    "vmap_of_grad": lambda f: (
        lambda x, *a: jax.vmap(lambda x: jax.grad(loss(f), 1)(x[None], *a))(x)
    ),
    "grad_of_vmap": lambda f: jax.grad(
        loss(lambda x, w, g, b: jax.vmap(lambda g: f(x, w, g, b))(w[0, 0])), 1
    ),
    "remat": lambda f: jax.grad(loss(jax.checkpoint(f)), (0, 1, 2, 3)),
}


@pytest.mark.parametrize("function", [normalised, frozen])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(name, function):
    arrays = normal(0, *ARGUMENTS)
    ours, theirs = (jax.jit(TRANSFORMS[name](f)) for f in (accelerate(function), function))
    assert_close(ours(*arrays), theirs(*arrays), 1e-4)


NESTINGS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "scan": lambda f: (
        lambda x, *a: lax.scan(lambda _, x: (None, f(x, *a)), None, jnp.stack([x, -x]))[1]
    ),
    "cond": lambda f: lambda *a: lax.cond(a[2][0] > 9, lambda *a: normalised(*a) * 0, f, *a),
}


@pytest.mark.parametrize("name", NESTINGS)
def test_blocks_are_found_inside(name):
    assert check(NESTINGS[name](normalised), *normal(0, *ARGUMENTS))["fused_fprop"] >= 1


def test_it_does_not_matter_where_the_gradient_is_taken():
    arrays, gradient = normal(0, *ARGUMENTS), jax.grad(loss(normalised), 1)
    assert_close(jax.jit(accelerate(gradient))(*arrays), jax.jit(gradient)(*arrays))
    kernels = kernels_in(accelerate(gradient), *arrays)
    assert kernels == kernels_in(jax.grad(loss(accelerate(normalised)), 1), *arrays)
    assert kernels["fused_fprop"] == 1


def test_without_jit_and_with_an_effect():
    seen = []

    def function(x, w, gamma, beta):
        y = conv(x, w) + beta
        jax.debug.callback(seen.append, y)
        return jax.nn.relu(as_keras(y, gamma, beta)).sum()

    arrays = normal(0, *ARGUMENTS)
    assert_close(*(jax.grad(each, 1)(*arrays) for each in (accelerate(function), function)))
    assert_close(*seen)


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_a_sharded_batch_is_not_gathered(kind):
    def function(x, w, gamma, beta):
        return linen.max_pool(jax.nn.relu(as_keras(conv(x, w), gamma, beta)), (2, 2))

    x, *params = normal(0, (8, 5, 6, 4), *ARGUMENTS[1:])
    axis_type = getattr(jax.sharding.AxisType, kind.replace("Manual", "Auto"))
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))
    functions = [accelerate(function), function]
    if kind == "Manual":
        specs = {"in_specs": (jax.P("data"), *[jax.P()] * 3), "out_specs": jax.P("data")}
        functions = [jax.shard_map(each, mesh=mesh, **specs) for each in functions]
    with jax.set_mesh(mesh):
        arrays = jax.device_put(x, jax.P("data")), *jax.device_put(params, jax.P())
        ours, theirs = (jax.jit(jax.grad(loss(f), (0, 1, 2, 3))) for f in functions)
        assert_close(ours(*arrays), theirs(*arrays))
        text = ours.lower(*arrays).compile().as_text()
    assert "all-gather" not in text
    assert "jaxconv_fused_max_pool_gradient" in text
    assert "jaxconv_fused_fprop" in text


@pytest.mark.uses_lax
def test_other_platforms_get_plain_xla():
    arrays = normal(0, *ARGUMENTS)
    text = lowered(jax.grad(loss(accelerate(normalised)), 1), *arrays, platform="tpu")
    assert "@jaxconv" not in text


def test_a_loop_inside_shard_map_is_fused():
    def steps(x, w, gamma):
        def step(x, _):
            return jax.nn.relu(as_keras(conv(x, w), gamma, 1)), None

        return lax.scan(step, x, length=2)[0]

    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu"))
    x, *params = normal(0, (4, 5, 6, 4), (3, 3, 4, 4), 4)
    with jax.set_mesh(mesh):
        shared = jax.shard_map(
            steps, in_specs=(jax.P("data"), jax.P(), jax.P()), out_specs=jax.P("data")
        )
        arrays = jax.device_put(x, jax.P("data")), *jax.device_put(params, jax.P())
        ours, theirs = (jax.jit(jax.grad(loss(f), (0, 1, 2))) for f in (accelerate(shared), shared))
        assert_close(ours(*arrays), theirs(*arrays), 1e-4)
        assert kernels_in(ours, *arrays)["fused_fprop"] == 1


def test_a_loss_keeps_the_zeros_of_its_gradient():
    x, w = normal(0, *ARGUMENTS[:2])
    gradient = jax.grad(accelerate(lambda x: jnp.square(conv(x, w)).sum()))(x.at[:, 1:].set(0))
    assert gradient[:, 2].all()
    assert not gradient[:, 3:].any()


def test_a_constant_image_normalises_to_exactly_zero():
    def function(x, w, gamma):
        return as_typed(conv(x, w), gamma, 0)

    arrays = jnp.full((2, 8, 8, 1), 1000.3), jnp.ones((1, 1, 1, 6)), jnp.full(6, 0.7)
    assert not jax.jit(accelerate(function))(*arrays).any()


def test_xla_computes_an_operand_of_a_pass_and_of_a_program_once():
    def both(a, b, w):
        joined = jnp.concatenate([jnp.flip(a, 1), b], -1)
        return conv(joined, w), jnp.square(joined).sum((0, 1, 2))

    arrays = jnp.ones((2, 8, 8, 8)), jnp.ones((2, 8, 8, 8)), jnp.ones((3, 3, 16, 16))
    assert check(both, *arrays) == {"fprop": 1, "program": 1}
    compiled = jax.jit(accelerate(both)).lower(*arrays).compile().as_text()
    assert compiled.count(" concatenate(") == 1
