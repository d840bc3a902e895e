"""What `autotune` finds, keeps and drops. Which kernel is the fastest is not tested."""

import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_exact, calls_in, lowered, output_of, spoil, three_passes
from flax import nnx

import jaxconv
import jaxconv.nnx
from jaxconv._lowering.trials import samples, trial
from jaxconv._runtime import store
from jaxconv._tools.case import Case

pytestmark = pytest.mark.uses_lax

CASE = Case.parse("2x10x7x6 k2x3 o10 s2 p1")
X, W, DY = CASE.integers()
conv = functools.partial(jaxconv.conv, **CASE.options)


@pytest.fixture(autouse=True)
def _forget_lowerings():
    yield
    jax.clear_caches()


@pytest.fixture
def favour(monkeypatch):
    """Makes the named candidates the fastest, the first most of all."""

    def set_clock(*names):
        def take_turns(calls, *_):
            return {
                name: [1e-6 * (1 + names.index(name)) if name in names else 1] for name in calls
            }

        monkeypatch.setattr(trial, "_take_turns", take_turns)

    return set_clock


@pytest.fixture
def no_trials(monkeypatch):
    def run(_subject, _device, algorithms, judge):
        return trial.Outcome({key: [1.0] for key in algorithms} | {"xla": [2.0]}, {})

    monkeypatch.setattr(trial, "run", run)


def algorithms_in(function, *args):
    return re.findall(r'algorithm = "(.*?)"', lowered(function, *args))


def test_every_candidate_of_every_pass_is_timed(backend, capsys):
    able = jaxconv.explain(X, W, **CASE.options)
    results = jaxconv.autotune(conv, X, W)
    assert [each.problem.split()[0] for each in results] == ["fprop", "dgrad", "wgrad"]
    for each in results:
        names = getattr(able, each.problem.split()[0]).able
        assert each.seconds.keys() | each.dropped.keys() == set(names)
        assert each.dropped.keys() <= {"xla"}
        assert each.algorithm == "xla" or each.seconds[each.algorithm] * 0.98 <= min(
            each.seconds.values()
        )
    assert "| 3/3 [" in capsys.readouterr().err
    for result, expected in zip(three_passes(CASE, X, W, DY), CASE.expected(X, W, DY), strict=True):
        assert_exact(result, expected)


@pytest.mark.sampled(3)
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float64, np.int8])
def test_only_cuda_measures_unasked_and_it_drops_nothing(backend, monkeypatch, dtype):
    monkeypatch.setenv("JAXCONV_AUTOTUNE", "on")
    jax.clear_caches()
    arrays = CASE.integers(dtype)
    for result, expected in zip(three_passes(CASE, *arrays), CASE.expected(*arrays), strict=True):
        assert_exact(result, expected)
    measured = [key.problem.split()[0] for key in store.winners()]
    if (backend.backend, dtype) != ("gpu", np.int8):  # XLA has no such convolution to compare with
        assert measured == ([] if backend.backend == "cpu" else ["fprop", "dgrad", "wgrad"])


def test_later_traces_use_the_winners(favour):
    jitted = jax.jit(conv)
    assert "auto" in jitted.lower(X, W).as_text()
    favour("im2col")
    jaxconv.autotune(conv, X, W)
    assert 'algorithm = "im2col"' in jitted.lower(X, W).as_text()
    assert algorithms_in(jax.grad(lambda x, w: conv(x, w).sum(), (0, 1)), X, W) == ["im2col"] * 2
    assert algorithms_in(jax.vmap(conv, (0, None)), X, W) == ["im2col"]
    choice = jaxconv.explain(X, W, **CASE.options).wgrad
    assert (choice.algorithm, choice.reason[:17]) == ("im2col", "autotune measured")

    assert algorithms_in(conv, X[:1], W) == ["auto"]
    assert algorithms_in(functools.partial(conv, precision="highest"), X, W) == ["auto"]
    assert algorithms_in(functools.partial(conv, algorithm="direct"), X, W) == ["direct"]


def test_a_layout_that_the_cpu_keeps_has_winners_of_its_own(favour):
    x, w = np.ones((2, 20, 4, 32), np.float32), np.ones((20, 1, 3, 3), np.float32)
    first = functools.partial(jaxconv.conv, groups=20, layout="channels_first")
    favour("depthwise/rows")
    jaxconv.autotune(first, x, w)
    assert algorithms_in(first, x, w) == ["depthwise/rows"]
    last = functools.partial(jaxconv.conv, groups=20)
    assert algorithms_in(last, x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0)) == ["auto"]


