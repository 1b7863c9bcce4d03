"""`DequantizePacked`: the block formats of GGUF, but for the rarest, most of which need a large codebook."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from inferd.formats.common import checked_sizes
from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.table import operator
from inferd.formats.onnx.tensors import element_type
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import BinaryFunction
from inferd.graph.shapes import require

_FLOAT = ElementType.FLOAT32
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
#: These are twice the values of a 4-bit float.
_FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
#: These are half the values of an 8-bit exponent.
_EXPONENT_LEVELS = tuple(2.0 ** (exponent - 128) for exponent in range(256))


@dataclass(frozen=True)
class _Blocks:
    """A matrix of bytes with one block in each row. What is read from it has a row for each block too."""

    matrix: Expr
    count: int

    def _bytes(self, start: int, length: int) -> Expr:
        return Expr(self.matrix.builder, self.matrix.builder.slice(self.matrix.tensor, 1, start, start + length))

    def numbers(self, start: int, dtype: ElementType = ElementType.FLOAT16, count: int = 1) -> Expr:
        raw = self._bytes(start, count * dtype.size).reshape([self.count, count, dtype.size])
        return raw.add(ops.Bitcast(dtype)).reshape([self.count, count]).to(_FLOAT)

    def fields(self, start: int, length: int, bits: int, run: int | None = None) -> Expr:
        """Unpacks bit fields. Of each `run` of bytes, the lowest field of every byte comes first, then the next."""
        runs = self._bytes(start, length).reshape([self.count, length // (run or length), 1, run or length])
        shifts = Tensor.constant(np.arange(0, 8, bits, dtype=np.uint8)[:, None])
        values = runs.combine(BinaryFunction.SHIFT_RIGHT, shifts) & (1 << bits) - 1
        return values.reshape([self.count, length * 8 // bits]).to(_FLOAT)

    def spread(self, groups: Expr) -> Expr:
        """Repeats the one value of each group in a block of 256 for each element of that group."""
        _, count = groups.tensor.fixed_shape
        builder = groups.builder
        copies = builder.broadcast(groups.unsqueeze(2).tensor, [self.count, count, 256 // count])
        return Expr(builder, copies).reshape([self.count, 256])


def _levels(table: tuple[float, ...], codes: Expr) -> Expr:
    return Expr(codes.builder, Tensor.constant(np.array(table, np.float32))).take(0, codes.to(ElementType.INT32))


def _five_bits(blocks: _Blocks, start: int) -> Expr:
    return blocks.fields(start, 4, 1, run=1) * 16 + blocks.fields(start + 4, 16, 4)


def _q2_k(blocks: _Blocks) -> Expr:
    codes = blocks.fields(0, 16, 8)
    scales = blocks.numbers(80) * (codes % 16)
    minima = blocks.numbers(82) * (codes // 16)
    return blocks.spread(scales) * blocks.fields(16, 64, 2, run=32) - blocks.spread(minima)


def _q3_k(blocks: _Blocks) -> Expr:
    scales = blocks.numbers(108) * (blocks.fields(96, 8, 4) + blocks.fields(104, 4, 2) * 16 - 32)
    return blocks.spread(scales) * (blocks.fields(32, 64, 2, run=32) + blocks.fields(0, 32, 1) * 4 - 4)


def _with_six_bit_scales(has_fifth_bit: bool, blocks: _Blocks) -> Expr:
    """The last four scales and minima borrow the top bits of the bytes of the first four."""
    tails = blocks.fields(12, 4, 8)

    def term(which: int, low_bits: Expr) -> Expr:
        heads = blocks.fields(4 + 4 * which, 4, 8)
        return blocks.spread(blocks.numbers(2 * which) * (heads % 64).add(ops.Concat(1), heads // 64 * 16 + low_bits))

    quantized = blocks.fields(48 if has_fifth_bit else 16, 128, 4, run=32)
    quantized = quantized + blocks.fields(16, 32, 1) * 16 if has_fifth_bit else quantized
    return term(0, tails % 16) * quantized - term(1, tails // 16)


def _q6_k(blocks: _Blocks) -> Expr:
    quantized = blocks.fields(0, 128, 4, run=64) + blocks.fields(128, 64, 2, run=32) * 16 - 32
    return blocks.spread(blocks.numbers(208) * blocks.numbers(192, ElementType.INT8, 16)) * quantized


def _iq4_xs(blocks: _Blocks) -> Expr:
    scales = blocks.numbers(0) * (blocks.fields(4, 4, 4, run=1) + blocks.fields(2, 2, 2, run=1) * 16 - 32)
    return blocks.spread(scales) * _levels(_IQ4_LEVELS, blocks.fields(8, 128, 4, run=16))


#: Each format has the number of elements in a block, the block's size in bytes, and its decoder.
_FORMATS: Mapping[str, tuple[int, int, Callable[[_Blocks], Expr]]] = {
    "gguf:q1_0": (128, 18, lambda b: b.numbers(0) * (b.fields(2, 16, 1, run=1) * 2 - 1)),
    "gguf:q2_0": (64, 18, lambda b: b.numbers(0) * (b.fields(2, 16, 2, run=1) - 1)),
    "gguf:q4_0": (32, 18, lambda b: b.numbers(0) * (b.fields(2, 16, 4) - 8)),
    "gguf:q4_1": (32, 20, lambda b: b.numbers(0) * b.fields(4, 16, 4) + b.numbers(2)),
    "gguf:q5_0": (32, 22, lambda b: b.numbers(0) * (_five_bits(b, 2) - 16)),
    "gguf:q5_1": (32, 24, lambda b: b.numbers(0) * _five_bits(b, 4) + b.numbers(2)),
    "gguf:q8_0": (32, 34, lambda b: b.numbers(0) * b.numbers(2, ElementType.INT8, 32)),
    "gguf:q8_1": (32, 36, lambda b: b.numbers(0) * b.numbers(4, ElementType.INT8, 32)),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, partial(_with_six_bit_scales, False)),
    "gguf:q5_k": (256, 176, partial(_with_six_bit_scales, True)),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda b: b.numbers(0, _FLOAT) * b.numbers(4, ElementType.INT8, 256)),
    "gguf:tq2_0": (256, 66, lambda b: b.numbers(64) * (b.fields(0, 64, 2, run=32) - 1)),
    "gguf:iq4_nl": (32, 18, lambda b: b.numbers(0) * _levels(_IQ4_LEVELS, b.fields(2, 16, 4))),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:mxfp4": (
        32,
        17,
        lambda b: _levels(_EXPONENT_LEVELS, b.fields(0, 1, 8)) * _levels(_FP4_LEVELS, b.fields(1, 16, 4)),
    ),
}


@operator("DequantizePacked")
def dequantize_packed(node: OnnxNode) -> Expr:
    if (name := node.text("format", "")) not in _FORMATS:
        raise UnsupportedError(f"the format '{name}'")
    elements, size, decode = _FORMATS[name]
    x = node.input(0)
    shape = checked_sizes(node.integers("shape"))
    dtype = element_type(node.integer("output_dtype", 1))
    require(x.dtype is ElementType.UINT8 and x.rank == 1 and dtype.is_float, "it makes real numbers of a list of bytes")
    require(shape and shape[-1] % elements == 0, f"the last axis must be a multiple of {elements}")
    count = math.prod(shape) // elements
    return decode(_Blocks(Expr(node.builder, x).reshape([count, size]), count)).reshape(shape).to(dtype)
