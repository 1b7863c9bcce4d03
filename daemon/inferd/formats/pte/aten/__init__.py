"""The ATen operators that exports leave outside a delegate, as our operations."""

from inferd.formats.pte.aten import arithmetic, indexing, layers, movement, scalars  # noqa: F401 (they fill the table)
from inferd.formats.pte.aten.table import OPERATORS, Call, as_tensor

__all__ = ["OPERATORS", "Call", "as_tensor"]
