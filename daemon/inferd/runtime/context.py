"""What the steps of one model share, grouped by how long each part lasts."""

import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from inferd.driver import Driver, Executable, Host
from inferd.graph import Array, Graph
from inferd.graph.shapes import Shape
from inferd.planning.plan import Step
from inferd.planning.report import LastSizes
from inferd.runtime.half_precision import HalfProbation, HalfRun
from inferd.runtime.trials import TrialBudget

if TYPE_CHECKING:
    from inferd.runtime.preparations import Preparation

#: This bounds the activations and folded constants in one model's cache. Many large images would fill a board.
_MAX_PREPARED_BYTES = 128 * 2**20

#: An observer is called before each run of a step, with the driver's id and instance, its graph, and the inputs.
Observer = Callable[[str, Driver[Any], Graph, Sequence[Array]], None]
InputShapes = tuple[Shape, ...]


@dataclass(slots=True)
class RunState:
    """The limits and the records of one run. The executor makes one for each run, and the steps update it."""

    #: How many more turns all loops together may take. Only a trial run has a limit.
    turns_left: float = math.inf
    #: A run whose sizes are invented charges each step to this budget.
    budget: TrialBudget | None = None
    #: Whether the CPU also computes each step of a device, to check its results.
    is_checked: bool = False
    #: The time that the run has spent in each driver.
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    #: The executables that may have overwritten a sequence's state, in the order in which they ran.
    state_writers: list[Executable] = field(default_factory=list)
    #: The most bytes that went into and came out of one step with free sizes. The drivers' memory grows with this.
    sized_bytes: int = 0
    #: Only a model that has steps in half precision has this.
    half: HalfRun | None = None

    @property
    def is_trial(self) -> bool:
        return self.turns_left < math.inf

    def undo_state_writes(self) -> None:
        while self.state_writers:
            self.state_writers.pop().undo()


class PreparationCache:
    """One model's preparations for fixed shapes, of which the least recently used go first. Its steps fill it."""

    def __init__(self, max_shapes: int) -> None:
        """Each step stays prepared for at most `max_shapes` sets of input shapes."""
        self._max_shapes = max_shapes
        self._entries: OrderedDict[tuple[Step, InputShapes], Preparation] = OrderedDict()

    def get(self, step: Step, shapes: InputShapes) -> "Preparation | None":
        if preparation := self._entries.get((step, shapes)):
            self._entries.move_to_end((step, shapes))
        return preparation

    def add(self, step: Step, shapes: InputShapes, preparation: "Preparation") -> None:
        """Evicts only after the new preparation exists, so the weights that it shares with an old one stay packed."""
        self._entries[step, shapes] = preparation
        self._evict()

    def forget(self, step: Step) -> None:
        for key in [key for key in self._entries if key[0] is step]:
            del self._entries[key]

    def _evict(self) -> None:
        """Each step keeps its latest preparation, since the current run may still read its outputs."""
        counts = Counter(step for step, _ in self._entries)
        size = sum(preparation.size for preparation in self._entries.values())
        for step, shapes in list(self._entries):
            if counts[step] > self._max_shapes or (counts[step] > 1 and size > _MAX_PREPARED_BYTES):
                counts[step] -= 1
                size -= self._entries.pop((step, shapes)).size


class PreparationLog:
    """What has been prepared so far, whether it is still held or not. Each `Preparation` enters itself."""

    def __init__(self) -> None:
        #: The number of preparations that have been begun, including those that failed.
        self.count = 0
        #: The steps that a driver has prepared at any shapes, and whose weights it has therefore packed.
        self.steps: set[Step] = set()


@dataclass
class ExecutionContext:
    """What an executor hands to all its steps. Only the executor assigns `run`, and only a step `half`."""

    drivers: Mapping[str, Driver[Any]]
    host: Host
    observer: Observer | None
    cache: PreparationCache
    #: Whether the drivers are asked for half precision.
    may_halve: bool = False
    prepared: PreparationLog = field(default_factory=PreparationLog)
    last_sizes: LastSizes = field(default_factory=LastSizes)
    #: The run that is going on, or else the last one.
    run: RunState = field(default_factory=RunState)
    #: This exists once a step has been prepared in half precision.
    half: HalfProbation | None = None
