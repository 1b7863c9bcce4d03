"""Sequences on a model whose state is plain inputs and outputs, through Triton's client."""

import signal

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from support.daemon import eventually, put, serving
from support.models import assert_close
from support.onnx_graphs import noise
from support.stateful import DECODER, decoded_by_onnx_runtime

TABLE = b'[models.decoder]\nstate = {"past.*" = "present.*", sum = "next_sum"}\n'
EMPTY = 'dims: [-1, 4] initial_state { name: "empty" data_type: TYPE_FP32 dims: [0, 4] zero_data: true }'
TRITON = f"""
max_batch_size: 4
sequence_batching {{
  state [
    {{ input_name: "past.key" output_name: "present.key" data_type: TYPE_FP32 {EMPTY} }},
    {{ input_name: "past.value" output_name: "present.value" data_type: TYPE_FP32 {EMPTY} }},
    {{ input_name: "sum" output_name: "next_sum" data_type: TYPE_FP32 dims: [4] }}
  ]
}}
""".encode()


def inputs_of(daemon, model):
    return [port["name"] for port in daemon.get(f"/v2/models/{model}").json["inputs"]]


def check_two_sequences(daemon, model):
    sequences = {number: [noise(1, length, 4) for length in (3, 1, 2)] for number in (1, 2)}
    wanted = {number: decoded_by_onnx_runtime(pieces) for number, pieces in sequences.items()}
    with triton.InferenceServerClient(f"127.0.0.1:{daemon.port}") as client:
        for turn, number in ((turn, number) for turn in range(3) for number in sequences):
            x = sequences[number][turn]
            tensor = triton.InferInput("x", list(x.shape), "FP32").set_data_from_numpy(x)
            reply = client.infer(model, [tensor], sequence_id=number, sequence_start=turn == 0, sequence_end=turn == 2)
            assert [each["name"] for each in reply.get_response()["outputs"]] == ["y"]
            assert_close([np.array(reply.as_numpy("y"))], [wanted[number][turn]], 1e-5)


def test_the_config_key_applies_at_a_reload(models, tmp_path):
    put(models / "decoder.onnx", DECODER.SerializeToString())
    put(config := tmp_path / "inferd.toml")
    with serving(models, tmp_path, f"--config={config}") as daemon:
        assert len(inputs_of(daemon, "decoder")) == 4
        put(config, TABLE)
        daemon.process.send_signal(signal.SIGHUP)
        eventually(lambda: inputs_of(daemon, "decoder") == ["x"])
        check_two_sequences(daemon, "decoder")

        put(config, TABLE.replace(b"next_sum", b"total"))
        daemon.process.send_signal(signal.SIGHUP)
        daemon.logged("would be fed from 'total', which is no output")
        check_two_sequences(daemon, "decoder")


def test_tritons_state_takes_over_with_its_model(models, tmp_path):
    put(models / "decoder/1/model.onnx", DECODER.SerializeToString())
    with serving(models, tmp_path) as daemon:
        put(models / "decoder/config.pbtxt", TRITON)
        eventually(lambda: inputs_of(daemon, "decoder") == ["x"])
        check_two_sequences(daemon, "decoder")
        put(models / "decoder/config.pbtxt", TRITON.replace(b'"sum"', b'"of_the_next_version"'))
        daemon.logged("'of_the_next_version' matches no input")
        check_two_sequences(daemon, "decoder")
    with serving(models, tmp_path) as daemon:
        daemon.logged("as it was before the restart")
        check_two_sequences(daemon, "decoder")


def test_a_long_sequence_outgrows_its_memory_and_survives_rejected_requests(models, tmp_path):
    put(models / "decoder.onnx", DECODER.SerializeToString())
    put(config := tmp_path / "inferd.toml", TABLE)
    pieces = [noise(1, length, 4) for length in (30, 1, 40, 1, 90, 2)]
    with (
        serving(models, tmp_path, f"--config={config}") as daemon,
        triton.InferenceServerClient(f"127.0.0.1:{daemon.port}") as client,
    ):

        def infer(x, **flags):
            tensor = triton.InferInput("x", list(x.shape), "FP32").set_data_from_numpy(x)
            return np.array(client.infer("decoder", [tensor], sequence_id=1, **flags).as_numpy("y"))

        for turn, (x, want) in enumerate(zip(pieces, decoded_by_onnx_runtime(pieces), strict=True)):
            assert_close([infer(x, sequence_start=turn == 0)], [want], 1e-5)
            with pytest.raises(InferenceServerException, match="400"):
                infer(noise(2, 1, 4))
