"""The CPU driver: XNNPACK's subgraph API, through CFFI."""

from inferd_xnnpack.driver import XnnpackDriver

__all__ = ["XnnpackDriver"]
