"""Plans: which driver runs what, and in which order."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from inferd.errors import NotFoundError
from inferd.graph import Array, Graph, Tensor
from inferd.graph.model import Signature
from inferd.machine.cpus import Topology
from inferd.modelfiles.task_specs import INTERNAL, TaskSpec, Unusable
from inferd.packed_weights import StoredWeights
from inferd.planning.verdict import HalfVerdict, Verdict


class Placement(msgspec.Struct, frozen=True):
    """Why some operations of one kind are in their step."""

    operation: str
    count: int
    reason: str


@dataclass(frozen=True, eq=False)
class Step:
    """A part of a plan that one driver runs in one call.

    The inputs and outputs of its graph are tensors of the plan. It has its own copy of the shape arithmetic it needs.

    A step with no driver is the executor's: either one control-flow node, with a plan for each of its bodies, or
    nothing but shape arithmetic.
    """

    driver: str | None
    graph: Graph
    placements: tuple[Placement, ...] = ()
    bodies: tuple["Plan", ...] = ()


@dataclass(frozen=True)
class Plan:
    """A method, or the body of a branch or loop, as steps that run one after the other."""

    inputs: tuple[Tensor, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Tensor, ...]

    @property
    def drivers(self) -> set[str]:
        return {step.driver for step in self.all_steps() if step.driver}

    def all_steps(self) -> Iterator[Step]:
        """Yields its own steps, and those of the branches and loops in it."""
        for step in self.steps:
            yield step
            for body in step.bodies:
                yield from body.all_steps()


class StepReport(msgspec.Struct, frozen=True, omit_defaults=True):
    """One step as the plan route and `inferd explain` show it. `macs` counts its multiply-adds."""

    driver: str
    operations: int
    macs: int
    #: The distinct reasons of the placements.
    reason: str
    placements: tuple[Placement, ...]
    #: The branches and loops around the step, outermost first.
    within: tuple[str, ...] = ()


class Footprint(msgspec.Struct, frozen=True):
    """The memory that a loaded model needs, in bytes."""

    #: The weights as the drivers read them. All workers share one copy.
    packed_weights: int = 0
    #: An estimate for each worker that runs the model, at the shapes of the trial run.
    activations: int = 0
    #: Weights and activations in a device's memory, for one request at a time.
    device: int = 0


class CpuLimits(msgspec.Struct, frozen=True):
    """The threads and cores that the scheduler may give to a model's runs."""

    #: The most threads that one inference can use. None sets no limit.
    threads: int | None = 1
    #: The cores that it may run on. An empty set allows all of them.
    cpus: frozenset[int] = frozenset()

    def max_threads(self, topology: Topology) -> int:
        widest = min(max(map(len, topology.within(self.cpus))), topology.max_threads)
        return min(widest, self.threads or widest)


class Batching(msgspec.Struct, frozen=True):
    """What has been proved of joining a method's requests along their first axis."""

    #: Up to so many rows, a joined run gives each request the answer that it would get alone.
    max_rows: int = 1
    #: Why requests may not be joined, if that is so.
    obstacle: str | None = None


class Description(msgspec.Struct, frozen=True):
    """All that the front process knows of a compiled model."""

    platform: str
    methods: dict[str, Signature]
    #: The listed drivers that the plans were made without, and why.
    passed_over: dict[str, str]
    cpu_limits: CpuLimits = CpuLimits()
    footprint: Footprint = Footprint()
    #: The drivers that have steps, in the order of the driver list.
    drivers: tuple[str, ...] = ()
    #: Whether some step is a device's. The plans then run only in the device's process.
    needs_device: bool = False
    #: The listed drivers that use a device, if the plans were made before those were opened.
    untried_devices: tuple[str, ...] = ()
    #: Whether a driver can speed it up by measuring, and if so, whether that has been done.
    tuning: Literal["none", "due", "done"] = "none"
    #: Whether the drivers were asked to save memory, since the usual plan did not fit.
    is_compact: bool = False
    #: The tuned plan of a statically quantised model gives the same bits as its first plan.
    is_statically_quantized: bool = False
    #: For each method, whether its requests may be joined.
    batching: dict[str, Batching] = {}
    #: What it does with text or speech, if anything.
    task: TaskSpec | Unusable | None = None

    @property
    def public_methods(self) -> list[str]:
        """The methods of the model's files, without those that the compiler has added for its task."""
        return [name for name in self.methods if not (self.task and name.startswith(INTERNAL))]

    @property
    def has_state(self) -> bool:
        """Whether clients' sequences have state."""
        return any(self.methods[name].state for name in self.public_methods)

    def method(self, name: str | None) -> str:
        """Resolves a method's name. The default is `forward`, or else the first. Raises `NotFoundError`."""
        if name is None:
            return "forward" if "forward" in self.methods else next(iter(self.methods))
        if name not in self.public_methods:
            raise NotFoundError(f"the model has no method '{name}', only {', '.join(self.public_methods)}")
        return name

    def plan_view(
        self, method: str, steps: list[StepReport], verdict: Verdict | None, half: HalfVerdict | None
    ) -> dict[str, object]:
        """What the plan route and `inferd explain --json` have in common."""
        return {
            "method": method,
            "methods": self.public_methods,
            "passed_over": self.passed_over,
            "device": verdict and verdict.view,
            "half_precision": half and half.view,
            "tuning": self.tuning,
            "memory": self.footprint,
            "steps": steps,
        }


@dataclass(frozen=True)
class CompiledModel:
    """What the compiler makes and an executor runs: a plan for each method, with initial state and packed weights."""

    description: Description
    plans: Mapping[str, Plan]
    initial_state: Mapping[str, Array]
    weights: StoredWeights = field(default_factory=StoredWeights)
    #: These are the bytes of the files that its task needs, such as the tokenizer.
    assets: Mapping[str, Array] = field(default_factory=dict)

    @property
    def drivers(self) -> set[str]:
        return set[str]().union(*(plan.drivers for plan in self.plans.values()))
