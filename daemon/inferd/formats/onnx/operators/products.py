"""Matrix products and Einstein sums."""

import re
from typing import NamedTuple

from inferd.formats.composites.arranging import iota, move_axis
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.normalizing import widened
from inferd.formats.onnx.call import Call
from inferd.formats.onnx.table import operator
from inferd.graph import GraphBuilder, Tensor, ops
from inferd.graph.errors import OperandError, UnsupportedError
from inferd.graph.shapes import require

_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
_EQUATION = re.compile(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")
#: Names for the axes under an ellipsis, which are aligned at the end.
_UNNAMED = "".join(map(chr, range(ord("0"), ord("A"))))


def matrix_product(builder: GraphBuilder, left: Tensor, right: Tensor) -> Tensor:
    """As in NumPy: a vector is a row on the left and a column on the right, and that axis is dropped."""
    rows, columns = [0] * (left.rank == 1), [1] * (right.rank == 1)
    product = builder.add(ops.Matmul(), builder.unsqueeze(left, rows), builder.unsqueeze(right, columns))
    return builder.squeeze(product, [-2] * len(rows) + [-1] * len(columns))


def swapped(builder: GraphBuilder, x: Tensor, swap: int) -> Tensor:
    """Each matrix transposed, if `swap` is set. A vector stays as it is."""
    return move_axis(builder, x, -1, -2) if swap and x.rank > 1 else x


def scaled(x: Expr, factor: float) -> Expr:
    if not (x.tensor.real_type.is_float or factor.is_integer()):
        raise UnsupportedError("a fractional factor on integers")
    return x if factor == 1 else x * factor


@operator("MatMul")
def matmul(call: Call) -> Tensor:
    return matrix_product(call.builder, call.input(0), call.input(1))


@operator("Gemm")
def gemm(call: Call) -> Expr:
    builder, left, right, term = call.builder, call.input(0), call.input(1), call.optional(2)
    require(left.rank > 0 and right.rank == 2, f"{left} and {right} are no rows and their matrix")
    left, right = swapped(builder, left, call.integer("transA", 0)), swapped(builder, right, call.integer("transB", 0))
    product = matrix_product(builder, widened(builder, left), widened(builder, right))
    result, beta = scaled(Expr(builder, product), call.real("alpha", 1.0)), call.real("beta", 1.0)
    if term and beta:
        result += scaled(Expr(builder, widened(builder, term)), beta)
        if term.rank > 1 or product.shape[-1] in (1, None):  # it must not widen the product
            result = result.reshape(builder.sizes(product))
    return result.to(left.dtype)


class _Factor(NamedTuple):
    """An operand of an Einstein sum, with a letter for each axis."""

    values: Expr
    letters: str

    def arranged(self, letters: str) -> Expr:
        return self.values.transpose([self.letters.index(letter) for letter in letters])

    def diagonal(self) -> "_Factor":
        """With each letter once."""
        builder = self.values.builder
        for first, letter in enumerate(self.letters):
            if (second := self.letters.rfind(letter)) != first:
                others = [axis for axis in range(len(self.letters)) if axis not in (first, second)]
                moved = self.values.transpose([*others, first, second])
                *sizes, rows, columns = builder.sizes(moved.tensor)
                side = Expr(builder, rows).checked(Expr(builder, rows).equal(columns), "a diagonal needs a square")
                flat = moved.reshape([*sizes, builder.product([rows, columns])])
                letters = "".join(self.letters[axis] for axis in (*others, first))
                return _Factor(flat.take(-1, iota(builder, side.size) * (side + 1)), letters).diagonal()
        return self

    def summed(self, keep: str) -> "_Factor":
        axes = [axis for axis, letter in enumerate(self.letters) if letter not in keep]
        values = self.values.reduce(ops.Reduction.SUM, axes) if axes else self.values
        return _Factor(values, _among(self.letters, keep))


def _among(letters: str, others: str, present: bool = True) -> str:
    return "".join(letter for letter in letters if (letter in others) == present)


def _contract(left: _Factor, right: _Factor, keep: str) -> _Factor:
    if left.values.tensor.is_constant:  # so that it can become the weights of a layer
        left, right = right, left
    builder, left, right = left.values.builder, left.summed(right.letters + keep), right.summed(left.letters + keep)
    shared = _among(left.letters, right.letters)
    batch, inner = _among(shared, keep), _among(shared, keep, False)
    rows, columns = _among(left.letters, shared, False), _among(right.letters, shared, False)
    first, second = left.arranged(batch + rows + inner), right.arranged(batch + inner + columns)
    middle = len(batch) + len(rows)
    if not inner:
        product = first.unsqueeze(*range(middle, middle + len(columns))) * second.unsqueeze(*range(len(batch), middle))
        return _Factor(product, batch + rows + columns)
    ours, theirs = builder.sizes(first.tensor), builder.sizes(second.tensor)
    heights, widths = ours[len(batch) : middle], theirs[len(batch) + len(inner) :]
    # An axis of size 1 broadcasts, also one that is summed over.
    depths = [
        a
        if isinstance(a, int) and a != 1
        else b
        if isinstance(b, int) and b != 1
        else Expr(builder, b).where(Expr(builder, a).equal(1), a).size
        for a, b in zip(ours[middle:], theirs[len(batch) :], strict=False)
    ]
    matrices = (
        builder.reshape(
            builder.broadcast(x.tensor, [*sizes[: len(batch)], *tall, *wide]),
            [*sizes[: len(batch)], builder.product(tall), builder.product(wide)],
        )
        for x, sizes, tall, wide in ((first, ours, heights, depths), (second, theirs, depths, widths))
    )
    result = builder.add(ops.Matmul(), *matrices)
    return _Factor(
        Expr(builder, result).reshape([*builder.sizes(result)[:-2], *heights, *widths]), batch + rows + columns
    )


@operator("Einsum")
def einsum(call: Call) -> Expr:
    """Contracts the operands from left to right."""
    equation, operands = call.text("equation", "").replace(" ", ""), call.inputs()
    match = _EQUATION.fullmatch(equation) if call.has("equation") else None
    if not match or len(terms := match[1].split(",")) != len(operands):
        raise OperandError(f"'{equation}' is no equation for {len(operands)} operands")
    factors, widest = [], ""
    for term, x in zip(terms, operands, strict=True):
        unnamed = _UNNAMED[len(_UNNAMED) - (x.rank - len(term) + 3) :] if "..." in term else ""
        letters, widest = term.replace("...", unnamed), max(widest, unnamed, key=len)
        require(len(letters) == x.rank, f"'{term}' does not name the axes of {x}")
        factors.append(_Factor(Expr(call.builder, widened(call.builder, x)), letters).diagonal())
    once = "".join(sorted(letter for letter in match[1] if letter.isalpha() and match[1].count(letter) == 1))
    output = (f"...{once}" if match[2] is None else match[2]).replace("...", widest)
    require(len(set(output)) == len(output) and set(output) <= set(match[1] + widest), "the output's letters are wrong")
    result, *rest = factors
    while rest:
        factor, *rest = rest
        result = _contract(result, factor, output + "".join(later.letters for later in rest))
    return result.summed(output).arranged(output).to(operands[0].dtype)
