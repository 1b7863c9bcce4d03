"""A plan in a worker, with all that goes when it is unloaded."""

from collections.abc import Callable, Sequence

from inferd.graph import Array
from inferd.high_water import HighWater
from inferd.ipc import messages
from inferd.planning.plan_file import MappedPlan
from inferd.processes.running_tasks import RunningTasks
from inferd.runtime.executor import Executor, State
from inferd.tasks.vision.task import VisionTask

#: Preparing a plan anew takes time, which less memory than this is not worth.
_MIN_SURPLUS_BYTES = 4 * 2**20


class LoadedPlan:
    """Runs a mapped plan, keeps the state of its sequences, and knows how much of the worker's memory is its own."""

    def __init__(self, mapping: MappedPlan, make_executor: Callable[[], Executor]) -> None:
        self.mapping = mapping
        self.sequences: dict[messages.SequenceId, State] = {}
        #: These are keyed by method and by the source of the pictures.
        self.vision_tasks: dict[tuple[str, str], VisionTask] = {}
        self.tasks = RunningTasks(mapping.model)
        #: The worker has grown by this much while it worked for this plan.
        self.held = 0
        #: It held this much when it had been warmed up, at the smallest sizes.
        self.held_at_rest = 0
        self._make_executor = make_executor
        self._executor: Executor | None = None
        #: This follows the bytes of the tensors with free sizes, with which the drivers' memory grows.
        self._sizes = HighWater()
        #: The executor had made this many preparations at the last call of `has_new_preparations`.
        self._preparations = 0

    @property
    def executor(self) -> Executor:
        """After `release`, this prepares the plan again."""
        self._executor = self._executor or self._make_executor()
        return self._executor

    @property
    def state_bytes(self) -> int:
        """A cache that starts as zeros takes less than its size, so this is never more than was measured."""
        of_sequences = sum(x.nbytes for state in self.sequences.values() for x in state.values())
        return min(self.held, of_sequences + self.tasks.state_bytes)

    @property
    def surplus(self) -> int:
        """What it holds for requests that are over."""
        return max(0, self.held - self.state_bytes - self.held_at_rest)

    @property
    def has_surplus(self) -> bool:
        """Whether `release` would be worth its cost. A plan whose sizes are fixed would only take the same again."""
        return self._sizes.mark > 0 and self.surplus > _MIN_SURPLUS_BYTES

    def holding(self) -> messages.Holding:
        state = self.state_bytes
        return messages.Holding(self.held - state, state, self.held_at_rest)

    def count(self, growth: int) -> None:
        self.held = max(0, self.held + growth)

    def run(self, request: messages.Infer, inputs: Sequence[Array], deliver: Callable[[list[Array]], None]) -> None:
        """A sequence's state changes only if the run succeeds, and `deliver` too."""
        turn = request.turn
        if not turn:
            self.executor.run(request.method, inputs, None, deliver)
            return
        state = {} if turn.is_first else self.sequences[turn.sequence]
        self.executor.run(request.method, inputs, state, deliver)
        self.sequences[turn.sequence] = state
        if turn.is_last:
            del self.sequences[turn.sequence]

    def note_sizes(self) -> None:
        """Notes how large the last run was, even if it failed."""
        if self._executor:
            self._sizes.note(self._executor.sized_bytes)

    def has_ebbed(self) -> bool:
        """Ends a period, and says whether its requests were far smaller than those that the plan has grown for."""
        return self._sizes.end_period() is not None

    def has_new_preparations(self) -> bool:
        before = self._preparations
        self._preparations = self._executor.preparations if self._executor else 0
        return self._preparations != before

    def release(self) -> None:
        """Drops all that the drivers have prepared, since their memory only grows. Sequences keep their state."""
        self._executor = None
        self._preparations = 0
        self._sizes.lower_to(0)
