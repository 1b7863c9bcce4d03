"""Branches and loops. A body is a closed graph: whatever it needs from outside is among the node's operands."""

from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from inferd.graph.enums import ElementType
from inferd.graph.graph import Graph
from inferd.graph.ops.base import Operation
from inferd.graph.quantization import Array
from inferd.graph.shapes import Dim, common_shape, compatible, require, same_dim
from inferd.graph.tensor import Tensor

#: This function runs a body. Its results need only stay valid until its next run.
Body = Callable[[Sequence[Array]], Sequence[Array]]


class ControlFlow(Operation, frozen=True):
    """An operation that runs subgraphs, which are the bodies of its node."""

    feature_level: ClassVar[int] = 4

    @property
    def first_captured(self) -> int:
        """The operands from here on are the last inputs of every body, and the same on each of its runs."""
        raise NotImplementedError

    def run(self, operands: Sequence[Array], bodies: Sequence[Body], outputs: Sequence[Tensor]) -> Sequence[Array]:
        """Returns the values of the node's `outputs`."""
        raise NotImplementedError


def _require_fit(given: Sequence[Tensor], taken: Sequence[Tensor], what: str) -> None:
    fits = len(given) == len(taken) and all(
        a.encoding == b.encoding and compatible(a.shape, b.shape) for a, b in zip(given, taken, strict=True)
    )
    require(fits, f"{what}: {list(given)} do not fit {list(taken)}")


def _require_condition(operands: Sequence[Tensor]) -> None:
    require(operands and operands[0].dtype is ElementType.BOOL and not operands[0].rank, "the condition must be a bool")


class If(ControlFlow, frozen=True):
    """Runs its first body if the condition is true, else its second. It takes the condition, then their inputs."""

    @property
    def first_captured(self) -> int:
        return 1

    def infer_outputs(self, operands: Sequence[Tensor], bodies: Sequence[Graph]) -> tuple[Tensor, ...]:
        _require_condition(operands)
        require(len(bodies) == 2, "it needs two bodies")
        for body in bodies:
            _require_fit(operands[1:], body.inputs, "the inputs of a branch")
        taken, other = (body.outputs for body in bodies)
        require([a.encoding for a in taken] == [b.encoding for b in other], "the branches give different types")
        return tuple(a.with_shape(common_shape(a.shape, b.shape)) for a, b in zip(taken, other, strict=True))

    def run(self, operands: Sequence[Array], bodies: Sequence[Body], outputs: Sequence[Tensor]) -> Sequence[Array]:
        return bodies[0 if operands[0] else 1](operands[1:])


class Loop(ControlFlow, frozen=True):
    """A loop, whose first `carried` operands are replaced by the body's first results after each iteration.

    The outputs are the last carried values, then each further result of the body, stacked along a new first axis.
    """

    carried: int

    @property
    def first_captured(self) -> int:
        return self.carried

    def _infer_iterations(
        self, inputs: Sequence[Tensor], bodies: Sequence[Graph], iterations: Dim
    ) -> tuple[Tensor, ...]:
        require(len(bodies) == 1 and 0 <= self.carried <= len(inputs), "it needs one body, and what that carries")
        (body,) = bodies
        carried = body.inputs[: self.carried]
        rows = body.outputs[self.carried :]
        _require_fit(inputs, body.inputs, "the inputs of a loop")
        _require_fit(body.outputs[: self.carried], carried, "the results of a loop")
        return (*(x.with_shape(x.shape) for x in carried), *(x.with_shape((iterations, *x.shape)) for x in rows))

    def _finish(self, iterations: Sequence[Sequence[Array]], outputs: Sequence[Tensor]) -> list[Array]:
        stacks = []
        for position, output in enumerate(outputs[self.carried :]):
            rows = [iteration[position] for iteration in iterations]
            require(len({row.shape for row in rows}) < 2, "the iterations of a loop give results of different shapes")
            stacks.append(np.stack(rows) if rows else np.empty([dim or 0 for dim in output.shape], output.dtype.numpy))
        return stacks


class While(Loop, frozen=True):
    """A loop that runs for as long as its condition is true, perhaps never.

    Its operands are the carried values, of which the first is the condition, then values that never change. The body
    takes all of them.
    """

    def infer_outputs(self, operands: Sequence[Tensor], bodies: Sequence[Graph]) -> tuple[Tensor, ...]:
        _require_condition(operands)
        require(self.carried, "it must carry its condition")
        return self._infer_iterations(operands, bodies, None)

    def run(self, operands: Sequence[Array], bodies: Sequence[Body], outputs: Sequence[Tensor]) -> Sequence[Array]:
        carried = operands[: self.carried]
        fixed = operands[self.carried :]
        iterations = []
        while carried[0]:
            results = [*map(np.array, bodies[0]([*carried, *fixed]))]
            carried = results[: self.carried]
            if rows := results[self.carried :]:
                iterations.append(rows)
        return [*carried, *self._finish(iterations, outputs)]


class Scan(Loop, frozen=True):
    """A loop that runs once for each row along the first axis of some sequences.

    Its operands are the carried values, then `scanned` sequences of one length, then values that never change. The body
    takes all of them, but only the current row of each sequence.
    """

    scanned: int

    @property
    def first_captured(self) -> int:
        return self.carried + self.scanned

    def infer_outputs(self, operands: Sequence[Tensor], bodies: Sequence[Graph]) -> tuple[Tensor, ...]:
        end = self.first_captured
        sequences = operands[self.carried : end]
        iterations = None
        require(0 < self.scanned == len(sequences) and all(x.rank for x in sequences), "it needs a sequence to scan")
        for sequence in sequences:
            iterations = same_dim(iterations, sequence.shape[0], "the lengths of the sequences")
        rows = (x.with_shape(x.shape[1:]) for x in sequences)
        return self._infer_iterations([*operands[: self.carried], *rows, *operands[end:]], bodies, iterations)

    def run(self, operands: Sequence[Array], bodies: Sequence[Body], outputs: Sequence[Tensor]) -> Sequence[Array]:
        end = self.first_captured
        carried = operands[: self.carried]
        sequences = operands[self.carried : end]
        fixed = operands[end:]
        iterations = []
        require(len({len(sequence) for sequence in sequences}) == 1, "the sequences of a scan differ in length")
        for iteration in range(len(sequences[0])):
            rows = (x[iteration, ...] for x in sequences)
            results = [*map(np.array, bodies[0]([*carried, *rows, *fixed]))]
            carried = results[: self.carried]
            iterations.append(results[self.carried :])
        return [*carried, *self._finish(iterations, outputs)]
