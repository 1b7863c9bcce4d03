"""The lowering of each operator to our operations, one family a module."""

from inferd.formats.tflite.operators import (  # noqa: F401 (they fill the table)
    audio,
    complex_numbers,
    control,
    convolutions,
    detection,
    elementwise,
    hashing,
    indexing,
    landmarks,
    lstm,
    mediapipe,
    movement,
    products,
    random,
    recurrent,
    reductions,
    resizing,
    shapes,
    slicing,
    squeezing,
    stablehlo,
)
from inferd.formats.tflite.operators.table import OPERATORS, lower

__all__ = ["OPERATORS", "lower"]
