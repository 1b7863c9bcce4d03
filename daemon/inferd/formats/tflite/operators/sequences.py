"""What the recurrent operators share. Inside, a sequence is [time, batch, features]."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from inferd.formats.composites.arranging import reverse
from inferd.formats.composites.control import LoopBody, scan
from inferd.formats.composites.expression import Expr
from inferd.formats.tflite.node import TfliteNode, activation_bounds
from inferd.graph import GraphBuilder, Tensor, ops
from inferd.graph.builder import Size
from inferd.graph.shapes import require

_TANH = 4


def activated(node: TfliteNode, x: Expr) -> Expr:
    """Unlike other kernels, these also take TANH as their fused activation."""
    if node.options["activation"] == _TANH:
        return x.apply(ops.UnaryFunction.TANH)
    bounds = activation_bounds(node.options["activation"])
    return x if bounds == ops.UNBOUNDED else x.add(ops.Clamp(bounds))


def is_single_time_step(node: TfliteNode) -> bool:
    return "SEQUENCE" not in node.operator.name


def time_first(node: TfliteNode, position: int) -> Tensor:
    x = node.input(position)
    rank = 2 if is_single_time_step(node) else 3
    require(x.rank == rank, f"the input must have rank {rank}")
    return node.builder.unsqueeze(x, [0]) if rank == 2 else _swapped(node, x)


def in_file_layout(node: TfliteNode, sequence: Tensor) -> Tensor:
    return node.builder.squeeze(sequence, [0]) if is_single_time_step(node) else _swapped(node, sequence)


def _swapped(node: TfliteNode, x: Tensor) -> Tensor:
    return x if node.options["time_major"] else node.builder.transpose(x, (1, 0, 2))


def state_of(node: TfliteNode, position: int, batch: Size, width: Size) -> Tensor:
    """A request whose batch is not that of the state is rejected here."""
    return node.builder.reshape(node.input(position), [batch, width])


def scan_over_time(
    builder: GraphBuilder, state: Sequence[Tensor], rows: Tensor, iteration: LoopBody, backwards: bool
) -> Sequence[Tensor]:
    """Scans over time. Returns the last state, then the sequence of each iteration's last result."""
    axes = [0] if backwards else []
    *last, outputs = scan(builder, state, [reverse(builder, rows, axes)], iteration)
    return [*last, reverse(builder, outputs, axes)]


class Direction(NamedTuple):
    """One direction of a recurrent layer, with the input that it reads."""

    is_backward: bool
    x: Tensor
    #: This is a second input, which has weights of its own.
    auxiliary: Tensor | None


def bidirectional(
    node: TfliteNode, auxiliary: int, auxiliary_weights: int, run: Callable[[Direction], Tensor]
) -> list[Tensor]:
    """Runs both directions of a layer.

    `auxiliary` and `auxiliary_weights` are the positions of two optional inputs. With no such weights, the auxiliary
    input is the backward direction's own.
    """
    x = time_first(node, 0)
    other = time_first(node, auxiliary) if node.optional(auxiliary) else None
    if node.optional(auxiliary_weights):
        require(other, "it has weights for an auxiliary input that it lacks")
        outputs = [run(Direction(is_backward, x, other)) for is_backward in (False, True)]
    else:
        outputs = [run(Direction(False, x, None)), run(Direction(True, other or x, None))]
    if node.options["merge_outputs"]:
        outputs = [node.builder.add(ops.Concat(2), *outputs)]
    return [in_file_layout(node, output) for output in outputs]
