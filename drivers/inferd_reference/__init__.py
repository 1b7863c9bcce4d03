"""The reference driver: every operation, in vectorised NumPy.

It is the fallback, the constant folder and the yardstick of the other drivers.
"""

from inferd_reference.driver import ReferenceDriver

__all__ = ["ReferenceDriver"]
