"""Clients are told what the integers of a quantised input or output stand for."""

import subprocess

import jsonschema
import numpy as np
import onnx
from ai_edge_litert.interpreter import Interpreter

from support.daemon import INFERD, serving
from support.models import model_file
from support.onnx_graphs import parsed

#: `mixed` is also read as a plain integer, so no one scale describes it.
QDQ = """qdq (uint8[n, 2] x, uint8[n, 2] mixed) => (int8[n, 2] y, float[n, 2] z)
<float scale = {0.1}, uint8 zero = {128}, float[2] scales = {0.5, 0.25}, int8[2] zeros = {-1, 3}> {
    real = DequantizeLinear(x, scale, zero)
    y = QuantizeLinear<axis = 1>(real, scales, zeros)
    scaled = DequantizeLinear(mixed, scale, zero)
    plain = Cast<to = 1>(mixed)
    z = Add(scaled, plain)
}"""


def test_a_tflite_models_are_those_that_litert_reads(daemon):
    metadata, litert = daemon.get("/v2/models/tflite_int8").json, Interpreter(str(model_file("tflite_int8")))
    for ours, theirs in (("inputs", litert.get_input_details()), ("outputs", litert.get_output_details())):
        given = [tuple(port["quantization"].values()) for port in metadata[ours]]
        assert sorted(given) == sorted(tensor["quantization"] for tensor in theirs)


def test_an_onnx_models_are_those_of_the_nodes_beside_them(models, tmp_path):
    onnx.save(parsed(QDQ), models / "qdq.onnx")
    with serving(models, tmp_path) as daemon:
        metadata, document = daemon.get("/v2/models/qdq").json, daemon.get("/openapi.json").json
    assert [port.get("quantization") for port in (*metadata["inputs"], *metadata["outputs"])] == [
        {"scale": float(np.float32(0.1)), "zero_point": 128},
        None,
        {"scale": [0.5, 0.25], "zero_point": [-1, 3], "axis": 1},
        None,
    ]
    reply = document["paths"]["/v2/models/{name}"]["get"]["responses"]["200"]
    jsonschema.validate(metadata, reply["content"]["application/json"]["schema"])

    text = subprocess.check_output([INFERD, "explain", models / "qdq.onnx"], text=True)
    assert "input  x: uint8[n, 2], scale 0.1 and zero point 128\ninput  mixed: uint8[n, 2]\n" in text
    assert "scale 0.5 0.25 and zero point -1 3 along axis 1\n" in text
