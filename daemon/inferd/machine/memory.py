"""How much memory there is for this process, and giving back what it has freed."""

import ctypes
import os
import re
from pathlib import Path

from inferd.machine.kernel_files import as_limit, own_cgroups, read_text

_LIBC = ctypes.CDLL(None)
_LARGE_BLOCK_BYTES = 2**22


def memory_limit(sysfs: Path) -> int:
    """The machine's memory, or the cgroup's limit if that is less."""
    files = [group / name for group in own_cgroups(sysfs, "memory") for name in ("memory.max", "memory.limit_in_bytes")]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(min([installed, *(as_limit(read_text(file)) for file in files)]))


def default_budget(sysfs: Path) -> int:
    """Gives the memory that all models together may hold by default. It is also a compiler's limit."""
    return memory_limit(sysfs) * 3 // 4


def available_memory() -> int:
    """What the kernel could give without swapping."""
    found = re.search(r"MemAvailable:\s*(\d+)", read_text(Path("/proc/meminfo")))
    return int(found[1]) * 2**10 if found else os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def format_size(size: int) -> str:
    if size >= 2**30:
        return f"{size / 2**30:.1f} GiB"
    if size >= 2**20:
        return f"{size / 2**20:.1f} MiB"
    return f"{size / 2**10:.1f} KiB"


def keep_freed_blocks() -> None:
    """Has glibc keep some megabytes of freed memory for reuse. It does so once it has freed a block of half that size.

    Until then, it gives the memory of each large body or picture back to the kernel, and the next takes page faults.
    """
    bytes(_LARGE_BLOCK_BYTES)


def trim_heap() -> None:
    """glibc keeps freed memory in the middle of its heap until it is asked."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
