"""Our own kernels. The modules here fill in the structs that the C in `csrc` takes."""

# Importing these fills the table.
from inferd_xnnpack.kernels import attention, bookkeeping, elementwise, indexing, movement, norm, signals, softmax  # noqa: F401
