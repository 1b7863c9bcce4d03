"""Inputs and outputs that the config makes state."""

import json
import subprocess

import numpy as np
import pytest

import inferd
from inferd.config import StateOutput, load_config
from inferd.errors import ConfigError
from inferd.graph import OperandError
from inferd.graph.errors import ModelError
from inferd.modelfiles.triton_config import TritonConfig
from support.daemon import INFERD, put
from support.models import assert_close, load
from support.onnx_graphs import EACH_DRIVER, noise, parsed, saved
from support.stateful import DECODER, DECODER_STATE, decoded_by_onnx_runtime

APPEND = "{ g = Concat <axis = 0> (h, x) y = Neg(x) }"
ADD = "{ g = Add(h, x) y = Neg(x) }"


@pytest.mark.parametrize("drivers", EACH_DRIVER)
def test_two_sequences_agree_with_onnx_runtime(drivers, tmp_path):
    executor = load(saved(tmp_path, DECODER), state=DECODER_STATE, drivers=drivers)
    signature = executor.description.methods["forward"]
    assert [port.name for port in signature.inputs + signature.outputs] == ["x", "y"]
    sequences = [[noise(batch, length, 4) for length in (3, 1, 2)] for batch in (1, 2)]
    wanted, states = [*map(decoded_by_onnx_runtime, sequences)], [{}, {}]
    for turn in range(3):
        for pieces, answers, state in zip(sequences, wanted, states, strict=True):
            assert_close(executor.run("forward", [pieces[turn]], state), [answers[turn]], 1e-5)
            with pytest.raises(OperandError):
                executor.run("forward", [noise(3, 1, 4)], state)
    assert {name: x.shape for name, x in states[1].items()} == {
        "past.key": (2, 6, 4),
        "past.value": (2, 6, 4),
        "sum": (2, 4),
    }


@pytest.mark.parametrize(
    ("text", "entry", "length"),
    [
        (f"g (float[n] x, float[n] h) => (float[n] g, float[n] y) {APPEND}", "g", 2),
        (f"g (float[?] x, float[?] h) => (float[?] g, float[?] y) {APPEND}", "g", 2),
        (f"g (float[?] x, float[?] h) => (float[?] g, float[?] y) {APPEND}", StateOutput(output="g", shape=(3,)), 5),
        (f"g (float[n] x, float[n] h) => (float[Addg_dim_0] g, float[n] y) {ADD}", "g", 2),
        (f"g (float[2] x, float[m] h) => (float[m] g, float[2] y) {ADD}", "g", 2),
        ("g (float[n] x, float[m] h) => (float[k] g) { c = Concat <axis = 0> (h, x) g = Abs(c) }", "g", 2),
    ],
)
def test_the_size_that_a_free_axis_starts_at(text, entry, length, tmp_path):
    state = {}
    load(saved(tmp_path, parsed(text)), state={"h": entry}).run("forward", [np.float32([1, 2])], state)
    assert state["h"].tolist() == [0] * (length - 2) + [1, 2]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"past_*": "present_*"}, "'past_\\*' matches no input; the model has 'x', 'h', 'count', 'wide'"),
        ({"h": "G"}, "'h' would be fed from 'G', which is no output; the model has 'g', 'y'"),
        ({"h": "g", "h*": "y*"}, "'h' matches each of 'h', 'h\\*'"),
        ({"count": "g"}, r"'count' is int64\[2\], and cannot be fed from 'g', which is float32\[\?\]"),
        ({"wide": "g"}, r"'wide' is float32\[2, 2\], and cannot be fed from 'g'"),
        ({"h": "g"}, r"what size axis 0 of the input 'h' has .* \{output = \"g\", shape = \[1\]\}"),
        ({"h": StateOutput(output="g", shape=(1, 1))}, r"has the shape \[-1\], and cannot start as \[1, 1\]"),
    ],
)
def test_pairs_that_cannot_work_are_refused(table, message, tmp_path):
    model = parsed(f"g (float[?] x, float[?] h, int64[2] count, float[2, 2] wide) => (float[?] g, float[?] y) {ADD}")
    with pytest.raises(ModelError, match=message):
        load(saved(tmp_path, model), state=table)


