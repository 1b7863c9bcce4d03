"""What can be wrong with a model, or with the operands that reach it."""

from collections.abc import Iterable


class InferdError(Exception):
    """An expected failure, whose message is meant for the user."""


class ModelError(InferdError):
    """A model cannot be used: its file is truncated, corrupt or inconsistent."""


class UnsupportedError(ModelError):
    """A model is valid, but uses something that we do not implement. `features` names each such thing."""

    def __init__(self, *features: str, node: str = "") -> None:
        self.features = tuple(dict.fromkeys(features))
        self.node = node
        place = f", in node {node!r}" if node else ""
        super().__init__(f"unsupported {', '.join(self.features)}{place}")


class OperandError(InferdError):
    """An operation rejects the type, shape or values of its operands.

    While a model is read this is the file's fault; while it runs, the request's.
    """


def refuse_all(features: Iterable[str]) -> None:
    """Raises one `UnsupportedError` that names every feature, if there is any."""
    if missing := sorted(set(features)):
        raise UnsupportedError(*missing)
