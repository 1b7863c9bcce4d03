"""Runs an ONNX model in float64, as a yardstick where two float32 runtimes would each be off by their own rounding."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, numpy_helper

from inferd.compiler.compiler import Compiler
from inferd.config import ModelSettings
from inferd.files import ModelFiles
from inferd.graph import Array
from peers import Arrays


def answers_in_float64(file: Path, requests: Sequence[Arrays]) -> list[Array]:
    """Gives the first output for each request, from the reference driver. The model must have no subgraphs."""
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(_widened(onnx.load(file)), wide := Path(folder, "model.onnx"))
        executor = Compiler(ModelFiles(wide), ModelSettings(drivers=("reference",))).compile().executor
        method = executor.description.method(None)
        widened = ([x.astype(np.float64) if x.dtype == np.float32 else x for x in inputs] for inputs in requests)
        return [np.array(executor.run(method, inputs)[0]) for inputs in widened]


def _widened(model: onnx.ModelProto) -> onnx.ModelProto:
    graph = model.graph
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(each.t for each in attributes if each.type == AttributeProto.TENSOR)):
        if tensor.data_type == TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float64), tensor.name))
    for attribute in attributes:
        if attribute.name in ("to", "dtype") and attribute.i == TensorProto.FLOAT:
            attribute.i = TensorProto.DOUBLE
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT:
            value.type.tensor_type.elem_type = TensorProto.DOUBLE
    return model
