"""The benchmark command works. What it measures is not tested."""

import dataclasses
import json

import numpy as np
import pytest
from checks import python
from flax import nnx

import jaxconv
from jaxconv._tools.bench import contenders, layers, measure, random_layers, timers
from jaxconv._tools.case import Case

HEADER = layers.DEFAULT_FILE.read_text().splitlines()[0]
ROWS = [
    "plain,dense,2,2,9x8,4,6,3x2,2,1,1,2,0",
    "line,dense,2,2,11,3,3,3,1,2,2,1,0",
    "up,transposed,1,1,3x4x3,4,2,3x3x3,2,1,1,1,1",
    "grouped_up,transposed,2,2,5,4,6,4,2,1,1,2,1",
]


def write(path, *lines):
    path.write_text("\n".join(lines) + "\n")
    return path


@pytest.mark.parametrize(
    "peers", [["jax"], pytest.param(["jax", "torch"], marks=pytest.mark.needs("torch"))], ids=str
)
def test_the_command_reports_every_layer(tmp_path, peers):
    csv, output = write(tmp_path / "layers.csv", HEADER, *ROWS), tmp_path / "results.json"
    options = ["--csv", csv, "--json", output, "--rounds", 1, "--peers", *peers]
    options += ["--chart", tmp_path / "chart.svg"]
    run = python("-m", "jaxconv", "bench", *options)
    assert run.returncode == 0, run.stderr
    assert "\ngrouped_up " in run.stdout
    assert "geometric mean" in run.stdout
    assert ">grouped_up</text>" in (tmp_path / "chart.svg").read_text()
    results = json.loads(output.read_text())
    assert [layer["name"] for layer in results["layers"]] == [row.split(",")[0] for row in ROWS]
    assert list(results["layers"][0]["seconds"]) == ["jaxconv", *peers]
    assert list(results["geometric_mean"]) == ["dense", "transposed", "all"]


def test_the_shipped_layers_have_the_right_sizes():
    by_name = {layer.name: layer for layer in layers.read(layers.DEFAULT_FILE, gpu=False)}
    assert by_name["resnet_stem"].case.y == (8, 112, 112, 64)
    assert (by_name["dcgan_up"].case.x, by_name["dcgan_up"].case.w) == (
        (16, 16, 16, 128),
        (4, 4, 128, 256),
    )
    assert layers.read(layers.DEFAULT_FILE, gpu=True)[0].case.x == (128, 56, 56, 64)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["name,family", "a,b"], "no column 'size'"),
        ([HEADER, ROWS[0], ROWS[1].replace("11", "many")], "line 3: .*'many'"),
        ([HEADER, "a,b,1,1,9,4,6,3,1,1,1,4,0"], "line 2: groups must divide"),
        ([HEADER, "a,b,1,1,2,4,6,3,1,0,1,1,0"], "line 2: .*empty"),
        ([HEADER, "", 'a,b,1,1,9,"1,000",6,3,1,0,1,1,0'], "line 3: in_channels .*'1,000'"),
        ([HEADER, "a,b,1,1,9,1.000,6,3,1,0,1,1,0"], "line 2: in_channels .*'1.000'"),
        ([HEADER, "a,b,1,1,9,1.54E+03,6,3,1,0,1,1,0"], "line 2: in_channels .*'1.54E"),
        ([HEADER, "a,b,1,1,9,1,024,6,3,1,0,1,1,0"], "line 2: it has more numbers"),
        ([HEADER, "a,b,1,1,9,4,6,3,1,0,1,1"], "line 2: it has 12 cells"),
        ([HEADER, "a,b,1,1,9,4,6,,1,0,1,1,0"], "line 2: kernel is empty"),
        ([HEADER, "a,b,1,1,9x9,4,6,3,1,0,1,1,0"], "line 2: size and kernel must have the same"),
        ([HEADER.replace("stride", "strides"), ROWS[0]], "line 1: .*'strides'.* if it is 'stride'"),
        ([HEADER + ",Size", ROWS[0] + ",3"], "two columns named 'size'"),
        (ROWS, "has no header"),
        ([], "has no header"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, lines, message):
    with pytest.raises(ValueError, match=message):
        layers.read(write(tmp_path / "layers.csv", *lines), gpu=False)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "sep=;\n" + text.replace(",", ";").replace(";2;", ";2,0;"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", " , ").replace("x", " X "),
        lambda text: text.replace(HEADER, HEADER.title().replace("_", " ")),
        lambda text: "Layers, by size\n,,\n" + text.replace("\n", "\n\n") + "# the end\n",
        lambda text: text.replace(",4,", ",4.0,").replace(",0\n", ",FALSE\n"),
        lambda text: text.replace(",4,", ",4.000e+00,").replace(",11,", ",1.1E+01,"),
        lambda text: text.replace("\n", ",,\n"),
        lambda text: text.replace(",1,1,", ",1,,").replace("\nline", f"\n{HEADER}\nline"),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, change):
    clean, changed = write(tmp_path / "clean.csv", HEADER, *ROWS), tmp_path / "changed.csv"
    changed.write_bytes(change(clean.read_text()).encode())
    assert layers.read(changed, gpu=False) == layers.read(clean, gpu=False)


