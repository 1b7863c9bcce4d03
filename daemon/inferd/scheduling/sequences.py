"""Which sequences have state, and where that is. The time comes as a value."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from inferd.errors import BadRequestError, DroppedError
from inferd.ipc.messages import SequenceId, Turn

_LOSSES_REMEMBERED = 4096

_Replica = TypeVar("_Replica")


@dataclass(frozen=True)
class SequenceRequest:
    """A request's place in a sequence, as its client states it."""

    id: SequenceId
    start: bool = False
    end: bool = False


@dataclass
class OpenSequence(Generic[_Replica]):
    """A sequence that has begun. Only its `Sequences` changes it."""

    id: SequenceId
    #: This is the id of the version that it runs on.
    version: int
    replica: _Replica
    #: This is None while one of its requests runs.
    idle_since: float | None = None
    has_state: bool = False


class Sequences(Generic[_Replica]):
    """The sequences of one model name, across its versions.

    Only `start` opens one. So state that is gone, also with a restart, gives an error and never a silent reset.
    """

    def __init__(self) -> None:
        self._open: dict[tuple[int, SequenceId], OpenSequence[_Replica]] = {}
        self._versions: set[int] = set()
        #: The latest losses are remembered so that an error can name their cause.
        self._lost: OrderedDict[SequenceId, str] = OrderedDict()

    def __len__(self) -> int:
        return len(self._open)

    def has_any(self, version: int) -> bool:
        return any(own == version for own, _ in self._open)

    def replicas(self) -> list[_Replica]:
        """Gives each replica as often as it has sequences."""
        return [each.replica for each in self._open.values()]

    def replica_of(self, version: int, sequence: SequenceId) -> _Replica | None:
        return found.replica if (found := self._open.get((version, sequence))) else None

    def begin(self, version: int, request: SequenceRequest, replica: _Replica, limit: int) -> Turn:
        """The replica must be the sequence's own, if it has one. `finish` must follow, before its next request."""
        if (found := self._open.get((version, request.id))) is None:
            if not request.start:
                raise self._not_open(request.id)
            if len(self._open) >= limit and not request.end:
                raise DroppedError(
                    "sequences", f"{limit} sequences are open already (max_sequences); end one with sequence_end"
                )
            found = self._open[version, request.id] = OpenSequence(request.id, version, replica)
            self._versions.add(version)
        found.idle_since = None
        return Turn(request.id, request.start, request.end)

    def finish(self, version: int, turn: Turn, succeeded: bool, now: float) -> list[OpenSequence[_Replica]]:
        """A request that failed changes nothing. Returns the older state of that sequence on other versions."""
        if (found := self._open.get((version, turn.sequence))) is None:  # It was lost meanwhile.
            return []
        found.idle_since = now
        if succeeded:
            found.has_state = not turn.is_last
        if not found.has_state:
            del self._open[version, turn.sequence]
        if not succeeded:
            return []
        self._lost.pop(turn.sequence, None)
        elsewhere = [(other, turn.sequence) for other in self._versions - {version}]
        return [self._open.pop(key) for key in elsewhere if key in self._open]

    def expire(self, now: float, timeout: float) -> list[OpenSequence[_Replica]]:
        """Ends the sequences that have been idle for too long. Returns those, whose state the workers can drop."""
        return self.lose(
            lambda each: each.idle_since is not None and now - each.idle_since > timeout,
            f"it was idle for more than {timeout:g} s",
        )

    def lose(self, is_lost: Callable[[OpenSequence[_Replica]], bool], cause: str) -> list[OpenSequence[_Replica]]:
        lost = list(filter(is_lost, self._open.values()))
        for each in lost:
            del self._open[each.version, each.id]
            if each.has_state:
                self._lost[each.id] = cause
        while len(self._lost) > _LOSSES_REMEMBERED:
            self._lost.popitem(last=False)
        self._versions = {version for version, _ in self._open}
        return lost

    def _not_open(self, sequence: SequenceId) -> BadRequestError:
        is_elsewhere = any((version, sequence) in self._open for version in self._versions)
        cause = "it belongs to another version of the model" if is_elsewhere else self._lost.get(sequence)
        if cause:
            return BadRequestError(
                f"the state of sequence {sequence!r} is gone: {cause}; send sequence_start to begin again"
            )
        return BadRequestError(
            f"sequence {sequence!r} is not open: it has not begun, it has ended, or the daemon has restarted; "
            "its first request must set sequence_start"
        )
