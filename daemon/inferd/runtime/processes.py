"""The front's side of its child processes."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

from inferd.errors import ProcessError
from inferd.graph.enums import LogLevel
from inferd.runtime.channel import Channel, Delivery
from inferd.runtime.messages import AnyMessage

# The spawner must have no threads, and cores are XNNPACK's to share out.
_CHILD_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


class ChildEndedError(ProcessError):
    def __init__(self, role: str, code: int | None) -> None:
        self.signal = (
            signal.Signals(-code) if code and -code in signal.valid_signals() and -code < signal.SIGRTMIN else None
        )
        how = f"was killed by {self.signal.name}" if self.signal else f"exited with code {code}" if code else "ended"
        super().__init__(f"the {role} process {how}")


class Child:
    """One call at a time. Closing this kills the process."""

    def __init__(self, role: str, connection: socket.socket, leash: socket.socket) -> None:
        self._role, self._channel, self._leash = role, Channel(connection), leash
        self._loop = asyncio.get_running_loop()
        self._reply: asyncio.Future[Delivery | None] | None = None
        self.is_alive = True
        leash.setblocking(False)
        self._loop.add_reader(connection, self._on_readable)

    async def call(self, request: AnyMessage, descriptors: Sequence[int] = ()) -> Delivery:
        """Raises `ChildEndedError` if the process ends first."""
        self._reply = self._loop.create_future()
        try:
            if self.is_alive:
                with suppress(ConnectionError):  # the reader is about to see the end
                    self._channel.send(request, descriptors)
                if delivery := await self._reply:
                    return delivery
            is_closed = self._leash.fileno() < 0
            code = None if is_closed else await self._loop.sock_recv(self._leash, 16)
            raise ChildEndedError(self._role, int(code) if code else None)
        except BaseException:
            self.close()  # if the call was cancelled, its reply would be taken for the next one's
            raise

    def close(self) -> None:
        self._stop_reading()
        self._channel.socket.close()
        self._leash.close()

    def _stop_reading(self) -> None:
        if self.is_alive:
            self.is_alive = False
            self._loop.remove_reader(self._channel.socket)

    def _on_readable(self) -> None:
        try:
            if (delivery := self._channel.read_some()) is None:
                return
        except EOFError:
            self._stop_reading()
            delivery = None
        if self._reply and not self._reply.done():
            self._reply.set_result(delivery)


class Spawner:
    """Starts children by way of `inferd.runtime.children`, and that process again if it has died."""

    def __init__(self, log_level: LogLevel) -> None:
        self._log_level = log_level
        self._start()

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "inferd.runtime.children", str(theirs.fileno()), self._log_level],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _CHILD_ENVIRONMENT,
            )

    def spawn(self, role: str) -> Child:
        if self._process.poll() is not None:
            self._socket.close()
            self._start()
        (connection, their_connection), (leash, their_leash) = socket.socketpair(), socket.socketpair()
        with their_connection, their_leash, suppress(ConnectionError):  # the child's first call then fails
            socket.send_fds(self._socket, [role.encode()], [their_connection.fileno(), their_leash.fileno()])
        return Child(role, connection, leash)

    def close(self) -> None:
        """Returns once every child has ended."""
        self._socket.close()
        self._process.wait()
