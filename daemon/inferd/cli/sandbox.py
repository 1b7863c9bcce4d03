"""What the sandbox of the shipped unit keeps from the daemon."""

import grp
import os
import pwd
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

import inferd
from inferd.config import Config
from inferd.files import real_path

USER = "inferd"
CACHE = Path("/var/cache/inferd")
#: The service cannot see these folders. Each is listed with the unit's setting that hides it.
_HIDDEN = {
    **dict.fromkeys(("/home", "/root", "/run/user"), "ProtectHome"),
    **dict.fromkeys(("/tmp", "/var/tmp"), "PrivateTmp"),
}


def obstacles(config: Config, root: Path) -> Iterator[str]:
    """Yields what would keep the service from working, each with its remedy. The config's paths count from `root`."""
    ours = (sys.executable, os.__file__, inferd.__file__, np.__file__)
    if why := next(filter(None, (_why_unreachable(Path(path)) for path in ours)), None):
        yield (
            f"the service could not reach this interpreter: {why}. "
            "Install inferd into /opt/inferd, in a virtual environment of the system's Python"
        )
    server = config.server
    for key, path in (
        ("repository.path", config.repository.path),
        ("server.token_file", server.token_file),
        ("server.tls_certificate", server.tls_certificate),
        ("server.tls_key", server.tls_key),
    ):
        if path and (why := _why_unreachable(path, may_look=root == Path("/"))):
            yield f"the service could not reach {key}: {why}. Move it, or let the group {USER} read it"
    if server.shared_memory:
        yield "server.shared_memory needs a drop-in with an empty ReadOnlyPaths=; see `systemctl edit inferd`"


def cache_obstacle(folder: Path) -> str | None:
    if folder.is_relative_to(CACHE):
        return None
    return f"cache.dir is outside {CACHE}, so it needs a drop-in with ReadWritePaths={folder}"


def _why_unreachable(path: Path, may_look: bool = True) -> str | None:
    for each in dict.fromkeys([path, real_path(path)] if may_look else [path]):
        for folder, setting in _HIDDEN.items():
            if each.is_relative_to(folder):
                return f"{each} is below {folder}, which {setting} hides"
        needs = [*((parent, os.X_OK) for parent in reversed(each.parents)), (each, os.R_OK)]
        for part, need in needs:
            if may_look and not _is_allowed(part, need):
                return f"{part} is closed to the user {USER}"
    return None


def _is_allowed(path: Path, need: int) -> bool:
    """Judges the service's access by the file's mode alone. What does not exist yet counts as open."""
    try:
        status = path.stat()
    except OSError:
        return True
    mode = stat.S_IMODE(status.st_mode)
    with suppress(KeyError):
        if pwd.getpwnam(USER).pw_uid == status.st_uid:
            return bool(mode >> 6 & need)
    with suppress(KeyError):
        if (group := grp.getgrgid(status.st_gid)).gr_name == USER or USER in group.gr_mem:
            return bool(mode >> 3 & need)
    return bool(mode & need)
