"""Checks a whole graph against the operation table."""

from inferd.graph.errors import ModelError, OperandError
from inferd.graph.graph import Graph, Node
from inferd.graph.shapes import compatible, require
from inferd.graph.tensor import Tensor


def validate(graph: Graph) -> None:
    """Raises `ModelError`, naming the first node at fault, unless the graph is legal."""
    defined: set[Tensor] = set()
    where = "its inputs"
    try:
        _define(graph.inputs, defined)
        for index, node in enumerate(graph.nodes):
            where = f"node {node.name or index!r}, {node}"
            _read(node.inputs, defined)
            _check_rule(node)
            _define(node.outputs, defined)
        where = "its outputs"
        _read(graph.outputs, defined)
    except OperandError as error:
        raise ModelError(f"invalid graph at {where}: {error}") from error


def _define(tensors: tuple[Tensor, ...], defined: set[Tensor]) -> None:
    for tensor in tensors:
        tensor.check()
        require(tensor not in defined and not tensor.is_constant, "a tensor is defined twice")
        defined.add(tensor)


def _read(tensors: tuple[Tensor, ...], defined: set[Tensor]) -> None:
    for tensor in tensors:
        if tensor.is_constant:
            tensor.check()
        else:
            require(tensor in defined, "a tensor is read before it is written")


def _check_rule(node: Node) -> None:
    for body in node.bodies:
        validate(body)
    inferred = node.op.infer_outputs(node.inputs, node.bodies)
    require(len(inferred) == len(node.outputs), f"it has {len(node.outputs)} outputs, not {len(inferred)}")
    for wanted, output in zip(inferred, node.outputs, strict=True):
        encodable = output.encoding == wanted.encoding or node.op.can_encode(wanted, output.encoding)
        if not (encodable and compatible(wanted.shape, output.shape)):
            raise OperandError(f"it gives {wanted}, not {output}")
