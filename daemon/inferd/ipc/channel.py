"""Messages, and open files with them, over a Unix stream socket."""

import os
import socket
from collections.abc import Sequence

import msgspec

from inferd.ipc.messages import AnyMessage

_LENGTH_BYTES = 4
_CHUNK = 65536
_MAX_DESCRIPTORS = 3
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(AnyMessage).decode

#: A message, and the descriptors that came with it, which the receiver owns.
Delivery = tuple[AnyMessage, list[int]]


class Channel:
    """One end of a connection. The two sides take turns, so at most one message is ever under way."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._received = bytearray()
        self._descriptors: list[int] = []

    def send(self, message: AnyMessage, descriptors: Sequence[int] = ()) -> None:
        """Sends the whole message. The socket must be a blocking one."""
        if rest := self.begin_sending(message, descriptors):
            self.socket.sendall(rest)

    def begin_sending(self, message: AnyMessage, descriptors: Sequence[int] = ()) -> bytes:
        """Sends what the socket takes at once, and returns the rest. An idle channel always takes the beginning."""
        body = _encode(message)
        frame = len(body).to_bytes(_LENGTH_BYTES, "little") + body
        sent = socket.send_fds(self.socket, [frame], descriptors) if descriptors else self.socket.send(frame)
        return frame[sent:]

    def read_some(self) -> Delivery | None:
        """Reads once. Returns None while the message is incomplete, and raises `EOFError` if the peer has gone."""
        try:
            data, descriptors, _, _ = socket.recv_fds(self.socket, _CHUNK, _MAX_DESCRIPTORS)
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        self._received += data
        self._descriptors += descriptors
        if len(self._received) < _LENGTH_BYTES + int.from_bytes(self._received[:_LENGTH_BYTES], "little"):
            return None
        delivery = _decode(self._received[_LENGTH_BYTES:]), self._descriptors
        self._received = bytearray()
        self._descriptors = []
        return delivery

    def receive(self) -> Delivery:
        while (delivery := self.read_some()) is None:
            pass
        return delivery
