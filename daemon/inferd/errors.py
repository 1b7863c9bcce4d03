"""The service's errors. Each says whose fault it is; `inferd.server` maps them to statuses."""

from inferd.graph.errors import InferdError


class ConfigError(InferdError):
    """The config, or a command's arguments, cannot be used."""


class BadRequestError(InferdError):
    """The request is malformed, or does not fit the model."""


class UnauthorizedError(InferdError):
    """The token is missing or wrong."""


class ForbiddenError(InferdError):
    """The request names a host, or comes from a web page, that is not allowed."""


class TooLargeError(InferdError):
    """The request, or a picture in it, is over a limit on size."""


class ClientTimeoutError(InferdError):
    """The client has sent its request too slowly."""


class UnsupportedRequestError(InferdError):
    """The protocol defines this request, but the daemon does not offer it."""


class SetupError(BadRequestError):
    """The request needs something about the model that neither its files nor the config give rightly."""


class NotFoundError(InferdError):
    pass


class UnavailableError(InferdError):
    """Not now: the model is not ready, or the request cannot be taken."""


class VersionFailedError(UnavailableError):
    """The version has broken while the request waited for it. Another version may be able to answer."""


class DroppedError(UnavailableError):
    """A request is turned away to protect the others. The cause is a label for metrics."""

    def __init__(self, cause: str, text: str) -> None:
        super().__init__(text)
        self.cause = cause


class NoRoomError(DroppedError):
    """The memory is not free now, though it may be later."""


class DeadlineError(InferdError):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"the request could not start within its timeout of {seconds:g} s")


class ProcessError(InferdError):
    """A worker or a compiler failed for a reason that is not the request's or the model's."""


class RunStoppedError(ProcessError):
    """A run was told to stop, and has. Its worker goes on, and no state has changed."""


class WrongAnswerError(ProcessError):
    """A device's result for a copy of a request was not the CPU's."""


def reason_of(error: Exception) -> str:
    """For a log or a status. An error that nobody expected is given with its type."""
    return str(error) if isinstance(error, InferdError | OSError) else repr(error)
