"""Runs one plan: hands each step's inputs to its driver, and follows branches and loops."""

import math
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from inferd.driver import DeclinedError, Driver, DriverError, Turns
from inferd.graph import Array, Graph, OperandError, Tensor, ops
from inferd.graph.model import Port
from inferd.graph.shapes import Shape
from inferd.planning.footprint import activation_bytes
from inferd.planning.plan import Plan, Step
from inferd.planning.shapes import specialize
from inferd.registry import REFERENCE, evaluate, run_on_reference
from inferd.runtime.checking import Expectation, MismatchError
from inferd.runtime.trials import Allowance, trial_shapes

#: The activations of the shapes that one step stays prepared for. Large images of many sizes would fill a board.
_MOST_PREPARED_BYTES = 128 * 2**20

#: Is shown each run of a step, before it begins: the driver's id and instance, what that was given, and the inputs.
Observer = Callable[[str, Driver[Any], Graph, Sequence[Array]], None]

_Result = TypeVar("_Result")


class StepError(DriverError):
    """A driver failed on a step that it had accepted."""

    def __init__(self, driver: str, cause: DriverError) -> None:
        super().__init__(f"driver {driver}: {cause}")
        self.driver, self.cause = driver, str(cause)


class WrongResultError(StepError):
    """A device's result is not the CPU's."""


@dataclass
class Shared:
    """What the plans of one model have in common."""

    drivers: Mapping[str, Driver[Any]]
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


class PlanRunner:
    """Outputs are valid until the next run."""

    def __init__(self, plan: Plan, shared: Shared, is_body: bool = False) -> None:
        self._plan = plan
        self._steps = [
            _ControlStep(step, shared) if step.bodies else _DriverStep(step, shared, is_body) for step in plan.steps
        ]
        read = (*(tensor for step in self._steps for tensor in step.inputs), *plan.outputs)
        self._constants = {tensor: tensor.value for tensor in read if tensor.is_constant}

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        values = self._constants.copy()
        values.update(zip(self._plan.inputs, inputs, strict=True))
        for step in self._steps:
            values.update(zip(step.outputs, step.run([values[tensor] for tensor in step.inputs]), strict=True))
        return [values[tensor] for tensor in self._plan.outputs]

    def scan_at_once(self, op: ops.Scan, operands: Sequence[Array]) -> Sequence[Array] | None:
        """For a scan's body, if it is one step and the driver can run all its turns in one call."""
        plan, step = self._plan, self._steps[0] if len(self._steps) == 1 else None
        lengths = {len(sequence) for sequence in operands[op.carried : op.first_captured]}
        if not isinstance(step, _DriverStep) or len(lengths) > 1 or 0 in lengths:
            return None
        if not (set(step.inputs) <= set(plan.inputs) and set(plan.outputs) <= set(step.outputs)):
            return None
        sources, targets = [*map(plan.inputs.index, step.inputs)], [*map(step.outputs.index, plan.outputs)]
        scanned = frozenset(at for at, source in enumerate(sources) if op.carried <= source < op.first_captured)
        fed = {at: targets[source] for at, source in enumerate(sources) if source < op.carried}
        turns = Turns(lengths.pop(), scanned, fed, tuple(targets[op.carried :]))
        results = step.run_turns([operands[source] for source in sources], turns)
        return results and [*(results[target] for target in targets[: op.carried]), *results[len(step.outputs) :]]


def prepare_unreached(plan: Plan, shared: Shared) -> None:
    """Has drivers pack the weights of steps that no run has reached: behind a branch, or a selection that was empty."""
    for step in plan.all_steps():
        has_layers = any(isinstance(node.op, ops.Weighted) for node in step.graph.nodes)
        ports = [Port.of("", tensor) for tensor in step.graph.inputs]
        for shapes in trial_shapes(ports) if step.driver and has_layers else ():
            if step not in shared.prepared:
                with suppress(OperandError, DriverError, MemoryError):  # the shapes may be ones that never come
                    Allowance().charge(step.graph, shapes)
                    _Preparation(step, shapes, shared)


class _ControlStep:
    def __init__(self, step: Step, shared: Shared) -> None:
        (node,) = step.graph.nodes
        self.inputs, self.outputs = node.inputs, node.outputs
        assert isinstance(node.op, ops.ControlFlow)
        self._op, self._step, self._shared = node.op, step, shared
        self._runners = [PlanRunner(body, shared, is_body=True) for body in step.bodies]
        self._bodies = [partial(self._turn, runner) for runner in self._runners]

    def run(self, operands: Sequence[Array]) -> Sequence[Array]:
        op, shared = self._op, self._shared
        is_watched = shared.is_checked or shared.observer
        if isinstance(op, ops.Scan) and not is_watched and (results := self._runners[0].scan_at_once(op, operands)):
            shared.last_turns[self._step] = len(operands[op.carried])
            return results
        shared.last_turns[self._step] = 0
        return op.run(operands, self._bodies, self.outputs)

    def _turn(self, body: PlanRunner, operands: Sequence[Array]) -> Sequence[Array]:
        self._shared.last_turns[self._step] += 1
        self._shared.turns_left -= 1
        if self._shared.turns_left < 0:
            raise OperandError("its loops take too many turns")
        return body.run(operands)


