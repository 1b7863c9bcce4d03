"""Keeps the front's record of sequences in step with the state that the workers hold."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial

from inferd.config import Config
from inferd.ipc import messages
from inferd.repository.version import Version
from inferd.scheduling.open_tasks import OpenTasks
from inferd.scheduling.sequences import OpenSequence, Sequences
from inferd.scheduling.tickets import QueuedRequest
from inferd.scheduling.worker import Replica, Worker


class SequenceState:
    """Knows where the state of each open sequence is. Only the scheduler changes it."""

    def __init__(self) -> None:
        #: These are keyed by the model's name. A table outlives its model, since it knows which sequences were lost.
        self._tables = defaultdict[str, Sequences[Replica]](Sequences)
        #: A task with text or speech has state in a worker too, and holds that worker and its plan in the same way.
        self.tasks = OpenTasks()

    def counts_by_model(self) -> dict[str, int]:
        return {name: len(table) for name, table in self._tables.items()}

    def counts_by_worker(self) -> Counter[Worker]:
        replicas = [replica for table in self._tables.values() for replica in table.replicas()]
        return Counter(replica.worker for replica in (*replicas, *self.tasks.replicas()))

    def has_any(self, version: Version) -> bool:
        table = self._tables.get(version.name)
        return bool(table and table.has_any(version.id)) or self.tasks.count(version) > 0

    def replica_of(self, version: Version, sequence: messages.SequenceId) -> Replica | None:
        table = self._tables.get(version.name)
        return table.replica_of(version.id, sequence) if table else None

    def begin(self, queued: QueuedRequest, replica: Replica) -> messages.Turn:
        """Raises if the sequence is not open, or cannot be opened. Otherwise `finish` must follow."""
        version = queued.version
        sequence = queued.request.options.sequence
        assert sequence
        return self._tables[version.name].begin(version.id, sequence, replica, version.settings.max_sequences)

    def finish(self, version: Version, turn: messages.Turn, has_succeeded: bool, now: float) -> None:
        _drop_state(self._tables[version.name].finish(version.id, turn, has_succeeded, now))

    def expire(self, now: float, config: Config) -> None:
        for name, table in self._tables.items():
            if table:
                _drop_state(table.expire(now, config.settings_for(name).sequence_timeout))

    def lose(self, is_gone: Callable[[Replica], bool], cause: str) -> None:
        """Ends the sequences whose state has gone with its worker or its plan. Their clients are told the cause."""
        for table in self._tables.values():
            table.lose(lambda sequence: is_gone(sequence.replica), cause)
        self.tasks.lose(is_gone, cause)


def _drop_state(sequences: Iterable[OpenSequence[Replica]]) -> None:
    for sequence in sequences:
        plan, worker = sequence.replica
        worker.start(partial(worker.tell, messages.Forget(plan.id, sequence.id)))