def test_a_winner_gives_way_on_shards_that_it_cannot_run(favour):
    case = Case.parse("1x4x16x2 k3 p1")
    x, w, _ = case.integers()
    favour("implicit_gemm/rows")
    jaxconv.autotune(jaxconv.conv, x, w)
    assert algorithms_in(jaxconv.conv, x, w) == ["implicit_gemm/rows"]
    mesh = jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Auto,))
    narrow = jax.device_put(x, jax.NamedSharding(mesh, jax.P(None, None, "a")))
    assert_exact(jax.jit(jaxconv.conv)(narrow, w), jaxconv.conv(x, w))


def test_xla_can_win_but_not_in_an_exported_program(favour):
    favour("xla")
    jaxconv.autotune(conv, X, W)
    assert "stablehlo.convolution" in lowered(conv, X, W)
    assert jaxconv.explain(X, W, **CASE.options).dgrad.algorithm == "xla"
    exported = jax.export.export(jax.jit(conv), disabled_checks=jaxconv.export_checks())(X, W)
    assert calls_in(exported.mlir_module()) == {"fprop": 1}


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8])
def test_a_wrong_candidate_is_dropped_however_fast(favour, monkeypatch, dtype):
    spoil(monkeypatch, "im2col")
    favour("im2col", "direct")
    with pytest.warns(UserWarning, match="dropped im2col .* from the direct kernel"):
        results = jaxconv.autotune(conv, X.astype(dtype), W.astype(dtype))
    assert {(each.algorithm, "im2col" in each.dropped) for each in results} == {("direct", True)}


def test_the_distance_allows_one_rounding_and_no_more():
    sums = np.random.default_rng(0).standard_normal(10_000).astype(np.float32)

    def distance(result):
        return samples.compare(result, result, sums)[0]

    assert distance(sums.astype(jnp.bfloat16)) == 0
    assert distance((sums / 3).astype(jnp.bfloat16) * jnp.bfloat16(3)) > 1e-5
    assert not distance(np.where(sums > 3, np.nan, sums)) <= 1
    assert [samples.compare(sums, again, sums)[1] for again in (sums, sums[::-1])] == [True, False]


def test_retune_replaces_the_winners(favour):
    favour("im2col")
    jaxconv.autotune(conv, X, W)
    favour("direct")
    assert {each.algorithm for each in jaxconv.autotune(conv, X, W)} == {"im2col"}
    assert {each.algorithm for each in jaxconv.retune(conv, X, W)} == {"direct"}
    assert algorithms_in(conv, X, W) == ["direct"]


def test_native_takes_the_fastest_of_our_own(favour):
    native = functools.partial(conv, algorithm="native")
    assert algorithms_in(native, X, W) == ["auto"]
    favour("xla", "im2col")
    jaxconv.autotune(conv, X, W)
    assert algorithms_in(native, X, W) == ["im2col"]
    with pytest.raises(
        ValueError, match=r"'native' cannot run this fprop\. On cpu, .* no kernels for int32"
    ):
        native(X.astype(np.int32), W.astype(np.int32))


@pytest.mark.usefixtures("x64", "no_trials")
@pytest.mark.parametrize(
    ("dtype", "precision", "tried"),
    [(np.float32, None, True), (np.float32, "highest", False), (np.float64, None, False)],
)
def test_winograd_is_tried_only_where_auto_may_use_it(dtype, precision, tried):
    x, w = np.ones((1, 8, 8, 4), dtype), np.ones((3, 3, 4, 4), dtype)
    results = jaxconv.autotune(jaxconv.conv, x, w, precision=precision)
    assert ("winograd" in results[0].seconds) == tried


@pytest.mark.usefixtures("no_trials")
def test_convolutions_are_found_under_any_transformation():
    def model(x, w, name):
        assert name == "static"
        stock = jaxconv.accelerate(jnp.convolve, algorithm="native")(x[0, 0, 0], w[0, 0, 0, :2])
        looped = jax.lax.scan(lambda c, _: (jaxconv.conv(c, w[..., :6]), None), x, length=2)[0]
        return stock, looped, conv(x, w), conv(x + 1, w), conv(x, w, algorithm="direct", flip=True)

    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in (X, W)]
    assert (
        len(jaxconv.autotune(jax.jit(model, static_argnames="name"), *shapes, name="static")) == 9
    )


@pytest.mark.usefixtures("no_trials")
def test_a_module_is_not_changed():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(jaxconv.nnx.Conv(6, 4, (2, 2), rngs=rngs), nnx.BatchNorm(4, rngs=rngs))

    def step(model, x):
        model(x)

    for arguments in ((model, X), (model.__call__, X), (step, model, X), (nnx.jit(step), model, X)):
        assert len(jaxconv.autotune(*arguments)) == 3
    assert not model.layers[1].mean[...].any()


