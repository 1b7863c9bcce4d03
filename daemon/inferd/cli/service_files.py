"""The files that make inferd a systemd service, as they are for this interpreter."""

import hashlib
import re
import sys
from pathlib import Path

from inferd.config import Address, Config
from inferd.errors import ConfigError

CONFIG = Path("/etc/inferd/inferd.toml")
UNITS = Path("/etc/systemd/system")
SERVICE = UNITS / "inferd.service"
SOCKET = UNITS / "inferd.socket"
FRIGATE_SOCKET = UNITS / "inferd-frigate.socket"
WYOMING_SOCKET = UNITS / "inferd-wyoming.socket"
#: Each of these is written only if the config has its address.
OPTIONAL_SOCKETS = (FRIGATE_SOCKET, WYOMING_SOCKET)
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


def system_files(config: Config) -> dict[Path, str]:
    files = {
        SERVICE: _shipped(SERVICE.name).replace(_SHIPPED_INTERPRETER, _command(sys.executable)),
        SOCKET: _socket_unit(SOCKET, config.server.listen, "server.listen"),
        NVIDIA_SERVICE: _shipped(NVIDIA_SERVICE.name),
        USERS: _shipped("inferd.sysusers"),
    }
    if config.frigate.listen:
        files[FRIGATE_SOCKET] = _socket_unit(FRIGATE_SOCKET, config.frigate.listen, "frigate.listen")
    if config.wyoming.listen:
        files[WYOMING_SOCKET] = _socket_unit(WYOMING_SOCKET, config.wyoming.listen, "wyoming.listen")
    return {path: _with_checksum(text) for path, text in files.items()}


def is_unedited(content: bytes) -> bool:
    return _with_checksum(content.partition(b"\n")[2].decode(errors="replace")).encode() == content


def _with_checksum(text: str) -> str:
    return _CHECKSUM_LINE.format(hashlib.sha256(text.encode()).hexdigest()[:16]) + text


def _shipped(name: str) -> str:
    return (_SHIPPED / "systemd" / name).read_text()


def _socket_unit(unit: Path, listen: Address, key: str) -> str:
    if listen.port == 0:
        raise ConfigError(f"a service needs a fixed port, and {key} has the port 0")
    streams = "".join(f"ListenStream={each if each.port else _literal(each.host)}\n" for each in listen.resolved())
    return re.sub(r"(?m)^ListenStream=.*\n", lambda _: streams, _shipped(unit.name))


def _command(path: str) -> str:
    if re.search(r"""["'\\$]""", path):
        raise ConfigError(f"systemd cannot run {path}, whose path has a quote, a backslash or a dollar sign")
    return f'"{_literal(path)}"' if " " in path else _literal(path)


def _literal(path: str) -> str:
    if not path.isprintable():
        raise ConfigError(f"a unit cannot name the path {path!r}")
    return path.replace("%", "%%")
