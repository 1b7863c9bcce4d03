"""A compiled model on its drivers, in this process."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from inferd.config import ModelSettings
from inferd.graph import Array, OperandError
from inferd.graph.model import Port
from inferd.graph.shapes import Shape
from inferd.planning.plan import CompiledModel, StepReport
from inferd.planning.report import Reporter
from inferd.registry import evaluate, open_driver
from inferd.runtime.steps import PlanRunner, Shared

#: A sequence's state, by name. What it lacks has its initial value, so an empty one is a new sequence.
State = dict[str, Array]
#: On invented input, a valid loop may never end.
_TRIAL_TURNS = 1000


class Executor:
    """For one thread at a time. Raises `DriverError` if a driver cannot prepare the model."""

    def __init__(self, model: CompiledModel, settings: ModelSettings) -> None:
        self.description = model.description
        self._model = model
        used = set[str]().union(*(plan.drivers for plan in model.plans.values()))
        self._shared = Shared({name: open_driver(name, settings.options_map) for name in used}, settings.max_shapes)
        self._runners = {name: PlanRunner(plan, self._shared) for name, plan in model.plans.items()}

    @property
    def seconds(self) -> Mapping[str, float]:
        """What the last run spent in each driver."""
        return self._shared.seconds

    def run(self, method: str, inputs: Sequence[Array], state: State | None = None) -> list[Array]:
        """Outputs are valid until the next run. `state` is updated in place, and only if the run succeeds.

        Raises `OperandError` if the model rejects the inputs.
        """
        signature = self.description.methods[method]
        for port, value in zip(signature.inputs, inputs, strict=True):
            port.check(value)
        self._shared.seconds = defaultdict(float)
        before = [(state or {}).get(name, self._model.initial_state[name]) for name in signature.state]
        results = self._runners[method].run([*inputs, *before])
        if state is not None:
            state.update(zip(signature.state, map(np.array, results[len(signature.outputs) :]), strict=True))
        return results[: len(signature.outputs)]

    def warm_up(self) -> None:
        """Run each method once on invented input. A valid model may reject that, which is no failure."""
        for name, signature in self.description.methods.items():
            self._shared.turns_left = _TRIAL_TURNS
            try:
                with suppress(OperandError, MemoryError):
                    self.run(name, [*map(_trial_input, signature.inputs)])
            finally:
                self._shared.turns_left = math.inf

    def report(self, method: str, shapes: Sequence[Shape] | None = None) -> list[StepReport]:
        """At the given input shapes, or else at those of the warm-up."""
        plan, ports = self._model.plans[method], self.description.methods[method].inputs
        reporter = Reporter(self._shared.last_shapes, self._shared.last_turns, evaluate)
        given = shapes or [port.max_shape or port.shape for port in ports]
        reporter.add_plan(plan, [*given, *(tensor.shape for tensor in plan.inputs[len(ports) :])])
        return reporter.steps


def _trial_input(port: Port) -> Array:
    shape = port.max_shape or tuple(1 if dim is None else dim for dim in port.shape)
    return np.full(shape, port.only_value or 0, port.dtype.numpy)
