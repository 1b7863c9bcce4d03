"""ONNX models of a chosen cost, whose right answers NumPy can give."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, external_data_helper, helper, numpy_helper

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Dense:
    """`y = tanh(x @ w)`, layer after layer. Another seed gives other weights."""

    rows: int
    width: int
    layers: int
    seed: int = 0

    @cached_property
    def weights(self) -> list[Floats]:
        random = np.random.default_rng(self.seed)
        shape = (self.width, self.width)
        return [random.normal(0, self.width**-0.5, shape).astype(np.float32) for _ in range(self.layers)]

    def example(self, seed: int = 0) -> Floats:
        return np.random.default_rng(seed).normal(size=(self.rows, self.width)).astype(np.float32)

    def answer(self, x: Floats) -> Floats:
        for weights in self.weights:
            x = np.tanh(x @ weights)
        return x

    @property
    def output_name(self) -> str:
        return f"x{self.layers}"

    def save(self, path: Path) -> None:
        _write(path, self._model())

    def files(self) -> dict[str, bytes]:
        """Gives the model with all weights but the first in a file of their own, and with labels that name its seed."""
        model = self._model()
        weights = bytearray()
        for tensor in model.graph.initializer[1:]:
            external_data_helper.set_external_data(tensor, "model.onnx.data", len(weights), len(tensor.raw_data))
            weights += tensor.raw_data
            tensor.ClearField("raw_data")
        labels = "".join(f"{self.label(index)}\n" for index in range(self.width))
        return {
            "model.onnx": model.SerializeToString(),
            "model.onnx.data": bytes(weights),
            "labels.txt": labels.encode(),
        }

    def label(self, index: int) -> str:
        return f"seed{self.seed}-class{index}"

    def _model(self) -> ModelProto:
        nodes = []
        for layer in range(self.layers):
            nodes.append(helper.make_node("MatMul", [f"x{layer}", f"w{layer}"], [f"product{layer}"]))
            nodes.append(helper.make_node("Tanh", [f"product{layer}"], [f"x{layer + 1}"]))
        return _model_of(nodes, (self.rows, self.width), self.weights)


TINY = Dense(1, 4, 1)
LARGE_SHAPE = (1, 500, 14, 14)


def save_large(path: Path, seed: int = 0) -> None:
    """45 MB of convolutions, with about the work of a ResNet-18."""
    weights = _large_weights(seed)
    nodes = [helper.make_node("Conv", [f"x{i}", f"w{i}"], [f"x{i + 1}"], pads=[1] * 4) for i in range(len(weights))]
    _write(path, _model_of(nodes, LARGE_SHAPE, weights))


def large_answer(x: Floats, seed: int) -> Floats:
    for weights in _large_weights(seed):
        patches = np.lib.stride_tricks.sliding_window_view(np.pad(x[0], ((0, 0), (1, 1), (1, 1))), (3, 3), (1, 2))
        x = np.tensordot(weights, patches, ((1, 2, 3), (0, 3, 4)))[None]
    return x


def _large_weights(seed: int) -> list[Floats]:
    random = np.random.default_rng(seed)
    return [random.normal(0, 1 / 67, (500, 500, 3, 3)).astype(np.float32) for _ in range(5)]


def _model_of(nodes: list[NodeProto], shape: tuple[int, ...], weights: list[Floats]) -> ModelProto:
    graph = helper.make_graph(
        nodes,
        "soak",
        [helper.make_tensor_value_info("x0", TensorProto.FLOAT, shape)],
        [helper.make_empty_tensor_value_info(nodes[-1].output[0])],
        [numpy_helper.from_array(array, f"w{layer}") for layer, array in enumerate(weights)],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def _write(path: Path, model: ModelProto) -> None:
    """In place, as `cp` does."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
