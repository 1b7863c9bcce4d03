"""The StableHLO operators that converters from PyTorch and JAX leave in a file. All work on stored elements."""

from collections.abc import Sequence

from inferd.formats.composites.arranging import dilate, iota, move_axis, pad, pad_axis
from inferd.formats.composites.expression import Expr
from inferd.formats.tflite.node import TfliteNode
from inferd.formats.tflite.operators.reductions import reduced_windows
from inferd.formats.tflite.operators.table import operator
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.builder import Size
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import BinaryFunction, Reduction
from inferd.graph.shapes import inverse_permutation, require

_FUNCTIONS = {
    "STABLEHLO_ADD": (Reduction.SUM, BinaryFunction.ADD),
    "STABLEHLO_AND": (None, BinaryFunction.AND),
    "STABLEHLO_MAXIMUM": (Reduction.MAX, BinaryFunction.MAXIMUM),
    "STABLEHLO_MINIMUM": (Reduction.MIN, BinaryFunction.MINIMUM),
    "STABLEHLO_MULTIPLY": (Reduction.PRODUCT, BinaryFunction.MULTIPLY),
}
_BUILTIN_EQUIVALENTS = {
    "ADD": "STABLEHLO_ADD",
    "MAXIMUM": "STABLEHLO_MAXIMUM",
    "MINIMUM": "STABLEHLO_MINIMUM",
    "MUL": "STABLEHLO_MULTIPLY",
}


@operator(*_FUNCTIONS)
def _binary(node: TfliteNode) -> Tensor:
    return node.builder.binary(_FUNCTIONS[node.operator.name][1], node.stored(0), node.stored(1))


def _combination(node: TfliteNode) -> tuple[Reduction, BinaryFunction] | None:
    """Returns how the body combines two elements, or None if it takes the second."""
    if node.declared(0).is_complex:
        raise UnsupportedError("complex numbers")
    body = node.scope.caller.context.program.subgraphs[node.options["body"]]
    require(len(body.inputs) == 2, "the body must take two elements")
    if not body.operators and body.outputs == body.inputs[1:]:
        return None
    if len(body.operators) == 1:
        (only,) = body.operators
        reduction, function = _FUNCTIONS.get(_BUILTIN_EQUIVALENTS.get(only.name, only.name), (None, None))
        is_plain = sorted(only.inputs) == sorted(body.inputs) and not only.options.get("activation", 0)
        if reduction and function and is_plain and only.outputs == body.outputs:
            return reduction, function
    raise UnsupportedError("a body that is no sum, product, maximum or minimum")


def _spread(node: TfliteNode, factors: Sequence[int], before: Sequence[int], after: Sequence[int]) -> Tensor:
    """Returns the first input, with the second between its elements and around them."""
    x = node.stored(0)
    value = node.builder.reshape(node.stored(1), [])
    require(len(factors) == x.rank, "it needs one dilation for each axis")
    for axis, factor in enumerate(factors):
        x = dilate(node.builder, x, axis, factor, value)
    return pad(node.builder, x, before, after, value)


@operator("STABLEHLO_PAD")
def _pad(node: TfliteNode) -> Tensor:
    before, after, between = map(node.options.longs, ("low", "high", "interior"))
    return _spread(node, [amount + 1 for amount in between], before, after)


@operator("STABLEHLO_REDUCE_WINDOW")
def _reduce_window(node: TfliteNode) -> Expr:
    if not (combination := _combination(node)):
        raise UnsupportedError("a body that combines nothing")
    rank = node.input(0).rank
    options = node.options
    strides, factors, dilations = (options.longs(name) or (1,) * rank for name in ("strides", "spread", "dilations"))
    amounts = options.longs("padding") or (0,) * 2 * rank
    x = Expr(node.builder, _spread(node, factors, amounts[0::2], amounts[1::2]))
    reduced = reduced_windows(x, combination[0], options.longs("window"), strides, dilations)
    return reduced.combine(combination[1], node.builder.reshape(node.stored(1), []))


