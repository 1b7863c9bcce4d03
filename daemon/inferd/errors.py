"""The service's errors. Each says whose fault it is; `inferd.server` maps them to statuses."""

from inferd.graph.errors import InferdError


class ConfigError(InferdError):
    """The config, or a command's arguments, cannot be used."""


class HttpError(InferdError):
    """One that only HTTP has a meaning for. The headers are whole lines."""

    def __init__(self, status: int, text: str, headers: bytes = b"") -> None:
        super().__init__(text)
        self.status = status
        self.headers = headers


class BadRequestError(InferdError):
    pass


class SetupError(BadRequestError):
    """The request needs something about the model that neither its files nor the config give rightly."""


class NotFoundError(InferdError):
    pass


class UnavailableError(InferdError):
    """Not now: the model is not ready, or the request cannot be taken."""


class DroppedError(UnavailableError):
    """A request is turned away to protect the others. The cause is a label for metrics."""

    def __init__(self, cause: str, text: str) -> None:
        super().__init__(text)
        self.cause = cause


class DeadlineError(InferdError):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"the request could not start within its timeout of {seconds:g} s")


class WithdrawnError(Exception):
    """The version that a request waited for has stopped serving. It is asked again, so no client sees this."""


class ProcessError(InferdError):
    """A worker or a compiler failed for a reason that is not the request's or the model's."""


class WrongAnswerError(ProcessError):
    """A device's result for a copy of a request was not the CPU's."""


def reason_of(error: Exception) -> str:
    """For a log or a status. An error that nobody expected is given with its type."""
    return str(error) if isinstance(error, InferdError | OSError) else repr(error)
