"""Our own kernels. The modules here fill in the structs that the C in `csrc` takes."""

from inferd_xnnpack.kernels import attention, formula, indexing, movement, norm, sequences, signals  # noqa: F401 (they fill the table)
