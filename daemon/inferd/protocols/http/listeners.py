"""Accepts connections, watches their deadlines, and ends them."""

import asyncio
import socket
import ssl
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from aiohttp import web

from inferd.config import Address
from inferd.errors import ConfigError
from inferd.protocols.http.connection import Clients, Connection

_BACKLOG = 1024
_SECONDS_BETWEEN_LOOKS = 0.02
_SECONDS_OF_QUIET = 1


class Listeners:
    """The listening sockets, and the one timer that checks their connections. Only `HttpProtocol` calls it."""

    def __init__(self, server: web.Server, clients: Clients) -> None:
        self._server = server
        self._clients = clients
        self._listeners: list[asyncio.Server] = []
        self._files: list[Path] = []
        self._sweep: asyncio.TimerHandle | None = None
        #: It is 0 without TLS.
        self._handshake_seconds = 0.0
        self._last_accept = 0.0

    async def listen(self, address: Address, tls: ssl.SSLContext | None) -> Address:
        """Returns the address with the port that was chosen, if it was 0. Raises `ConfigError`."""
        loop = asyncio.get_running_loop()
        options = self._options(tls)
        try:
            if address.port is not None:
                listener = await loop.create_server(self._accept, address.host, address.port, **options)
                address = Address(address.host, listener.sockets[0].getsockname()[1])
            else:
                _check_unused(address)
                listener = await loop.create_unix_server(self._accept, address.host, **options)
                self._files.append(Path(address.host))
        except OSError as error:
            raise ConfigError(f"cannot listen on {address}: {error.strerror or error}") from None
        self._listeners.append(listener)
        return address

    async def adopt(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        """Listens on a socket that another process has opened, and keeps for the daemon after this one."""
        # This call takes a Unix socket too, and unlike the one for those, it never removes the file.
        server = await asyncio.get_running_loop().create_server(self._accept, sock=listener, **self._options(tls))
        self._listeners.append(server)

    async def drain(self, seconds: float) -> None:
        """Stops listening. Returns once no request is under way or to be expected, or after so long."""
        deadline = time.monotonic() + seconds
        self._stop_listening()
        while time.monotonic() < deadline:
            # The sleep comes first, so that connections which have just been accepted are counted.
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            if self._is_quiet():
                return

    def close(self) -> None:
        self._stop_listening()
        for connection in list(self._clients.connections):
            connection.abort()

    def _options(self, tls: ssl.SSLContext | None) -> dict[str, Any]:
        self._handshake_seconds = self._clients.timeout if tls else 0
        return {"backlog": _BACKLOG, "ssl": tls, "ssl_handshake_timeout": self._handshake_seconds or None}

    def _is_quiet(self) -> bool:
        """To close on a client that has just connected or been answered could cross with its next request."""
        lately = time.monotonic() - _SECONDS_OF_QUIET
        if self._handshake_seconds and self._last_accept > lately:  # A connection counts only after its handshake.
            return False
        return all(each.is_idle and each.idle_since < lately for each in self._clients.connections)

    def _stop_listening(self) -> None:
        while self._listeners:
            self._listeners.pop().close()
        while self._files:
            with suppress(OSError):
                self._files.pop().unlink()

    def _accept(self) -> Connection:
        self._last_accept = time.monotonic()
        if not self._sweep:
            self._sweep_later()
        return Connection(self._server, self._clients)

    def _sweep_later(self) -> None:
        """One timer serves all connections, and none runs while there is no client."""
        self._sweep = asyncio.get_running_loop().call_later(min(self._clients.timeout / 4, 1), self._check_deadlines)

    def _check_deadlines(self) -> None:
        self._sweep = None
        now = time.monotonic()
        # A client that is still in its TLS handshake is not among the connections yet.
        if self._clients.connections or now <= self._last_accept + self._handshake_seconds:
            self._sweep_later()
        for connection in list(self._clients.connections):
            connection.check_deadline(now)


def _check_unused(address: Address) -> None:
    """The loop replaces whatever socket is at the path, also one that another daemon is answering on."""
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(address.host) == 0:
            raise ConfigError(f"cannot listen on {address}: another process does")
