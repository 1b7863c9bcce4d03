"""A model in the caller's own process."""

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.compiler.model_file import ModelFile
from inferd.config import load_config
from inferd.graph import OperandError
from inferd.graph.model import Port, Signature

_Array = NDArray[Any]


@dataclass(frozen=True)
class TensorInfo:
    """The name, type and shape of an input or an output."""

    name: str
    dtype: np.dtype[Any]
    #: None is a free dimension.
    shape: tuple[int | None, ...]


class Model:
    """A `.pte`, `.tflite` or `.onnx` file, compiled for this machine. Threads may share it, and then take turns.

    `config` is a config file, of which the keys for drivers and models apply. With `tune`, loading takes some seconds
    longer, and measures what is fastest. Every failure is an `InferdError`.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, config: str | os.PathLike[str] | None = None, tune: bool = False
    ) -> None:
        file = ModelFile(Path(path), load_config(None if config is None else Path(config)))
        self._executor = file.load(method=None, measure_at={} if tune else None).executor
        self._lock = threading.Lock()

    @property
    def methods(self) -> tuple[str, ...]:
        """The names of the model's methods. A call that names none uses `forward`, or else the first."""
        return tuple(self._executor.description.public_methods)

    def inputs(self, method: str | None = None) -> tuple[TensorInfo, ...]:
        return tuple(map(_info, self._signature(method).inputs))

    def outputs(self, method: str | None = None) -> tuple[TensorInfo, ...]:
        return tuple(map(_info, self._signature(method).outputs))

    def run(
        self,
        inputs: _Array | Sequence[_Array] | Mapping[str, _Array],
        *,
        method: str | None = None,
        state: dict[str, _Array] | None = None,
    ) -> dict[str, _Array]:
        """Takes the only input, or all of them in order or by name. Nothing is converted. Gives the outputs, in order.

        Runs that are given the same `state`, which starts as an empty dictionary, are one sequence.
        """
        signature = self._signature(method)
        names = [port.name for port in signature.inputs]
        if isinstance(inputs, Mapping):
            if inputs.keys() != set(names):
                raise OperandError(f"the model takes the inputs {names}, got {list(inputs)}")
            inputs = [inputs[name] for name in names]
        given = inputs if isinstance(inputs, Sequence) else [inputs]
        values = [np.asarray(value) for value in given]
        if len(values) != len(names):
            raise OperandError(f"the model takes the inputs {names}, got {len(values)} arrays")
        with self._lock:
            results = self._executor.run(self._executor.description.method(method), values, state)
            return {port.name: np.array(result) for port, result in zip(signature.outputs, results, strict=True)}

    def _signature(self, method: str | None) -> Signature:
        return self._executor.description.methods[self._executor.description.method(method)]


def _info(port: Port) -> TensorInfo:
    return TensorInfo(port.name, port.dtype.numpy, port.shape)
