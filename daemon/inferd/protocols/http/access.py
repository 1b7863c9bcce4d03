"""Who gets in over HTTP: the token in a header, the checks against web pages, and TLS."""

import ipaddress
import ssl
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import urlsplit

from inferd.config import Address
from inferd.config.schema import Server
from inferd.errors import ConfigError, ForbiddenError, UnauthorizedError
from inferd.server.access import Credentials

_DEFAULT_PORTS = {"http": 80, "https": 443}
_REMEDY = "add it to server.allowed_hosts, or set server.token_file and send the token"


class _Site(NamedTuple):
    """An entry of `allowed_hosts`, or a page's origin. People paste origins into that list, as errors show them."""

    host: str
    scheme: str = ""
    port: int | None = None

    @classmethod
    def of(cls, text: str) -> "_Site":
        try:
            parts = urlsplit(text if "//" in text else f"//{text}")
            port = parts.port or _DEFAULT_PORTS.get(parts.scheme)
        except ValueError:  # An IPv6 address may come without its brackets.
            return cls(text.lower())
        return cls((parts.hostname or "").rstrip("."), parts.scheme, port)

    def covers(self, page: "_Site") -> bool:
        """What an entry leaves out may be anything."""
        return self.host == page.host and self.scheme in ("", page.scheme) and self.port in (None, page.port)


class Gate:
    """The access rules of one config. It never changes: a reload makes a new one."""

    def __init__(self, settings: Server, passed: Sequence[Address] = ()) -> None:
        """Reads the token and the certificate. Raises `ConfigError`.

        The addresses of passed sockets count, if there are any, and not `settings.listen`.
        """
        addresses = passed or [settings.listen]
        self._credentials = Credentials(settings, addresses)
        self.wants_token = self._credentials.wants_token
        #: Only these admit web pages.
        self._sites = {site for site in map(_Site.of, settings.allowed_hosts) if site.host not in ("*", "")}
        self.named_hosts = {site.host for site in self._sites}
        self._takes_any_host = "*" in settings.allowed_hosts
        self._is_unix = all(address.port is None for address in addresses)
        self.tls = _tls_context(settings)
        self.check = lru_cache(64)(self._check)

    def has_token(self, authorization: str) -> bool:
        scheme, _, token = authorization.partition(" ")
        return scheme.lower() == "bearer" and self._credentials.is_token(token.strip().encode(errors="surrogateescape"))

    def check_key(self, key: bytes) -> None:
        """Checks a token that comes in a form. Raises `UnauthorizedError`."""
        if not self._credentials.is_token(key.strip()):
            raise UnauthorizedError("api_key must be the token from server.token_file")

    def allows_page(self, origin: str) -> bool:
        """Tells whether a web page from another origin may call the daemon. The origin `null` has no host."""
        if not (origin.isascii() and origin.isprintable() and _name_in(origin)):
            return False
        page = _Site.of(origin)
        return any(site.covers(page) for site in self._sites)

    def _check(self, authorization: str, host: str, origin: str | None) -> None:
        """Takes the values of these three headers. Raises `UnauthorizedError` or `ForbiddenError`.

        A stranger's web page cannot have the token, so the token admits any Host and Origin.
        """
        if self.wants_token:
            if not self.has_token(authorization):
                raise UnauthorizedError("send the token from server.token_file as 'Authorization: Bearer TOKEN'")
            return
        host = host.lower()
        name = _name_in(f"//{host}")
        # A page whose own name has been pointed at this machine would count as of the same origin.
        is_known = self._is_unix or name in self.named_hosts or _is_beyond_dns(name)
        if host and not (is_known or self._takes_any_host):
            raise ForbiddenError(f"the Host {host!r:.100} is not known here: {_REMEDY}")
        if origin is None or self.allows_page(origin):
            return
        if not (host and is_known and origin.lower().partition("://")[2] == host):
            raise ForbiddenError(f"a web page from the Origin {origin!r:.100} may not use this daemon: {_REMEDY}")


def _name_in(url: str) -> str:
    with suppress(ValueError):
        return (urlsplit(url).hostname or "").rstrip(".")
    return ""


def _is_beyond_dns(name: str) -> bool:
    with suppress(ValueError):
        return name == "localhost" or name.endswith(".localhost") or bool(ipaddress.ip_address(name))
    return False


def _tls_context(settings: Server) -> ssl.SSLContext | None:
    if not settings.tls_certificate:
        if settings.tls_key:
            raise ConfigError("server.tls_key needs server.tls_certificate")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    load_certificate(settings, context)
    return context


def load_certificate(settings: Server, context: ssl.SSLContext) -> None:
    """The context shows this certificate in all later handshakes. Raises `ConfigError`."""
    assert settings.tls_certificate
    try:
        context.load_cert_chain(settings.tls_certificate, settings.tls_key, password="")
    except OSError as error:
        why = (
            "they are not a PEM certificate and its key, with no password"
            if isinstance(error, ssl.SSLError)
            else error.strerror
        )
        raise ConfigError(f"cannot use server.tls_certificate and server.tls_key: {why}") from None