def test_misuse_is_explained():
    with pytest.raises(TypeError, match="fn must be callable"):
        jaxconv.autotune(X, W)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: jaxconv.autotune(conv, x, W))(X)
    with pytest.warns(UserWarning, match="accelerate"):
        assert jaxconv.autotune(jnp.convolve, X.ravel(), W.ravel()) == []


def test_winners_outlive_the_process_and_are_not_timed_again(favour, monkeypatch, autotune_file):
    favour("im2col")
    jaxconv.autotune(conv, X, W)
    code = f"import jaxconv, numpy; print(jaxconv.explain(numpy.ones({X.shape}), "
    code += f"numpy.ones({W.shape}), stride=2, padding=1).fprop)"
    assert output_of("-c", code).startswith("im2col, because autotune")
    assert "is estimated" in output_of("-c", code, JAXCONV_ISA="baseline")

    monkeypatch.delattr(trial, "run")
    assert {each.algorithm for each in jaxconv.autotune(conv, X, W)} == {"im2col"}

    document = json.loads(autotune_file.read_text())
    (builds,) = document["winners"].values()
    (problems,) = builds.values()
    problem = "fprop float32 x=2x10x7x6 w=2x3x6x10 y=2x6x4x10 stride=2x2 dilation=1x1 pads=1:1,1:1"
    assert document["version"] == 1
    assert problems[f"{problem} groups=1 zeros"] == {"algorithm": "im2col", "seconds": 1e-6}
    builds["another build"] = builds.pop(next(iter(builds)))
    autotune_file.write_text(json.dumps(document))
    assert algorithms_in(lambda x, w: conv(x, w), X, W) == ["auto"]


def test_a_winner_that_cannot_run_is_ignored(favour, autotune_file):
    favour("im2col")
    jaxconv.autotune(conv, X, W)
    autotune_file.write_text(autotune_file.read_text().replace("im2col", "depthwise"))
    with pytest.warns(UserWarning, match="names 'depthwise' .* cannot run"):
        assert_exact(conv(X, W), CASE.expected(X, W, DY)[0])


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b'{"version": 1, "winners": {"cpu": {"bu',
        b"\xff\xfe\x00",
        b"[]",
        b'{"version": 2, "winners": {}}',
        b'{"version": 1}',
        b'{"version": 1, "winners": {"a": {"b": {"c": {"algorithm": 3, "seconds": 1}}}}}',
    ],
)
def test_a_bad_file_is_warned_about_and_kept(favour, autotune_file, content):
    autotune_file.parent.mkdir(parents=True)
    autotune_file.write_bytes(content)
    favour("im2col")
    with pytest.warns(UserWarning, match="autotune.json .* left as it is"):
        jaxconv.autotune(conv, X, W)
    assert autotune_file.read_bytes() == content
    assert algorithms_in(conv, X, W) == ["im2col"]


def test_a_folder_that_cannot_be_made_costs_only_a_warning(favour, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXCONV_AUTOTUNE_FILE", str(tmp_path / "file" / "winners.json"))
    favour("im2col")
    with pytest.warns(UserWarning, match="cannot be written"):
        jaxconv.autotune(conv, X, W)
    assert algorithms_in(conv, X, W) == ["im2col"]


def test_a_failed_write_leaves_the_old_file(autotune_file, monkeypatch):
    store.remember(store.Key("a", "b", "old"), store.Winner("direct", 1))
    before = autotune_file.read_bytes()

    def full_disk(_):
        raise OSError("no space left")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.warns(UserWarning, match="no space left"):
        store.remember(store.Key("a", "b", "new"), store.Winner("direct", 1))
    assert autotune_file.read_bytes() == before
    assert [each for each in autotune_file.parent.iterdir() if each.suffix != ".lock"] == [
        autotune_file
    ]


WRITERS = """
import multiprocessing
from jaxconv._runtime import store

def write(name):
    for index in range(40):
        store.remember(store.Key(name, "build", str(index)), store.Winner("direct", 1))
        assert store.Key(name, "build", "0") in store.winners()

processes = [multiprocessing.get_context("fork").Process(target=write, args=n) for n in "abcd"]
[each.start() for each in processes]
print([each.join() or each.exitcode for each in processes])
"""


def test_processes_that_write_at_once_lose_nothing():
    assert output_of("-W", "error::UserWarning", "-c", WRITERS) == "[0, 0, 0, 0]\n"
    assert len(store.winners()) == 160
