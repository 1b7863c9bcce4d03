"""The front's side of a child process."""

import asyncio
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress

from inferd.errors import ProcessError
from inferd.ipc.channel import Channel, Delivery
from inferd.ipc.messages import AnyMessage

#: For the spawner to report an exit.
_SPAWNER_SECONDS = 5
_SECONDS_TO_LOOK = 0.01


class ChildEndedError(ProcessError):
    def __init__(self, role: str, code: int | None = None, hung_for: float | None = None) -> None:
        is_signal = code and -code in signal.valid_signals() and -code < signal.SIGRTMIN
        self.signal = signal.Signals(-code) if code and is_signal else None
        #: An operator, the kernel when memory runs out, or the spawner's own end. A crash has another signal.
        self.was_from_outside = not hung_for and (code is None or self.signal is signal.SIGKILL)
        self.cause = "hung" if hung_for else "killed" if self.was_from_outside else "crashed"
        how = f"was killed by {self.signal.name}" if self.signal else f"exited with code {code}" if code else "ended"
        super().__init__(f"the {role} process {f'gave no answer in {hung_for:g} s' if hung_for else how}")


class Child:
    """One call at a time. Closing this kills the process, and so closes its other lanes."""

    def __init__(
        self, role: str, connection: socket.socket, leash: socket.socket, on_death: Callable[[ChildEndedError], None]
    ) -> None:
        self._role = role
        self._channel = Channel(connection)
        self._leash = leash
        self._on_death = on_death
        self._loop = asyncio.get_running_loop()
        self._reply: asyncio.Future[Delivery] | None = None
        self._end: ChildEndedError | None = None
        self._lanes = [self]
        self.is_alive = True
        self._loop.add_reader(connection, self._on_readable)

    def add_lane(self, connection: socket.socket, on_death: Callable[[ChildEndedError], None]) -> "Child":
        """Another connection to the same process. All hear of its death, with the same error."""
        lane = Child(self._role, connection, self._leash, on_death)
        lane._lanes = self._lanes
        self._lanes.append(lane)
        return lane

    async def call(self, request: AnyMessage, descriptors: Sequence[int], seconds: float) -> Delivery:
        """Raises `ChildEndedError` if the process ends first. It is killed if it takes longer."""
        if self._end:
            raise self._end
        self._reply = self._loop.create_future()
        timer = self._loop.call_later(seconds, self._time_out, self._reply, seconds)
        try:
            if self.is_alive:
                with suppress(ConnectionError):  # the reader is about to see the end
                    self._channel.send(request, descriptors)
            return await self._reply
        except OSError as error:  # half a message may have gone out
            self._reply.cancel()
            self._die(ChildEndedError(self._role))
            raise ChildEndedError(self._role) from error
        except asyncio.CancelledError:
            self.close()  # or its reply would be taken for the next call's
            raise
        finally:
            timer.cancel()

    def close(self) -> None:
        if not self._end:
            for lane in self._lanes:
                lane._end = ChildEndedError(self._role)
                lane.is_alive = False
            for each in (*(lane._channel.socket for lane in self._lanes), self._leash):
                self._loop.remove_reader(each)
                each.close()

    def _time_out(self, reply: asyncio.Future[Delivery], seconds: float, has_looked: bool = False) -> None:
        if not has_looked:  # it may be this process that has stalled, with the reply waiting to be read
            self._loop.call_later(_SECONDS_TO_LOOK, self._time_out, reply, seconds, True)
        elif not reply.done():
            self._die(ChildEndedError(self._role, hung_for=seconds))

    def _on_readable(self) -> None:
        try:
            if (delivery := self._channel.read_some()) and self._reply and not self._reply.done():
                self._reply.set_result(delivery)
        except EOFError:
            self.is_alive = False
            self._loop.remove_reader(self._channel.socket)
            self._loop.add_reader(self._leash, self._on_exit_code)
            self._loop.call_later(_SPAWNER_SECONDS, lambda: self._die(ChildEndedError(self._role)))

    def _on_exit_code(self) -> None:
        code = b""
        with suppress(OSError):
            code = self._leash.recv(16)
        self._die(ChildEndedError(self._role, int(code) if code else None))

    def _die(self, error: ChildEndedError) -> None:
        if not self._end:
            self.close()
            for lane in self._lanes:
                lane._end = error
                if lane._reply and not lane._reply.done():
                    lane._reply.set_exception(error)
            for lane in self._lanes:
                lane._on_death(error)
