"""A run that is told to stop."""

import numpy as np
import pytest
from onnx import helper

from inferd.driver import StoppedError
from inferd_xnnpack.runtime.program import Program
from support.models import load, onnx_model


def test_a_program_stops_between_its_stages_and_leaves_the_state_as_it_was(tmp_path, monkeypatch):
    nodes = [
        helper.make_node("Concat", ["past", "x"], ["present"], axis=0),
        helper.make_node("Neg", ["present"], ["y"]),
    ]
    model = onnx_model(nodes, {"x": ["n"], "past": ["before"]}, ["y", "present"])
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    executor = load(tmp_path / "m.onnx", state={"past": "present"}, drivers=("xnnpack",))
    state = {}
    executor.run("forward", [np.float32([1])], state)
    run = Program.run

    def stop_at_the_last_moment(program, inputs):
        executor.host.stop_flag[0] = True
        return run(program, inputs)

    with monkeypatch.context() as patch:
        patch.setattr(Program, "run", stop_at_the_last_moment)
        with pytest.raises(StoppedError):
            executor.run("forward", [np.float32([2])], state)
    executor.host.stop_flag[0] = False
    assert executor.run("forward", [np.float32([3])], state)[0].tolist() == [-1, -3]
