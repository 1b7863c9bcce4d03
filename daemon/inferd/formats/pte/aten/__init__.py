"""The ATen operators that exports leave outside a delegate, as our operations."""

from inferd.formats.pte.aten import (  # noqa: F401 (they fill the table)
    arithmetic,
    attention,
    creation,
    indexing,
    movement,
    normalizing,
    pooling,
    products,
    quantized,
    reductions,
    resampling,
    scalars,
    scattering,
    spectral,
)
from inferd.formats.pte.aten.complex_numbers import lower
from inferd.formats.pte.aten.table import OPERATORS, KernelContext, Result, as_tensor

__all__ = ["OPERATORS", "KernelContext", "Result", "as_tensor", "lower"]
