"""The service's errors. Each says whose fault it is; `inferd.api` maps them to statuses."""

from inferd.graph.errors import InferdError


class ConfigError(InferdError):
    """The config, or a command's arguments, cannot be used."""


class BadRequestError(InferdError):
    pass


class NotFoundError(InferdError):
    pass


class UnavailableError(InferdError):
    """Not now: the model is not ready, or its queue is full."""


class ProcessError(InferdError):
    """A worker or a compiler failed for a reason that is not the request's or the model's."""
