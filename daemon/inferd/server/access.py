"""The token, which is the same for every protocol."""

import hashlib
import hmac
from collections.abc import Iterable
from pathlib import Path

from inferd.config import Address
from inferd.config.schema import Server
from inferd.errors import ConfigError


class Credentials:
    """Knows the token of one config. It never changes: a protocol makes a new one at each reload."""

    def __init__(self, settings: Server, addresses: Iterable[Address]) -> None:
        """Takes the addresses that the protocol listens on. Raises `ConfigError` if strangers would get in there."""
        self._digest = _digest(read_token(settings.token_file)) if settings.token_file else b""
        self.wants_token = bool(self._digest)
        for address in addresses:
            if not (self.wants_token or settings.allow_anonymous or address.is_local()):
                raise ConfigError(
                    f"others can reach {address}: "
                    "set server.token_file, or server.allow_anonymous = true to let anyone in"
                )

    def is_token(self, given: bytes) -> bool:
        """This is false for everything if there is no token."""
        return hmac.compare_digest(_digest(given), self._digest)


def read_token(file: Path) -> bytes:
    """Raises `ConfigError`."""
    try:
        token = file.read_bytes().removeprefix(b"\xef\xbb\xbf").strip()
    except OSError as error:
        raise ConfigError(f"cannot read server.token_file, {file}: {error.strerror}") from None
    if not (token and token.isascii() and token.decode().isprintable()):
        raise ConfigError(f"server.token_file, {file}, must hold one line of ASCII text, saved as UTF-8")
    return token


def _digest(token: bytes) -> bytes:
    """Digests are compared, so that not even the token's length shows in the time that it takes."""
    return hashlib.sha256(token).digest()
