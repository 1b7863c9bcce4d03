"""The CPU driver: XNNPACK's subgraph API and our own kernels, through CFFI.

A graph becomes a program, which is a list of stages over one arena. A stage is one of our own kernels, or a segment,
which is a run of nodes in one XNNPACK runtime.
"""

from inferd_xnnpack.driver import XnnpackDriver

__all__ = ["XnnpackDriver"]
