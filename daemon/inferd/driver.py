"""The contract between inferd and its drivers, and the options that a model is loaded with.

A driver is a subclass of `Driver`, named by an entry point in the group `inferd.drivers`; the entry point's name is
its id. Importing it must be cheap and load no device library, since the front process does so to check the config.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Annotated, ClassVar, Generic, Literal, NamedTuple, TypeVar

import msgspec

from inferd.allowance import reserve_memory
from inferd.graph import LATEST_FEATURE_LEVEL, Array, Graph, InferdError, Node
from inferd.packed_weights import PackedWeights
from inferd.state_buffer import StateBuffer

__all__ = [
    "CpuOptions",
    "DeclinedError",
    "Driver",
    "DriverCache",
    "DriverError",
    "DriverOptions",
    "Executable",
    "Finding",
    "Host",
    "PackedWeights",
    "StateBuffer",
    "StoppedError",
    "Timing",
    "Turns",
    "UnfitError",
    "reserve_memory",
]


class DriverError(InferdError):
    """A driver, or the device or library behind it, failed."""


class DeclinedError(Exception):
    """A driver's kernels would be wrong for the values in this run, such as a NaN. It is no fault of the driver.

    The reference driver then computes this one run from `inputs`. Those are the run's own, or copies of them if the
    run has written to the memory that they lie in.
    """

    def __init__(self, inputs: Sequence[Array]) -> None:
        super().__init__("the driver declines these values")
        self.inputs = inputs


class UnfitError(Exception):
    """A resizable executable does not take this run's sizes, and has changed nothing. It is no fault of the driver.

    The graph is then prepared for these sizes alone, which also rejects them if the model does.
    """


class StoppedError(Exception):
    """A run has ended early because `Host.stop_flag` was set. It has changed no state."""


class DriverOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The keys of `[drivers.ID]`. A driver adds its own in a subclass, each with a default.

    A `ValueError` from the subclass's `__post_init__` stops start-up, as any other fault in the config does.
    """

    #: The highest level that the driver is shown, if that is below its own.
    feature_level: Annotated[int, msgspec.Meta(ge=1, le=LATEST_FEATURE_LEVEL)] = LATEST_FEATURE_LEVEL


class CpuOptions(DriverOptions, frozen=True):
    """For a driver that spreads a run over cores. The scheduler obeys these, and tells the driver through `Host`."""

    #: The most threads that one inference uses; "auto" is one for each core of the fastest type.
    threads: Literal["auto"] | Annotated[int, msgspec.Meta(ge=1, le=1024)] = "auto"
    #: The cores that those threads may run on. An empty set allows all that the process may use.
    cpus: frozenset[Annotated[int, msgspec.Meta(ge=0)]] = frozenset()


class DriverCache:
    """What a driver keeps between starts, such as compiled programs. Nothing is ever certain to be here."""

    def get(self, key: str) -> bytes | None:
        """Returns the undamaged content, or None. The key, of any length, must hold all that the content depends on."""
        return None

    def put(self, key: str, content: bytes) -> None:
        """Stores the content if it can. A failure raises nothing, and only costs time later."""


@dataclass
class Host:
    """What the process gives to the drivers of one model. It has chosen the cores already.

    The process changes its fields between runs. A driver only reads them.
    """

    #: No run gets more threads than this, the calling one included.
    max_threads: int = 1
    #: The number of threads that the current run may use.
    threads: int = 1
    packed_weights: PackedWeights = field(default_factory=PackedWeights)
    cache: DriverCache = field(default_factory=DriverCache)
    #: Whether `prepare` may take its time to measure. It keeps what it chooses in `packed_weights`.
    is_tuning: bool = False
    #: Whether tuning must leave every result as it is, bit for bit. That holds in a statically quantised model, where
    #: the last bit of a float can decide a rounding, and later layers spread that difference.
    is_bit_exact: bool = False
    #: Whether the model did not fit its budget. Packed weights should then be no larger than the file's.
    is_memory_short: bool = False
    #: A run on invented input sets this. A driver that handles data-dependent shapes raises `MemoryError` rather than
    #: make a larger tensor of such a shape.
    max_tensor_bytes: int | None = None
    #: This one byte may become 1 at any moment of a run whose result nobody wants any more. Native code can watch it.
    stop_flag: memoryview = field(default_factory=lambda: memoryview(bytearray(1)))

    def check_stop(self) -> None:
        """Raises `StoppedError` if the flag is set. A driver may call this between the parts of a long run."""
        if self.stop_flag[0]:
            raise StoppedError


