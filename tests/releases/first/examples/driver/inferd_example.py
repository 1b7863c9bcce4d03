"""A driver at feature level 1, for dense layers and arithmetic. NumPy stands in for a vendor's library."""

import logging
from collections.abc import Sequence

import numpy as np

from inferd.driver import Driver, DriverOptions, Executable
from inferd.graph import Array, ElementType, Graph, Node, ops

# A logger below "inferd" follows the daemon's level.
_logger = logging.getLogger("inferd.example")

_FUNCTIONS: dict[str, np.ufunc] = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply}


class ExampleOptions(DriverOptions, frozen=True):
    """The keys of `[drivers.example]`."""

    max_weights: int = 2**20


class ExampleDriver(Driver[ExampleOptions]):
    # So it never sees quantisation, half precision, free dimensions, control flow or an operation of a later release.
    feature_level = 1
    options_type = ExampleOptions

    @property
    def build(self) -> str:
        return f"example 1, numpy {np.__version__}"

    def refusals(self, graph: Graph) -> list[str | None]:
        _logger.debug("example is asked about %s", list(graph.nodes))
        return [self._refusal(node) for node in graph.nodes]

    def prepare(self, graph: Graph) -> Executable:
        return _Program(graph)

    def _refusal(self, node: Node) -> str | None:
        if any(tensor.dtype is not ElementType.FLOAT32 for tensor in node.tensors):
            return "it computes only in float32"
        match node.op:
            case ops.FullyConnected() if not node.inputs[1].is_constant:
                return "its weights must be constant"
            case ops.FullyConnected() if node.inputs[1].value.size > self.options.max_weights:
                return f"it holds at most {self.options.max_weights} weights"
            case ops.FullyConnected():
                return None
            case ops.Binary(function=function) if function in _FUNCTIONS:
                return None
        return f"it has no {node.op.label}"


class _Program(Executable):
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._constants = {x: x.value for node in graph.nodes for x in node.inputs if x.is_constant}

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        values = self._constants | dict(zip(self._graph.inputs, inputs, strict=True))
        for node in self._graph.nodes:
            values[node.output] = _compute(node.op, *(values[x] for x in node.inputs))
        return [values[x] for x in self._graph.outputs]


def _compute(op: ops.Operation, left: Array, right: Array, bias: Array | float = 0) -> Array:
    assert isinstance(op, ops.FullyConnected | ops.Binary)
    result = _FUNCTIONS[op.function](left, right) if isinstance(op, ops.Binary) else left @ right.T + bias
    return np.asarray(np.clip(result, *op.activation))  # passes fold activations into both operations
