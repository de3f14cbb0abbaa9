import importlib.util
import json

from PIL import Image

from plsc.commands import run


def test_the_benchmark_times_each_contender_and_draws_them(tmp_path, capsys):
    sizes = ["--num_classes", "500", "--embedding_size", "16", "--batch_size", "8", "--seconds", "0.01"]
    assert run("benchmark", ["--suites", "head", *sizes, "--output", str(tmp_path)]) == 0
    (results,) = json.loads((tmp_path / "results.json").read_text()).values()
    timed = [result for result in results if result["seconds"] and result["peak_bytes"]]
    assert len(timed) == (6 if importlib.util.find_spec("torch") else 3)
    assert "| kernels: graph |" in capsys.readouterr().out
    assert Image.open(tmp_path / "plot.png").width > 1000


def test_an_unknown_suite_is_named(capsys):
    assert run("benchmark", ["--suites", "heads"]) == 2
    assert "no suite 'heads'" in capsys.readouterr().err
