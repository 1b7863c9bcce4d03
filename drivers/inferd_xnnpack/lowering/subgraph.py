"""An XNNPACK subgraph under construction, addressed by our tensors."""

from typing import Any

import numpy as np

from inferd.graph import Array, ElementType, Encoding, Graph, Tensor
from inferd_xnnpack.runtime.library import NO_ID, Datatype, library, readable
from inferd_xnnpack.runtime.weights_cache import WeightsCache

_EXTERNAL_INPUT = 1
_EXTERNAL_OUTPUT = 2
_CONVERT = 5

FLOATS = {ElementType.FLOAT32: Datatype.FP32, ElementType.FLOAT16: Datatype.FP16}
_QUANTIZED = {ElementType.INT8: Datatype.QINT8, ElementType.UINT8: Datatype.QUINT8}


def are_normal(scales: Array) -> bool:
    """XNNPACK rejects a subnormal scale, which quantisers write for a channel that is dead."""
    return bool(np.all((scales >= np.finfo(np.float32).tiny) & (scales <= np.finfo(np.float32).max)))


def can_store(encoding: Encoding) -> bool:
    """Whether XNNPACK has activations of this encoding."""
    if quantization := encoding.quantization:
        return quantization.is_per_tensor and encoding.dtype in _QUANTIZED and are_normal(quantization.scale)
    return encoding.dtype in FLOATS


def _dims(x: Tensor) -> list[int]:
    """XNNPACK infers the true sizes when its runtime is reshaped."""
    return [1 if size is None else size for size in x.shape]


class Subgraph:
    """An `xnn_subgraph`, in which lowering defines nodes until a runtime is created from it.

    External ids are the positions of the graph's inputs, and then of its outputs.
    """

    def __init__(self, graph: Graph, weights: WeightsCache) -> None:
        self._library = library()
        self.handle = self._library.create(
            "create_subgraph", "delete_subgraph", len(graph.inputs) + len(graph.outputs), 0
        )
        self.weights = weights
        #: XNNPACK points into these while it runs, so the runtime's stage takes them over.
        self.retained: list[object] = []
        #: XNNPACK points into these only until the runtime has been created.
        self._borrowed: list[Array] = []
        self._ids: dict[Tensor, int] = {}
        self._converted: dict[tuple[Tensor, Encoding | int], Tensor] = {}
        for external, tensor in enumerate(graph.inputs + graph.outputs):
            self._define(tensor, external, _EXTERNAL_INPUT if external < len(graph.inputs) else _EXTERNAL_OUTPUT)

    def node(self, kind: str, *arguments: object, flags: int = 0) -> None:
        """Calls `xnn_define_<kind>`. Tensors among the arguments, alone or in a list, stand for their values."""
        self._library.call(f"define_{kind}", self.handle, *map(self._argument, arguments), flags)

    def value(self, kind: str, *arguments: object) -> int:
        """Calls `xnn_define_<kind>`, and returns the new value's id."""
        result = self._library.ffi.new("u32*")
        self._library.call(f"define_{kind}", self.handle, *arguments, result)
        return int(result[0])

    def borrow(self, array: Array) -> Any:
        """A pointer to weights, or their scales, that XNNPACK will pack."""
        self._borrowed.append(readable(array))
        return self._library.pointer(self._borrowed[-1])

    def convert(self, x: Tensor, output: Tensor) -> None:
        self.node("unary", _CONVERT, None, x, output)

    def converted(self, x: Tensor, dtype: ElementType) -> Tensor:
        """The real values of `x` in a float type."""
        if x.encoding == Encoding(dtype):
            return x
        if x.is_constant:
            return Tensor.constant(x.real_value().astype(dtype.numpy))
        key = (x, Encoding(dtype))
        if key not in self._converted:
            self._converted[key] = Tensor(dtype, x.shape)
            self.convert(x, self._converted[key])
        return self._converted[key]

    def dynamically_quantized(self, x: Tensor, row_rank: int) -> Tensor:
        """`x` in 8 bits, with a scale for each slice of its last `row_rank` axes."""
        key = (x, row_rank)
        if key not in self._converted:
            rows = self._converted[key] = Tensor(ElementType.INT8, x.shape)
            self._ids[rows] = self.value(
                "dynamically_quantized_tensor_value", Datatype.QDINT8, x.rank, row_rank, _dims(x), NO_ID, 0
            )
            self.convert(x, rows)
        return self._converted[key]

    def copy(self, x: Tensor, output: Tensor) -> None:
        self.node("copy", x, output)

    def with_rank(self, x: Tensor, rank: int) -> Tensor:
        """Adds axes of size 1 in front."""
        missing = rank - x.rank
        if not missing:
            return x
        if x.is_constant:
            return Tensor.constant(x.value.reshape((1,) * missing + x.fixed_shape), x.quantization)
        output = x.with_shape((1,) * missing + x.shape)
        self.node("static_expand_dims", missing, tuple(range(missing)), x, output)
        return output

    def _argument(self, argument: object) -> object:
        if isinstance(argument, Tensor):
            return self._ids[argument] if argument in self._ids else self._define(argument)
        if isinstance(argument, list):
            return [self._argument(item) for item in argument]
        return self._library.ffi.NULL if argument is None else argument

    def _define(self, tensor: Tensor, external: int = NO_ID, flags: int = 0) -> int:
        data = readable(tensor.value) if tensor.is_constant else None
        self.retained.append(data)
        rest = (tensor.rank, _dims(tensor), self._library.pointer(data), external, flags)
        if quantization := tensor.quantization:
            parameters = int(quantization.zero_point), float(quantization.scale)
            self._ids[tensor] = self.value("quantized_tensor_value", _QUANTIZED[tensor.dtype], *parameters, *rest)
        else:
            self._ids[tensor] = self.value("tensor_value", FLOATS[tensor.dtype], *rest)
        return self._ids[tensor]
