"""A step as its driver has prepared it: once for all sizes if the driver can, and else for each set of shapes."""

import math
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from inferd.driver import DeclinedError, Driver, DriverError, Executable, Host, Turns, UnfitError
from inferd.graph import Array, Graph, OperandError, Tensor, ops
from inferd.graph.model import Port
from inferd.graph.shapes import Shape, compatible
from inferd.planning.footprint import activation_bytes
from inferd.planning.plan import Step
from inferd.planning.shapes import specialize
from inferd.registry import REFERENCE, evaluate, reference_driver, run_on_reference
from inferd.runtime.checking import Expectation, MismatchError
from inferd.runtime.trials import Allowance, trial_shapes

#: The activations and folded constants of all that one model stays prepared for. Many large images would fill a board.
_MAX_PREPARED_BYTES = 128 * 2**20

#: Is shown each run of a step, before it begins: the driver's id and instance, what that was given, and the inputs.
Observer = Callable[[str, Driver[Any], Graph, Sequence[Array]], None]
Shapes = tuple[Shape, ...]
#: How many turns a loop took, and then the step's outputs and the stacks.
Finished = tuple[int, list[Array]]

_Result = TypeVar("_Result")


class StepError(DriverError):
    """A driver failed on a step that it had accepted."""

    def __init__(self, driver: str, cause: DriverError) -> None:
        super().__init__(f"driver {driver}: {cause}")
        self.driver = driver
        self.cause = str(cause)


class WrongResultError(StepError):
    """A device's result is not the CPU's."""


@dataclass
class Shared:
    """What the plans of one model have in common."""

    drivers: Mapping[str, Driver[Any]]
    host: Host
    #: How many sets of input shapes each step stays prepared for.
    max_shapes: int
    observer: Observer | None = None
    #: Spent in each driver, since its owner last replaced this.
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    last_shapes: dict[Step, Sequence[Shape]] = field(default_factory=dict)
    #: How often each loop ran its body, the last time that it was reached.
    last_turns: dict[Step, int] = field(default_factory=dict)
    #: For all loops together, in the run that is going on.
    turns_left: float = math.inf
    #: For the run that is going on, if its sizes are invented.
    allowance: Allowance | None = None
    #: Whether the run that is going on has each step of a device computed by the CPU too.
    is_checked: bool = False
    #: How many have been made.
    preparations: int = 0
    #: The steps that a driver has been given, at any shapes.
    prepared: set[Step] = field(default_factory=set)
    #: The preparations for single sets of shapes, with the one that was used longest ago first.
    recent: "OrderedDict[tuple[Step, Shapes], Preparation]" = field(default_factory=OrderedDict)
    #: The executables that may have overwritten state in the last run.
    writers: list[Executable] = field(default_factory=list)


