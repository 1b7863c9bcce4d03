"""Imports aiohttp without the system's root certificates. `server` imports this module before any other.

On import, aiohttp loads them for its client. That costs memory and time, and the daemon opens no connection.
"""

import importlib
import os

_VARIABLE = "SSL_CERT_FILE"


def _import_without_certificates() -> None:
    before = os.environ.get(_VARIABLE)
    os.environ[_VARIABLE] = os.devnull
    try:
        importlib.import_module("aiohttp")
    finally:
        if before is None:
            del os.environ[_VARIABLE]
        else:
            os.environ[_VARIABLE] = before


_import_without_certificates()
