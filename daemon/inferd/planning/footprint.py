"""The memory that a model needs."""

from collections.abc import Iterable, Sequence

from inferd.graph import Graph, Tensor, ops
from inferd.graph.lifetimes import lifetimes
from inferd.graph.shapes import min_element_count
from inferd.packed_weights import view_key
from inferd.planning.plan import CompiledModel


def weight_bytes(model: CompiledModel) -> int:
    """The size of the weights that drivers have packed, and of the constants that they use as they are."""
    graphs = (step.graph for plan in model.plans.values() for step in plan.all_steps())
    constants = (tensor.value for graph in graphs for tensor in graph.use_counts if tensor.is_constant)
    unpacked = {view_key(array): array for array in constants if not model.weights.known_digest(array)}
    return sum(array.nbytes for array in (*unpacked.values(), *model.weights.arrays.values()))


def activation_bytes(steps: Sequence[Graph]) -> int:
    """Each step keeps its own inputs and outputs, and all steps share the memory for intermediate tensors.

    The constant of a batched product counts here too, since XNNPACK packs that in each process.
    """
    inputs_and_outputs = sum(_bytes((*step.inputs, *step.outputs)) for step in steps)
    intermediates = max(map(_peak, steps), default=0)
    right_operands = [node.inputs[1] for step in steps for node in step.nodes if isinstance(node.op, ops.Matmul)]
    packed = sum(x.value.nbytes for x in right_operands if x.is_constant)
    return inputs_and_outputs + intermediates + packed


def _peak(graph: Graph) -> int:
    reads = lifetimes(node.inputs for node in graph.nodes)
    live = peak = 0
    for position, node in enumerate(graph.nodes):
        live += _bytes(node.outputs)
        peak = max(peak, live)
        live -= _bytes(x for x in set(node.inputs) if reads[x].last == position and x in graph.producers)
    return peak


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(min_element_count(x.shape) * x.dtype.numpy.itemsize for x in tensors if not x.is_constant)