class DriverStep:
    """`carried` is as for `Driver.prepare_resizable`. A step with no driver only computes with sizes."""

    def __init__(self, step: Step, shared: Shared, is_in_body: bool, carried: Mapping[int, int]) -> None:
        self.inputs = step.graph.inputs
        self.outputs = step.graph.outputs
        self._step = step
        self._shared = shared
        self._carried = carried
        self._only: Preparation | None = None
        if all(tensor.is_fixed for tensor in self.inputs) and not carried:
            # A body may never run, so it is only the request that reaches it that fails.
            with suppress(OperandError) if is_in_body else nullcontext():
                self._only = Preparation(step, [tensor.shape for tensor in self.inputs], shared)

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        if self._only:
            return self._only.run(inputs)
        return self._at_shapes(tuple(value.shape for value in inputs), lambda prepared: prepared.run(inputs))

    def run_turns(self, inputs: Sequence[Array], turns: Turns, condition: int | None) -> Finished | None:
        if self._only:
            return self._only.run_turns(inputs, turns, condition)
        shapes = tuple(value.shape[at in turns.scanned :] for at, value in enumerate(inputs))
        return self._at_shapes(shapes, lambda prepared: prepared.run_turns(inputs, turns, condition))

    def pack_weights(self) -> None:
        """Also if no run has reached the step: behind a branch, or after a selection that was empty."""
        step = self._step
        shared = self._shared
        if self._only or not (step.driver and any(isinstance(node.op, ops.Weighted) for node in step.graph.nodes)):
            return
        if shared.host.is_tuning or not self._resizable:
            for shapes in trial_shapes([Port.of("", tensor) for tensor in self.inputs]):
                if step not in shared.prepared:
                    with suppress(OperandError, DriverError, MemoryError):  # the shapes may be ones that never come
                        Allowance().charge(step.graph, shapes)
                        Preparation(step, shapes, shared)
        if self._resizable:
            self._forget_shapes()

    def _at_shapes(self, shapes: Shapes, action: "Callable[[Preparation], _Result]") -> _Result:
        shared = self._shared
        if shared.allowance:
            shared.allowance.charge(self._step.graph, shapes)
        # Measurements and profiles need fixed shapes.
        if not (shared.host.is_tuning or shared.observer) and self._resizable:
            with suppress(UnfitError):
                result = action(self._resizable)
                shared.last_shapes[self._step] = shapes
                return result
        return action(self._prepared_for(shapes))

    @cached_property
    def _resizable(self) -> "Preparation | None":
        driver = self._step.driver
        if driver and self._shared.drivers[driver].uses_device:  # each set of shapes has to prove right there
            return None
        with suppress(OperandError, UnfitError):
            return Preparation(self._step, [tensor.shape for tensor in self.inputs], self._shared, self._carried)
        return None

    def _prepared_for(self, shapes: Shapes) -> "Preparation":
        recent = self._shared.recent
        key = (self._step, shapes)
        if key in recent:
            recent.move_to_end(key)
        else:
            # The new one comes before the oldest goes, so that the weights that they share stay packed.
            recent[key] = Preparation(self._step, shapes, self._shared)
            _evict(recent, self._shared.max_shapes)
        self._shared.last_shapes[self._step] = shapes
        return recent[key]

    def _forget_shapes(self) -> None:
        for key in [key for key in self._shared.recent if key[0] is self._step]:
            del self._shared.recent[key]


def _evict(recent: "OrderedDict[tuple[Step, Shapes], Preparation]", max_shapes: int) -> None:
    """Each step keeps its latest, since the run that is going on may still read its outputs."""
    counts = Counter(step for step, _ in recent)
    size = sum(prepared.size for prepared in recent.values())
    for step, shapes in list(recent):
        if counts[step] > max_shapes or (counts[step] > 1 and size > _MAX_PREPARED_BYTES):
            counts[step] -= 1
            size -= recent.pop((step, shapes)).size


