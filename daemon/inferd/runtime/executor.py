"""A compiled model on its drivers, in this process."""

import math
from collections import defaultdict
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
from inferd.registry import evaluate, open_driver
from inferd.runtime.initial_state import check_state, state_before, variables_of
from inferd.runtime.preparations import Observer, Shared
from inferd.runtime.rejections import SizeRules
from inferd.runtime.steps import PlanRunner
from inferd.runtime.trials import Allowance, Shapes, noise, trial_shapes, trials, zeros

#: A sequence's state, by name. What it lacks has its initial value, so an empty one is a new sequence.
State = dict[str, Array]
#: On invented input, a valid loop may never end.
_TRIAL_TURNS = 1000


class Executor:
    """For one thread at a time. Raises `DriverError` if a driver cannot prepare the model."""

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
        )
        #: By method: the input shapes that its warm-up succeeded with.
        self.warm_shapes: dict[str, Shapes] = {}
        self._model = model
        self._settings = settings
        self._size_rules: dict[str, SizeRules] = {}
        self._variables = {
            name: variables_of(self.description.methods[name], plan.inputs) for name, plan in model.plans.items()
        }
        drivers = {name: open_driver(name, settings.options_map, self.host) for name in model.drivers}
        self._shared = Shared(drivers, self.host, settings.max_shapes, observer)
        self._runners = {
            name: PlanRunner(plan, self._shared, state_count=len(self.description.methods[name].state))
            for name, plan in model.plans.items()
        }

    @property
    def preparations(self) -> int:
        """How many have been made so far."""
        return self._shared.preparations

    @property
    def seconds(self) -> Mapping[str, float]:
        """What the last run spent in each driver."""
        return self._shared.seconds

    def observed(self, observer: Observer) -> "Executor":
        """Another one of the same plans, which shows each step to the observer."""
        return Executor(self._model, self._settings, self.host.max_threads, self.host.cache, observer=observer)

    def run(
        self,
        method: str,
        inputs: Sequence[Array],
        state: State | None = None,
        deliver: Callable[[list[Array]], None] | None = None,
    ) -> list[Array]:
        """Outputs are valid until the next run. `state` is updated only if the run succeeds, and `deliver` too.

        Raises `OperandError` if the model rejects the inputs.
        """
        signature = self.description.methods[method]
        for port, value in zip(signature.inputs, inputs, strict=True):
            port.check(value)
        for port in self._variables[method]:
            if state and port.name in state:
                check_state(port, state[port.name])
        self._shared.seconds = defaultdict(float)
        self._shared.writers.clear()
        try:
            outputs, after = self._run_plan(method, inputs, state)
            if deliver:
                deliver(outputs)
        except BaseException:
            self._undo()
            raise
        if state is None:
            return outputs
        state.update(after)
        # Whoever still holds an array that was overwritten, as a copy of the dictionary does, gets its values back.
        if any(isinstance(x.base, StateBuffer) and x.base.has_stale_holder for x in after.values()):
            outputs = [*map(np.array, outputs)]
            state.update({name: np.array(x) for name, x in after.items()})
            self._undo()
        return outputs

    def _run_plan(self, method: str, inputs: Sequence[Array], state: State | None) -> tuple[list[Array], State]:
        """Gives the outputs, and the next state. For a sequence, that is in arrays that outlast the run."""
        signature = self.description.methods[method]
        before = state_before(signature, inputs, state or {}, self._model.initial_state) if signature.state else []
        if before:
            before = StateBuffer.set_apart(before, inputs)
        try:
            results = self._runners[method].run([*inputs, *before])
        except OperandError:
            is_trial = self._shared.turns_left < math.inf  # Few read why invented input was rejected.
            if not is_trial and (reason := self.why_rejected(method, inputs, state)):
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

    def _undo(self) -> None:
        while self._shared.writers:
            self._shared.writers.pop().undo()

    def why_rejected(self, method: str, inputs: Sequence[Array], state: State | None = None) -> str | None:
        """In the words of the model's file, if the sizes are at fault."""
        signature = self.description.methods[method]
        if method not in self._size_rules:
            self._size_rules[method] = SizeRules(signature, self._model.plans[method])
        before = state_before(signature, inputs, state or {}, self._model.initial_state)
        return self._size_rules[method].why_rejected([x.shape for x in (*inputs, *before)])

    def try_out(
        self, method: str, inputs: Sequence[Array], is_checked: bool = False, allowance: Allowance | None = None
    ) -> list[Array]:
        """`run`, for input that no client waits on. A checked run raises `WrongResultError` if a device is wrong."""
        self._shared.turns_left = _TRIAL_TURNS
        self._shared.is_checked = is_checked
        self._shared.allowance = allowance
        self.host.most_tensor_bytes = allowance.for_one_tensor if allowance else None
        try:
            return self.run(method, inputs)
        finally:
            self._shared.turns_left = math.inf
            self._shared.is_checked = False
            self._shared.allowance = None
            self.host.most_tensor_bytes = None

    def check_on_noise(self) -> None:
        """Each method, at the two smallest invented sizes that it takes, since a size of 1 hides much."""
        for name, signature in self.description.methods.items():
            checked = 0
            for shapes in trial_shapes(signature.inputs):
                if checked < 2:
                    with suppress(OperandError, MemoryError):
                        self.try_out(name, noise(signature.inputs, shapes, 0), is_checked=True, allowance=Allowance())
                        checked += 1

    def accepted_noise(self, method: str, likely: Shapes | None = None) -> list[Array] | None:
        """Invented input that the method takes: at the `likely` shapes, or else as large as is tried."""
        ports = self.description.methods[method].inputs
        for shapes, allowance in trials(ports, likely, largest_first=True):
            with suppress(OperandError, MemoryError):
                self.try_out(method, inputs := noise(ports, shapes, 0), allowance=allowance)
                return inputs
        return None

    def warm_up(self, likely: Mapping[str, Shapes] | None = None, largest_first: bool = False) -> None:
        """Run each method once on zeros, at the `likely` shapes if it takes them. A valid model may reject them all."""
        for name, signature in self.description.methods.items():
            for shapes, allowance in trials(signature.inputs, (likely or {}).get(name), largest_first):
                with suppress(OperandError, MemoryError):
                    self.try_out(name, zeros(signature.inputs, shapes), allowance=allowance)
                    self.warm_shapes[name] = shapes
                    break

    def pack_the_rest(self) -> None:
        """After the warm-up, so that the plan file has all packed weights."""
        for runner in self._runners.values():
            runner.pack_weights()

    def report(self, method: str, shapes: Sequence[Shape] | None = None) -> list[StepReport]:
        """At the given input shapes, or else at those of the warm-up."""
        return self._reporter(method, shapes).steps

    def footprint(self) -> Footprint:
        """After the warm-up."""
        drivers = self._shared.drivers
        reporters = [self._reporter(method, None) for method in self._model.plans]
        steps = [pair for reporter in reporters for pair in zip(reporter.steps, reporter.graphs, strict=True)]
        on_cpu = [graph for step, graph in steps if not drivers[step.driver].uses_device]
        on_devices = sum(driver.device_bytes for driver in drivers.values())
        return Footprint(weight_bytes(self._model), activation_bytes(on_cpu), on_devices)

    def _reporter(self, method: str, shapes: Sequence[Shape] | None) -> Reporter:
        plan = self._model.plans[method]
        ports = self.description.methods[method].inputs
        reporter = Reporter(self._shared.last_shapes, self._shared.last_turns, evaluate)
        given = shapes or self.warm_shapes.get(method) or [port.max_shape or port.shape for port in ports]
        kept = [each.first_shape(given) for each in self.description.methods[method].kept]
        variables = [tensor.shape for tensor in plan.inputs[len(ports) : len(plan.inputs) - len(kept)]]
        reporter.add_plan(plan, [*given, *variables, *kept])
        return reporter
