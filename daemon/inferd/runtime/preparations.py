"""A step as its driver has prepared it: once for all sizes if the driver can, and else for each set of shapes."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from operator import attrgetter
from typing import TypeVar

import numpy as np

from inferd.driver import DeclinedError, DriverError, Executable, Turns, UnfitError
from inferd.graph import Array, Graph, OperandError, Tensor, ops
from inferd.graph.model import Port
from inferd.graph.shapes import Shape, compatible
from inferd.planning.footprint import activation_bytes
from inferd.planning.plan import Step
from inferd.planning.shapes import specialize
from inferd.planning.verdict import Cause, HalfVerdict
from inferd.registry import REFERENCE, evaluate, reference_driver, run_on_reference
from inferd.runtime.checking import MismatchError, ReferenceResult, check_half_precision
from inferd.runtime.context import ExecutionContext, InputShapes
from inferd.runtime.half_precision import HalfProbation, HalfRun, Precision
from inferd.runtime.trials import TrialBudget, trial_shapes

#: The number of turns that a loop took, and the step's outputs followed by the stacked ones.
LoopResult = tuple[int, list[Array]]

_Result = TypeVar("_Result")
_bytes_of = attrgetter("nbytes")


class StepError(DriverError):
    """A driver failed on a step that it had accepted."""

    def __init__(self, driver: str, cause: DriverError) -> None:
        super().__init__(f"driver {driver}: {cause}")
        self.driver = driver
        self.cause = str(cause)


class WrongResultError(StepError):
    """A device's result is not the CPU's."""


class DriverStep:
    """Runs one step of a plan on its driver, and prepares it for the shapes that come.

    `carried` is as for `Driver.prepare_resizable`. A step with no driver only computes with sizes.
    """

    def __init__(self, step: Step, context: ExecutionContext, is_in_body: bool, carried: Mapping[int, int]) -> None:
        self.inputs = step.graph.inputs
        self.outputs = step.graph.outputs
        self._step = step
        self._context = context
        self._carried = carried
        #: A step whose shapes never change has this one preparation.
        self._fixed: Preparation | None = None
        if all(tensor.is_fixed for tensor in self.inputs) and not carried:
            # A body may never run, so it is only the request that reaches it that fails.
            with suppress(OperandError) if is_in_body else nullcontext():
                self._fixed = Preparation(step, [tensor.shape for tensor in self.inputs], context)

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        if self._fixed:
            return self._fixed.run(inputs)
        outputs: Sequence[Array] = ()
        try:
            outputs = self._at_shapes(tuple(value.shape for value in inputs), lambda prepared: prepared.run(inputs))
        finally:  # A run that fails has made the drivers grow too.
            self._note_sizes(inputs, outputs)
        return outputs

    def run_turns(self, inputs: Sequence[Array], turns: Turns, condition: int | None) -> LoopResult | None:
        if self._fixed:
            return self._fixed.run_turns(inputs, turns, condition)
        shapes = tuple(value.shape[1:] if at in turns.scanned else value.shape for at, value in enumerate(inputs))
        self._note_sizes(inputs, ())
        return self._at_shapes(shapes, lambda prepared: prepared.run_turns(inputs, turns, condition))

    def pack_weights(self) -> None:
        """Has the driver pack the weights of a step that no run has reached, such as one behind a branch."""
        step = self._step
        context = self._context
        has_weights = any(isinstance(node.op, ops.Weighted) for node in step.graph.nodes)
        if self._fixed or not (step.driver and has_weights):
            return
        if context.host.is_tuning or not self._resizable:
            for shapes in trial_shapes([Port.of("", tensor) for tensor in self.inputs]):
                if step not in context.prepared.steps:
                    with suppress(OperandError, DriverError, MemoryError):  # No request may ever have these shapes.
                        TrialBudget().charge(step.graph, shapes)
                        Preparation(step, shapes, context)
        if self._resizable:
            context.cache.forget(step)

    def _note_sizes(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        run = self._context.run
        run.sized_bytes = max(run.sized_bytes, sum(map(_bytes_of, inputs)) + sum(map(_bytes_of, outputs)))

    def _at_shapes(self, shapes: InputShapes, action: "Callable[[Preparation], _Result]") -> _Result:
        context = self._context
        if context.run.budget:
            context.run.budget.charge(self._step.graph, shapes)
        # Measurements and profiles need fixed shapes.
        if not (context.host.is_tuning or context.observer) and self._resizable:
            with suppress(UnfitError):
                result = action(self._resizable)
                context.last_sizes.shapes[self._step] = shapes
                return result
        return action(self._prepared_for(shapes))

    @cached_property
    def _resizable(self) -> "Preparation | None":
        driver = self._step.driver
        if driver and self._context.drivers[driver].uses_device:  # A device is checked for each set of shapes.
            return None
        with suppress(OperandError, UnfitError):
            return Preparation(self._step, [tensor.shape for tensor in self.inputs], self._context, self._carried)
        return None

    def _prepared_for(self, shapes: InputShapes) -> "Preparation":
        context = self._context
        preparation = context.cache.get(self._step, shapes)
        if not preparation:
            preparation = Preparation(self._step, shapes, context)
            context.cache.add(self._step, shapes, preparation)
        context.last_sizes.shapes[self._step] = shapes
        return preparation


class Preparation:
    """A step, made ready for inputs of some shapes. The driver gets only what is left to compute once they are known.

    With `carried`, it is for every size of their free dimensions. It raises `UnfitError` if the driver cannot do that.
    """

    def __init__(
        self, step: Step, shapes: Sequence[Shape], context: ExecutionContext, carried: Mapping[int, int] | None = None
    ) -> None:
        self._driver = step.driver or ""
        self._instance = context.drivers[step.driver] if step.driver else reference_driver()
        self._context = context
        context.prepared.count += 1
        whole = specialize(step.graph, shapes, evaluate)
        self._graph = Graph.around(whole.nodes, dict.fromkeys(x for x in whole.outputs if x in whole.producers))
        constants = [tensor for tensor in whole.outputs if tensor.is_constant]
        self._constants = [tensor.value for tensor in constants]
        folded = (x for x in whole.use_counts if x.is_constant and x not in step.graph.use_counts)
        #: The bytes of its activations and of the constants that were folded for it.
        self.size = activation_bytes([self._graph]) + sum(x.value.nbytes for x in folded)
        # A run lays its values out in slots: the step's inputs, its constant outputs, and then the driver's results.
        slots: dict[Tensor, int] = {x: at for at, x in enumerate((*whole.inputs, *constants, *self._graph.outputs))}
        self._operand_slots = [slots[tensor] for tensor in self._graph.inputs]
        self._output_slots = [slots[tensor] for tensor in whole.outputs]
        self._first_result = len(whole.inputs) + len(constants)
        self._output_shapes = [tensor.shape for tensor in whole.outputs]
        self._writes_state = bool(carried)
        self._executable = self._prepare(carried) if self._graph.nodes else None
        if self._executable:
            context.prepared.steps.add(step)
        self._in_half = self._prepare_in_half() if self._executable and context.may_halve else None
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

    def _prepare_in_half(self) -> Executable | None:
        try:
            executable = self._instance.prepare_in_half(self._graph)
        except DriverError as error:
            raise StepError(self._driver, error) from error
        if executable and not self._context.half:
            self._context.half = HalfProbation()
        return executable

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        slots = [*inputs, *self._constants]
        if self._executable:
            operands = [inputs[slot] for slot in self._operand_slots]
            if self._context.observer:
                self._context.observer(self._driver, self._instance, self._graph, operands)
            if self._is_on_device and self._context.run.is_checked:
                slots += self._run_checked(operands)
            elif self._in_half and (half := self._context.run.half) and half.precision is not Precision.FULL:
                slots += self._run_with_half(self._in_half, operands, half)
            else:
                slots += self._run(operands)
            if self._writes_state:
                self._context.run.state_writers.append(self._executable)
        return [slots[slot] for slot in self._output_slots]

    def run_turns(self, inputs: Sequence[Array], turns: Turns, condition: int | None) -> LoopResult | None:
        """Calls `Executable.run_turns`, or `run_while` if there is a condition. All positions are the step's."""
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
            return self._run_on_reference(declined.inputs)

    def _run_on_reference(self, operands: Sequence[Array]) -> Sequence[Array]:
        results = self._timed(REFERENCE, run_on_reference, self._graph, operands)
        # A view may be of the executable's buffers, which its next run could overwrite before it has read that.
        return [result if result.flags.owndata else result.copy() for result in results]

    def _run_with_half(self, in_half: Executable, operands: Sequence[Array], run: HalfRun) -> Sequence[Array]:
        """Any run that half precision does not answer gets the usual answer."""
        assert self._executable
        if run.precision is not Precision.HALF:
            operands = [*map(np.array, operands)]  # They may be the last outputs, which a run overwrites.
        start = time.perf_counter()
        try:
            halves = self._timed(self._driver, in_half.run, operands)
        except DeclinedError as declined:
            halves = None
            operands = declined.inputs
        if halves is not None and run.precision is Precision.HALF:
            return halves
        middle = time.perf_counter()
        try:
            results = self._timed(self._driver, self._executable.run, operands)
        except DeclinedError as declined:  # The values are at fault, and not the precision.
            return self._run_on_reference(declined.inputs)
        if run.precision is not Precision.WARMING:
            run.full_seconds += time.perf_counter() - middle
            run.half_seconds += middle - start
            run.fault = run.fault or self._fault_in(halves, results)
        return results

    def _fault_in(self, halves: Sequence[Array] | None, wanted: Sequence[Array]) -> HalfVerdict | None:
        if halves is None:
            return HalfVerdict(Cause.FAILED, "a value overflowed")
        try:
            check_half_precision(self._graph, halves, wanted)
        except MismatchError as error:
            return HalfVerdict(Cause.WRONG, str(error))
        return None

    def _timed(self, driver: str, call: Callable[..., _Result], *arguments: object) -> _Result:
        start = time.perf_counter()
        try:
            return call(*arguments)
        except DriverError as error:
            raise StepError(driver, error) from error
        finally:
            if driver:
                self._context.run.seconds[driver] += time.perf_counter() - start

    def _run_checked(self, operands: Sequence[Array]) -> Sequence[Array]:
        try:
            reference = ReferenceResult(self._graph, operands, self._instance)
            results = self._run(operands)
            reference.check(results)
        except DeclinedError:  # The run that shows every tensor was declined, so there is nothing to compare.
            return self._run(operands)
        except StepError:
            raise
        except MismatchError as error:
            raise WrongResultError(self._driver, error) from error
        except DriverError as error:
            raise StepError(self._driver, error) from error
        return results
