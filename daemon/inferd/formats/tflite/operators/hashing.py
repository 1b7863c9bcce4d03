"""Operators on keys and their hashes."""

from inferd.formats.composites.arranging import iota
from inferd.formats.composites.expression import Expr
from inferd.formats.tflite.node import TfliteNode
from inferd.formats.tflite.operators.table import operator
from inferd.graph import ElementType, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import BinaryFunction, Reduction
from inferd.graph.shapes import element_count, require

_SPARSE = 1
_DENSE = 2
_SEED_BYTES = 4
_MAX_KEY_BYTES = 32
# These two are FarmHash's constants.
_K1 = 0xB492B66FBE98F273
_K2 = 0x9AE16A3B2F90404F


@operator("HASHTABLE_LOOKUP")
def _hashtable_lookup(node: TfliteNode) -> tuple[Expr, Expr]:
    """Returns the row of each key, or zeros; and whether it was found."""
    require(node.input(0).rank == node.input(1).rank == 1, "it needs two lists of keys")
    matches = node.expr(0).unsqueeze(1).equal(node.input(1))
    values = Expr(node.builder, node.stored(2))
    is_found = matches.reduce(Reduction.MAX, [1])
    rows = values.take(0, matches.add(ops.ArgReduce(Reduction.MAX, 1)))
    return rows.where(is_found.unsqueeze(*range(1, rows.tensor.rank)), 0), is_found.to(ElementType.UINT8)


@operator("LSH_PROJECTION")
def _lsh_projection(node: TfliteNode) -> Expr:
    """Each seed gives one bit: the sign of the weighted sum of the hashes of the seed with each row."""
    builder = node.builder
    x = node.stored(1)
    kind = node.options["type"]
    require(kind in (_SPARSE, _DENSE) and node.input(0).rank == 2 and x.rank, "it needs a type, seeds and rows")
    width = element_count(x.shape[1:])
    if not width or _SEED_BYTES + width * x.dtype.size > _MAX_KEY_BYTES:
        raise UnsupportedError(f"rows of a free size, or of more than {_MAX_KEY_BYTES - _SEED_BYTES} bytes")
    functions, bits = builder.sizes(node.input(0))
    rows = builder.size(x, 0)
    row_bytes = width * x.dtype.size
    seeds, items = (Expr(builder, part).add(ops.Bitcast(ElementType.UINT8)) for part in (node.input(0), x))
    seeds = Expr(builder, builder.broadcast(seeds.unsqueeze(2).tensor, [functions, bits, rows, _SEED_BYTES]))
    items = Expr(
        builder, builder.broadcast(items.reshape([rows, row_bytes]).tensor, [functions, bits, rows, row_bytes])
    )
    hashes = _fingerprint(seeds.add(ops.Concat(3), items), _SEED_BYTES + row_bytes)
    terms = hashes.add(ops.Bitcast(ElementType.INT64)).to(ElementType.FLOAT64)
    if node.optional(2):
        terms *= node.expr(2).reshape([rows]).to(ElementType.FLOAT64)
    signs = (terms.reduce(Reduction.SUM, [2]) > 0).to(ElementType.INT64)
    if kind == _DENSE:
        return signs.reshape([-1]).to(ElementType.INT32)
    numbers = signs.combine(BinaryFunction.SHIFT_LEFT, Expr(builder, bits) - 1 - iota(builder, bits))
    offsets = iota(builder, functions).combine(BinaryFunction.SHIFT_LEFT, bits)
    return (numbers.reduce(Reduction.SUM, [1]) + offsets).to(ElementType.INT32)


def _fingerprint(keys: Expr, length: int) -> Expr:
    """Returns FarmHash's Fingerprint64 of the 4 to 32 bytes along the last axis."""
    factor = _K2 + 2 * length

    def word(start: int, dtype: ElementType = ElementType.UINT64) -> Expr:
        part = keys.builder.slice(keys.tensor, -1, start, start + dtype.size)
        return Expr(keys.builder, part).add(ops.Bitcast(dtype)).to(ElementType.UINT64)

    def rotated(x: Expr, bits: int) -> Expr:
        return x.combine(BinaryFunction.SHIFT_RIGHT, bits) | x.combine(BinaryFunction.SHIFT_LEFT, 64 - bits)

    def mixed(first: Expr, second: Expr) -> Expr:
        product = first.combine(BinaryFunction.XOR, second) * factor
        return product.combine(BinaryFunction.XOR, product.combine(BinaryFunction.SHIFT_RIGHT, 47))

    if length < 8:
        u = word(0, ElementType.UINT32) * 8 + length
        v = word(length - 4, ElementType.UINT32)
    elif length <= 16:
        head = word(0) + _K2
        tail = word(length - 8)
        u = rotated(tail, 37) * factor + head
        v = (rotated(head, 25) + tail) * factor
    else:
        head = word(0) * _K1
        second = word(8)
        tail = word(length - 8) * factor
        u = rotated(head + second, 43) + rotated(tail, 30) + word(length - 16) * _K2
        v = head + rotated(second + _K2, 18) + tail
    return mixed(v, mixed(u, v)) * factor
