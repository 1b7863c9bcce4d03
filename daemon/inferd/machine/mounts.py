"""The kind of file system that a file is on."""

import os
import re
from pathlib import Path

from inferd.machine.kernel_files import read_text

_NETWORK = ("nfs", "nfs4", "cifs", "smb3")
_SERVED_BY_A_PROGRAM = ("fuse", "9p", "virtiofs")


def is_on_network(device: int) -> bool:
    """The device is a file's `st_dev`."""
    return _file_system(device) in _NETWORK


def is_local(device: int) -> bool:
    kind = _file_system(device)
    return kind not in _NETWORK and not kind.startswith(_SERVED_BY_A_PROGRAM)


def _file_system(device: int) -> str:
    """Gives the type of the device's file system, or an empty string if it is not known."""
    mount = rf"(?m)^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (\S+)"
    found = re.search(mount, read_text(Path("/proc/self/mountinfo")))
    return found[1] if found else ""
