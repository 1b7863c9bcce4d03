"""Lowers a graph's nodes to kernel launches. Nothing here needs a device."""

from inferd_opencl.lowering import (  # noqa: F401 (they fill the table)
    concatenation,
    elementwise,
    indexing,
    layers,
    movement,
    products,
    reductions,
    searching,
)
