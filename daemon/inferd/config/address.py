"""Where the daemon listens."""

import ipaddress
import os
import re
import socket
from contextlib import suppress
from typing import Self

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
    def of(cls, bound: socket.socket) -> Self:
        name = bound.getsockname()
        if isinstance(name, tuple):
            return cls(*name[:2])
        return cls(os.fsdecode(name).replace("\0", "@"), None)

    @classmethod
    def parse(cls, value: object) -> Self:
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


class TcpAddress(Address):
    """`HOST:PORT`, for a protocol whose clients know no Unix sockets."""

    @classmethod
    def parse(cls, value: object) -> Self:
        """Wyoming's own programs write `tcp://` before it."""
        with suppress(ValueError):
            address = super().parse(str(value).removeprefix("tcp://"))
            if address.port is not None:
                return address
        raise ValueError("Expected HOST:PORT")


class Endpoint(Address):
    """A TCP address as ZeroMQ spells it: `tcp://HOST:PORT`, where the host `*` stands for all of the machine's."""

    def __str__(self) -> str:
        return f"tcp://{super().__str__()}"

    @classmethod
    def parse(cls, value: object) -> Self:
        with suppress(ValueError):
            endpoint = super().parse(str(value).removeprefix("tcp://"))
            if endpoint.port is not None:
                return cls("0.0.0.0", endpoint.port) if endpoint.host == "*" else endpoint
        raise ValueError("Expected tcp://HOST:PORT")


class Network:
    """One IP address, or a range of them such as `172.17.0.0/16`."""

    def __init__(self, addresses: ipaddress.IPv4Network | ipaddress.IPv6Network) -> None:
        self.addresses = addresses

    def __str__(self) -> str:
        return str(self.addresses)

    @classmethod
    def parse(cls, value: object) -> Self:
        try:
            return cls(ipaddress.ip_network(str(value).strip(), strict=False))
        except ValueError:
            raise ValueError('Expected addresses such as "192.168.1.20", or ranges such as "172.17.0.0/16"') from None
