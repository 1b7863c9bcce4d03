"""Makes graphs that are legal by construction."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

import numpy as np

from inferd.graph import ops
from inferd.graph.enums import ElementType
from inferd.graph.errors import ModelError, OperandError
from inferd.graph.graph import Graph, Node, live_nodes
from inferd.graph.limits import MAX_NAME_LENGTH, MAX_NESTING, MAX_NODES
from inferd.graph.quantization import Array, Encoding
from inferd.graph.shapes import element_count, min_element_count, positive_axis, require
from inferd.graph.tensor import Tensor

#: An evaluator computes the outputs of a node whose operands are all constant.
Evaluator = Callable[[Node], Sequence[Array]]
#: A size is an integer, or a scalar int64 tensor if it is known only at run time.
Size = int | Tensor

#: Folding results of up to this many elements covers whatever decides a shape, and no weights.
SHAPE_FOLD_LIMIT = 1024
#: A slice with this stop runs to the end of its axis.
TO_THE_END = 2**63 - 1


class GraphBuilder:
    """Builds one graph, and applies each operation's shape rule as its node is added.

    A node whose result is known is not added: its outputs are constants. That goes for empty results, for shapes that
    are known and, given an evaluator, for constant operands, while the result has at most `fold_limit` elements.

    A builder belongs to the reader or pass that made it, and is not thread-safe.
    """

    def __init__(self, evaluate: Evaluator | None = None, fold_limit: int = SHAPE_FOLD_LIMIT) -> None:
        self._evaluate = evaluate
        self._fold_limit = fold_limit
        self._nodes: list[Node] = []
        self._producers: dict[Tensor, Node] = {}
        self._sizes: dict[tuple[Tensor, int], Size] = {}
        self._depth = 0
        self._added = count(1)
        #: Nodes that are added from now on get this name.
        self.node_name = ""

    def nested(self) -> "GraphBuilder":
        """Returns a builder for the body of a branch or loop. Its nodes count towards this one's limit."""
        if self._depth == MAX_NESTING:
            raise ModelError(f"branches and loops are nested deeper than the limit of {MAX_NESTING}")
        inner = type(self)(self._evaluate, self._fold_limit)
        inner._depth = self._depth + 1
        inner._added = self._added
        inner.node_name = self.node_name
        return inner

    @contextmanager
    def naming(self, name: str) -> Iterator[None]:
        """Gives the name of a node in the model file to each node that is added inside the `with` block."""
        outer = self.node_name
        self.node_name = name[:MAX_NAME_LENGTH]
        try:
            yield
        finally:
            self.node_name = outer

    def name_tensor(self, tensor: Tensor, name: str) -> None:
        """Names a result or a constant that has no name. Scalar constants get none, since models may share them."""
        if not tensor.name and (tensor in self._producers or (tensor.is_constant and tensor.rank)):
            # Which tensor stands for a result is known only after it was made.
            object.__setattr__(tensor, "name", name[:MAX_NAME_LENGTH])

    def finish(self, inputs: Iterable[Tensor] | None, outputs: Iterable[Tensor]) -> Graph:
        """Returns the graph of the nodes that the outputs depend on.

        Without `inputs`, they are whatever those nodes need.
        """
        outputs = tuple(outputs)
        nodes = live_nodes(self._nodes, outputs)
        return Graph.around(nodes, outputs) if inputs is None else Graph(tuple(inputs), nodes, outputs)

    def producer(self, tensor: Tensor) -> Node | None:
        return self._producers.get(tensor)

    def add(self, op: ops.Operation, *inputs: Tensor, encoding: Encoding | None = None) -> Tensor:
        (output,) = self.add_node(op, inputs, encodings=[encoding] if encoding else None)
        return output

    def add_node(
        self,
        op: ops.Operation,
        inputs: Sequence[Tensor],
        bodies: Sequence[Graph] = (),
        encodings: Sequence[Encoding] | None = None,
    ) -> tuple[Tensor, ...]:
        if next(self._added) > MAX_NODES:
            raise ModelError(f"the model has more operations than the limit of {MAX_NODES}")
        try:
            outputs = op.infer_outputs(inputs, bodies)
            if encodings:
                outputs = tuple(_encoded(op, *pair) for pair in zip(outputs, encodings, strict=True))
            for output in outputs:
                output.check()
            node = Node(op, tuple(inputs), outputs, tuple(bodies), self.node_name)
            if constants := self._fold(node):
                return constants
        except OperandError as error:
            raise OperandError(f"{op.label}({', '.join(map(str, inputs))}): {error}") from None
        return self._append(node)

    def carry_over(self, node: Node, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Adds another graph's node with these operands. Its shape rule runs again only if they tell anything new."""
        are_all_constant = all(x.is_constant for x in operands)
        keeps_outputs = all(map(_is_equivalent, node.inputs, operands)) and not are_all_constant
        if keeps_outputs and node.outputs[0] not in self._producers:
            return self._append(Node(node.op, tuple(operands), node.outputs, node.bodies, node.name))
        return self.add_node(node.op, operands, node.bodies, [tensor.encoding for tensor in node.outputs])

    def _append(self, node: Node) -> tuple[Tensor, ...]:
        self._nodes.append(node)
        self._producers.update(dict.fromkeys(node.outputs, node))
        return node.outputs

    def _fold(self, node: Node) -> tuple[Tensor, ...]:
        known_values = map(_known_value, node.outputs)
        arrays: Sequence[Array] = [value for value in known_values if value is not None]
        if len(arrays) < len(node.outputs):
            if not (self._evaluate and self._is_worth_folding(node)):
                return ()
            arrays = self._evaluate(Node(node.op, node.inputs, node.outputs))  # the caller names it in an error
        return tuple(Tensor.constant(array, out.quantization) for array, out in zip(arrays, node.outputs, strict=True))

    def _is_worth_folding(self, node: Node) -> bool:
        # A loop may never end.
        if node.bodies or not (node.op.is_pure and all(tensor.is_constant for tensor in node.inputs)):
            return False
        if isinstance(node.op, ops.Convert) and node.inputs[0].quantization:
            return self._fold_limit > SHAPE_FOLD_LIMIT  # it decides no shape, and a pass may want the integers
        is_view = isinstance(node.op, ops.Reshape | ops.Slice | ops.Transpose)
        return is_view or all(min_element_count(output.shape) <= self._fold_limit for output in node.outputs)

    def convert(self, x: Tensor, to: Encoding | ElementType) -> Tensor:
        encoding = to if isinstance(to, Encoding) else Encoding(to)
        return x if x.encoding == encoding else self.add(ops.Convert(), x, encoding=encoding)

    def reinterpret(self, x: Tensor, encoding: Encoding) -> Tensor:
        if x.encoding == encoding:
            return x
        if x.is_constant and x.dtype is encoding.dtype:
            x = replace(x, quantization=encoding.quantization)
            x.check()
            return x
        return self.add(ops.Reinterpret(), x, encoding=encoding)

    def scalar(self, value: float, dtype: ElementType) -> Tensor:
        """Returns a scalar operand for arithmetic of that type. A subclass may keep more precision behind it."""
        return scalar(value, dtype)

    def unary(self, function: ops.UnaryFunction, x: Tensor) -> Tensor:
        return self.add(ops.Unary(function), x)

    def binary(self, function: ops.BinaryFunction, left: Tensor, right: Tensor | float) -> Tensor:
        right = right if isinstance(right, Tensor) else self.scalar(right, left.real_type)
        return self.add(ops.Binary(function), left, right)

    def size(self, x: Tensor, axis: int) -> Size:
        axis = positive_axis(axis, x.rank)
        if (dim := x.shape[axis]) is not None:
            return dim
        if (x, axis) not in self._sizes:
            self._sizes[x, axis] = self.add(ops.Gather(0), self.add(ops.ShapeOf(), x), scalar(axis, ElementType.INT64))
        return self._sizes[x, axis]

    def sizes(self, x: Tensor) -> list[Size]:
        return [self.size(x, axis) for axis in range(x.rank)]

    def compute_size(self, function: ops.BinaryFunction, left: Size, right: Size) -> Size:
        result = self.binary(function, left if isinstance(left, Tensor) else scalar(left, ElementType.INT64), right)
        return int(result.value) if result.is_constant else result

    def product(self, sizes: Iterable[Size]) -> Size:
        total: Size = 1
        for size in sizes:
            if isinstance(total, int) and isinstance(size, int):
                total *= size
            else:
                total = self.compute_size(ops.BinaryFunction.MULTIPLY, total, size)
        return total

    def pack(self, sizes: Sequence[Size]) -> Tensor:
        """Packs sizes into an int64 vector, as an operation's shape operand takes them."""
        if all(isinstance(size, int) for size in sizes):
            return Tensor.constant(np.array(sizes, np.int64))
        parts = (self.pack([size]) if isinstance(size, int) else self.reshape(size, [1]) for size in sizes)
        return self.add(ops.Concat(0), *parts)

    def reshape(self, x: Tensor, sizes: Sequence[Size]) -> Tensor:
        """Reshapes `x`. A constant with a scale for each channel can take any shape that leaves that axis whole."""
        if x.shape == tuple(sizes):
            return x
        quantization = x.quantization
        if not (x.is_constant and quantization and quantization.axis is not None and not quantization.block_size):
            return self.add(ops.Reshape(), x, self.pack(sizes))
        shape = ops.Reshape().infer(x, self.pack(sizes)).fixed_shape
        wanted = (math.prod(x.fixed_shape[: quantization.axis]), x.shape[quantization.axis])
        axes = [axis for axis, size in enumerate(shape) if (math.prod(shape[:axis]), size) == wanted]
        require(axes, f"{x} cannot be reshaped to {list(shape)}, which splits its quantised axis")
        return Tensor.constant(x.value.reshape(shape), replace(quantization, axis=axes[0]))

    def unsqueeze(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        """Inserts axes of size 1. `axes` are their positions in the output."""
        if not axes:
            return x
        sizes = self.sizes(x)
        for axis in sorted(positive_axis(axis, x.rank + len(axes)) for axis in axes):
            sizes.insert(axis, 1)
        return self.reshape(x, sizes)

    def squeeze(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        if not axes:
            return x
        dropped = {positive_axis(axis, x.rank) for axis in axes}
        return self.reshape(x, [self.size(x, axis) for axis in range(x.rank) if axis not in dropped])

    def broadcast(self, x: Tensor, sizes: Sequence[Size]) -> Tensor:
        return x if x.shape == tuple(sizes) else self.add(ops.Broadcast(), x, self.pack(sizes))

    def slice(self, x: Tensor, axis: int, start: Size, stop: Size, step: int = 1) -> Tensor:
        op = ops.Slice((positive_axis(axis, x.rank),), (step,))
        return self.add(op, x, self.pack([start]), self.pack([stop]))

    def transpose(self, x: Tensor, permutation: Sequence[int]) -> Tensor:
        """Transposes `x`.

        A constant of any size and quantisation stays constant, since drivers need constant weights.
        """
        op = ops.Transpose(tuple(permutation))
        if op.permutation == tuple(range(x.rank)):
            return x
        if not x.is_constant:
            return self.add(op, x)
        op.infer(x)
        quantization = x.quantization
        if quantization and quantization.axis is not None:
            quantization = replace(quantization, axis=op.permutation.index(quantization.axis))
            if quantization.block_size:
                scale, zero_point = (a.transpose(permutation) for a in (quantization.scale, quantization.zero_point))
                quantization = replace(quantization, scale=scale, zero_point=zero_point)
        return Tensor.constant(x.value.transpose(permutation), quantization)


def scalar(value: float, dtype: ElementType) -> Tensor:
    """Makes a scalar constant.

    A number too large for a float type becomes infinity, and for an integer type an error.
    """
    try:
        with np.errstate(over="ignore"):
            return Tensor.constant(np.array(value, dtype.numpy))
    except (OverflowError, ValueError):
        raise OperandError(f"{value} does not fit {dtype}") from None


def _is_equivalent(old: Tensor, new: Tensor) -> bool:
    return old is new or (
        old.shape == new.shape
        and old.data is new.data
        and (old.dtype, old.known, old.quantization) == (new.dtype, new.known, new.quantization)
    )


def _encoded(op: ops.Operation, inferred: Tensor, encoding: Encoding) -> Tensor:
    if encoding == inferred.encoding:
        return inferred
    if not op.can_encode(inferred, encoding):
        raise OperandError(f"it gives {inferred}, which cannot be stored as {encoding}")
    is_index_type = encoding in (Encoding(ElementType.INT32), Encoding(ElementType.INT64))
    keeps_sizes = is_index_type and all(size is None or abs(size) < 2**31 for size in inferred.known or ())
    return Tensor(encoding.dtype, inferred.shape, encoding.quantization, known=inferred.known if keeps_sizes else None)


def _known_value(tensor: Tensor) -> Array | None:
    if not tensor.is_fixed:
        return None
    if element_count(tensor.shape) == 0:
        return np.empty(tensor.fixed_shape, tensor.dtype.numpy)
    if tensor.known and None not in tensor.known:
        return np.array(tensor.known, tensor.dtype.numpy).reshape(tensor.fixed_shape)
    return None