class Finding(NamedTuple):
    """A line of `inferd doctor`."""

    text: str
    #: What the user can do, if something is amiss.
    fix: str = ""
    #: Whether it makes the command fail. A device that is merely absent does not.
    is_fault: bool = False


class Timing(NamedTuple):
    """The time of one part of a graph, as `Driver.profile` measures it."""

    #: There are several nodes if the driver computes them as one.
    nodes: tuple[Node, ...]
    seconds: float
    #: The algorithm's name as users see it, if the driver has several.
    method: str = ""


class Turns(NamedTuple):
    """How a graph is run as a loop's body. A turn is one iteration. Numbers are positions of inputs and outputs."""

    #: The number of turns, which is at least 1.
    number: int
    #: The inputs that are given with one more axis in front, and change to their next row at each turn.
    scanned: frozenset[int]
    #: For each carried input: the output, of the same type and shape, whose value it takes after each turn.
    fed: Mapping[int, int]
    #: The outputs that are wanted of every turn.
    stacked: tuple[int, ...]


class Executable(ABC):
    """A prepared graph. It frees what it holds when the last reference to it goes."""

    @abstractmethod
    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """Compute the graph's outputs from its inputs, both as stored elements.

        Inputs have the graph's types and shapes, any strides, and must not be written to. Outputs stay valid until
        the next run, and may be views of inputs. Raises `OperandError` if the inputs' values are at fault, and
        `DeclinedError` to leave this run to the reference driver.
        """

    def run_turns(self, inputs: Sequence[Array], turns: Turns) -> Sequence[Array] | None:
        """Returns the last turn's outputs, and then the stacks. None leaves the loop to the caller."""
        return None

    def run_while(self, inputs: Sequence[Array], turns: Turns, condition: int) -> tuple[int, Sequence[Array]] | None:
        """Works as `run_turns`, but ends once the output `condition` is false. It also returns the number of turns."""
        return None

    def undo(self) -> None:  # noqa: B027 (most executables overwrite no state)
        """Put back the state that the last run has overwritten. A run that fails does that by itself.

        The caller still holds that run's outputs.
        """


_Options = TypeVar("_Options", bound=DriverOptions)


