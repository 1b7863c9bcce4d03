"""Runs one plan: hands each step's inputs to its driver, and follows branches and loops.

A turn is one iteration of a loop.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from inferd.driver import Turns
from inferd.graph import Array, Tensor, ops
from inferd.planning.plan import Plan, Step
from inferd.runtime.context import ExecutionContext
from inferd.runtime.preparations import DriverStep, LoopResult

#: A driver is given few turns of a `while` at first, since it needs room for all their results.
_FIRST_TURNS = 16
_MAX_TURNS = 4096


class PlanRunner:
    """Runs the steps of a plan in order. Its outputs are valid until its next run.

    The last `state_count` inputs are state, which the last outputs replace.
    """

    def __init__(self, plan: Plan, context: ExecutionContext, is_body: bool = False, state_count: int = 0) -> None:
        self._plan = plan
        self._host = context.host
        self._steps = [
            _ControlStep(step, context)
            if step.bodies
            else DriverStep(step, context, is_body, _carried_state(plan, step, state_count))
            for step in plan.steps
        ]
        read = (*(tensor for step in self._steps for tensor in step.inputs), *plan.outputs)
        self._constants = {tensor: tensor.value for tensor in read if tensor.is_constant}

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        values = self._constants.copy()
        values.update(zip(self._plan.inputs, inputs, strict=True))
        for step in self._steps:
            self._host.check_stop()
            values.update(zip(step.outputs, step.run([values[tensor] for tensor in step.inputs]), strict=True))
        return [values[tensor] for tensor in self._plan.outputs]

    def pack_weights(self) -> None:
        """Has the drivers pack the weights of every step."""
        for step in self._steps:
            step.pack_weights()

    def run_turns(self, op: ops.Loop, operands: Sequence[Array], number: int) -> LoopResult | None:
        """Has the driver run many turns of a loop's body in one call. Returns None unless the body is one such step.

        It gives the number of turns, and the carried values and stacks after them. A `while` may take fewer.
        """
        plan = self._plan
        step = self._steps[0] if len(self._steps) == 1 else None
        if not isinstance(step, DriverStep):
            return None
        unchanged = {at for at in range(op.carried) if plan.outputs[at] is plan.inputs[at]}
        made = {at: y for at, y in enumerate(plan.outputs) if at not in unchanged}
        if not (set(step.inputs) <= set(plan.inputs) and set(made.values()) <= set(step.outputs)):
            return None
        # These translate between the positions of the body's inputs and outputs and those of the step's.
        sources = [*map(plan.inputs.index, step.inputs)]
        targets = {at: step.outputs.index(y) for at, y in made.items()}
        scanned = frozenset(at for at, source in enumerate(sources) if op.carried <= source < op.first_captured)
        fed = {at: targets[source] for at, source in enumerate(sources) if source < op.carried and source in targets}
        stacked = tuple(target for at, target in targets.items() if at >= op.carried)
        turns = Turns(number, scanned, fed, stacked)
        condition = targets.get(0) if isinstance(op, ops.While) else None
        finished = step.run_turns([operands[source] for source in sources], turns, condition)
        if not finished:
            return None
        count, results = finished
        carried = (results[targets[at]] if at in targets else operands[at] for at in range(op.carried))
        return count, [*carried, *results[len(step.outputs) :]]


def _carried_state(plan: Plan, step: Step, state_count: int) -> dict[int, int]:
    """The state that this step alone reads and replaces, by its positions among the step's inputs and outputs."""
    if not state_count:
        return {}
    read_elsewhere: set[Tensor] = set(plan.outputs)
    for other in plan.steps:
        readers = [] if other is step else [node for node in other.graph.nodes if not isinstance(node.op, ops.ShapeOf)]
        read_elsewhere.update(x for node in readers for x in node.inputs)
    inputs = step.graph.inputs
    outputs = step.graph.outputs
    replacements = plan.outputs[-state_count:]
    return {
        inputs.index(x): outputs.index(y)
        for x, y in zip(plan.inputs[-state_count:], replacements, strict=True)
        if x in inputs and y in outputs and x not in read_elsewhere and replacements.count(y) == 1
    }


class _ControlStep:
    """Runs a branch or a loop, with a runner for each of its bodies."""

    def __init__(self, step: Step, context: ExecutionContext) -> None:
        (self._node,) = step.graph.nodes
        self.inputs = self._node.inputs
        self.outputs = self._node.outputs
        assert isinstance(self._node.op, ops.ControlFlow)
        self._op = self._node.op
        self._step = step
        self._context = context
        self._runners = [PlanRunner(body, context, is_body=True) for body in step.bodies]
        self._bodies = [partial(self._turn, runner) for runner in self._runners]

    def run(self, operands: Sequence[Array]) -> Sequence[Array]:
        op = self._op
        context = self._context
        context.last_sizes.turns[self._step] = 0
        if not (context.run.is_checked or context.observer):
            turns_left = context.run.turns_left
            if isinstance(op, ops.Scan) and (results := self._scan_in_driver(op, operands)):
                return results
            if isinstance(op, ops.While) and (results := self._while_in_driver(op, operands)):
                return results
            context.last_sizes.turns[self._step] = 0
            context.run.turns_left = turns_left
        return op.run(operands, self._bodies, self.outputs)

    def pack_weights(self) -> None:
        for runner in self._runners:
            runner.pack_weights()

    def _scan_in_driver(self, op: ops.Scan, operands: Sequence[Array]) -> list[Array] | None:
        length, *others = {len(sequence) for sequence in operands[op.carried : op.first_captured]}
        finished = self._runners[0].run_turns(op, operands, length) if length and not others else None
        self._context.last_sizes.turns[self._step] = length
        return finished[1] if finished else None

    def _while_in_driver(self, op: ops.While, operands: Sequence[Array]) -> list[Array] | None:
        """If the driver gives up at any turn, the caller starts again from the first."""
        carried = list(operands[: op.carried])
        fixed = operands[op.carried :]
        chunks: list[Sequence[Array]] = []
        number = _FIRST_TURNS
        while carried[0]:
            # One turn past the limit shows that the loop would exceed it.
            allowed = int(min(number, self._context.run.turns_left + 1))
            finished = self._runners[0].run_turns(op, [*carried, *fixed], allowed)
            if not finished:
                return None
            count, results = finished
            self._count_turns(count)
            carried = [*map(np.array, results[: op.carried])]
            if stacks := results[op.carried :]:
                chunks.append(stacks)
            number = min(2 * number, _MAX_TURNS)
        has_run = self._context.last_sizes.turns[self._step] > 0
        return [*carried, *map(np.concatenate, zip(*chunks, strict=True))] if has_run else None

    def _turn(self, body: PlanRunner, operands: Sequence[Array]) -> Sequence[Array]:
        self._count_turns(1)
        return body.run(operands)

    def _count_turns(self, count: int) -> None:
        self._context.host.check_stop()
        self._context.last_sizes.turns[self._step] += count
        self._context.run.turns_left -= count
        if self._context.run.turns_left < 0:
            raise self._node.blamed("its loops take too many turns")
