"""A compiled model on its drivers, in this process."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from inferd.config import ModelSettings
from inferd.driver import DriverCache, Host, StateBuffer
from inferd.graph import Array, OperandError
from inferd.graph.shapes import Shape
from inferd.planning.footprint import activation_bytes, weight_bytes
from inferd.planning.plan import CompiledModel, Footprint, StepReport
from inferd.planning.report import Reporter
from inferd.planning.verdict import HalfVerdict
from inferd.registry import evaluate, open_driver
from inferd.runtime.context import ExecutionContext, Observer, PreparationCache, RunState
from inferd.runtime.initial_state import check_state, state_before, variables_of
from inferd.runtime.rejections import SizeRules
from inferd.runtime.steps import PlanRunner
from inferd.runtime.trials import Shapes, TrialBudget, random_inputs, trial_shapes, trials, zeros

#: A sequence's state, by name. What it lacks has its initial value, so an empty one is a new sequence.
State = dict[str, Array]
#: On invented input, a valid loop may never end.
_MAX_TRIAL_TURNS = 1000


class Executor:
    """Runs the methods of one compiled model. It is for one thread at a time.

    Making one raises `DriverError` if a driver cannot prepare the model.
    """

    def __init__(
        self,
        model: CompiledModel,
        settings: ModelSettings,
        max_threads: int = 1,
        cache: DriverCache | None = None,
        *,
        is_tuning: bool = False,
        observer: Observer | None = None,
    ) -> None:
        self.description = model.description
        self.host = Host(
            max_threads=max_threads,
            threads=max_threads,
            packed_weights=model.weights,
            cache=cache or DriverCache(),
            is_tuning=is_tuning,
            is_bit_exact=model.description.is_statically_quantized,
            is_memory_short=model.description.is_compact,
        )
        #: For each method, the input shapes with which its warm-up succeeded.
        self.warm_shapes: dict[str, Shapes] = {}
        self.model = model
        self._settings = settings
        self._size_rules: dict[str, SizeRules] = {}
        self._variables = {
            name: variables_of(self.description.methods[name], plan.inputs) for name, plan in model.plans.items()
        }
        drivers = {name: open_driver(name, settings.options_map, self.host) for name in model.drivers}
        description = model.description
        # State would carry a rounding on, and a quantised model's answers never change.
        has_state = any(signature.state for signature in description.methods.values())
        may_halve = not (has_state or description.is_statically_quantized or description.needs_device)
        self._context = ExecutionContext(drivers, self.host, observer, PreparationCache(settings.max_shapes), may_halve)
        self._runners = {
            name: PlanRunner(plan, self._context, state_count=len(self.description.methods[name].state))
            for name, plan in model.plans.items()
        }

    @property
    def preparations(self) -> int:
        """The number of times that a step has been prepared so far."""
        return self._context.prepared.count

    @property
    def seconds(self) -> Mapping[str, float]:
        """The time that the last run spent in each driver."""
        return self._context.run.seconds

    @property
    def sized_bytes(self) -> int:
        """A measure of the last run's free sizes, which is 0 if the plan has none."""
        return self._context.run.sized_bytes

    @property
    def half_precision(self) -> HalfVerdict | None:
        """Whether steps run in half precision, and why. It is None if no driver offers that."""
        probation = self._context.half
        return probation.verdict if probation else None

    def drop_half_precision(self, verdict: HalfVerdict) -> None:
        """Follows what another executor of the same model has found."""
        if self._context.half:
            self._context.half.verdict = verdict

    def observed(self, observer: Observer) -> "Executor":
        """Makes another executor of the same plans, which shows each step to the observer."""
        return Executor(self.model, self._settings, self.host.max_threads, self.host.cache, observer=observer)

    def run(
        self,
        method: str,
        inputs: Sequence[Array],
        state: State | None = None,
        deliver: Callable[[list[Array]], None] | None = None,
    ) -> list[Array]:
        """Runs a method. Its outputs are valid until the next run.

        `deliver` is called with the outputs, and `state` is updated only if both the run and that call succeed.

        Raises `OperandError` if the model rejects the inputs, and `StoppedError` once the host's flag is set.
        """
        return self._run(RunState(), method, inputs, state, deliver)

    def _run(
        self,
        run: RunState,
        method: str,
        inputs: Sequence[Array],
        state: State | None = None,
        deliver: Callable[[list[Array]], None] | None = None,
    ) -> list[Array]:
        signature = self.description.methods[method]
        for port, value in zip(signature.inputs, inputs, strict=True):
            port.check(value)
        for port in self._variables[method]:
            if state and port.name in state:
                check_state(port, state[port.name])
        self._context.run = run
        if probation := self._context.half:
            run.half = probation.begin(method, run.is_trial, time.monotonic())
        try:
            outputs, after = self._run_plan(method, inputs, state)
            if deliver:
                deliver(outputs)
        except BaseException:
            run.undo_state_writes()
            raise
        if probation and run.half:
            probation.end(method, run.half, time.monotonic())
        if state is None:
            return outputs
        state.update(after)
        # Whoever still holds an array that was overwritten, as a copy of the dictionary does, gets its values back.
        if any(isinstance(x.base, StateBuffer) and x.base.has_stale_holder for x in after.values()):
            outputs = [*map(np.array, outputs)]
            state.update({name: np.array(x) for name, x in after.items()})
            run.undo_state_writes()
        return outputs

    def _run_plan(self, method: str, inputs: Sequence[Array], state: State | None) -> tuple[list[Array], State]:
        """Gives the outputs, and the next state. For a sequence, that is in arrays that outlast the run."""
        signature = self.description.methods[method]
        before = state_before(signature, inputs, state or {}, self.model.initial_state) if signature.state else []
        if before:
            before = StateBuffer.set_apart(before, inputs)
        try:
            results = self._runners[method].run([*inputs, *before])
        except OperandError:
            # Working out the reason takes time, and few callers want it for invented input.
            if not self._context.run.is_trial and (reason := self.why_rejected(method, inputs, state)):
                raise OperandError(reason) from None
            raise
        count = len(signature.outputs)
        # Even state that nobody keeps must be held, since undoing the run writes to it.
        after = dict(zip(signature.state, results[count:], strict=True))
        if state is not None:
            names = dict(zip(map(id, before), signature.state, strict=True))
            for name, x in after.items():
                is_own = isinstance(x.base, StateBuffer) and names.get(id(x), name) == name
                after[name] = x if is_own else np.array(x)
        return results[:count], after

    def why_rejected(self, method: str, inputs: Sequence[Array], state: State | None = None) -> str | None:
        """Says why the model rejects the inputs' sizes, in its file's names. Returns None if they are not at fault."""
        signature = self.description.methods[method]
        if method not in self._size_rules:
            self._size_rules[method] = SizeRules(signature, self.model.plans[method])
        before = state_before(signature, inputs, state or {}, self.model.initial_state)
        return self._size_rules[method].why_rejected([x.shape for x in (*inputs, *before)])

    def trial_run(
        self, method: str, inputs: Sequence[Array], is_checked: bool = False, budget: TrialBudget | None = None
    ) -> list[Array]:
        """Makes a trial run: one that no client waits for, and whose loops may take only so many turns.

        A checked run raises `WrongResultError` if a device is wrong.
        """
        self.host.max_tensor_bytes = budget.max_tensor_bytes if budget else None
        try:
            return self._run(RunState(_MAX_TRIAL_TURNS, budget, is_checked), method, inputs)
        finally:
            self.host.max_tensor_bytes = None

    def check_on_random_inputs(self) -> None:
        """Checks each method at the two smallest invented sizes that it takes, since a size of 1 hides much."""
        for name, signature in self.description.methods.items():
            checked = 0
            for shapes in trial_shapes(signature.inputs):
                if checked < 2:
                    with suppress(OperandError, MemoryError):
                        self.trial_run(
                            name, random_inputs(signature.inputs, shapes, 0), is_checked=True, budget=TrialBudget()
                        )
                        checked += 1

    def accepted_random_inputs(self, method: str, likely: Shapes | None = None) -> list[Array] | None:
        """Invents inputs that the method takes: at the `likely` shapes, or else at the largest that are tried."""
        ports = self.description.methods[method].inputs
        for shapes, budget in trials(ports, likely, largest_first=True):
            with suppress(OperandError, MemoryError):
                inputs = random_inputs(ports, shapes, 0)
                self.trial_run(method, inputs, budget=budget)
                return inputs
        return None

    def warm_up(self, likely: Mapping[str, Shapes] | None = None, largest_first: bool = False) -> None:
        """Run each method once on zeros, at the `likely` shapes if it takes them. A valid model may reject them all."""
        for name, signature in self.description.methods.items():
            for shapes, budget in trials(signature.inputs, (likely or {}).get(name), largest_first):
                with suppress(OperandError, MemoryError):
                    self.trial_run(name, zeros(signature.inputs, shapes), budget=budget)
                    self.warm_shapes[name] = shapes
                    break

    def pack_remaining_weights(self) -> None:
        """Packs the weights of the steps that the warm-up did not reach, so that the plan file has them all."""
        for runner in self._runners.values():
            runner.pack_weights()

    def report(self, method: str, shapes: Sequence[Shape] | None = None) -> list[StepReport]:
        """Lists a method's steps at the given input shapes, or else at those of the warm-up."""
        return self._reporter(method, shapes).steps

    def footprint(self) -> Footprint:
        """Estimates the model's memory. Call it after the warm-up."""
        drivers = self._context.drivers
        reporters = [self._reporter(method, None) for method in self.model.plans]
        steps = [pair for reporter in reporters for pair in zip(reporter.steps, reporter.graphs, strict=True)]
        on_cpu = [graph for step, graph in steps if not drivers[step.driver].uses_device]
        on_devices = sum(driver.device_bytes for driver in drivers.values())
        return Footprint(weight_bytes(self.model), activation_bytes(on_cpu), on_devices)

    def _reporter(self, method: str, shapes: Sequence[Shape] | None) -> Reporter:
        plan = self.model.plans[method]
        ports = self.description.methods[method].inputs
        reporter = Reporter(self._context.last_sizes, evaluate)
        given = shapes or self.warm_shapes.get(method) or [port.max_shape or port.shape for port in ports]
        kept = [each.first_shape(given) for each in self.description.methods[method].kept]
        variables = [tensor.shape for tensor in plan.inputs[len(ports) : len(plan.inputs) - len(kept)]]
        reporter.add_plan(plan, [*given, *variables, *kept])
        return reporter
