"""Runs a graph node by node, and converts between stored elements and the real values that kernels work on."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import msgspec
import numpy as np

from inferd.driver import Driver, DriverOptions, Executable, Host
from inferd.graph import LATEST_FEATURE_LEVEL, Array, Graph, Node, OperandError, Tensor, ops
from inferd_reference import decoding, elementwise, layers, movement, numeric, reductions, searching, trees  # noqa: F401 (they fill the table)
from inferd_reference.kernel import KERNELS

_Step = Callable[[Sequence[Array]], Sequence[Array]]


class ReferenceDriver(Driver[DriverOptions]):
    feature_level = LATEST_FEATURE_LEVEL
    handles_data_dependent_shapes = True

    @property
    def build(self) -> str:
        return f"numpy {np.__version__}"

    def refusals(self, graph: Graph) -> Sequence[str | None]:
        return [None] * len(graph.nodes)

    def prepare(self, graph: Graph) -> Executable:
        return _Interpreter(graph, self.host)

    def prepare_resizable(self, graph: Graph, carried: Mapping[int, int]) -> Executable:
        return self.prepare(graph)


class _Interpreter(Executable):
    def __init__(self, graph: Graph, host: Host) -> None:
        self._graph = graph
        self._constants = {tensor: tensor.value for tensor in graph.use_counts if tensor.is_constant}
        last_readers = {tensor: node for node in graph.nodes for tensor in node.inputs}
        kept = set(graph.outputs)
        self._program = [
            (node, _step(node, host), {tensor for tensor in node.inputs if last_readers[tensor] is node} - kept)
            for node in graph.nodes
        ]

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        values = self._constants | dict(zip(self._graph.inputs, inputs, strict=True))
        with np.errstate(all="ignore"):
            for node, step, finished in self._program:
                try:
                    results = step([values[tensor] for tensor in node.inputs])
                except OperandError as error:
                    raise node.blamed(f"{node}: {error}") from None
                values.update(zip(node.outputs, results, strict=True))
                for tensor in finished:
                    del values[tensor]
        return [values[tensor] for tensor in self._graph.outputs]


def _step(node: Node, host: Host) -> _Step:
    op = node.op
    if isinstance(op, ops.ControlFlow):
        return partial(op.run, bodies=[_Interpreter(body, host).run for body in node.bodies], outputs=node.outputs)
    if isinstance(op, ops.Pad) and (quantization := node.output.quantization):
        stored = quantization.quantize(np.array(op.value, np.float32), node.output.dtype)
        op = msgspec.structs.replace(op, value=int(stored))
    kernel = partial(KERNELS[type(op)], op)
    if isinstance(op, ops.Random):
        kernel = partial(kernel, np.random.default_rng(op.seed))
    on_stored = op.moves_data or isinstance(op, ops.Reinterpret | ops.Bitcast | ops.ShapeOf)
    unresolved = not all(tensor.is_fixed for tensor in node.tensors) or not all(
        tensor.is_constant for tensor in node.shape_operands
    )

    def step(operands: Sequence[Array]) -> Sequence[Array]:
        if unresolved:
            # The shape rule has not seen these shapes yet, and NumPy would accept some that it rejects.
            inferred = op.infer(
                *(Tensor.constant(a, t.quantization) for a, t in zip(operands, node.inputs, strict=True))
            )
            inferred.check()
            most = host.most_tensor_bytes
            if (
                most is not None
                and math.prod(size for size in inferred.shape if size is not None) * inferred.dtype.numpy.itemsize
                > most
            ):
                raise MemoryError
        if on_stored:
            return (np.asarray(kernel(*operands)),)
        result = kernel(*map(_decode, operands, node.inputs))
        if isinstance(result, tuple):
            return tuple(map(_encode, result, node.outputs))
        if isinstance(op, ops.Activated) and op.activation != ops.UNBOUNDED:
            result = np.clip(result, *op.activation)
        return (_encode(np.asarray(result), node.output),)

    return step


def _decode(stored: Array, tensor: Tensor) -> Array:
    if tensor.quantization:
        return tensor.quantization.dequantize(stored)
    return stored.astype(np.float32) if tensor.dtype.is_half else stored


def _encode(real: Array, tensor: Tensor) -> Array:
    if tensor.quantization:
        return tensor.quantization.quantize(real, tensor.dtype)
    return real.astype(tensor.dtype.numpy, copy=False)
