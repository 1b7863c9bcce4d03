"""Finds the layers that ONNX Runtime's quantiser writes as several nodes, and fuses each to a `DynamicQuantizeMatMul`.

With `quantized, scale, zero_point = DynamicQuantizeLinear(x)`, such a layer is one of:

1. `Cast(MatMulInteger(quantized, weights, zero_point)) * (scale * weights_scale)`
2. `MatMulIntegerToFloat(quantized, weights, scale, weights_scale, zero_point)`
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from onnx import NodeProto, TensorProto, helper

_DOMAIN = "com.microsoft"


class _Producers:
    """Finds the node that writes a tensor, by the tensor's name."""

    def __init__(self, nodes: Sequence[NodeProto]) -> None:
        self._nodes = {name: node for node in nodes for name in node.output if name}

    def get(self, name: str, op_type: str) -> NodeProto | None:
        node = self._nodes.get(name)
        return node if node and _is(node, op_type) else None

    def unquantized(self, quantized: str, scale: str, zero_point: str) -> str | None:
        """Returns the tensor whose dynamic quantisation these are."""
        node = self.get(quantized, "DynamicQuantizeLinear")
        fits = node and len(node.input) == 1 and scale and zero_point and node.output == [quantized, scale, zero_point]
        return node.input[0] if node and fits else None


def fuse_dynamic_layers(nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[NodeProto]:
    """Returns the nodes with each such layer fused.

    `outputs` are those of the graph. Integer products that nothing reads any more are dropped.
    """
    if all(node.op_type != "DynamicQuantizeLinear" for node in nodes):
        return list(nodes)
    producers = _Producers(nodes)
    reads = Counter([*outputs, *(name for node in nodes for name in _names_read(node))])
    fused = []
    replaced = set[str]()
    for node in nodes:
        layer = _from_integer_product(producers, node, reads) or _from_float_product(producers, node)
        if layer is None:
            fused.append(node)
            continue
        replacement, intermediates = layer
        fused.append(replacement)
        replaced.update(intermediates)
    return [node for node in fused if replaced.isdisjoint(node.output)]


def _from_integer_product(
    producers: _Producers, node: NodeProto, reads: Mapping[str, int]
) -> tuple[NodeProto, list[str]] | None:
    """Matches the first form. Returns the fused node, and the intermediate tensors that it no longer needs."""
    for floats, scales in _factors(node if _is(node, "Mul") else None):
        cast = producers.get(floats, "Cast")
        if not (cast and len(cast.input) == 1 and _attributes(cast) == {"to": TensorProto.FLOAT}):
            continue
        product = producers.get(cast.input[0], "MatMulInteger")
        if not (product and len(product.input) in (3, 4) and reads[floats] == reads[cast.input[0]] == 1):
            continue
        quantized, weights, zero_point, *rest = product.input
        for scale, weights_scale in _factors(producers.get(scales, "Mul")):
            if x := producers.unquantized(quantized, scale, zero_point):
                return _layer([x, weights, weights_scale, *rest], node, product.name), [floats, cast.input[0]]
    return None


def _from_float_product(producers: _Producers, node: NodeProto) -> tuple[NodeProto, list[str]] | None:
    if not (_is(node, "MatMulIntegerToFloat", _DOMAIN) and 5 <= len(node.input) <= 7):
        return None
    quantized, weights, first, second, zero_point, *rest = node.input
    # ONNX Runtime's optimiser leaves the scales in the order in which they were multiplied.
    for scale, weights_scale in ((first, second), (second, first)):
        if x := producers.unquantized(quantized, scale, zero_point):
            return _layer([x, weights, weights_scale, *rest], node, node.name), []
    return None


def _layer(inputs: Sequence[str], last: NodeProto, name: str) -> NodeProto:
    return helper.make_node("DynamicQuantizeMatMul", inputs, last.output, name, domain=_DOMAIN)


def _is(node: NodeProto, op_type: str, domain: str = "") -> bool:
    """Returns whether the node has that operator.

    A node with attributes that its operator lacks, or a name that is not text, does not match, and is refused later.
    """
    if (node.op_type, node.domain) != (op_type, domain) or (node.attribute and op_type != "Cast"):
        return False
    return all(isinstance(name, str) for name in (node.name, *node.input, *node.output))


def _attributes(cast: NodeProto) -> dict[str, int]:
    return {x.name: x.i for x in cast.attribute if x.name != "saturate"}


def _factors(product: NodeProto | None) -> list[tuple[str, str]]:
    """Returns the two inputs of a `Mul` in both orders."""
    if not (product and len(product.input) == 2):
        return []
    left, right = product.input
    return [(left, right), (right, left)]


def _names_read(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        yield from (value.name for value in attribute.g.output)
        for inner in attribute.g.node:
            yield from _names_read(inner)
