"""Runs a graph node by node, and converts between stored elements and the real values that kernels work on."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import msgspec
import numpy as np

from inferd.driver import Driver, DriverOptions, Executable, Host
from inferd.graph import LATEST_FEATURE_LEVEL, Array, Graph, Node, OperandError, Tensor, ops
from inferd.graph.lifetimes import lifetimes
from inferd_reference import decoding, elementwise, layers, movement, numeric, reductions, searching, trees  # noqa: F401 (they fill the table)
from inferd_reference.kernel import KERNELS

#: Computes one node's outputs from its operands, both as stored elements.
_Compute = Callable[[Sequence[Array]], Sequence[Array]]


class ReferenceDriver(Driver[DriverOptions]):
    """Takes every node, at any size."""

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
    """A prepared graph. A run drops each value after its last reader."""

    def __init__(self, graph: Graph, host: Host) -> None:
        self._graph = graph
        self._host = host
        self._constants = {tensor: tensor.value for tensor in graph.use_counts if tensor.is_constant}
        reads = lifetimes(node.inputs for node in graph.nodes)
        outputs = set(graph.outputs)
        #: Each entry is a node, its function, and the tensors that are dead after it.
        self._program: list[tuple[Node, _Compute, set[Tensor]]] = []
        for position, node in enumerate(graph.nodes):
            dead = {tensor for tensor in node.inputs if reads[tensor].last == position} - outputs
            self._program.append((node, _compiled(node, host), dead))

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        values = self._constants | dict(zip(self._graph.inputs, inputs, strict=True))
        with np.errstate(all="ignore"):
            for node, compute, dead in self._program:
                self._host.check_stop()
                try:
                    results = compute([values[tensor] for tensor in node.inputs])
                except OperandError as error:
                    raise node.blamed(f"{node}: {error}") from None
                values.update(zip(node.outputs, results, strict=True))
                for tensor in dead:
                    del values[tensor]
        return [values[tensor] for tensor in self._graph.outputs]


def _compiled(node: Node, host: Host) -> _Compute:
    op = node.op
    if isinstance(op, ops.ControlFlow):
        return partial(op.run, bodies=[_Interpreter(body, host).run for body in node.bodies], outputs=node.outputs)
    if isinstance(op, ops.Pad) and (quantization := node.output.quantization):
        stored = quantization.quantize(np.array(op.value, np.float32), node.output.dtype)
        op = msgspec.structs.replace(op, value=int(stored))
    kernel = partial(KERNELS[type(op)], op)
    if isinstance(op, ops.Random):
        kernel = partial(kernel, np.random.default_rng(op.seed))
    takes_stored_elements = op.moves_data or isinstance(op, ops.Reinterpret | ops.Bitcast | ops.ShapeOf)
    has_fixed_tensors = all(tensor.is_fixed for tensor in node.tensors)
    has_known_shapes = has_fixed_tensors and all(tensor.is_constant for tensor in node.shape_operands)

    def compute(operands: Sequence[Array]) -> Sequence[Array]:
        if not has_known_shapes:
            _check_shapes(op, node, operands, host.max_tensor_bytes)
        if takes_stored_elements:
            return (np.asarray(kernel(*operands)),)
        result = kernel(*map(_decode, operands, node.inputs))
        if isinstance(result, tuple):
            return tuple(map(_encode, result, node.outputs))
        if isinstance(op, ops.Activated) and op.activation != ops.UNBOUNDED:
            result = np.clip(result, *op.activation)
        return (_encode(np.asarray(result), node.output),)

    return compute


def _check_shapes(op: ops.Operation, node: Node, operands: Sequence[Array], max_bytes: int | None) -> None:
    """The shape rule has not seen a request's shapes yet, and NumPy would accept some that the rule rejects."""
    constants = (Tensor.constant(value, x.quantization) for value, x in zip(operands, node.inputs, strict=True))
    inferred = op.infer(*constants)
    inferred.check()
    count = math.prod(size for size in inferred.shape if size is not None)
    if max_bytes is not None and count * inferred.dtype.numpy.itemsize > max_bytes:
        raise MemoryError


def _decode(stored: Array, tensor: Tensor) -> Array:
    if tensor.quantization:
        return tensor.quantization.dequantize(stored)
    return stored.astype(np.float32) if tensor.dtype.is_half else stored


def _encode(real: Array, tensor: Tensor) -> Array:
    if tensor.quantization:
        return tensor.quantization.quantize(real, tensor.dtype)
    return real.astype(tensor.dtype.numpy, copy=False)
