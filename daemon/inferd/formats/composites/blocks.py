"""Depth-to-space and space-to-depth.

With `depth_first`, a channel's index is (row in the block, column in the block, channel), as in TensorFlow and in
ONNX's DCR mode. Without, it is (channel, row, column), as in PyTorch's pixel shuffle and in ONNX's CRD mode.
"""

from collections.abc import Mapping

from inferd.formats.composites.expression import Expr
from inferd.graph import GraphBuilder, Tensor
from inferd.graph.builder import Size
from inferd.graph.shapes import require

# An axis is named by its factors: n(umber), c(hannels), h(eight), w(idth), and y and x within a block.


def depth_to_space(builder: GraphBuilder, x: Tensor, block: int, channels_first: bool, depth_first: bool) -> Tensor:
    deep, wide = _layouts(x, block, channels_first, depth_first)
    batch, channels, height, width = _sizes(builder, x, channels_first)
    factors = {"n": batch, "c": _divided(builder, channels, block * block), "h": height, "w": width}
    return _regroup(builder, x, deep, wide, {**factors, "y": block, "x": block})


def space_to_depth(builder: GraphBuilder, x: Tensor, block: int, channels_first: bool, depth_first: bool) -> Tensor:
    deep, wide = _layouts(x, block, channels_first, depth_first)
    batch, channels, height, width = _sizes(builder, x, channels_first)
    factors = {"n": batch, "c": channels, "h": _divided(builder, height, block), "w": _divided(builder, width, block)}
    return _regroup(builder, x, wide, deep, {**factors, "y": block, "x": block})


def _layouts(x: Tensor, block: int, channels_first: bool, depth_first: bool) -> tuple[str, str]:
    require(x.rank == 4 and block > 0, "it needs an input of rank 4, and a block size that is positive")
    depth = "yxc" if depth_first else "cyx"
    return (f"n {depth} h w", "n c hy wx") if channels_first else (f"n h w {depth}", "n hy wx c")


def _sizes(builder: GraphBuilder, x: Tensor, channels_first: bool) -> list[Size]:
    return [builder.size(x, axis) for axis in ((0, 1, 2, 3) if channels_first else (0, 3, 1, 2))]


def _divided(builder: GraphBuilder, size: Size, divisor: int) -> Size:
    whole = Expr(builder, size)
    return (whole // divisor).checked((whole % divisor).equal(0), f"a size is no multiple of {divisor}").size


def _regroup(builder: GraphBuilder, x: Tensor, source: str, target: str, factors: Mapping[str, Size]) -> Tensor:
    before = source.replace(" ", "")
    after = target.replace(" ", "")
    moved = builder.transpose(builder.reshape(x, [factors[name] for name in before]), [*map(before.index, after)])
    return builder.reshape(moved, [builder.product(factors[name] for name in axis) for axis in target.split()])
