"""The protocols that `inferd serve` starts, and the sockets from systemd that each gets. A new one is added here."""

import logging
import socket
from collections.abc import Iterator, Mapping, Sequence

from inferd.config import Address
from inferd.protocols.http.server import HttpProtocol
from inferd.server.protocol import Protocol
from inferd.server.service import Service

_logger = logging.getLogger(__name__)

#: Each is a table of the config, and the `FileDescriptorName` of a socket unit. HTTP gets the sockets of other names.
_OPTIONAL = ("frigate", "wyoming")
_REMEDY = "run `inferd install-service` to change that"

_Passed = Mapping[str, Sequence[socket.socket]]


def make_protocols(service: Service, passed: _Passed) -> Iterator[Protocol]:
    """Takes the passed sockets by name. A protocol that is off is not imported, so that it costs no memory."""
    yield HttpProtocol(service, [each for name, sockets in passed.items() if name not in _OPTIONAL for each in sockets])
    if _is_on("frigate", service.config.frigate.listen, passed):
        from inferd.protocols.frigate.server import FrigateProtocol

        yield FrigateProtocol(service, passed.get("frigate", ()))
    if _is_on("wyoming", service.config.wyoming.listen, passed):
        from inferd.protocols.optional import check_wyoming_installed

        check_wyoming_installed()
        from inferd.protocols.wyoming.server import WyomingProtocol

        yield WyomingProtocol(service, passed.get("wyoming", ()))


def _is_on(name: str, listen: Address | None, passed: _Passed) -> bool:
    """Logs it if the config and systemd disagree."""
    if listen and passed and name not in passed:
        _logger.error("%s.listen is set, but systemd passes no socket for it, so it is off: %s", name, _REMEDY)
        return False
    if not listen and name in passed:
        _logger.warning("%s.listen is not set, but systemd holds a socket for it: %s", name, _REMEDY)
    return bool(listen)
