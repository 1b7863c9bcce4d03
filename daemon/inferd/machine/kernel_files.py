"""Reads sysfs and cgroup files, any of which may be missing or may fail to answer."""

import math
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")


def read_text(path: Path) -> str:
    """Returns an empty string if the file cannot be read."""
    try:
        return path.read_bytes().decode(errors="replace").strip()
    except OSError:
        return ""


def read_number(path: Path, base: int = 10) -> int | None:
    try:
        return int(read_text(path), base)
    except ValueError:
        return None


def as_limit(text: str) -> float:
    """A cgroup spells "no limit" as `max`, or as -1."""
    return int(text) if text.isdecimal() else math.inf


def own_cgroups(sysfs: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, in version 2 or 1. A limit in any of them binds."""
    for line in read_text(_MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (sysfs / "fs/cgroup" / controllers / folder for folder in (group, *group.parents))
