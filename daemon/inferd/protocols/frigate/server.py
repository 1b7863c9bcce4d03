"""Frigate's detector socket, as one of the daemon's protocols."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Callable, Sequence

import zmq
import zmq.asyncio

from inferd.config import Address, Config
from inferd.config.address import Endpoint
from inferd.errors import BadRequestError, ConfigError
from inferd.log import ThrottledLog
from inferd.protocols.frigate import wire
from inferd.protocols.frigate.connections import Connection, Connections
from inferd.protocols.frigate.detector import Choice, Detector
from inferd.protocols.peers import check_peers
from inferd.restarting import keep_running
from inferd.server.failures import reported, status_of
from inferd.server.protocol import Protocol
from inferd.server.service import Service

_logger = logging.getLogger(__name__)

_LINES_A_MINUTE = 20
_LINGER_MILLISECONDS = 100
#: A connection that has been silent for so long is probed, since a machine that loses power does not close it.
_KEEPALIVE_SECONDS = 60


class FrigateProtocol(Protocol):
    """Serves on `frigate.listen`, or on the sockets that systemd has passed if there are any."""

    def __init__(self, service: Service, sockets: Sequence[socket.socket]) -> None:
        self._service = service
        self._sockets = sockets
        self._passed: list[Address] = [*map(Endpoint.of, sockets)]
        check_peers(service.config.frigate, self._passed)
        self._log = ThrottledLog(_logger, _LINES_A_MINUTE)
        self._detector = Detector(service, self._log)
        self._context = zmq.Context()
        router = self._context.socket(zmq.ROUTER)
        router.rcvhwm = 1
        router.zap_domain = b"inferd"  # This refuses the oldest wire format, for which a browser's request can pass.
        router.tcp_keepalive = 1
        router.tcp_keepalive_idle = _KEEPALIVE_SECONDS
        self._connections = Connections(router, service, self._log)
        self._router = zmq.asyncio.Socket.from_socket(router)
        self._receiving: asyncio.Task[None] | None = None
        self._answering: set[asyncio.Task[None]] = set()

    async def listen(self) -> list[Address]:
        assert self._service.config.frigate.listen
        listeners = self._sockets or _opened(self._service.config.frigate.listen)
        addresses: list[Address] = [*map(Endpoint.of, listeners)]
        for listener, address in zip(listeners, addresses, strict=True):
            listener.setblocking(False)
            self._router.use_fd = os.dup(listener.fileno())  # libzmq closes this one.
            self._router.bind(str(address))
            listener.close()
        self._receiving = asyncio.create_task(keep_running("Frigate's socket", self._receive))
        return addresses

    def prepare_reload(self, config: Config) -> Callable[[], None]:
        """There is nothing to apply, since the config is read anew wherever it counts."""
        check_peers(config.frigate, self._passed)
        return lambda: None

    async def drain(self, seconds: float) -> None:
        """It goes on answering until it is closed. A request that got no answer could stall Frigate for 30 s."""
        if self._answering:
            await asyncio.wait(self._answering, timeout=seconds)

    async def close(self) -> None:
        if self._receiving:
            self._receiving.cancel()
        self._connections.close()
        await asyncio.gather(*self._answering, return_exceptions=True)
        self._router.close(_LINGER_MILLISECONDS)
        self._context.destroy(0)

    async def _receive(self) -> None:
        while True:
            self._take(await self._router.recv_multipart(copy=False))
            await asyncio.sleep(0)  # A message that is waiting comes without a turn of the loop.

    def _take(self, message: Sequence[zmq.Frame]) -> None:
        connection = self._connections.sender_of(message)
        if not connection:
            return
        parts = [part.buffer for part in message]
        # The envelope is the routing id, and what a REQ socket puts before its empty part.
        length = next((at + 1 for at in (1, 2) if at < len(parts) and not parts[at]), 1)
        envelope = [bytes(part) for part in parts[:length]]
        if connection.task:
            self._refuse(connection, envelope, BadRequestError("a client must wait for each reply"))
            return
        connection.task = asyncio.create_task(self._answer(connection, envelope, parts[length:]))
        connection.task.add_done_callback(self._answering.discard)
        self._answering.add(connection.task)

    async def _answer(self, connection: Connection, envelope: list[bytes], parts: Sequence[memoryview]) -> None:
        try:
            match wire.parse(parts, self._service.config.server.max_request_size):
                case wire.Ask(file_name):
                    connection.asked = Choice(envelope[0], file_name)
                    self._send(envelope, await self._detector.ask(connection.asked))
                case wire.Upload(file_name):
                    raise self._detector.refuse_upload(file_name)
                case wire.Frame() as frame:
                    await self._detect(connection, envelope, frame)
        except Exception as error:
            self._refuse(connection, envelope, error)
            error.__traceback__ = None  # It would keep the message.
        finally:
            connection.task = None

    async def _detect(self, connection: Connection, envelope: list[bytes], frame: wire.Frame) -> None:
        """After a restart of the daemon, Frigate just sends its next frame. Only a timeout makes it ask again."""
        started = time.monotonic()
        if not connection.asked or connection.asked.client != envelope[0]:
            self._log.warning(f"{connection.peer} has named no model yet, so its frame is left to time out", started)
            return
        file_name = connection.asked.file_name
        try:
            self._send(envelope, await self._detector.detect(connection.asked, frame))
        except asyncio.CancelledError:
            if not self._service.is_draining:
                remedy = "if that goes on, raise its request_timeout_ms"
                self._log.warning(f"Frigate at {connection.peer} gave up waiting for {file_name!r}: {remedy}", started)
            raise

    def _refuse(self, connection: Connection, envelope: list[bytes], error: Exception) -> None:
        """Frigate shows no reason, so the log does. What is our fault has been logged already."""
        text = reported(error, "Frigate's socket")
        if status_of(error) != 500:
            self._log.warning(f"Frigate's socket has refused {connection.peer}: {text}", time.monotonic())
        self._send(envelope, wire.refusal(text))

    def _send(self, envelope: list[bytes], reply: bytes) -> None:
        """A router never waits. It drops a reply that its client has no room for."""
        self._router.send_multipart([*envelope, reply])


def _opened(endpoint: Endpoint) -> list[socket.socket]:
    """Raises `ConfigError`."""
    try:
        return [
            socket.create_server((each.host, each.port), family=socket.AF_INET6 if ":" in each.host else socket.AF_INET)
            for each in endpoint.resolved()
        ]
    except OSError as error:
        raise ConfigError(f"cannot listen on {endpoint}: {os.strerror(error.errno or 0)}") from None
