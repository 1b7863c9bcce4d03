"""Lowers the graph's nodes to XNNPACK's subgraphs."""

from inferd_xnnpack.lowering import elementwise, layers, products  # noqa: F401 (they fill the table)