class Driver(ABC, Generic[_Options]):
    """A backend that runs graphs, such as a kernel library or a GPU's API.

    One instance serves one model in one process, and is used by one thread at a time.

    What its executables can share, such as packed weights, belongs in the instance.
    """

    #: The highest feature level that the driver knows. It is never shown a node that needs more.
    feature_level: ClassVar[int]
    options_type: ClassVar[type[DriverOptions]] = DriverOptions
    #: Whether it takes nodes whose output shapes depend on the values in a request.
    handles_data_dependent_shapes: ClassVar[bool] = False
    #: Whether it computes on a GPU or another device. It then runs in a process apart, where two threads may each use
    #: an instance; its answers are checked against the CPU's, and a model leaves it at its first failure.
    uses_device: ClassVar[bool] = False

    def __init__(self, options: _Options, host: Host) -> None:
        """Raises `DriverError` if the driver cannot work on this machine; models are then planned without it."""
        self.options = options
        self.host = host

    @classmethod
    def preload(cls) -> None:
        """Make what workers can share, in the process that they are forked from. Start no thread, open no device."""

    @classmethod
    def diagnose(cls, options: _Options) -> Iterable[Finding]:
        """Reports to `inferd doctor`, in a process apart. By default, it says whether an instance can be made."""
        try:
            return [Finding(f"build {cls(options, Host()).build}")]
        except DriverError as error:
            return [Finding(str(error), "until that is put right, models are planned without it")]

    @property
    @abstractmethod
    def build(self) -> str:
        """Names the code and the device behind `refusals` and packed weights. The cache is rebuilt when it changes."""

    @property
    def device_name(self) -> str:
        """The device's name, as messages show it."""
        return "its device"

    @property
    def device_bytes(self) -> int:
        """What its executables hold on the device. It counts against the memory budget."""
        return 0

    @property
    def tolerance(self) -> float:
        """How far a device's float32 result may be from the CPU's, as a share of the result's range."""
        return 1e-3

    @abstractmethod
    def refusals(self, graph: Graph) -> Sequence[str | None]:
        """For each node, None if the driver can run it, or else why not.

        The graph is a slice: it only serves this question, and its nodes need not be connected as the model's are.
        From level 3 on it may have free dimensions, and shape operands that are not constant yet.
        """

    @abstractmethod
    def prepare(self, graph: Graph) -> Executable:
        """Make ready a graph of nodes that the driver did not refuse.

        Shapes are fixed and shape operands are constant, unless they depend on data. Every input is read, and the
        outputs are distinct and made by nodes. Constants stay valid for as long as a reference to them is held.
        """

    def prepare_resizable(self, graph: Graph, carried: Mapping[int, int]) -> Executable | None:
        """Make ready one executable for every size of the graph's inputs. None has it prepared for each set of shapes.

        The graph may have free dimensions. It also has the nodes that compute with sizes, which `refusals` was not
        asked about; `SymbolicShapes` follows them. A run may raise `UnfitError`.

        `carried` has the positions of the inputs that are state, each with that of the output that replaces it. The
        executable may give such an output in the input's own memory, as `StateBuffer.claim` hands it out.
        """
        return None

    def prepare_in_half(self, graph: Graph) -> Executable | None:
        """Make ready a second executable, which computes in half precision, if the options ask for one.

        The graph has just been given to `prepare` or `prepare_resizable`, and has no state. A run must raise
        `DeclinedError` if a value overflows. The executable answers only once it has agreed with the first one on real
        requests, and has been faster.
        """
        return None

    def can_tune(self, graph: Graph) -> bool:
        """Whether measuring might speed up this step, which may have free dimensions.

        If so, the model serves as it is prepared at first, while it is compiled again with `Host.is_tuning`.
        """
        return False

    def profile(self, graph: Graph, inputs: Sequence[Array], runs: int) -> list[Timing]:
        """The median time of each part of a graph that `prepare` takes. By default, of each node prepared alone."""
        values = dict(zip(graph.inputs, inputs, strict=True))
        timings = []
        for node in graph.nodes:
            alone = Graph.around([node], node.outputs)
            executable = self.prepare(alone)
            operands = [values[x] for x in alone.inputs]
            seconds = []
            for _ in range(runs):
                start = time.perf_counter()
                results = executable.run(operands)
                seconds.append(time.perf_counter() - start)
            values.update(zip(node.outputs, (result.copy() for result in results), strict=True))
            timings.append(Timing((node,), sorted(seconds)[runs // 2]))
        return timings


OptionValue = bool | int | float | str | list[int] | list[str]


class OptionsMap:
    """Load-time options: for each driver id, the keys that it receives when a model loads."""

    MAX_DRIVERS = 8
    MAX_ID_BYTES = 63

    def __init__(self, options: Mapping[str, Mapping[str, OptionValue]] = MappingProxyType({})) -> None:
        self._options: dict[str, Mapping[str, OptionValue]] = {}
        for driver, values in options.items():
            self.set(driver, values)

    def set(self, driver: str, options: Mapping[str, OptionValue]) -> None:
        """Replace all of a driver's options. Raises `ValueError` past a limit, and then changes nothing."""
        if not 1 <= len(driver.encode()) <= self.MAX_ID_BYTES:
            raise ValueError(f"a driver id must have 1 to {self.MAX_ID_BYTES} bytes, and '{driver}' does not")
        if driver not in self._options and len(self._options) == self.MAX_DRIVERS:
            raise ValueError(f"at most {self.MAX_DRIVERS} drivers can have options, and '{driver}' is one more")
        self._options[driver] = MappingProxyType(dict(options))

    def get(self, driver: str) -> Mapping[str, OptionValue]:
        """Returns a driver's options, which are empty if it has none."""
        return self._options.get(driver, MappingProxyType({}))
