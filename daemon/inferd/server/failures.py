"""The one place where errors become statuses."""

import logging

from inferd.errors import (
    BadRequestError,
    ClientTimeoutError,
    DeadlineError,
    ForbiddenError,
    NotFoundError,
    TooLargeError,
    UnauthorizedError,
    UnavailableError,
    UnsupportedRequestError,
)
from inferd.graph import InferdError, OperandError

_logger = logging.getLogger(__name__)

_STATUSES = {
    BadRequestError: 400,
    OperandError: 400,
    UnauthorizedError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
    ClientTimeoutError: 408,
    TooLargeError: 413,
    UnsupportedRequestError: 501,
    UnavailableError: 503,
    DeadlineError: 504,
}


def status_of(error: Exception) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def reported(error: Exception, path: str) -> str:
    """Returns the text for the client. What is our fault is logged too."""
    if not isinstance(error, InferdError):
        _logger.error("%s failed", path, exc_info=error)
        return f"internal error: {error!r}"
    if status_of(error) == 500:
        _logger.error("%s: %s", path, error)
    return str(error)
