"""The HTTP server, as one of the daemon's protocols."""

import asyncio
import logging
import socket
from collections.abc import Callable, Sequence

import inferd.protocols.http.preload  # noqa: F401

# isort: split
from aiohttp import web

from inferd.config import Address, Config
from inferd.errors import ConfigError
from inferd.protocols.http.access import Gate, load_certificate
from inferd.protocols.http.connection import Clients
from inferd.protocols.http.listeners import Listeners
from inferd.protocols.http.regions import Regions
from inferd.protocols.http.routes import make_handler
from inferd.protocols.http.state import HttpState
from inferd.server.protocol import Protocol
from inferd.server.service import Service

_logger = logging.getLogger(__name__)

_SECONDS_TO_HOLD = 10


class HttpProtocol(Protocol):
    """Serves on `server.listen`, or on the sockets that systemd has passed if there are any."""

    def __init__(self, service: Service, sockets: Sequence[socket.socket]) -> None:
        settings = service.config.server
        self._service = service
        self._sockets = sockets
        self._passed = [*map(Address.of, sockets)]
        self._state = HttpState(Gate(settings, self._passed), Regions(settings))
        #: The listeners keep the context that they started with, so a reload puts its certificate into this one.
        self._tls = self._state.gate.tls
        self._check_address(service.config)
        self._clients = Clients(settings.client_timeout, settings.max_connections, lambda: service.is_draining)
        # `Connection` writes our own kind of response.
        server = web.Server(make_handler(service, self._state), handler_cancellation=True)  # type: ignore[arg-type]
        self._listeners = Listeners(server, self._clients)
        self._adoption: asyncio.Task[None] | None = None

    async def listen(self) -> list[Address]:
        if self._sockets:
            self._adoption = asyncio.create_task(self._adopt())
            return self._passed
        return [await self._listeners.listen(self._service.config.server.listen, self._tls)]

    def prepare_reload(self, config: Config) -> Callable[[], None]:
        self._check_address(config)
        gate = Gate(config.server, self._passed)
        if bool(gate.tls) != bool(self._tls):
            raise ConfigError("turning TLS on or off needs a restart")

        def apply() -> None:
            self._state.gate = gate
            self._state.regions.reconfigure(config.server)
            self._clients.timeout = config.server.client_timeout
            self._clients.max_connections = config.server.max_connections
            self._renew_certificate(config)

        return apply

    async def drain(self, seconds: float) -> None:
        if self._adoption:
            self._adoption.cancel()
        await self._listeners.drain(seconds)

    async def close(self) -> None:
        self._listeners.close()

    async def _adopt(self) -> None:
        """Clients that came during a restart wait a little longer, rather than hear that their model is loading."""
        await self._service.repository.wait_until_ready(_SECONDS_TO_HOLD)
        for each in self._sockets:
            await self._listeners.adopt(each, self._tls)

    def _renew_certificate(self, config: Config) -> None:
        if not self._tls:
            return
        try:
            load_certificate(config.server, self._tls)
        except ConfigError as error:
            _logger.error("the certificate's files changed during the reload, so reload again: %s", error)

    def _check_address(self, config: Config) -> None:
        wanted = config.server.listen
        if self._passed and {*map(str, wanted.resolved())}.isdisjoint(map(str, self._passed)):
            _logger.warning(
                "server.listen is %s, but the socket unit decides: run `inferd install-service` to change that", wanted
            )
