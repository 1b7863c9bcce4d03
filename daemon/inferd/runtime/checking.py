"""Whether a device computes a step as the CPU does.

Steps are compared, and not whole models: what a device leaves to the CPU, such as sorting boxes, can turn the last bit
into another answer. Rounding and top-k can do so inside a step, and later layers spread it until a right answer looks
like a wrong one. So such an operation is judged by itself, on the operands that the device had, and the rest of the
step on the results that the device had. In a step that quantises, every operation is judged in that way.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from inferd.driver import Driver, DriverError
from inferd.graph import Array, Graph, Node, Tensor, ops
from inferd.graph.lifetimes import lifetimes
from inferd.registry import run_on_reference

# Tolerances are shares of a result's range.
#: The reference driver rounds each float16 result, and a device need not.
_HALF_TOLERANCE = 0.03
#: This applies to a layer that quantises its own input, with a scale that no tensor shows.
_DYNAMIC_QUANTIZATION_TOLERANCE = 0.02
#: This bounds the mean distance between two right runs of a step that rounds.
_MEAN_TOLERANCE = 0.1
#: This share of the elements may differ after a discontinuous operation, where an operand's last bit decides.
_MAX_OUTLIER_SHARE = 0.01
_DISCONTINUOUS = {"sign", "ceil", "floor", "round", "trunc", "floor_divide", "modulo", "remainder", *ops.Comparison}


class MismatchError(DriverError):
    """A device's result is further from the reference driver's than the tolerance allows."""

    def __init__(self, fault: str) -> None:
        super().__init__(f"it gave a wrong answer: {fault}")


class ReferenceResult:
    """The outputs that a step should give, for checking a device against.

    Make it before the device's run: in a loop, an operand may be a view of what that run writes.

    It raises `MismatchError` as soon as the device is found wrong.
    """

    def __init__(self, graph: Graph, operands: Sequence[Array], driver: Driver[Any]) -> None:
        self._graph = graph
        self._tolerance = driver.tolerance
        if any(tensor.dtype.is_half for tensor in graph.producers):
            self._tolerance = max(self._tolerance, _HALF_TOLERANCE)
        self._has_discontinuity = any(_quantizes(node) or _is_discontinuous(node) for node in graph.nodes)
        wanted = self._node_by_node(operands, driver) if self._has_discontinuity else run_on_reference(graph, operands)
        self._wanted = [*map(np.array, wanted)]

    def check(self, results: Sequence[Array]) -> None:
        for tensor, got, wanted in zip(self._graph.outputs, results, self._wanted, strict=True):
            if not self._has_discontinuity:
                _require_close(f"its {tensor}", _errors(tensor, got, wanted), self._tolerance)
            elif wanted.size:
                mean = np.minimum(_errors(tensor, got, wanted), 1).mean()
                if mean > _MEAN_TOLERANCE:
                    raise MismatchError(f"its {tensor} is off by {mean:.2%} of the range on average")

    def _node_by_node(self, operands: Sequence[Array], driver: Driver[Any]) -> list[Array]:
        """Checks a run of the device that shows the tensors at each discontinuity, and returns that run's outputs."""
        graph = self._graph
        exposed = Graph(graph.inputs, graph.nodes, _shown_tensors(graph))
        executable = driver.prepare(exposed)
        shown = dict(zip(exposed.outputs, executable.run(operands), strict=True))
        values = dict(zip(graph.inputs, operands, strict=True))
        reads = lifetimes(node.inputs for node in graph.nodes)
        for position, node in enumerate(graph.nodes):
            alone = Graph.around([node], node.outputs)
            results = run_on_reference(alone, [values[tensor] for tensor in alone.inputs])
            for tensor, wanted in zip(node.outputs, results, strict=True):
                if tensor in shown:
                    self._judge(node, tensor, shown[tensor], wanted)
                values[tensor] = shown.get(tensor, wanted)
            for tensor in alone.inputs:
                if reads[tensor].last == position:
                    del values[tensor]
        return [np.array(shown[tensor]) for tensor in graph.outputs]

    def _judge(self, node: Node, tensor: Tensor, got: Array, wanted: Array) -> None:
        errors = _errors(tensor, got, wanted).ravel()
        if _chooses_indices(node):
            if errors.any():
                raise MismatchError(f"its {node.op.label} chose other indices than the CPU's")
        elif _is_discontinuous(node):
            errors = np.sort(errors)[: errors.size - int(_MAX_OUTLIER_SHARE * errors.size)]
        tolerance = max(self._tolerance, _DYNAMIC_QUANTIZATION_TOLERANCE * _quantizes_its_input(node))
        _require_close(f"the {tensor} of its {node.op.label}", errors, tolerance)


def check_half_precision(graph: Graph, results: Sequence[Array], wanted: Sequence[Array]) -> None:
    """Raises `MismatchError` unless a step's results in half precision are near those in float32."""
    for tensor, *pair in zip(graph.outputs, results, wanted, strict=True):
        _require_close(f"its {tensor}", _errors(tensor, *pair), _HALF_TOLERANCE)


def _shown_tensors(graph: Graph) -> tuple[Tensor, ...]:
    """Showing a tensor keeps the device from fusing it away and from reusing its memory, so few are shown."""
    if any(map(_quantizes, graph.nodes)):
        tensors = [*graph.producers]
    else:
        tensors = [x for node in graph.nodes if _is_discontinuous(node) for x in node.tensors if x in graph.producers]
    return tuple(dict.fromkeys((*tensors, *graph.outputs)))


def _quantizes_its_input(node: Node) -> bool:
    return isinstance(node.op, ops.Weighted) and node.op.quantize_input


def _quantizes(node: Node) -> bool:
    return _quantizes_its_input(node) or any(tensor.quantization for tensor in node.outputs)


def _chooses_indices(node: Node) -> bool:
    return isinstance(node.op, ops.TopK | ops.ArgReduce)


def _is_discontinuous(node: Node) -> bool:
    is_truncation = isinstance(node.op, ops.Convert) and node.output.real_type.is_integer
    return node.op.label in _DISCONTINUOUS or is_truncation or _chooses_indices(node)


def _require_close(what: str, errors: Array, tolerance: float) -> None:
    if np.isinf(worst := errors.max(initial=0)):
        raise MismatchError(f"{what} differs from the right one in where it is not finite")
    if worst > tolerance:
        raise MismatchError(f"{what} is off by up to {worst:.2%} of the right range")


def _errors(tensor: Tensor, got: Array, wanted: Array) -> Array:
    """Gives each element's error as a share of the wanted range. Quantised values may differ by one."""
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        raise MismatchError(f"it gave {got.dtype}{list(got.shape)} for {tensor}")
    with np.errstate(invalid="ignore"):
        got = got.astype(np.float64)
        wanted = wanted.astype(np.float64)
        finite = wanted[np.isfinite(wanted)]
        # Values that are nearly equal still differ by their last bits.
        span = max(np.ptp(finite), np.abs(finite).max() / 4) if finite.size else 0
        errors = np.maximum(np.abs(got - wanted) - bool(tensor.quantization), 0) / (span or 1)
    is_same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
    return np.where(is_same, 0, np.where(np.isnan(errors), np.inf, errors))
