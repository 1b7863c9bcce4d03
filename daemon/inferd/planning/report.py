"""A plan as people see it, in the plan route and in `inferd explain`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from inferd.graph import Graph, OperandError, Tensor, ops
from inferd.graph.builder import Evaluator
from inferd.graph.shapes import Shape, common_shape
from inferd.planning.plan import Plan, Step, StepReport
from inferd.planning.shapes import specialize


@dataclass(frozen=True)
class LastSizes:
    """The sizes that only a run can tell, as they last were. The executor's steps write them, and reports read them."""

    #: The input shapes with which each step last ran.
    shapes: dict[Step, Sequence[Shape]] = field(default_factory=dict)
    #: How often each loop ran its body when it was last reached.
    turns: dict[Step, int] = field(default_factory=dict)


@dataclass
class Reporter:
    """Lists steps, with both sides of each branch. A size or a number of turns that stays unknown counts as 1."""

    last_sizes: LastSizes
    evaluate: Evaluator
    steps: list[StepReport] = field(default_factory=list)
    #: The graph of each listed step, at the shapes for which it was counted.
    graphs: list[Graph] = field(default_factory=list)

    def add_plan(self, plan: Plan, shapes: Sequence[Shape], within: tuple[str, ...] = ()) -> list[Shape]:
        """Takes the shapes of the plan's inputs, and returns those of its outputs."""
        known = dict(zip(plan.inputs, shapes, strict=True))

        def shapes_of(tensors: Sequence[Tensor]) -> list[Shape]:
            return [known.get(tensor, tensor.shape) for tensor in tensors]

        for step in plan.steps:
            if step.bodies:
                results = self._add_bodies(step, shapes_of(step.graph.nodes[0].inputs), within)
            else:
                results = self._add_step(step, shapes_of(step.graph.inputs), within)
            known.update(zip(step.graph.outputs, results, strict=True))
        return shapes_of(plan.outputs)

    def _add_bodies(self, step: Step, operands: Sequence[Shape], within: tuple[str, ...]) -> list[Shape]:
        if isinstance(op := step.graph.nodes[0].op, ops.Loop):
            return self._add_loop(op, step, operands, within)
        then_shapes = self.add_plan(step.bodies[0], operands[1:], (*within, "then"))
        else_shapes = self.add_plan(step.bodies[1], operands[1:], (*within, "else"))
        return list(map(common_shape, then_shapes, else_shapes))

    def _add_loop(self, op: ops.Loop, step: Step, operands: Sequence[Shape], within: tuple[str, ...]) -> list[Shape]:
        scanned = range(op.carried, op.first_captured)
        scan_length = operands[scanned[0]][0] if scanned else None
        turns = scan_length or self.last_sizes.turns.get(step)
        first = len(self.steps)
        inputs = [shape[1:] if position in scanned else shape for position, shape in enumerate(operands)]
        results = self.add_plan(step.bodies[0], inputs, (*within, "loop"))
        self.steps[first:] = [replace(inner, macs=inner.macs * (turns or 1)) for inner in self.steps[first:]]
        return [*results[: op.carried], *((turns, *shape) for shape in results[op.carried :])]

    def _add_step(self, step: Step, shapes: Sequence[Shape], within: tuple[str, ...]) -> list[Shape]:
        if any(None in shape for shape in shapes):
            shapes = self.last_sizes.shapes.get(step, shapes)
        try:
            graph = specialize(step.graph, shapes, self.evaluate)
        except OperandError:  # The step may be in a branch that is not taken at these shapes.
            graph = step.graph
        if step.driver:
            operations = sum(placement.count for placement in step.placements)
            macs = sum(node.multiply_adds for node in graph.nodes)
            reason = "; ".join(dict.fromkeys(placement.reason for placement in step.placements))
            self.steps.append(StepReport(step.driver, operations, macs, reason, step.placements, within))
            self.graphs.append(graph)
        return [tensor.shape for tensor in graph.outputs]
