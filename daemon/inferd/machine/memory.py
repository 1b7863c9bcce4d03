"""How much memory there is for this process, how much it holds, and giving back what it has freed."""

import ctypes
import mmap
import os
import re
import weakref
from pathlib import Path
from typing import NamedTuple

from inferd.machine.kernel_files import as_limit, own_cgroups, read_text

_LIBC = ctypes.CDLL(None)
_LARGE_BLOCK_BYTES = 2**22
_MAPPED_BLOCK_BYTES = 2**18
_M_MMAP_THRESHOLD = -3


class Usage(NamedTuple):
    """A process's private memory, in bytes."""

    resident: int
    #: This includes what has not been written to yet. `RLIMIT_DATA` bounds it.
    mapped: int


class PrivateMemory:
    """Reads how much this process has grown since this object was made. A reading takes a few microseconds."""

    def __init__(self, shares: int = 1) -> None:
        """A reading is one of so many equal shares."""
        self._descriptor = os.open("/proc/self/statm", os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._shares = shares
        #: The process had this much at the start.
        self.start = Usage(*self._absolute())

    def read(self) -> Usage:
        resident, mapped = self._absolute()
        return Usage(max(0, resident - self.start.resident) // self._shares, mapped - self.start.mapped)

    def _absolute(self) -> tuple[int, int]:
        _, resident, of_files, _, _, data, _ = os.pread(self._descriptor, 256, 0).split()
        return (int(resident) - int(of_files)) * mmap.PAGESIZE, int(data) * mmap.PAGESIZE


def memory_limit(sysfs: Path) -> int:
    """The machine's memory, or the cgroup's limit if that is less."""
    files = [group / name for group in own_cgroups(sysfs, "memory") for name in ("memory.max", "memory.limit_in_bytes")]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(min([installed, *(as_limit(read_text(file)) for file in files)]))


def kills_for_memory(sysfs: Path = Path("/sys")) -> int:
    """Counts the processes that the kernel has killed for lack of memory: in this cgroup, or else on the machine."""
    names = ("memory.events", "memory.oom_control")
    for file in (*(group / name for group in own_cgroups(sysfs, "memory") for name in names), Path("/proc/vmstat")):
        if found := re.search(r"(?m)^oom_kill (\d+)", read_text(file)):
            return int(found[1])
    return 0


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


def map_large_blocks() -> None:
    """Has glibc give each large block back once it is freed. That costs page faults, and leaves no holes."""
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_MMAP_THRESHOLD, _MAPPED_BLOCK_BYTES)


def trim_heap() -> None:
    """glibc keeps freed memory in the middle of its heap until it is asked."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
