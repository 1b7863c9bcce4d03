"""A plan as people see it, in the plan route and in `inferd explain`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from inferd.graph import Graph, OperandError, Tensor, ops
from inferd.graph.builder import Evaluator
from inferd.graph.shapes import Shape, common_shape
from inferd.planning.plan import Plan, Step, StepReport
from inferd.planning.shapes import specialize


@dataclass
class Reporter:
    """Lists steps, with both sides of each branch. A size or a number of turns that stays unknown counts as 1."""

    #: The input shapes with which a step last ran, for the sizes that depend on data.
    last_shapes: Mapping[Step, Sequence[Shape]]
    #: How often a loop last ran its body.
    last_turns: Mapping[Step, int]
    evaluate: Evaluator
    steps: list[StepReport] = field(default_factory=list)
    #: Of the same steps, at those shapes.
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
        taken = self.add_plan(step.bodies[0], operands[1:], (*within, "then"))
        return list(map(common_shape, taken, self.add_plan(step.bodies[1], operands[1:], (*within, "else"))))

    def _add_loop(self, op: ops.Loop, step: Step, operands: Sequence[Shape], within: tuple[str, ...]) -> list[Shape]:
        scanned = range(op.carried, op.first_captured)
        turns = (operands[scanned[0]][0] if scanned else None) or self.last_turns.get(step)
        first = len(self.steps)
        inputs = [shape[1:] if position in scanned else shape for position, shape in enumerate(operands)]
        results = self.add_plan(step.bodies[0], inputs, (*within, "loop"))
        self.steps[first:] = [replace(inner, macs=inner.macs * (turns or 1)) for inner in self.steps[first:]]
        return [*results[: op.carried], *((turns, *shape) for shape in results[op.carried :])]

    def _add_step(self, step: Step, shapes: Sequence[Shape], within: tuple[str, ...]) -> list[Shape]:
        if any(None in shape for shape in shapes):
            shapes = self.last_shapes.get(step, shapes)
        try:
            graph = specialize(step.graph, shapes, self.evaluate)
        except OperandError:  # such as a branch that is not taken at these shapes
            graph = step.graph
        if step.driver:
            operations = sum(placement.count for placement in step.placements)
            macs = sum(node.multiply_adds for node in graph.nodes)
            reason = "; ".join(dict.fromkeys(placement.reason for placement in step.placements))
            self.steps.append(StepReport(step.driver, operations, macs, reason, step.placements, within))
            self.graphs.append(graph)
        return [tensor.shape for tensor in graph.outputs]