def test_state_that_no_longer_fits_its_input_is_never_run(tmp_path):
    model = parsed(f"g (float[n] x, float[2] h) => (float[m] g, float[n] y) {APPEND}")
    executor, state = load(saved(tmp_path, model), state={"h": "g"}), {}
    executor.run("forward", [noise(1)], state)
    with pytest.raises(OperandError, match=r"state does not fit the model: input 'h': expected shape \[2\], got \[3\]"):
        executor.run("forward", [noise(1)], state)


def test_the_python_api_may_start_from_given_state(tmp_path):
    path = saved(tmp_path, parsed(f"g (float[2] x, float[2] h) => (float[2] g, float[2] y) {ADD}"))
    put(tmp_path / "inferd.toml", f'[models.{tmp_path.name}]\nstate.h = {{output = "g", publish = true}}'.encode())
    model, state = inferd.Model(path, config=tmp_path / "inferd.toml"), {"h": np.float32([10, 20])}
    assert [model.run(np.float32([1, 2]), state=state)["g"].tolist() for _ in range(2)] == [[11, 22], [12, 24]]
    assert model.run(np.float32([1, 2]))["g"].tolist() == [1, 2]


def test_inferd_run_takes_the_state_of_a_triton_config(tmp_path):
    model = parsed(f"g (float[2] x, float[2] h) => (float[2] g, float[2] y) {ADD}")
    put(tmp_path / "sum/1/model.onnx", model.SerializeToString())
    put(tmp_path / "sum/config.pbtxt", b'sequence_batching { state { input_name: "h" output_name: "g" dims: 2 } }')
    np.save(tmp_path / "x.npy", np.float32([1, 2]))
    printed = subprocess.check_output([INFERD, "run", tmp_path / "sum/1/model.onnx", tmp_path / "x.npy"])
    assert [(each["name"], each["data"]) for each in json.loads(printed)["outputs"]] == [("y", [-1, -2])]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ('["h"]', "expected a table"),
        ("{h = 1}", "'models.m.state.h' cannot be 1"),
        ('{past.0.key = "present.0.key"}', "if the input's name has dots, put it in quotes"),
        ('{"past.*" = "present"}', "must have the same number of \\*"),
        ('{h = {output = "g", shap = [1]}}', "did you mean 'models.m.state.h.shape'"),
        ('{h = {output = "g", shape = [-2]}}', "'models.m.state.h.shape' cannot be"),
    ],
)
def test_mistakes_in_the_config(value, message):
    with pytest.raises(ConfigError, match=message):
        load_config(None, [f"models.m.state={value}"])


def triton_state(fields, rest=""):
    text = f'{rest} sequence_batching {{ state [{{ input_name: "h" output_name: "g" {fields} }}] }}'
    return TritonConfig.from_text(text.encode()).state["h"]


def test_triton_starts_a_free_size_at_one_unless_it_is_told():
    assert triton_state("dims: [-1, 4]") == StateOutput(output="g", shape=(1, 4))
    assert triton_state("dims: [-1, 4] initial_state { dims: [0, 4] zero_data: true }").shape == (0, 4)
    batched = triton_state("dims: [4]", 'max_batch_size: 8 output { name: "g" dims: [4] }')
    assert batched == StateOutput(output="g", shape=(1, 4), publish=True)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("dims: [-1] initial_state { dims: [-1] zero_data: true }", "must be fixed"),
        ("dims: [3] initial_state { dims: [2] zero_data: true }", "fit its own"),
        ("dims: [3] initial_state { dims: [3] }", "needs zero_data"),
        ('}, { input_name: "h" output_name: "y"', "listed twice"),
        ('}, { input_name: "other"', "needs an input_name and an output_name"),
        ("dims: [100000000000]", "<= 1000000000"),
    ],
)
def test_mistakes_in_tritons_state(fields, message):
    with pytest.raises(ValueError, match=f"sequence_batching.state .*{message}"):
        triton_state(fields)
