"""The Wyoming socket, as one of the daemon's protocols."""

import asyncio
import logging
import socket
from collections.abc import Callable, Coroutine, Sequence
from time import monotonic

from wyoming.error import Error

from inferd.config import Address, Config
from inferd.errors import ConfigError, ForbiddenError, UnavailableError
from inferd.log import ThrottledLog
from inferd.protocols.peers import check_peers, is_allowed
from inferd.protocols.wyoming.connection import Connection
from inferd.protocols.wyoming.session import Session
from inferd.server.failures import reported, status_of
from inferd.server.protocol import Protocol
from inferd.server.service import Service

_logger = logging.getLogger(__name__)

_BACKLOG = 1024
_LINES_A_MINUTE = 20
#: Home Assistant sends `describe` twice a minute, so what is wrong with a model is said only once in this time.
_SECONDS_BETWEEN_REMINDERS = 3600
#: At a start, clients wait at most so long for the models, so that a choice is made among all of them.
_SECONDS_TO_HOLD = 10
#: A client that is not let in has this long to read why.
_SECONDS_TO_READ = 1
_SECONDS_BETWEEN_LOOKS = 0.02
_SECONDS_OF_QUIET = 1
_NOT_LISTED = "its address is not in wyoming.allowed_peers"


class WyomingProtocol(Protocol):
    """Serves on `wyoming.listen`, or on the sockets that systemd has passed if there are any."""

    def __init__(self, service: Service, sockets: Sequence[socket.socket]) -> None:
        self._service = service
        self._sockets = sockets
        self._passed = [*map(Address.of, sockets)]
        check_peers(service.config.wyoming, self._passed)
        self._log = ThrottledLog(_logger, _LINES_A_MINUTE)
        self._setup_log = ThrottledLog(_logger, _LINES_A_MINUTE, _SECONDS_BETWEEN_REMINDERS)
        self._listeners: list[asyncio.Server] = []
        #: These are the connections that were let in. The tasks include those of the others.
        self._connections: set[Connection] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._hold_until = monotonic() + min(_SECONDS_TO_HOLD, service.config.server.client_timeout)
        self._is_stopping = False

    async def listen(self) -> list[Address]:
        loop = asyncio.get_running_loop()
        for each in self._sockets:
            self._listeners.append(await loop.create_server(self._accept, sock=each, backlog=_BACKLOG))
        if self._sockets:
            return self._passed
        address = self._service.config.wyoming.listen
        assert address
        assert address.port is not None
        try:
            listener = await loop.create_server(self._accept, address.host, address.port, backlog=_BACKLOG)
        except OSError as error:
            raise ConfigError(f"cannot listen on {address}: {error.strerror or error}") from None
        self._listeners.append(listener)
        return [Address(address.host, listener.sockets[0].getsockname()[1])]

    def prepare_reload(self, config: Config) -> Callable[[], None]:
        """The limits are read anew wherever they count."""
        check_peers(config.wyoming, self._passed)
        return self._cut_off_strangers

    async def drain(self, seconds: float) -> None:
        deadline = monotonic() + seconds
        self._stop_listening()
        while monotonic() < deadline:
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            # To close on a client that has just connected or been answered could cross with its next request.
            lately = monotonic() - _SECONDS_OF_QUIET
            if all(each.idle_since is not None and each.idle_since < lately for each in self._connections):
                return

    async def close(self) -> None:
        self._stop_listening()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _stop_listening(self) -> None:
        self._is_stopping = True
        while self._listeners:
            self._listeners.pop().close()

    def _accept(self) -> Connection:
        return Connection(self._service, self._admit)

    def _admit(self, connection: Connection) -> None:
        limit = self._service.config.server.max_connections
        if not self._is_allowed(connection):
            serving = self._refuse(connection, ForbiddenError(_NOT_LISTED), _SECONDS_TO_READ)
        elif len(self._connections) >= limit and not self._close_longest_idle():
            error = UnavailableError(f"{limit} connections are busy (server.max_connections)")
            serving = self._refuse(connection, error, _SECONDS_TO_READ)
        else:
            self._connections.add(connection)
            serving = self._serve(connection)
        task = connection.start(serving)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: self._connections.discard(connection))

    def _is_allowed(self, connection: Connection) -> bool:
        return is_allowed(self._service.config.wyoming, connection.peer)

    def _close_longest_idle(self) -> bool:
        idle = {each: each.idle_since for each in self._connections if each.idle_since is not None}
        if idle:
            oldest = min(idle, key=idle.__getitem__)
            oldest.abort()
            self._connections.remove(oldest)
        return bool(idle)

    def _cut_off_strangers(self) -> None:
        for connection in self._connections:
            if not self._is_allowed(connection):
                self._log.warning(f"Wyoming has cut off {connection.peer}: {_NOT_LISTED}", monotonic())
                connection.abort()

    async def _serve(self, connection: Connection) -> None:
        service = self._service
        session = Session(service, connection, self._setup_log)
        await service.repository.wait_until_ready(self._hold_until - monotonic())
        try:
            while await connection.has_request():
                await session.answer()
                if self._is_stopping:
                    break
        except Exception as error:
            await self._refuse(connection, error, service.config.server.client_timeout)

    def _refuse(self, connection: Connection, error: Exception, seconds: float) -> Coroutine[None, None, None]:
        """Home Assistant may pass over an `error` and wait on. So the log has the reason, and the connection ends."""
        text = reported(error, "Wyoming")
        status = status_of(error)
        if status != 500:  # What is our fault has been logged already.
            self._log.warning(f"Wyoming has refused {connection.peer}: {text}", monotonic())
        error.__traceback__ = error.__context__ = None  # They would keep the request.
        return connection.hang_up(Error(text, str(status)), seconds)
