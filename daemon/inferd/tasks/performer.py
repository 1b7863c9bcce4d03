"""What all tasks with text or speech have in common."""

from abc import ABC, abstractmethod
from typing import ClassVar

import msgspec

from inferd.config.schema import SpeechSettings, TextSettings
from inferd.graph import Array
from inferd.tasks.orders import Order, Summary, is_streamed
from inferd.tasks.steps import Steps, Task


class TaskRequest(msgspec.Struct, frozen=True, array_like=True):
    """An order, with the config that applies to it."""

    #: Errors name the model and its config keys.
    model: str
    text: TextSettings
    speech: SpeechSettings
    order: Order


class Performer(ABC):
    """Carries out one model's orders, several at a time. It holds what they share, such as the tokenizer."""

    #: A task's own code takes at most this much between two runs.
    own_bytes: ClassVar[int] = 2**21

    def start(self, request: TaskRequest, sound: Array | None = None) -> Task:
        """`sound` has the bytes that came with the order. They need to last only until the first step is over."""
        return Task(self._steps(request, sound), is_streamed(request.order), self.own_bytes)

    @property
    def cached_bytes(self) -> int:
        """What it keeps of earlier orders, in case a later one can use it."""
        return 0

    def drop_cache(self) -> None:  # noqa: B027 (most keep nothing)
        """Gives up its `cached_bytes`."""

    @abstractmethod
    def _steps(self, request: TaskRequest, sound: Array | None) -> Steps[Summary]:
        """Raises `BadRequestError` for an order that the model cannot take. No error may quote the client's text."""
