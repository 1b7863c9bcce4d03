"""The Python API."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import inferd
from support.models import ROOT, adder, assert_close, model_file, recorded_cases


@pytest.fixture
def model(tmp_path):
    (tmp_path / "m.onnx").write_bytes(adder(1))
    return inferd.Model(tmp_path / "m.onnx")


@pytest.mark.parametrize("tune", [False, True])
@pytest.mark.parametrize("name", ["pte_conv", "pte_methods", "pte_state", "tflite_int8"])
def test_answers(name, tune):
    (tolerance, cases), model, state = recorded_cases(name), inferd.Model(str(model_file(name)), tune=tune), {}
    for method, inputs, outputs in cases:
        assert_close([*model.run(inputs, method=method, state=state).values()], outputs, tolerance)


def test_a_model_describes_itself_and_takes_inputs_in_three_ways(model):
    assert (model.methods, model.inputs()) == (("forward",), (inferd.TensorInfo("x", np.dtype("float32"), (None,)),))
    assert [info.name for info in model.outputs()] == ["y"]
    results = [model.run(given) for given in (np.float32([1]), [np.float32([2])], {"x": np.float32([3])})]
    assert [result["y"].tolist() for result in results] == [[2], [3], [4]]


def test_threads_may_share_it(model):
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda n: model.run(np.full(5000, n, np.float32))["y"], range(200))
        assert [np.unique(result).tolist() for result in results] == [[n + 1] for n in range(200)]


@pytest.mark.parametrize(
    ("inputs", "method", "message"),
    [
        (np.zeros(1), None, "float32"),
        (np.zeros((1, 1), np.float32), None, "expected shape"),
        ({"z": np.float32([1])}, None, r"takes the inputs \['x'\]"),
        ([], None, "got 0 arrays"),
        (np.float32([1]), "other", "other"),
    ],
)
def test_bad_calls(model, inputs, method, message):
    with pytest.raises(inferd.InferdError, match=message):
        model.run(inputs, method=method)


@pytest.mark.parametrize("name", ["missing.onnx", "bad.tflite", "bad.txt"])
def test_bad_files(tmp_path, name):
    if name.startswith("bad"):
        (tmp_path / name).write_text("no model")
    with pytest.raises(inferd.InferdError):
        inferd.Model(tmp_path / name)


def test_the_manual_s_example_runs():
    example = (ROOT / "docs/python.md").read_text().split("```python")[1].split("```")[0]
    assert subprocess.check_output([sys.executable, "-c", example], cwd=ROOT, text=True).strip().endswith("[1]")
