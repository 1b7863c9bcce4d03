"""Einstein sums, as matrix products."""

import re
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from inferd.formats.composites.arranging import iota
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.normalizing import widened
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.table import operator
from inferd.graph import GraphBuilder, ops
from inferd.graph.builder import Size
from inferd.graph.errors import OperandError
from inferd.graph.shapes import require

_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
_EQUATION = re.compile(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")
#: These letters name the axes under an ellipsis, which are aligned at the end.
_UNNAMED = "".join(map(chr, range(ord("0"), ord("A"))))


class _Operand(NamedTuple):
    """An operand of an Einstein sum, with a letter for each axis."""

    values: Expr
    letters: str

    def arranged(self, letters: str) -> Expr:
        return self.values.transpose([self.letters.index(letter) for letter in letters])

    def diagonal(self) -> "_Operand":
        """Takes the diagonal of each repeated letter, so that each letter is left once."""
        builder = self.values.builder
        for first, letter in enumerate(self.letters):
            if (second := self.letters.rfind(letter)) != first:
                others = [axis for axis in range(len(self.letters)) if axis not in (first, second)]
                moved = self.values.transpose([*others, first, second])
                *sizes, rows, columns = builder.sizes(moved.tensor)
                side = Expr(builder, rows).checked(Expr(builder, rows).equal(columns), "a diagonal needs a square")
                flat = moved.reshape([*sizes, builder.product([rows, columns])])
                letters = "".join(self.letters[axis] for axis in (*others, first))
                return _Operand(flat.take(-1, iota(builder, side.size) * (side + 1)), letters).diagonal()
        return self

    def summed(self, keep: str) -> "_Operand":
        axes = [axis for axis, letter in enumerate(self.letters) if letter not in keep]
        values = self.values.reduce(ops.Reduction.SUM, axes) if axes else self.values
        return _Operand(values, _among(self.letters, keep))


def _among(letters: str, others: str, present: bool = True) -> str:
    return "".join(letter for letter in letters if (letter in others) == present)


def _broadcast_size(builder: GraphBuilder, first: Size, second: Size) -> Size:
    """A size of 1 gives way, also on an axis that is summed over."""
    for size in (first, second):
        if isinstance(size, int) and size != 1:
            return size
    return Expr(builder, second).where(Expr(builder, first).equal(1), first).size


def _as_matrices(x: Expr, heights: Sequence[Size], widths: Sequence[Size]) -> Expr:
    """Broadcasts the last axes to those sizes, and merges them into two."""
    builder = x.builder
    batch = builder.sizes(x.tensor)[: x.tensor.rank - len(heights) - len(widths)]
    whole = Expr(builder, builder.broadcast(x.tensor, [*batch, *heights, *widths]))
    return whole.reshape([*batch, builder.product(heights), builder.product(widths)])


def _contract(left: _Operand, right: _Operand, keep: str) -> _Operand:
    if left.values.tensor.is_constant:  # so that it can become the weights of a layer
        left, right = right, left
    builder = left.values.builder
    keep_left = right.letters + keep
    keep_right = left.letters + keep
    left = left.summed(keep_left)
    right = right.summed(keep_right)
    shared = _among(left.letters, right.letters)
    batch = _among(shared, keep)
    inner = _among(shared, keep, False)
    rows = _among(left.letters, shared, False)
    columns = _among(right.letters, shared, False)
    first = left.arranged(batch + rows + inner)
    second = right.arranged(batch + inner + columns)
    middle = len(batch) + len(rows)
    if not inner:
        product = first.unsqueeze(*range(middle, middle + len(columns))) * second.unsqueeze(*range(len(batch), middle))
        return _Operand(product, batch + rows + columns)
    ours = builder.sizes(first.tensor)
    theirs = builder.sizes(second.tensor)
    heights = ours[len(batch) : middle]
    widths = theirs[len(batch) + len(inner) :]
    depths = [*map(partial(_broadcast_size, builder), ours[middle:], theirs[len(batch) :])]
    result = _as_matrices(first, heights, depths).add(ops.Matmul(), _as_matrices(second, depths, widths))
    return _Operand(result.reshape([*builder.sizes(result.tensor)[:-2], *heights, *widths]), batch + rows + columns)


@operator("Einsum")
def einsum(node: OnnxNode) -> Expr:
    """Contracts the operands from left to right."""
    equation = node.text("equation", "").replace(" ", "")
    operands = node.inputs()
    match = _EQUATION.fullmatch(equation) if node.has("equation") else None
    terms = match[1].split(",") if match else []
    if not match or len(terms) != len(operands):
        raise OperandError(f"'{equation}' is no equation for {len(operands)} operands")
    factors = []
    widest = ""
    for term, x in zip(terms, operands, strict=True):
        unnamed = _UNNAMED[len(_UNNAMED) - (x.rank - len(term) + 3) :] if "..." in term else ""
        letters = term.replace("...", unnamed)
        widest = max(widest, unnamed, key=len)
        require(len(letters) == x.rank, f"'{term}' does not name the axes of {x}")
        factors.append(_Operand(Expr(node.builder, widened(node.builder, x)), letters).diagonal())
    once = "".join(sorted(letter for letter in match[1] if letter.isalpha() and match[1].count(letter) == 1))
    output = (f"...{once}" if match[2] is None else match[2]).replace("...", widest)
    require(len(set(output)) == len(output) and set(output) <= set(match[1] + widest), "the output's letters are wrong")
    result, *rest = factors
    while rest:
        factor, *rest = rest
        result = _contract(result, factor, output + "".join(later.letters for later in rest))
    return result.summed(output).arranged(output).to(operands[0].dtype)
