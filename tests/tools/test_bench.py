"""The benchmark command works. What it measures is not tested."""

import dataclasses
import json

import pytest
from checks import python

from jaxconv._tools.bench import contenders, layers, measure, timers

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
    assert "[4/4] grouped_up" in run.stderr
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
    ],
)
def test_a_bad_file_is_refused(tmp_path, lines, message):
    with pytest.raises(ValueError, match=message):
        layers.read(write(tmp_path / "layers.csv", *lines), gpu=False)


def test_a_problem_may_stand_for_a_layer():
    run = python(
        "-m", "jaxconv", "bench", "2x9x7x4 k3x2 s2x1 p1,0", "--rounds", 1, "--peers", "jax"
    )
    assert (run.returncode, run.stderr) == (0, "[1/1] 2x9x7x4 k3x2 s2x1 p1,0\n")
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
        write(tmp_path / "layers.csv", HEADER, ROWS[0], ROWS[1]),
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
