"""Which sequences have state in a worker. Pure logic: the time comes as a value."""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import takewhile

from inferd.errors import BadRequestError, UnavailableError
from inferd.runtime.messages import SequenceId, Turn

_LOSSES_REMEMBERED = 4096

#: Where state is: the number of a worker, and of a plan in it. Later ones are greater.
Holder = tuple[int, int]


@dataclass(frozen=True)
class SequenceRequest:
    id: SequenceId
    #: None if the client did not say. The sequence then starts if it is new.
    start: bool | None = None
    end: bool = False


class Sequences:
    """Those of one model name, across its versions. One whose state is gone gets an error, never a silent reset."""

    def __init__(self, limit: int, timeout: float) -> None:
        self._limit, self._timeout = limit, timeout
        self._holder: Holder = (0, 0)
        #: With the time of the last request, oldest first.
        self._live: OrderedDict[SequenceId, tuple[float, Holder]] = OrderedDict()
        #: With the cause.
        self._lost: OrderedDict[SequenceId, str] = OrderedDict()
        self._expired: list[SequenceId] = []

    def begin(self, request: SequenceRequest, holder: Holder, now: float) -> Turn:
        """While one version replaces another, the requests of both come in turns."""
        if holder != self._holder:
            self._holder = holder
            for sequence in [sequence for sequence, (_, own) in self._live.items() if own < holder]:
                self._lose(sequence, "the model was replaced or its worker restarted")
        for sequence, (_, own) in list(takewhile(lambda item: now - item[1][0] > self._timeout, self._live.items())):
            if own == holder:
                self._expired.append(sequence)
                self._lose(sequence, f"it was idle for more than {self._timeout:g} s")

        is_live = request.id in self._live and self._live[request.id][1] == holder
        if not (is_live or request.start):
            if request.id in self._lost:
                raise BadRequestError(
                    f"the state of sequence {request.id!r} is gone: {self._lost[request.id]}; "
                    "send sequence_start to begin again"
                )
            if request.start is False:
                raise BadRequestError(f"sequence {request.id!r} is not open; its first request must set sequence_start")
        if not (is_live or request.end) and len(self._live) >= self._limit:
            raise UnavailableError(
                f"{self._limit} sequences are open already (max_sequences); end one with sequence_end"
            )
        expired, self._expired = self._expired, []
        return Turn(request.id, bool(request.start) or not is_live, request.end, expired)

    def commit(self, turn: Turn, now: float) -> None:
        """Call this, before the next `begin`, once the request has succeeded. One that failed changes nothing."""
        self._lost.pop(turn.sequence, None)
        self._live.pop(turn.sequence, None)
        if not turn.is_last:
            self._live[turn.sequence] = now, self._holder

    def _lose(self, sequence: SequenceId, cause: str) -> None:
        del self._live[sequence]
        self._lost[sequence] = cause
        if len(self._lost) > _LOSSES_REMEMBERED:
            self._lost.popitem(last=False)
