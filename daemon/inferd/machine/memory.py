"""How much memory there is for this process, and giving back what it has freed."""

import ctypes
import os
from pathlib import Path

from inferd.machine.kernel_files import as_limit, own_cgroups, read_text

_LIBC = ctypes.CDLL(None)


def memory_limit(sysfs: Path) -> int:
    """The machine's memory, or the cgroup's limit if that is less."""
    files = [group / name for group in own_cgroups(sysfs, "memory") for name in ("memory.max", "memory.limit_in_bytes")]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(min([installed, *(as_limit(read_text(file)) for file in files)]))


def format_size(size: int) -> str:
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"


def trim_heap() -> None:
    """glibc keeps freed memory in the middle of its heap until it is asked."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