class Preparation:
    """A step for inputs of some shapes. The driver gets only what is left to compute once they are known.

    With `carried`, it is for every size of their free dimensions. It raises `UnfitError` if the driver cannot do that.
    """

    def __init__(
        self, step: Step, shapes: Sequence[Shape], shared: Shared, carried: Mapping[int, int] | None = None
    ) -> None:
        self._driver = step.driver or ""
        self._instance = shared.drivers[step.driver] if step.driver else reference_driver()
        self._shared = shared
        shared.preparations += 1
        whole = specialize(step.graph, shapes, evaluate)
        self._graph = Graph.around(whole.nodes, dict.fromkeys(x for x in whole.outputs if x in whole.producers))
        constants = [tensor for tensor in whole.outputs if tensor.is_constant]
        self._constants = [tensor.value for tensor in constants]
        folded = (x for x in whole.use_counts if x.is_constant and x not in step.graph.use_counts)
        #: In bytes.
        self.size = activation_bytes([self._graph]) + sum(x.value.nbytes for x in folded)
        slots: dict[Tensor, int] = {x: at for at, x in enumerate((*whole.inputs, *constants, *self._graph.outputs))}
        self._operand_slots = [slots[tensor] for tensor in self._graph.inputs]
        self._output_slots = [slots[tensor] for tensor in whole.outputs]
        self._first_result = len(whole.inputs) + len(constants)
        self._output_shapes = [tensor.shape for tensor in whole.outputs]
        self._writes_state = bool(carried)
        self._executable = self._prepare(carried) if self._graph.nodes else None
        if self._executable:
            shared.prepared.add(step)
        self._is_on_device = bool(self._executable) and self._instance.uses_device

    def _prepare(self, carried: Mapping[int, int] | None) -> Executable:
        try:
            if carried is None:
                return self._instance.prepare(self._graph)
            # Once nodes that do nothing are dropped, the old state may be an output itself.
            replaced = {at: output for at, output in carried.items() if at not in self._output_slots}
            results = {at: self._output_slots[output] - self._first_result for at, output in replaced.items()}
            own = {at: results[slot] for at, slot in enumerate(self._operand_slots) if results.get(slot, -1) >= 0}
            executable = self._instance.prepare_resizable(self._graph, own)
        except DriverError as error:
            raise StepError(self._driver, error) from error
        if executable is None:
            raise UnfitError
        return executable

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        slots = [*inputs, *self._constants]
        if self._executable:
            operands = [inputs[slot] for slot in self._operand_slots]
            if self._shared.observer:
                self._shared.observer(self._driver, self._instance, self._graph, operands)
            if self._is_on_device and self._shared.is_checked:
                slots += self._run_checked(operands)
            else:
                slots += self._run(operands)
            if self._writes_state:
                self._shared.writers.append(self._executable)
        return [slots[slot] for slot in self._output_slots]

    def run_turns(self, inputs: Sequence[Array], turns: Turns, condition: int | None) -> Finished | None:
        """As `Executable.run_turns`, or with a condition as `run_while`, but with the step's own positions."""
        results = [slot - self._first_result for slot in self._output_slots]
        keeps_shapes = all(compatible(inputs[at].shape, self._output_shapes[to]) for at, to in turns.fed.items())
        if not (self._executable and keeps_shapes and min(results) >= 0):
            return None
        read = list(enumerate(self._operand_slots))
        own = Turns(
            turns.number,
            frozenset(at for at, slot in read if slot in turns.scanned),
            {at: results[turns.fed[slot]] for at, slot in read if slot in turns.fed},
            tuple(results[output] for output in turns.stacked),
        )
        operands = [inputs[slot] for slot in self._operand_slots]
        if condition is None:
            values = self._timed(self._driver, self._executable.run_turns, operands, own)
            finished = None if values is None else (turns.number, values)
        else:
            finished = self._timed(self._driver, self._executable.run_while, operands, own, results[condition])
        if finished is None:
            return None
        count, values = finished
        return count, [*(values[at] for at in results), *values[len(values) - len(own.stacked) :]]

    def _run(self, operands: Sequence[Array]) -> Sequence[Array]:
        assert self._executable
        try:
            return self._timed(self._driver, self._executable.run, operands)
        except DeclinedError as declined:
            results = self._timed(REFERENCE, run_on_reference, self._graph, declined.inputs)
            # A view may be of the executable's buffers, which its next run could overwrite before it has read that.
            return [result if result.flags.owndata else result.copy() for result in results]

    def _timed(self, driver: str, call: Callable[..., _Result], *arguments: object) -> _Result:
        start = time.perf_counter()
        try:
            return call(*arguments)
        except DriverError as error:
            raise StepError(driver, error) from error
        finally:
            if driver:
                self._shared.seconds[driver] += time.perf_counter() - start

    def _run_checked(self, operands: Sequence[Array]) -> Sequence[Array]:
        try:
            expectation = Expectation(self._graph, operands, self._instance)
            expectation.check(results := self._run(operands))
        except DeclinedError:  # by the run that shows every tensor, so there is nothing to compare
            return self._run(operands)
        except StepError:
            raise
        except DriverError as error:
            raise (WrongResultError if isinstance(error, MismatchError) else StepError)(self._driver, error) from error
        return results
