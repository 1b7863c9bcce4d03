"""The front's side of a child process."""

import asyncio
import math
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from inferd.errors import ProcessError
from inferd.ipc.channel import Channel, Delivery
from inferd.ipc.messages import OUT_OF_MEMORY, AnyMessage

#: The spawner has this long to report an exit.
_SPAWNER_SECONDS = 5
#: A child that is late has this long to stop by itself. The front may also have stalled, with the reply unread.
_GRACE_SECONDS = 0.25

#: It takes a call's time limit. It gives when the child's present part of the work began, and how long that may take.
Phase = Callable[[float], tuple[float, float]]


class ChildEndedError(ProcessError):
    """A child process has crashed, has been killed, or has hung and was killed for that."""

    def __init__(
        self, role: str, code: int | None = None, hung_for: float | None = None, lacked_memory: bool = False
    ) -> None:
        is_signal = code and -code in signal.valid_signals() and -code < signal.SIGRTMIN
        self.signal = signal.Signals(-code) if code and is_signal else None
        #: An operator, a lack of memory or the spawner's own end has killed it. A crash has another signal.
        self.was_from_outside = not hung_for and (code is None or self.signal is signal.SIGKILL)
        #: Its `Worker` sets this if the process was at a task's own work, such as decoding a client's picture.
        self.was_outside_model = False
        #: The kernel has killed it for lack of memory, which any program on the machine may have caused.
        self.lacked_memory = lacked_memory
        if lacked_memory:
            self.cause = "killed"
            how = "was killed by the kernel for lack of memory"
        elif hung_for:
            self.cause = "hung"
            how = f"gave no answer in {hung_for:g} s"
        else:
            self.cause = "killed" if self.was_from_outside else "crashed"
            how = f"was killed by {self.signal.name}" if self.signal else _exit_text(code)
        super().__init__(f"the {role} process {how}")


def _exit_text(code: int | None) -> str:
    return f"exited with code {code}" if code else "ended"


