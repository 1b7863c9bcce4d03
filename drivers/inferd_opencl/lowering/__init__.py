"""Lowers a graph's nodes to kernel launches. Nothing here needs a device."""

from inferd_opencl.lowering import elementwise, layers, movement, products, reductions  # noqa: F401 (they fill the table)
