"""The GPU driver: our own kernels in OpenCL C 1.2, through PyOpenCL."""

from inferd_opencl.driver import OpenclDriver

__all__ = ["OpenclDriver"]