class Child:
    """A connection to a child process, for one call at a time. Closing it kills the process, and so its siblings."""

    def __init__(
        self,
        role: str,
        connection: socket.socket,
        exit_socket: socket.socket,
        on_death: Callable[[ChildEndedError], None],
    ) -> None:
        self._role = role
        connection.setblocking(False)
        self._channel = Channel(connection)
        self._exit_socket = exit_socket
        self._on_death = on_death
        self._loop = asyncio.get_running_loop()
        self._reply: asyncio.Future[Delivery] | None = None
        self._end: ChildEndedError | None = None
        self._siblings = [self]
        self.is_alive = True
        #: This is called when a call has had its time, shortly before the process is killed.
        self.on_late: Callable[[], None] = lambda: None
        self._suspended_at: float | None = None
        #: The present call has been suspended for this long, which its timer has yet to make up for.
        self._seconds_owed = 0.0
        self._loop.add_reader(connection, self._on_readable)

    def add_sibling(self, connection: socket.socket, on_death: Callable[[ChildEndedError], None]) -> "Child":
        """Adds another connection to the same process. All hear of its death, with the same error."""
        sibling = Child(self._role, connection, self._exit_socket, on_death)
        sibling._siblings = self._siblings
        self._siblings.append(sibling)
        return sibling

    async def call(
        self, request: AnyMessage, descriptors: Sequence[int], seconds: float, phase: Phase | None = None
    ) -> Delivery:
        """Raises `ChildEndedError` if the process ends first. It is killed if it takes longer.

        With `phase`, it is spared for as long as the part of the work that it is in has time left.
        """
        if self._end:
            raise self._end
        self._reply = self._loop.create_future()
        self._seconds_owed = 0
        self._timer = self._loop.call_later(seconds, self._check_time, seconds, phase)
        try:
            if self.is_alive:
                with suppress(ConnectionError):  # The reader is about to see the end.
                    self._send(self._channel.begin_sending(request, descriptors))
            return await self._reply
        except OSError as error:  # Half a message may have gone out.
            self._reply.cancel()
            self._die(ChildEndedError(self._role))
            raise ChildEndedError(self._role) from error
        except asyncio.CancelledError:
            self.close()  # Its reply would otherwise be taken for the next call's.
            raise
        finally:
            self._timer.cancel()

    def suspend(self) -> None:
        """Stops the process until `resume`. That time does not count towards a call's limit."""
        self._suspended_at = time.monotonic()
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        if self._suspended_at is not None:
            self._seconds_owed += time.monotonic() - self._suspended_at
            self._suspended_at = None
            self._signal(signal.SIGCONT)

    def abort(self, error: Exception) -> None:
        """Kills the process, and has the call that is under way raise this."""
        if self._reply and not self._reply.done():
            self._reply.set_exception(error)
        self.close()

    def close(self) -> None:
        if not self._end:
            for sibling in self._siblings:
                sibling._end = ChildEndedError(self._role)
                sibling.is_alive = False
            for each in (*(sibling._channel.socket for sibling in self._siblings), self._exit_socket):
                self._loop.remove_reader(each)
                self._loop.remove_writer(each)
                each.close()

    def _signal(self, number: signal.Signals) -> None:
        """The spawner sends it, since only the parent knows that the process's id has not been used again."""
        with suppress(OSError):  # The process has ended.
            self._exit_socket.send(bytes([number]), socket.MSG_DONTWAIT)

    def _send(self, rest: bytes) -> None:
        """Has what did not fit into the socket sent as the child reads."""
        if rest:
            self._loop.add_writer(self._channel.socket, self._on_writable, rest)

    def _on_writable(self, rest: bytes) -> None:
        self._loop.remove_writer(self._channel.socket)
        try:
            self._send(rest[self._channel.socket.send(rest) :])
        except BlockingIOError:
            self._send(rest)
        except OSError:  # The reader is about to see the end.
            pass

    def _check_time(self, seconds: float, phase: Phase | None, has_looked: bool = False) -> None:
        began, allowed = phase(seconds) if phase else (-math.inf, seconds)
        if self._suspended_at is not None:
            self._timer = self._loop.call_later(max(seconds, _GRACE_SECONDS), self._check_time, seconds, phase)
        elif (left := began + allowed - time.monotonic()) > 0:
            # The next phase may have less time than this one has left.
            self._timer = self._loop.call_later(min(left, seconds), self._check_time, seconds, phase)
        elif self._seconds_owed:
            self._timer = self._loop.call_later(self._seconds_owed, self._check_time, seconds, phase)
            self._seconds_owed = 0
        elif not has_looked:
            self.on_late()
            self._timer = self._loop.call_later(_GRACE_SECONDS, self._check_time, seconds, phase, True)
        elif self._reply and not self._reply.done():
            self._die(ChildEndedError(self._role, hung_for=allowed))

    def _on_readable(self) -> None:
        try:
            if (delivery := self._channel.read_some()) and self._reply and not self._reply.done():
                self._reply.set_result(delivery)
        except EOFError:
            self.is_alive = False
            self._loop.remove_reader(self._channel.socket)
            self._loop.add_reader(self._exit_socket, self._on_exit_code)
            self._loop.call_later(_SPAWNER_SECONDS, lambda: self._die(ChildEndedError(self._role)))

    def _on_exit_code(self) -> None:
        report = b""
        with suppress(OSError):
            report = self._exit_socket.recv(16)
        code = report.removesuffix(OUT_OF_MEMORY)
        self._die(ChildEndedError(self._role, int(code) if code else None, lacked_memory=code != report))

    def _die(self, error: ChildEndedError) -> None:
        if not self._end:
            self.close()
            for sibling in self._siblings:
                sibling._end = error
                if sibling._reply and not sibling._reply.done():
                    sibling._reply.set_exception(error)
            for sibling in self._siblings:
                sibling._on_death(error)
