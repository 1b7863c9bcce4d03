"""What the recurrent operators share. Inside, a sequence is [time, batch, features]."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from inferd.formats.composites.arranging import reverse
from inferd.formats.composites.control import Turn, scan
from inferd.formats.composites.expression import Expr
from inferd.formats.tflite.call import Call, activation_bounds
from inferd.graph import GraphBuilder, Tensor, ops
from inferd.graph.builder import Size
from inferd.graph.shapes import require

_TANH = 4


def activated(call: Call, x: Expr) -> Expr:
    """Unlike other kernels, these also take TANH as their fused activation."""
    if call.options["activation"] == _TANH:
        return x.apply(ops.UnaryFunction.TANH)
    bounds = activation_bounds(call.options["activation"])
    return x if bounds == ops.UNBOUNDED else x.add(ops.Clamp(bounds))


def is_single_step(call: Call) -> bool:
    return "SEQUENCE" not in call.operator.name


def time_first(call: Call, position: int) -> Tensor:
    x = call.input(position)
    rank = 2 if is_single_step(call) else 3
    require(x.rank == rank, f"the input must have rank {rank}")
    return call.builder.unsqueeze(x, [0]) if rank == 2 else _swapped(call, x)


def as_given(call: Call, sequence: Tensor) -> Tensor:
    return call.builder.squeeze(sequence, [0]) if is_single_step(call) else _swapped(call, sequence)


def _swapped(call: Call, x: Tensor) -> Tensor:
    return x if call.options["time_major"] else call.builder.transpose(x, (1, 0, 2))


def state_of(call: Call, position: int, batch: Size, width: Size) -> Tensor:
    """A request whose batch is not that of the state is rejected here."""
    return call.builder.reshape(call.input(position), [batch, width])


def recur(
    builder: GraphBuilder, state: Sequence[Tensor], rows: Tensor, turn: Turn, backwards: bool
) -> Sequence[Tensor]:
    """Scans over time. Returns the last state, then the sequence of each iteration's last result."""
    axes = [0] if backwards else []
    *last, outputs = scan(builder, state, [reverse(builder, rows, axes)], turn)
    return [*last, reverse(builder, outputs, axes)]


class Direction(NamedTuple):
    """One direction of a recurrent layer, with the input that it reads."""

    is_backward: bool
    x: Tensor
    #: This is a second input, which has weights of its own.
    auxiliary: Tensor | None


def both_ways(call: Call, auxiliary: int, auxiliary_weights: int, run: Callable[[Direction], Tensor]) -> list[Tensor]:
    """Runs both directions of a layer.

    `auxiliary` and `auxiliary_weights` are the positions of two optional inputs. With no such weights, the auxiliary
    input is the backward direction's own.
    """
    x = time_first(call, 0)
    other = time_first(call, auxiliary) if call.optional(auxiliary) else None
    if call.optional(auxiliary_weights):
        require(other, "it has weights for an auxiliary input that it lacks")
        outputs = [run(Direction(is_backward, x, other)) for is_backward in (False, True)]
    else:
        outputs = [run(Direction(False, x, None)), run(Direction(True, other or x, None))]
    if call.options["merge_outputs"]:
        outputs = [call.builder.add(ops.Concat(2), *outputs)]
    return [as_given(call, output) for output in outputs]
