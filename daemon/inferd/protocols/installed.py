"""The protocols that `inferd serve` starts. A new one is added to this list."""

from inferd.protocols.http.server import HttpProtocol
from inferd.server.daemon import ProtocolFactory

PROTOCOLS: tuple[ProtocolFactory, ...] = (HttpProtocol,)
