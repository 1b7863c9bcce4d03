"""The files that make inferd a systemd service, as they are for this interpreter."""

import hashlib
import re
import sys
from pathlib import Path

from inferd.config import Address
from inferd.errors import ConfigError

CONFIG = Path("/etc/inferd/inferd.toml")
UNITS = Path("/etc/systemd/system")
SERVICE = UNITS / "inferd.service"
SOCKET = UNITS / "inferd.socket"
NVIDIA_SERVICE = UNITS / "inferd-nvidia.service"
USERS = Path("/etc/sysusers.d/inferd.conf")

_PACKAGE = Path(__file__).parents[1]
#: A wheel has a copy of the checkout's folders.
_SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parents[1]
_SHIPPED_INTERPRETER = "/opt/inferd/bin/python"
_CHECKSUM_LINE = "# Written by `inferd install-service`, which leaves it alone once it is edited. Checksum: {}\n"


def config_text(board: str | None) -> str:
    text = (_SHIPPED / "config" / f"{board or 'inferd'}.toml").read_text()
    return _with_checksum(re.sub(r'(?m)^#(?=(path|dir) = "/var/)', "", text))


def system_files(listen: Address) -> dict[Path, str]:
    def shipped(name: str) -> str:
        return (_SHIPPED / "systemd" / name).read_text()

    streams = "".join(f"ListenStream={_stream(address)}\n" for address in listen.resolved())
    return {
        SERVICE: _with_checksum(shipped(SERVICE.name).replace(_SHIPPED_INTERPRETER, _command(sys.executable))),
        SOCKET: _with_checksum(re.sub(r"(?m)^ListenStream=.*\n", lambda _: streams, shipped(SOCKET.name))),
        NVIDIA_SERVICE: _with_checksum(shipped(NVIDIA_SERVICE.name)),
        USERS: _with_checksum(shipped("inferd.sysusers")),
    }


def is_unedited(content: bytes) -> bool:
    return _with_checksum(content.partition(b"\n")[2].decode(errors="replace")).encode() == content


def _with_checksum(text: str) -> str:
    return _CHECKSUM_LINE.format(hashlib.sha256(text.encode()).hexdigest()[:16]) + text


def _stream(address: Address) -> str:
    if address.port == 0:
        raise ConfigError("a service needs a fixed port, and server.listen has the port 0")
    return str(address) if address.port else _literal(address.host)


def _command(path: str) -> str:
    if re.search(r"""["'\\$]""", path):
        raise ConfigError(f"systemd cannot run {path}, whose path has a quote, a backslash or a dollar sign")
    return f'"{_literal(path)}"' if " " in path else _literal(path)


def _literal(path: str) -> str:
    if not path.isprintable():
        raise ConfigError(f"a unit cannot name the path {path!r}")
    return path.replace("%", "%%")
