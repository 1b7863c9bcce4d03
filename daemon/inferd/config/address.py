"""Where the daemon listens."""

import ipaddress
import os
import re
import socket

from inferd.errors import ConfigError


class Address:
    """An address to listen on or connect to: `HOST:PORT`, or `unix:PATH`, whose `port` is None."""

    def __init__(self, host: str, port: int | None) -> None:
        self.host = host
        self.port = port

    def __str__(self) -> str:
        if self.port is None:
            return f"unix:{self.host}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def of(cls, bound: socket.socket) -> "Address":
        name = bound.getsockname()
        if isinstance(name, tuple):
            return cls(*name[:2])
        return cls(os.fsdecode(name).replace("\0", "@"), None)

    @classmethod
    def parse(cls, value: object) -> "Address":
        if match := re.fullmatch(r"unix:(.+)", str(value)):
            return cls(match[1], None)
        match = re.fullmatch(r"(?:\[(.+)\]|([^:/]+)):([0-9]{1,5})", str(value))
        if not match or int(match[3]) > 65535:
            raise ValueError("Expected HOST:PORT or unix:PATH")
        return cls(match[1] or match[2], int(match[3]))

    def resolved(self) -> list["Address"]:
        """Gives the numeric addresses that the host's name stands for. Raises `ConfigError`."""
        if self.port is None:
            return [self]
        try:
            found = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"cannot listen on {self}: {error}") from None
        return [Address(host, self.port) for host in dict.fromkeys(str(entry[4][0]) for entry in found)]

    def is_local(self) -> bool:
        """Whether only this machine can reach it. Raises `ConfigError`."""
        return self.port is None or all(ipaddress.ip_address(each.host).is_loopback for each in self.resolved())