class _DriverStep:
    """Prepared at once if its shapes are fixed, and otherwise for each set of shapes that comes."""

    def __init__(self, step: Step, shared: Shared, is_in_body: bool) -> None:
        self.inputs, self.outputs = step.graph.inputs, step.graph.outputs
        self._step, self._shared = step, shared
        self._recent: OrderedDict[tuple[Shape, ...], _Preparation] = OrderedDict()
        self._only: _Preparation | None = None
        if all(tensor.is_fixed for tensor in self.inputs):
            # A body may never run, so it is only the request that reaches it that fails.
            with suppress(OperandError) if is_in_body else nullcontext():
                self._only = _Preparation(step, [tensor.shape for tensor in self.inputs], shared)

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return (self._only or self._prepared_for(tuple(value.shape for value in inputs))).run(inputs)

    def run_turns(self, inputs: Sequence[Array], turns: Turns) -> list[Array] | None:
        shapes = tuple(value.shape[at in turns.scanned :] for at, value in enumerate(inputs))
        return (self._only or self._prepared_for(shapes)).run_turns(inputs, turns)

    def _prepared_for(self, shapes: tuple[Shape, ...]) -> "_Preparation":
        if self._shared.allowance:
            self._shared.allowance.charge(self._step.graph, shapes)
        if shapes in self._recent:
            self._recent.move_to_end(shapes)
        else:
            # The new one comes before the oldest goes, so that the weights that they share stay packed.
            self._recent[shapes] = _Preparation(self._step, shapes, self._shared)
            while len(self._recent) > 1 and (
                len(self._recent) > self._shared.max_shapes
                or sum(each.size for each in self._recent.values()) > _MOST_PREPARED_BYTES
            ):
                self._recent.popitem(last=False)
        self._shared.last_shapes[self._step] = shapes
        return self._recent[shapes]


class _Preparation:
    """A step for one set of input shapes. The driver gets only what is left to compute once they are known."""

    def __init__(self, step: Step, shapes: Sequence[Shape], shared: Shared) -> None:
        self._driver, self._shared = step.driver or "", shared
        shared.preparations += 1
        whole = specialize(step.graph, shapes, evaluate)
        computed = Graph.around(whole.nodes, dict.fromkeys(x for x in whole.outputs if x in whole.producers))
        constants = [tensor for tensor in whole.outputs if tensor.is_constant]
        self._constants, self.size = [tensor.value for tensor in constants], activation_bytes([computed])
        slots: dict[Tensor, int] = {x: slot for slot, x in enumerate((*whole.inputs, *constants, *computed.outputs))}
        self._operand_slots = [slots[tensor] for tensor in computed.inputs]
        self._output_slots = [slots[tensor] for tensor in whole.outputs]
        self._first_result = len(whole.inputs) + len(constants)
        self._output_shapes = [tensor.shape for tensor in whole.outputs]
        try:
            self._executable = shared.drivers[self._driver].prepare(computed) if computed.nodes else None
        except DriverError as error:
            raise StepError(self._driver, error) from error
        if self._executable:
            shared.prepared.add(step)
        self._is_on_device = bool(self._executable) and shared.drivers[self._driver].uses_device
        self._graph = computed

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        slots = [*inputs, *self._constants]
        if self._executable:
            operands = [inputs[slot] for slot in self._operand_slots]
            if self._shared.observer:
                self._shared.observer(self._driver, self._shared.drivers[self._driver], self._graph, operands)
            if self._is_on_device and self._shared.is_checked:
                slots += self._run_checked(operands)
            else:
                slots += self._run(operands)
        return [slots[slot] for slot in self._output_slots]

    def run_turns(self, inputs: Sequence[Array], turns: Turns) -> list[Array] | None:
        """As `Executable.run_turns`, with the step's own positions."""
        results = [slot - self._first_result for slot in self._output_slots]
        keeps_shapes = all(inputs[at].shape == self._output_shapes[output] for at, output in turns.fed.items())
        if not (self._executable and keeps_shapes and min(results) >= 0):
            return None
        read = list(enumerate(self._operand_slots))
        own = Turns(
            turns.number,
            frozenset(at for at, slot in read if slot in turns.scanned),
            {at: results[turns.fed[slot]] for at, slot in read if slot in turns.fed},
            tuple(results[output] for output in turns.stacked),
        )
        values = self._timed(
            self._driver, self._executable.run_turns, [inputs[slot] for slot in self._operand_slots], own
        )
        return None if values is None else [*(values[at] for at in results), *values[len(values) - len(own.stacked) :]]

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
            self._shared.seconds[driver] += time.perf_counter() - start

    def _run_checked(self, operands: Sequence[Array]) -> Sequence[Array]:
        try:
            expectation = Expectation(self._graph, operands, self._shared.drivers[self._driver])
            expectation.check(results := self._run(operands))
        except DeclinedError:  # by the run that shows every tensor, so there is nothing to compare
            return self._run(operands)
        except StepError:
            raise
        except DriverError as error:
            raise (WrongResultError if isinstance(error, MismatchError) else StepError)(self._driver, error) from error
        return results
