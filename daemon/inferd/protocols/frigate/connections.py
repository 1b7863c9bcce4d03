"""Applies the daemon's limits to the connections that libzmq keeps.

libzmq shows a message only once it is whole, bounds only each of its parts, and drops a client without a word. So each
connection has a second descriptor here. Through it the kernel tells how much has arrived, and a client that is cut off
still gets its reply.
"""

import asyncio
import os
import socket
import struct
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import zmq
from zmq.utils.monitor import parse_monitor_message

from inferd.errors import NoRoomError, TooLargeError
from inferd.log import ThrottledLog
from inferd.protocols.frigate import wire
from inferd.protocols.frigate.detector import Choice
from inferd.protocols.peers import is_allowed
from inferd.scheduling.memory.held import MemoryReservation
from inferd.server.service import Service

_SECONDS_BETWEEN_LOOKS = 0.05
#: A client that is cut off has this long to read why, before its further bytes reset the connection.
_SECONDS_TO_READ = 1
#: A greeting takes less, and is no message under way.
_IDLE_BYTES = 2**12
#: These are `tcpi_state` and `tcpi_bytes_received` of Linux's `struct tcp_info`.
_TCP_INFO = struct.Struct("B127xQ")
_ESTABLISHED = 1
#: On the wire, a reply is an empty part that has more behind it, and then a last part with its length.
_REPLY_HEAD = struct.Struct(">3sQ")
_REPLY_FLAGS = b"\x01\x00\x02"
#: Each part of a message has at most so many bytes before it.
_PART_HEAD_BYTES = 9


@dataclass(eq=False)
class Connection:
    """One client. `FrigateProtocol` changes `asked` and `task`, and `Connections` all else."""

    socket: socket.socket
    #: This holds the bytes of a message that is not whole yet.
    reservation: MemoryReservation
    asked: Choice | None = None
    #: This answers its request. It is cancelled if the client goes.
    task: "asyncio.Task[None] | None" = None
    #: It is empty until the client has been let in.
    peer: str = ""
    is_cut_off: bool = False
    received: int = 0
    #: So many of the bytes that were received belong to messages that have been taken.
    taken: int = 0
    progressed_at: float = field(default_factory=time.monotonic)


class Connections:
    """Follows the events of one ZeroMQ socket. Only `FrigateProtocol` calls it."""

    def __init__(self, router: zmq.Socket[bytes], service: Service, log: ThrottledLog) -> None:
        self._service = service
        self._log = log
        #: libzmq keeps the limit that it starts with.
        self._max_part_size = router.maxmsgsize = int(service.config.server.max_request_size)
        self._events = router.get_monitor_socket(zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        #: These are keyed by libzmq's descriptor.
        self._open: dict[int, Connection] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._events.fileno(), self._follow_events)
        self._follow_events()

    def sender_of(self, parts: Sequence[zmq.Frame]) -> Connection | None:
        """Notes that a message has been taken. Gives None if its client has gone, or is not let in."""
        self._follow_events()
        connection = self._open.get(parts[-1].get(zmq.SRCFD))
        if not connection or not connection.peer or connection.is_cut_off:
            return None
        size = sum(map(len, parts))
        if size > _tcp_info(connection.socket)[1]:  # It is from the last client that had this descriptor.
            return None
        connection.taken += size + len(parts) * _PART_HEAD_BYTES
        connection.reservation.shrink(connection.reservation.size)
        return connection

    def close(self) -> None:
        self._loop.remove_reader(self._events.fileno())
        if self._timer:
            self._timer.cancel()
        for connection in self._open.values():
            _end(connection)
            connection.socket.close()
        self._open.clear()

    def _follow_events(self) -> None:
        """libzmq reports an end before it closes a descriptor. So a copy is the right one if no end has followed."""
        has_new = False
        while self._events.poll(0):
            event = parse_monitor_message(self._events.recv_multipart())
            descriptor = int(event["value"])
            if connection := self._open.pop(descriptor, None):
                self._on_end(connection)
            if event["event"] == zmq.EVENT_ACCEPTED and (copy := _copy_of(descriptor)):
                self._open[descriptor] = Connection(copy, MemoryReservation(self._service.held, ""))
                has_new = True
        if has_new:
            self._look()

    def _on_end(self, connection: Connection) -> None:
        """If the client is still there, libzmq has dropped it."""
        _end(connection)
        if connection.peer and not connection.is_cut_off and _tcp_info(connection.socket)[0] == _ESTABLISHED:
            limit = f"{self._max_part_size} bytes (server.max_request_size)"
            self._cut_off(connection, f"the message is over {limit}, or is not ZeroMQ's", socket.SHUT_WR)
            self._loop.call_later(_SECONDS_TO_READ, connection.socket.close)
        else:
            connection.socket.close()

    def _look(self) -> None:
        """No timer runs while there is no client."""
        if self._timer:
            self._timer.cancel()
        now = time.monotonic()
        for connection in self._open.values():
            if not connection.is_cut_off and (why := self._objection(connection, now)):
                self._cut_off(connection, why, socket.SHUT_RDWR)
        self._timer = self._loop.call_later(_SECONDS_BETWEEN_LOOKS, self._look) if self._open else None

    def _objection(self, connection: Connection, now: float) -> str | None:
        """The list of peers is checked each time, since a reload may shorten it."""
        config = self._service.config
        if not connection.peer:
            try:
                connection.peer = connection.socket.getpeername()[0]
            except OSError:  # It has gone.
                return None
            limit = config.server.max_connections
            if sum(bool(each.peer) and not each.is_cut_off for each in self._open.values()) > limit:
                return f"there are {limit} connections already (server.max_connections)"
        if not is_allowed(config.frigate, connection.peer):
            return "its address is not in frigate.allowed_peers"

        _, received = _tcp_info(connection.socket)
        connection.taken = min(connection.taken, received)
        pending = received - connection.taken
        if received > connection.received or pending <= _IDLE_BYTES:
            connection.progressed_at = now
        connection.received = received
        if pending > config.server.max_request_size + _IDLE_BYTES:
            return str(wire.too_large(config.server.max_request_size))
        if now - connection.progressed_at > config.server.client_timeout:
            return f"its message has stalled for {config.server.client_timeout:g} s (server.client_timeout)"
        try:
            if pending > max(connection.reservation.size, _IDLE_BYTES):
                connection.reservation.grow(pending - connection.reservation.size)
        except (NoRoomError, TooLargeError) as error:
            return str(error)
        return None

    def _cut_off(self, connection: Connection, why: str, how: int) -> None:
        self._log.warning(f"Frigate's socket has cut off {connection.peer}: {why}", time.monotonic())
        connection.is_cut_off = True
        reply = wire.refusal(why)
        with suppress(OSError):
            connection.socket.send(_REPLY_HEAD.pack(_REPLY_FLAGS, len(reply)) + reply, socket.MSG_DONTWAIT)
        with suppress(OSError):
            connection.socket.shutdown(how)


def _end(connection: Connection) -> None:
    connection.reservation.release()
    if connection.task:
        connection.task.cancel()


def _copy_of(descriptor: int) -> socket.socket | None:
    """Gives None if the descriptor is closed already. Its number may then be another file's."""
    with suppress(OSError), ExitStack() as undo:
        copy = os.dup(descriptor)
        undo.callback(os.close, copy)
        connected = socket.socket(fileno=copy)
        undo.pop_all()
        return connected
    return None


def _tcp_info(connected: socket.socket) -> tuple[int, int]:
    state, received = _TCP_INFO.unpack(connected.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))
    return state, received
