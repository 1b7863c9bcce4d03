"""Whether a file is open for writing. A stalled copy over a model of the same size looks whole in every other way."""

import fcntl
import os
import re
import signal
from collections.abc import Iterable
from pathlib import Path

from inferd.files import real_path, stamp
from inferd.machine.mounts import is_on_network

#: What rsync writes, and then renames.
_TEMPORARY_NAME = re.compile(r"\.(.+)\.\w{6}")
_SIDE_FILE = re.compile(r"\.(txt|pbtxt|yaml|sha256|md|json|log|sw[a-p])\b")


class Writers:
    """The files that are being written, as a container of paths. Making it and asking it both read the disk.

    A lease gives the certain answer, but only for our own user's files. inotify gives one for the rest.
    """

    def __init__(self, unclosed: Iterable[Path]) -> None:
        """Takes the files that inotify saw modified, and has not seen closed."""
        self._written: set[Path] = set()
        for path in unclosed:
            # Setting the time counts as a modification too, and no close follows it.
            status = stamp(path)
            if status and status.modified_ns == status.changed_ns and _has_writer(path) is not False:
                self._written.add(real_path(path))
                if match := _TEMPORARY_NAME.fullmatch(path.name):
                    self._written.add(real_path(path.with_name(match[1])))

    def __contains__(self, path: object) -> bool:
        return isinstance(path, Path) and (real_path(path) in self._written or bool(_has_writer(path)))

    def is_receiving(self, root: Path, name: str) -> bool:
        """Whether a file of that model is being written, perhaps under a name such as `model.onnx.part`.

        Its side files do not count, nor do the files that an editor keeps open beside them.
        """
        home = real_path(root / name)
        root = real_path(root)
        return any(
            path.is_relative_to(home) or (path.parent == root and path.name.lstrip(".").startswith(f"{name}."))
            for path in self._written
            if not _SIDE_FILE.search(path.name)
        )


def _has_writer(path: Path) -> bool | None:
    """Returns None if the kernel will not say."""
    try:
        if not path.is_file():
            return None
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # A writer that comes now would otherwise kill us.
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        # A network file system refuses a lease for reasons of its own, with the same error.
        return None if is_on_network(os.fstat(descriptor).st_dev) else True
    except OSError:
        return None
    finally:
        os.close(descriptor)
    return False
