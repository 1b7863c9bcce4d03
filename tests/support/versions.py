"""Models whose answer shows which version each of their parts came from."""

import hashlib

import numpy as np
from onnx import external_data_helper, helper

from support.models import onnx_model

ROWS, COLUMNS = 32, 256


def two_layers(first, last):
    """It adds the sum of the means of its two matrices. The last is also the last in the file."""
    nodes = [
        helper.make_node("ReduceMean", ["first"], ["a"], keepdims=0),
        helper.make_node("ReduceMean", ["last"], ["b"], keepdims=0),
        helper.make_node("Sum", ["x", "a", "b"], ["y"]),
    ]
    weights = {"first": first, "last": last}
    matrices = {name: np.broadcast_to(np.float32(value), (ROWS, COLUMNS)) for name, value in weights.items()}
    return onnx_model(nodes, {"x": [1]}, ["y"], matrices)


def one_file(first, last):
    return two_layers(first, last).SerializeToString()


def two_files(first, last, outside=("last",)):
    """The graph, and a file called `weights` with the matrices that are named."""
    model, content = two_layers(first, last), b""
    for tensor in model.graph.initializer:
        if tensor.name in outside:
            external_data_helper.set_external_data(tensor, "weights", len(content), len(tensor.raw_data))
            content += tensor.raw_data
            tensor.ClearField("raw_data")
    return {"model.onnx": model.SerializeToString(), "weights": content}


def ranker(best, classes=3):
    """Whatever its input, that class has the highest score."""
    nodes = [helper.make_node("Add", ["x", "scores"], ["y"])]
    return onnx_model(nodes, {"x": [1]}, ["y"], {"scores": np.eye(classes, dtype=np.float32)[best]}).SerializeToString()


def checksums(files):
    return "".join(f"{hashlib.sha256(content).hexdigest()}  {name}\n" for name, content in files.items()).encode()
