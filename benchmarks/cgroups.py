"""A memory cgroup of version 1, which stands in for a small board. Making one needs root."""

import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Cgroup:
    folder: Path

    @property
    def prefix(self) -> list[str]:
        """A command that follows this runs in the cgroup, under the same process id."""
        return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(self.folder / "cgroup.procs")]

    @property
    def kills(self) -> int:
        return int(re.findall(r"oom_kill (\d+)", (self.folder / "memory.oom_control").read_text())[0])


def parent_folder() -> Path | None:
    """Gives this process's own cgroup, if others can be made in it."""
    own = re.search(r"(?m)^\d+:memory:(.*)$", Path("/proc/self/cgroup").read_text())
    folder = Path(f"/sys/fs/cgroup/memory{own[1]}") if own else None
    return folder if folder and os.access(folder, os.W_OK) else None


@contextmanager
def limited_to(size: int) -> Iterator[Cgroup]:
    if not (parent := parent_folder()):
        raise SystemExit("this needs root, and the memory controller of cgroup version 1")
    folder = Path(tempfile.mkdtemp(prefix="inferd-", dir=parent))
    try:
        (folder / "memory.limit_in_bytes").write_text(str(size))
        (folder / "memory.swappiness").write_text("0")
        yield Cgroup(folder)
    finally:
        while (folder / "cgroup.procs").read_text():
            time.sleep(0.05)
        folder.rmdir()
