"""MediaPipe's operators that crop a region around landmarks. A transform is a [1, 4, 4] matrix on (x, y, 0, 1)."""

import numpy as np

from inferd.formats.composites.arranging import iota, stack
from inferd.formats.composites.expression import Expr
from inferd.formats.tflite.node import TfliteNode
from inferd.formats.tflite.operators.table import operator
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.builder import TO_THE_END, scalar
from inferd.graph.ops import BinaryFunction, Reduction, UnaryFunction
from inferd.graph.shapes import require

_REAL = ElementType.FLOAT32


def _output_size(node: TfliteNode) -> ops.Pair:
    height, width = map(node.operator.custom_options.integer, ("output_height", "output_width"))
    require(0 < height < 2**31 and 0 < width < 2**31, "the output's size is out of range")
    return height, width


def _transformed(node: TfliteNode, x: Expr, y: Expr) -> tuple[Expr, Expr]:
    matrix = node.expr(1).reshape([16])
    first, second = (x * matrix.take(0, at) + y * matrix.take(0, at + 1) + matrix.take(0, at + 3) for at in (0, 4))
    return first, second


@operator("Landmarks2TransformMatrix (custom)")
def _landmarks_to_matrix(node: TfliteNode) -> Expr:
    """Returns the matrix that takes a pixel of the crop to the image.

    The crop is the box around some landmarks, rotated so that two others are level.
    """
    options = node.operator.custom_options
    height, width = _output_size(node)
    points = node.expr(0).reshape([-1, 3])

    def landmarks(indices: list[int]) -> tuple[Expr, Expr]:
        require(indices and all(0 <= index < 2**31 for index in indices), "a landmark is missing or out of range")
        found = points.take(0, Tensor.constant(np.array(indices, np.int64)))
        return found.take(1, 0), found.take(1, 1)

    left, right = (landmarks([options.integer(f"{side}_rotation_idx")]) for side in ("left", "right"))
    angle = options.real("target_rotation_radians") - (right[1] - left[1]).combine(
        BinaryFunction.ATAN2, right[0] - left[0]
    )
    cos, sin = (angle.reshape([]).apply(function) for function in (UnaryFunction.COS, UnaryFunction.SIN))
    x, y = landmarks(options.integers("subset_idxs"))

    def span(values: Expr, scale: str) -> tuple[Expr, Expr]:
        """Returns where the crop starts along a rotated axis, and how long it is."""
        low, high = (values.reduce(function, [0]) for function in (Reduction.MIN, Reduction.MAX))
        require(options.real(scale) > 0, f"{scale} must be positive")
        length = (high - low) * options.real(scale)
        return (low + high - length) * 0.5, length

    u, across = span(cos * x - sin * y, "scale_x")
    v, down = span(sin * x + cos * y, "scale_y")
    across = across / width
    down = down / height
    zero, one = (Expr(node.builder, scalar(value, _REAL)) for value in (0, 1))
    rows = (
        (cos * across, sin * down, zero, cos * u + sin * v),
        (-sin * across, cos * down, zero, cos * v - sin * u),
        (zero, zero, one, zero),
        (zero, zero, zero, one),
    )
    return Expr(node.builder, stack(node.builder, [x.tensor for row in rows for x in row], 0)).reshape([1, 4, 4])


@operator("TransformLandmarks (custom)")
def _transform_landmarks(node: TfliteNode) -> Tensor:
    builder = node.builder
    points = node.expr(0)
    require(points.tensor.rank == 3 and points.tensor.shape[2] in (2, 3), "landmarks must be [1, count, 2 or 3]")
    moved = stack(builder, [x.tensor for x in _transformed(node, points.take(2, 0), points.take(2, 1))], 2)
    return builder.add(ops.Concat(2), moved, builder.slice(points.tensor, 2, 2, TO_THE_END))


@operator("TransformTensorBilinear (custom)")
def _transform_tensor(node: TfliteNode) -> Expr:
    """A pixel whose centre falls outside the centres of the image's pixels is 0."""
    builder = node.builder
    height, width = _output_size(node)
    require(node.input(0).rank == 4, "the image must have rank 4")
    _, rows, columns, channels = builder.sizes(node.input(0))
    pixels = node.expr(0).reshape([builder.product([rows, columns]), channels])
    centres = (iota(builder, size, axis, 3).to(_REAL) + 0.5 for size, axis in ((width, 1), (height, 0)))
    x, y = (position - 0.5 for position in _transformed(node, *centres))
    last_x, last_y = (Expr(builder, size) - 1 for size in (columns, rows))
    is_inside = (x >= 0) & (x <= last_x.to(_REAL)) & (y >= 0) & (y <= last_y.to(_REAL))

    def neighbours(position: Expr, last: Expr) -> list[tuple[Expr, Expr]]:
        position = position.where(is_inside, 0)
        before = position.apply(UnaryFunction.FLOOR)
        index = before.to(ElementType.INT64).take(2, 0)
        fraction = position - before
        return [(index, 1 - fraction), ((index + 1).minimum(last), fraction)]

    first, *others = (
        pixels.take(0, row * columns + column) * (row_weight * column_weight)
        for row, row_weight in neighbours(y, last_y)
        for column, column_weight in neighbours(x, last_x)
    )
    return sum(others, first).where(is_inside, 0).unsqueeze(0)
