"""Operators that make tensors from numbers, or at random."""

from functools import partial

from inferd.formats.composites.expression import Expr
from inferd.formats.composites.indexing import top_k
from inferd.formats.pte.aten.table import Call, Int, Number, Operand, as_tensor, operator, size, sizes
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.builder import Size
from inferd.graph.ops import Distribution, UnaryFunction
from inferd.graph.shapes import require

#: Each type holds this many evenly spaced numbers below 1 exactly.
_UNIFORM_STEPS = {ElementType.FLOAT16: 2**11, ElementType.BFLOAT16: 2**8}


@operator("scalar_tensor.out")
def scalar_tensor(call: Call, value: Number) -> Tensor:
    return call.cast(value)


@operator("full.out")
def full(call: Call, shape: list[Int], value: Number) -> Tensor:
    return call.builder.broadcast(call.cast(value), sizes(shape))


@operator("zeros.out")
def zeros(call: Call, shape: list[Int]) -> Tensor:
    return full(call, shape, 0)


@operator("ones.out")
def ones(call: Call, shape: list[Int]) -> Tensor:
    return full(call, shape, 1)


@operator("empty.out", "empty_strided.out", "dim_order_ops::_empty_dim_order.out")
def empty(call: Call, shape: list[Int], layout: list[Int] | int | None) -> Tensor:
    return full(call, shape, 0)


@operator("fill.Scalar_out", "fill.Tensor_out")
def fill(call: Call, x: Tensor, value: Operand) -> Tensor:
    return call.builder.broadcast(call.builder.reshape(call.cast(value), []), call.builder.sizes(x))


@operator("full_like.out")
def full_like(call: Call, x: Tensor, value: Number, memory_format: int | None) -> Tensor:
    return fill(call, x, value)


@operator("arange.start_out")
def arange(call: Call, start: Number, stop: Number, step: Number) -> Tensor:
    is_real = any(as_tensor(bound).dtype.is_float for bound in (start, stop, step))
    dtype = ElementType.FLOAT64 if is_real else ElementType.INT64
    return call.builder.add(ops.Range(), *(call.cast(bound, dtype) for bound in (start, stop, step)))


@operator("arange.out")
def arange_from_zero(call: Call, stop: Number) -> Tensor:
    return arange(call, 0, stop, 1)


def _draw(call: Call, shape: list[Size], distribution: Distribution = Distribution.UNIFORM) -> Expr:
    return call.expr(call.builder.add(ops.Random(distribution), call.builder.pack(shape)))


def _random(distribution: Distribution, call: Call, shape: list[Int]) -> Expr:
    numbers = _draw(call, sizes(shape), distribution)
    if distribution is Distribution.UNIFORM and (steps := _UNIFORM_STEPS.get(call.dtype)):
        return (numbers * steps).apply(UnaryFunction.FLOOR) / steps  # rounding could reach 1
    return numbers


operator("rand.out")(partial(_random, Distribution.UNIFORM))
operator("randn.out")(partial(_random, Distribution.NORMAL))


@operator("randperm.out")
def random_order(call: Call, count: Int) -> Tensor:
    return top_k(call.builder, _draw(call, [size(count)]).tensor, 0, size(count))[1]


@operator("native_dropout.out")
def dropout(call: Call, x: Tensor, share: float, is_training: bool | None) -> list[Expr | Tensor]:
    require(0 <= share <= 1, "the share to drop must be from 0 to 1")
    if is_training is False:
        return [x, call.builder.broadcast(as_tensor(True), call.builder.sizes(x))]
    kept = _draw(call, call.builder.sizes(x)) >= share
    return [call.wide(x) * call.widen(kept.tensor) * (1 / (1 - share) if share < 1 else 0), kept]
