"""Which sequences have state, and in which worker. Pure logic: the time comes as a value."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from inferd.errors import BadRequestError, DroppedError
from inferd.ipc.messages import SequenceId, Turn

_LOSSES_REMEMBERED = 4096

_Worker = TypeVar("_Worker")


@dataclass(frozen=True)
class SequenceRequest:
    """A request's place in a sequence, as its client states it."""

    id: SequenceId
    start: bool = False
    end: bool = False


@dataclass
class OpenSequence(Generic[_Worker]):
    id: SequenceId
    #: The id of the loaded version that it runs on.
    model: int
    worker: _Worker
    #: None while one of its requests runs.
    idle_since: float | None = None
    has_state: bool = False


class Sequences(Generic[_Worker]):
    """The sequences of one model name, across its versions.

    Only `start` opens one. So state that is gone, also with a restart, gives an error and never a silent reset.
    """

    def __init__(self) -> None:
        self._open: dict[tuple[int, SequenceId], OpenSequence[_Worker]] = {}
        self._models: set[int] = set()
        #: The latest losses are remembered so that an error can name their cause.
        self._lost: OrderedDict[SequenceId, str] = OrderedDict()

    def __len__(self) -> int:
        return len(self._open)

    def workers(self) -> list[_Worker]:
        """Each as often as it has sequences."""
        return [each.worker for each in self._open.values()]

    def worker_of(self, model: int, sequence: SequenceId) -> _Worker | None:
        return found.worker if (found := self._open.get((model, sequence))) else None

    def begin(self, model: int, request: SequenceRequest, worker: _Worker, limit: int) -> Turn:
        """The worker must be the sequence's own, if it has one. `finish` must follow, before its next request."""
        if (found := self._open.get((model, request.id))) is None:
            if not request.start:
                raise self._not_open(request.id)
            if len(self._open) >= limit and not request.end:
                raise DroppedError(
                    "sequences", f"{limit} sequences are open already (max_sequences); end one with sequence_end"
                )
            found = self._open[model, request.id] = OpenSequence(request.id, model, worker)
            self._models.add(model)
        found.idle_since = None
        return Turn(request.id, request.start, request.end)

    def finish(self, model: int, turn: Turn, succeeded: bool, now: float) -> list[OpenSequence[_Worker]]:
        """A request that failed changes nothing. Returns the older state of that sequence on other versions."""
        if (found := self._open.get((model, turn.sequence))) is None:  # lost meanwhile
            return []
        found.idle_since, found.has_state = now, not turn.is_last if succeeded else found.has_state
        if not found.has_state:
            del self._open[model, turn.sequence]
        if not succeeded:
            return []
        self._lost.pop(turn.sequence, None)
        return [*filter(None, (self._open.pop((other, turn.sequence), None) for other in self._models - {model}))]

    def expire(self, now: float, timeout: float) -> list[OpenSequence[_Worker]]:
        """Returns those whose state the workers can drop."""
        return self.lose(
            lambda each: each.idle_since is not None and now - each.idle_since > timeout,
            f"it was idle for more than {timeout:g} s",
        )

    def lose(self, is_lost: Callable[[OpenSequence[_Worker]], bool], cause: str) -> list[OpenSequence[_Worker]]:
        lost = list(filter(is_lost, self._open.values()))
        for each in lost:
            del self._open[each.model, each.id]
            if each.has_state:
                self._lost[each.id] = cause
        while len(self._lost) > _LOSSES_REMEMBERED:
            self._lost.popitem(last=False)
        self._models = {model for model, _ in self._open}
        return lost

    def _not_open(self, sequence: SequenceId) -> BadRequestError:
        is_elsewhere = any((model, sequence) in self._open for model in self._models)
        if cause := "it belongs to another version of the model" if is_elsewhere else self._lost.get(sequence):
            return BadRequestError(
                f"the state of sequence {sequence!r} is gone: {cause}; send sequence_start to begin again"
            )
        return BadRequestError(
            f"sequence {sequence!r} is not open: it has not begun, it has ended, or the daemon has restarted; "
            "its first request must set sequence_start"
        )
