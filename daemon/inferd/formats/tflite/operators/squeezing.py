"""SQUEEZE. With no axes LiteRT drops every axis of size 1, but in our graph a rank cannot depend on the request."""

from weakref import WeakKeyDictionary

from inferd.formats.composites.expression import Expr
from inferd.formats.tflite.node import TfliteNode
from inferd.formats.tflite.operators.table import operator
from inferd.formats.tflite.program import Operator, Subgraph
from inferd.graph import Tensor
from inferd.graph.builder import Size
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import positive_axis, require

#: Given one more leading axis of size 1, these give the same elements, and at most hand that axis on.
_ON_TRAILING_AXES = """
ABS ADD CAST CEIL COS DEQUANTIZE DIV ELU EQUAL EXP FLOOR FLOOR_DIV FLOOR_MOD GELU GREATER GREATER_EQUAL HARD_SWISH
L2_NORMALIZATION LEAKY_RELU LESS LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC LOG_SOFTMAX MAXIMUM MINIMUM
MUL NEG NOT_EQUAL POW PRELU QUANTIZE RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND RSQRT SELECT_V2 SIGN SIN SOFTMAX SQRT
SQUARE SQUARED_DIFFERENCE SUB TANH TOPK_V2
"""
_INDIFFERENT = frozenset(_ON_TRAILING_AXES.split())
_sensitive: WeakKeyDictionary[Subgraph, set[int]] = WeakKeyDictionary()


@operator("SQUEEZE")
def _squeeze(node: TfliteNode) -> Tensor:
    x = node.copied(0)
    if axes := [positive_axis(axis, x.rank) for axis in node.options.integers("squeeze_dims")]:
        require(all(x.shape[axis] in (1, None) for axis in axes), f"{x} has no size of 1 on axes {axes}")
        return node.builder.squeeze(x, axes)
    declared = node.declared(0).tensor.shape
    shape = x.shape
    if len(declared) == x.rank:
        shape = tuple(given if own is None else own for own, given in zip(x.shape, declared, strict=True))
    ones = [axis for axis, size in enumerate(shape) if size == 1]
    free = [axis for axis, size in enumerate(shape) if size is None]
    if not free:
        return node.builder.squeeze(x, ones)
    if not node.output().has_rank:
        return _keeping_free_axes(node, x, free, ones)
    dropped = x.rank - node.output().tensor.rank + node.output().is_complex
    if dropped not in (len(ones), len(ones) + len(free)):
        raise UnsupportedError("no axes, on free dimensions")
    return node.builder.squeeze(x, ones if dropped == len(ones) else ones + free)


def _keeping_free_axes(node: TfliteNode, x: Tensor, free: list[int], ones: list[int]) -> Tensor:
    """Squeezes only the axes that are known to be 1.

    A request that gives a free axis the size 1 is rejected, if later operators could then work on other axes.
    """
    builder = node.builder
    subgraph = node.scope.subgraph
    if subgraph not in _sensitive:
        _sensitive[subgraph] = _sensitive_to_a_leading_axis(subgraph)
    may_lead = node.scope.caller.depth == 1 and node.operator.outputs[0] not in _sensitive[subgraph]
    sizes: list[Size] = []
    for axis in sorted(set(range(x.rank)) - set(ones)):
        size = Expr(builder, builder.size(x, axis))
        if axis in free and (sizes or not may_lead):
            size = size.checked(size.not_equal(1), "SQUEEZE names no axes, so a free dimension must not be 1")
        sizes.append(size.size)
    return builder.reshape(x, sizes)


def _sensitive_to_a_leading_axis(subgraph: Subgraph) -> set[int]:
    sensitive: set[int] = set()
    for reader in reversed(subgraph.operators):
        hands_on = sensitive.isdisjoint(reader.outputs)
        sensitive.update(
            index
            for position, index in enumerate(reader.inputs)
            if (reader.name, position) != ("RESHAPE", 0) and not (hands_on and _is_indifferent(reader, position))
        )
    return sensitive


def _is_indifferent(reader: Operator, position: int) -> bool:
    if reader.name == "GATHER":
        return position == 1 and reader.options["axis"] == reader.options["batch_dims"] == 0
    return reader.name in _INDIFFERENT or (reader.name, position) == ("FULLY_CONNECTED", 0)