class _Windows:
    """The parts of the first input that start at the second, as rows of a table.

    A row holds the axes that every window covers whole, so that no index is computed for each element. `locate` must
    be called once, before `table`, `to_rows` or `restored` is used.
    """

    def __init__(self, node: TfliteNode) -> None:
        builder = node.builder
        indices = node.input(1)
        vector_axis = node.options["vector_axis"]
        self._builder = builder
        self._x = node.stored(0)
        self.window_axes, dropped, indexed = map(node.options.longs, ("window_axes", "dropped_axes", "indexed_axes"))
        require(0 <= vector_axis <= indices.rank and indices.dtype.is_integer, "the indices do not fit its options")
        indices = builder.unsqueeze(indices, [-1]) if vector_axis == indices.rank else indices
        indices = move_axis(builder, indices, vector_axis, -1)
        self._batch = builder.sizes(indices)[:-1]
        starts = Expr(builder, indices).to(ElementType.INT64).reshape([*self._batch, len(indexed)])
        self._starts = {axis: starts.take(-1, at) for at, axis in enumerate(indexed)}
        #: A window has these axes of the input.
        self.kept = [axis for axis in range(self._x.rank) if axis not in dropped]
        self.rank = len(self._batch) + len(self.kept)
        for axes, rank in ((dropped, self._x.rank), (indexed, self._x.rank), (self.window_axes, self.rank)):
            require(len(set(axes) & set(range(rank))) == len(axes), "an axis is repeated or out of range")
        require(len(self.window_axes) == len(self.kept), "each axis must be in the window or dropped")
        require(sorted(self.window_axes) == [*self.window_axes], "the window's axes must be in order")

    def locate(self, lengths: Sequence[Size], is_moved_to_fit: bool) -> tuple[Expr, Expr]:
        """Takes a length for each kept axis. Gives the rows' numbers, and whether each lies inside the input."""
        builder = self._builder
        x = self._x
        length_of = dict(zip(self.kept, lengths, strict=True))
        whole = [axis for axis in self.kept if axis not in self._starts and length_of[axis] == x.shape[axis]]
        partial = [axis for axis in self.kept if axis not in whole]
        self._order = [*(axis for axis in range(x.rank) if axis not in whole), *whole]
        self._row = [builder.size(x, axis) for axis in whole]
        self._places = [*self._batch, *(length_of[axis] for axis in partial)]
        place_of = dict(zip(self.kept, self.window_axes, strict=True))
        #: This permutation takes the axes of all windows together to their positions, and then their rows.
        self.to_rows = [at for at in range(self.rank) if at not in self.window_axes]
        self.to_rows += [place_of[axis] for axis in (*partial, *whole)]
        number = Expr(builder, builder.broadcast(Expr(builder, 0).tensor, self._places))
        is_inside = number.equal(0)
        for axis in self._order[: x.rank - len(whole)]:
            size = builder.size(x, axis)
            position = Expr(builder, 0)
            if axis in self._starts:
                position = self._starts[axis].reshape([*self._batch, *[1] * len(partial)])
                if is_moved_to_fit:
                    position = position.minimum(Expr(builder, size) - length_of.get(axis, 1)).maximum(0)
            if axis in partial:
                position += iota(builder, length_of[axis], len(self._batch) + partial.index(axis), len(self._places))
            number = number * size + position
            is_inside = is_inside & (position >= 0) & (position < size)
        return number, is_inside

    @property
    def table(self) -> Expr:
        x = Expr(self._builder, self._x).transpose(self._order)
        count = self._builder.product(self._builder.sizes(x.tensor)[: self._x.rank - len(self._row)])
        return x.reshape([count, *self._row])

    def restored(self, table: Expr) -> Expr:
        sizes = [self._builder.size(self._x, axis) for axis in self._order]
        return table.reshape(sizes).transpose(inverse_permutation(self._order))


@operator("STABLEHLO_GATHER")
def _gather(node: TfliteNode) -> Expr:
    """A window is moved so that it fits."""
    windows = _Windows(node)
    lengths = node.options.longs("lengths")
    require(len(lengths) == node.input(0).rank and min(lengths, default=0) >= 0, "it needs a length for each axis")
    numbers, is_inside = windows.locate([lengths[axis] for axis in windows.kept], is_moved_to_fit=True)
    numbers = numbers.checked(is_inside, "the window is larger than the input")
    return windows.table.take(0, numbers).transpose(inverse_permutation(windows.to_rows))


@operator("STABLEHLO_SCATTER")
def _scatter(node: TfliteNode) -> Expr:
    """Updates that fall outside go to one more row, which is dropped."""
    builder = node.builder
    windows = _Windows(node)
    updates = node.stored(2)
    combination = _combination(node)
    require(updates.rank == windows.rank, "the updates do not fit the indices")
    numbers, is_inside = windows.locate([builder.size(updates, at) for at in windows.window_axes], False)
    table = windows.table.tensor
    count = builder.size(table, 0)
    written = Expr(builder, pad_axis(builder, table, 0, 0, 1)).add(
        ops.ScatterNd(combine=combination[0] if combination else None, wrap_negative=False),
        numbers.where(is_inside, count).unsqueeze(-1),
        builder.transpose(updates, windows.to_rows),
    )
    return windows.restored(Expr(builder, builder.slice(written.tensor, 0, 0, count)))
