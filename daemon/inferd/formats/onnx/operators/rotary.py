"""Rotary embeddings, of both domains."""

from collections.abc import Sequence

from inferd.formats.composites.arranging import iota, move_axis
from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.heads import as_features, as_heads, head_count, refuse_if_set, size_of
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.table import operator
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.builder import TO_THE_END, Size
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import require


def angles_at(positions: Expr, tables: Sequence[Tensor]) -> list[Expr]:
    """Returns the cosines and sines at [batch, tokens] positions, in a shape that broadcasts against heads."""
    require(all(table.rank == 2 for table in tables), "the cosines and sines must have rank 2")
    require(positions.tensor.rank == 2, "the positions must have rank 2")
    places = positions.unsqueeze(1)
    return [Expr(positions.builder, table).add(ops.Gather(0, wrap_negative=False), places) for table in tables]


def rotated(x: Expr, angles: Sequence[Expr], is_interleaved: bool) -> Expr:
    """Rotates heads by cosines and sines that have an entry for each pair. What those do not reach stays as it is."""
    builder = x.builder
    *outer, width = builder.sizes(x.tensor)
    half = size_of(angles[0], 3)
    rotated_width = builder.product([2, half])
    part = x if rotated_width == width else _features(x, 0, rotated_width).reshape([*outer, rotated_width])
    if isinstance(half, int):
        result = part.add(ops.Rotary(is_interleaved), *angles)
    else:
        result = _rotated_pair_by_pair(part, angles, half, is_interleaved)
    if rotated_width != width:
        result = result.add(ops.Concat(3), _features(x, rotated_width, TO_THE_END))
    return result.reshape([*outer, width])


def _features(x: Expr, start: Size, stop: Size) -> Expr:
    return Expr(x.builder, x.builder.slice(x.tensor, 3, start, stop))


def _rotated_pair_by_pair(x: Expr, angles: Sequence[Expr], half: Size, is_interleaved: bool) -> Expr:
    """Rotates heads of a free width, which `ops.Rotary` does not take."""
    builder = x.builder
    sizes = x.builder.sizes(x.tensor)
    axis, shape = (4, [*sizes[:3], half, 2]) if is_interleaved else (3, [*sizes[:3], 2, half])
    pairs = Expr(builder, move_axis(builder, x.reshape(shape).tensor, axis, 4))
    result = pairs.add(ops.Rotary(), *(table.unsqueeze(4) for table in angles))
    return Expr(builder, move_axis(builder, result.tensor, 4, axis)).reshape(sizes)


def _rotated_pairs(node: OnnxNode, heads: Expr) -> Size:
    rotated_width = node.integer("rotary_embedding_dim", 0)
    require(rotated_width >= 0, "rotary_embedding_dim must not be negative")
    return (Expr(node.builder, rotated_width or size_of(heads, 3)) // 2).size


def _embedded(node: OnnxNode, heads: Expr, angles: Sequence[Expr]) -> Expr:
    result = rotated(heads, angles, node.flag("interleaved"))
    return result if node.input(0).rank == 4 else as_features(result)


@operator("RotaryEmbedding")
def rotary_embedding(node: OnnxNode) -> Expr:
    builder = node.builder
    x = node.expr(0)
    tables = [node.input(1), node.input(2)]
    node.integer("num_heads", 0)  # heads that have their own axis need no count
    heads = x if x.tensor.rank == 4 else as_heads(x, head_count(node, "num_heads"))
    half = _rotated_pairs(node, heads)
    if node.optional(3):
        angles = angles_at(node.expr(3), tables)
    else:
        require(all(table.rank == 3 for table in tables), "without positions, the cosines and sines must have rank 3")
        angles = [Expr(builder, table).unsqueeze(1) for table in tables]
    return _embedded(node, heads, [table.reshape([*builder.sizes(table.tensor)[:3], half]) for table in angles])


@operator("com.microsoft.RotaryEmbedding")
def microsoft_rotary_embedding(node: OnnxNode) -> Expr:
    builder = node.builder
    x = node.expr(0)
    positions = node.expr(1)
    refuse_if_set(node, "is_packed_batching")
    if node.real("scale", 1.0) != 1:
        raise UnsupportedError("attribute scale")
    tables = [node.input(2), node.input(3)]
    count = node.integer("num_heads", 0)
    require(count >= 0, "num_heads must not be negative")
    width = Expr(builder, builder.size(tables[0], -1)) * 2
    heads = x if x.tensor.rank == 4 else as_heads(x, count or (Expr(builder, size_of(x, -1)) // width).size)
    half = _rotated_pairs(node, heads)
    tables = [builder.reshape(builder.slice(table, 1, 0, half), [builder.size(table, 0), half]) for table in tables]
    if positions.tensor.rank < 2:  # it is the position of the first token
        positions = positions.reshape([]).to(ElementType.INT64) + iota(builder, size_of(heads, 2), 1, 2)
    return _embedded(node, heads, angles_at(positions, tables))
