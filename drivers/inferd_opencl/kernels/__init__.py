"""The kernels in OpenCL C, and the library that finds their sources."""
