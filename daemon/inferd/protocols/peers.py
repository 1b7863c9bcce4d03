"""Who may connect to a protocol that has no authentication, where the address of a client is all that is known."""

import ipaddress
from collections.abc import Iterable

from inferd.config import Address
from inferd.config.schema import Frigate, Wyoming
from inferd.errors import ConfigError

#: Each has the name of its table, its own name, and the program that connects.
_NAMES = {
    Frigate: ("frigate", "Frigate's protocol", "Frigate"),
    Wyoming: ("wyoming", "the Wyoming protocol", "Home Assistant"),
}


def check_peers(settings: Frigate | Wyoming, passed: Iterable[Address] = ()) -> None:
    """Raises `ConfigError` if other machines can reach the address, and none is listed. Passed addresses rank first."""
    if not settings.listen or settings.allowed_peers:
        return
    table, protocol, client = _NAMES[type(settings)]
    for address in list(passed) or [settings.listen]:
        if not address.is_local():
            raise ConfigError(
                f"others can reach {address}, and {protocol} has no token: "
                f'list the machines that run {client} in {table}.allowed_peers, as in ["192.168.1.20"]'
            )


def is_allowed(settings: Frigate | Wyoming, host: str) -> bool:
    """This machine always is."""
    peer = ipaddress.ip_address(host)
    peer = getattr(peer, "ipv4_mapped", None) or peer
    return peer.is_loopback or any(peer in network.addresses for network in settings.allowed_peers)
