"""Decides which tensors to check in each run, so that XNNPACK never turns a NaN into a number.

Many of its kernels drop a NaN, and which ones depends on the processor. So only its plain arithmetic, and those of our
own kernels that follow IEEE 754, are trusted with one. Wherever a NaN, or an infinity that could become one, might
reach any other operation, that operand is checked. A run that fails a check is declined. Most models need only one
check.
"""

import math
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from inferd.graph import ElementType, Graph, Node, Tensor, ops
from inferd_xnnpack.kernels.table import kernel_for
from inferd_xnnpack.passes.ranges import (
    ANYTHING,
    MAX_ORDINARY,
    NOT_NAN,
    ORDINARY,
    Range,
    range_of_constant,
    range_of_result,
)

#: Each is one IEEE 754 operation, which is right for any operand.
_IEEE = {
    *("add", "subtract", "multiply", "divide", "sqrt", "rsqrt", "square"),
    *("abs", "negate", "round", "floor", "ceil", "convert"),
}
#: These are right for infinities, and make no NaN of them.
_TAKE_INFINITIES = {"maximum", "minimum", "clamp", "max_pool", "reduce_max", "reduce_min", "exp", "sigmoid", "tanh"}
_MASKED = Range(-math.inf, MAX_ORDINARY)
_CHECKED_TYPES = (ElementType.FLOAT32, ElementType.FLOAT16)
#: A free size counts as this where the cost of a check is weighed.
_TYPICAL_SIZE = 16
#: A worker never reads all of a larger table. What is looked up in one is checked instead.
_MAX_SCANNED_TABLE = 2**16


@dataclass(frozen=True)
class GuardedGraph:
    """A graph, and the range checks that each of its runs must pass."""

    graph: Graph
    #: A run's results are right only if each of these tensors was within its range.
    checks: dict[Tensor, Range]


def typical_count(x: Tensor) -> int:
    return math.prod(_TYPICAL_SIZE if size is None else size for size in x.shape)


def guard(graph: Graph) -> GuardedGraph:
    analysis = _Analysis()
    for node in graph.nodes:
        analysis.add(node)
    return GuardedGraph(Graph(graph.inputs, tuple(analysis.nodes), graph.outputs), analysis.checks)


class _Analysis:
    """Follows the ranges of tensors through a graph. A check narrows its tensor's range for all that comes after."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.checks: dict[Tensor, Range] = {}
        self._ranges: dict[Tensor, Range] = {}
        #: A tensor that only rearranges another maps to that one, whose check serves both.
        self._origins: dict[Tensor, Tensor] = {}

    def add(self, node: Node) -> None:
        op = node.op
        output = node.output
        if isinstance(op, ops.Reshape | ops.Transpose):
            self._origins[output] = self._origin(node.inputs[0])
        elif output.dtype.is_float:  # Integers hold no NaN, in the makers' runtimes either.
            own_kernel = kernel_for(node)
            is_exact = bool(own_kernel and own_kernel.is_exact)
            result = self._result(node, is_exact)
            if isinstance(op, ops.Activated) and op.activation != ops.UNBOUNDED:
                if result.has_nan and not is_exact:
                    self._add_with_separate_clamp(op, node)
                    return
                result = result.clamped(op.activation)
            self._ranges[output] = result
            if self._may_have_empty_rows(node):
                self._ranges[output] = ANYTHING
                self._require(output, ORDINARY)
        self.nodes.append(node)

    def _add_with_separate_clamp(self, op: ops.Activated, node: Node) -> None:
        """Splits the activation off, so that the result can be checked before it is clamped.

        XNNPACK runs that clamp as a pass of its own anyway.
        """
        unclamped = Tensor(node.output.dtype, node.output.shape)
        self.add(Node(replace(op, activation=ops.UNBOUNDED), node.inputs, (unclamped,)))
        self.add(Node(ops.Clamp(op.activation), (unclamped,), node.outputs))

    def _result(self, node: Node, is_exact: bool) -> Range:
        """Returns the range of the node's result, and adds the checks that its operands need."""
        if isinstance(node.op, ops.Attention | ops.SpanAttention):
            return ORDINARY  # The kernel declines any other result.
        is_lookup = isinstance(node.op, ops.Indexed) and node.inputs[0].is_constant
        if is_lookup and node.inputs[0].value.size > _MAX_SCANNED_TABLE:
            return ANYTHING
        # A worker never reads a layer's weights, and those come from no request.
        operands = node.inputs[:1] if isinstance(node.op, ops.Weighted) else node.inputs
        label = node.op.label
        if label == "divide":
            self._rule_out_zero(node.inputs[1], node.output)
        if not (is_exact or label in _IEEE or node.op.moves_data):
            for position, x in enumerate(operands):
                self._require(x, _accepted(node, position))
        return range_of_result(node.op, tuple(map(self._range, operands)), node.output.dtype)

    def _rule_out_zero(self, divisor: Tensor, quotient: Tensor) -> None:
        """Norms and scales are far smaller than what they divide, so they are cheaper to check than the quotient."""
        known = self._range(divisor)
        if known.low != 0 or not known.is_ordinary or divisor.is_constant:
            return
        size = typical_count(divisor)
        if size == 1 or size < typical_count(quotient):
            self._require(divisor, Range(float(np.finfo(divisor.dtype.numpy).tiny), MAX_ORDINARY))

    def _may_have_empty_rows(self, node: Node) -> bool:
        """A row of nothing but minus infinity makes a NaN inside a softmax, where no check can see it."""
        if not isinstance(node.op, ops.Softmax) or node.op.zero_empty_rows:
            return False
        return not all(self._range(x).is_ordinary for x in node.inputs)

    def _require(self, x: Tensor, allowed: Range) -> None:
        x = self._origin(x)
        known = self._range(x)
        if not allowed.includes(known) and x.dtype in _CHECKED_TYPES:
            self.checks[x] = self.checks.get(x, NOT_NAN).intersection(allowed)
            # If the two do not meet, every run is declined, and any range will do.
            self._ranges[x] = Range(known.low, known.high).clamped((allowed.low, allowed.high))

    def _range(self, x: Tensor) -> Range:
        x = self._origin(x)
        if x in self._ranges:
            return self._ranges[x]
        if not x.dtype.is_float:
            return ORDINARY
        self._ranges[x] = range_of_constant(x) if x.is_constant else ANYTHING
        return self._ranges[x]

    def _origin(self, x: Tensor) -> Tensor:
        return self._origins.get(x, x)


def _accepted(node: Node, position: int) -> Range:
    """The values of an operand for which XNNPACK's result is the one that the operation defines."""
    op = node.op
    if op.label in _TAKE_INFINITIES:
        return NOT_NAN
    is_masked = isinstance(op, ops.Softmax) and position == len(node.inputs) - 1
    return _MASKED if is_masked else ORDINARY