def test_most_columns_are_optional(tmp_path):
    path = write(tmp_path / "short.csv", "kernel,size,in_channels,out_channels,notes", "3,9,4,6,hi")
    (layer,) = layers.read(path, gpu=True)
    assert (layer.name, layer.transposed) == ("1x9x4 k3 o6 s1 d1 p0 g1", False)


def test_a_model_needs_no_file(capsys):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        *(nnx.Conv(c, 4, (3,), s, rngs=rngs) for c, s in ((2, 2), (4, 1), (4, 1)))
    )
    results = jaxconv.benchmark(model, np.ones((2, 16, 2), np.float32))
    problems = [each["problem"] for each in results["layers"]]
    assert problems == ["2x16x2 k3 o4 s2 p0:1", "2x8x4 k3 p1"]
    assert problems[1] in capsys.readouterr().out
    with pytest.raises(ValueError, match="no convolution"):
        jaxconv.benchmark(abs, np.ones(3))


def test_random_layers_are_of_every_kind_and_the_worst_are_listed():
    drawn = list(random_layers.drawn(200, seed=1))
    kinds = {(each.case.rank, each.channels_first) for each, _ in drawn}
    assert (len(kinds), len({dtype for _, dtype in drawn})) == (6, 5)
    run = python("-m", "jaxconv", "bench", "--random", 1, "--rounds", 1)
    assert run.returncode == 0, run.stderr
    assert next(random_layers.drawn(1, seed=0))[0].name in run.stdout


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_lax_agrees_with_channels_first(dtype):
    layer = layers.Layer("", "", Case.parse("2x9x8x4 k3x2 o6 s2 g2"), channels_first=True)
    result = measure.measure(layer, dtype, ["jax"], "auto", rounds=1, timer=timers.Timer())
    assert len(result.seconds["jax"]) == (1 if dtype == "int8" else 3)


def test_a_problem_may_stand_for_a_layer():
    run = python(
        "-m", "jaxconv", "bench", "2x9x7x4 k3x2 s2x1 p1,0", "--rounds", 1, "--peers", "jax"
    )
    assert (run.returncode, run.stderr) == (0, "")
    with pytest.raises(ValueError, match="equal zeros at both ends"):
        layers.Layer.of_problem("2x9x4 k3 pCAUSAL")


def test_an_unknown_name_lists_the_known_ones():
    run = python("-m", "jaxconv", "bench", "resnet", "--peers")
    assert run.returncode == 1
    assert "no layer or family is named 'resnet'; there are: dense3x3" in run.stderr


def test_a_wrong_result_is_not_timed(tmp_path, monkeypatch):
    def negated(layer, arrays):
        runners = contenders.stock_jax(layer, arrays)
        return [dataclasses.replace(r, result=lambda r=r: -r.result()) for r in runners]

    monkeypatch.setitem(contenders.PEERS, "jax", negated)
    (layer,) = layers.read(write(tmp_path / "layers.csv", HEADER, ROWS[0]), gpu=False)
    with pytest.raises(measure.DisagreementError, match="plain fprop: jaxconv and jax differ"):
        measure.measure(layer, "float32", ["jax"], "auto", rounds=1, timer=timers.Timer())


def test_a_failing_layer_does_not_end_the_run(tmp_path):
    csv, output = (
        write(tmp_path / "layers.csv", HEADER, ROWS[0].replace("3x2", "2x2"), ROWS[1]),
        tmp_path / "results.json",
    )
    options = ["--csv", csv, "--json", output, "--rounds", 1, "--algorithm", "winograd", "--peers"]
    run = python("-m", "jaxconv", "bench", *options)
    assert run.returncode == 1
    assert "error: plain: algorithm='winograd' cannot run" in run.stderr
    results = json.loads(output.read_text())
    assert (list(results["failures"]), [each["name"] for each in results["layers"]]) == (
        ["plain"],
        ["line"],
    )


@pytest.mark.on_emulator
@pytest.mark.uses_lax
def test_a_profiler_that_breaks_half_way_gives_way_to_queued_calls(tmp_path, monkeypatch, capsys):
    answers = iter([[1e6]] * 4)
    monkeypatch.setattr(timers, "_profiled_seconds", lambda *_: next(answers))
    (layer,) = layers.read(write(tmp_path / "layers.csv", HEADER, ROWS[1]), gpu=False)
    result = measure.measure(layer, "float32", ["jax"], "auto", rounds=1, timer=timers.Timer())
    assert result.timer == "queue"
    assert 1e6 not in [seconds for passes in result.seconds.values() for seconds in passes.values()]
    assert capsys.readouterr().err.count("The CUDA profiler failed") == 1
