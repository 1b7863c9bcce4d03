"""The arithmetic on sizes and other numbers that dynamic shapes need."""

from functools import partial

from inferd.formats.pte.aten.table import KernelContext, Number, as_tensor, operator
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.ops import BinaryFunction, Comparison, UnaryFunction
from inferd.graph.shapes import positive_axis, require


@operator("sym_size.int")
def sym_size(ctx: KernelContext, x: Tensor, dim: int) -> Tensor:
    return as_tensor(ctx.builder.size(x, dim))


@operator("sym_numel")
def sym_numel(ctx: KernelContext, x: Tensor) -> Tensor:
    return as_tensor(ctx.builder.product(ctx.builder.sizes(x)))


@operator("sym_stride.int")
def sym_stride(ctx: KernelContext, x: Tensor, dim: int) -> Tensor:
    require(len(ctx.memory_order) == x.rank, "the file gives the tensor another rank")
    inner = ctx.memory_order[ctx.memory_order.index(positive_axis(dim, x.rank)) + 1 :]
    return as_tensor(ctx.builder.product(ctx.builder.size(x, axis) for axis in inner))


@operator("_local_scalar_dense")
def item(ctx: KernelContext, x: Tensor) -> Tensor:
    number = ctx.builder.reshape(x, [])
    if x.dtype.is_float:
        return ctx.cast(number, ElementType.FLOAT64)
    return ctx.cast(number, ElementType.INT64) if x.dtype.is_integer else number


def _combine(op: ops.Operation, ctx: KernelContext, left: Number, right: Number) -> Tensor:
    is_real = op == ops.Binary(BinaryFunction.DIVIDE) or any(as_tensor(x).dtype.is_float for x in (left, right))
    dtype = ElementType.FLOAT64 if is_real else ElementType.INT64
    return ctx.builder.add(op, ctx.cast(left, dtype), ctx.cast(right, dtype))


for _name, _op in {
    "add.Scalar": ops.Binary(BinaryFunction.ADD),
    "sub.Scalar": ops.Binary(BinaryFunction.SUBTRACT),
    "mul.Scalar": ops.Binary(BinaryFunction.MULTIPLY),
    "truediv.Scalar": ops.Binary(BinaryFunction.DIVIDE),
    "floordiv.Scalar": ops.Binary(BinaryFunction.FLOOR_DIVIDE),
    "floordiv.int": ops.Binary(BinaryFunction.FLOOR_DIVIDE),
    "mod.Scalar": ops.Binary(BinaryFunction.MODULO),
    "mod.int": ops.Binary(BinaryFunction.MODULO),
    "sym_max.Scalar": ops.Binary(BinaryFunction.MAXIMUM),
    "sym_min.Scalar": ops.Binary(BinaryFunction.MINIMUM),
    "eq.Scalar": ops.Compare(Comparison.EQUAL),
    "gt.Scalar": ops.Compare(Comparison.GREATER),
    "ge.Scalar": ops.Compare(Comparison.GREATER_EQUAL),
    "lt.Scalar": ops.Compare(Comparison.LESS),
    "le.Scalar": ops.Compare(Comparison.LESS_EQUAL),
}.items():
    operator(f"executorch_prim::{_name}")(partial(_combine, _op))


def _apply(function: UnaryFunction | None, dtype: ElementType | None, ctx: KernelContext, x: Number) -> Tensor:
    result = ctx.builder.unary(function, as_tensor(x)) if function else as_tensor(x)
    return ctx.cast(result, dtype or result.dtype)


for _name, _function, _dtype in (
    ("neg", UnaryFunction.NEGATE, None),
    ("sym_not", UnaryFunction.NOT, None),
    ("ceil", UnaryFunction.CEIL, ElementType.INT64),
    ("round", UnaryFunction.ROUND, ElementType.INT64),
    ("trunc", None, ElementType.INT64),
    ("sym_int", None, ElementType.INT64),
    ("sym_float", None, ElementType.FLOAT64),
):
    operator(f"executorch_prim::{_name}.Scalar")(partial(_apply, _function, _dtype))


@operator("executorch_prim::sym_ite.Scalar")
def choose(ctx: KernelContext, condition: Number, if_true: Number, if_false: Number) -> Tensor:
    return ctx.builder.add(ops.Where(), *map(as_tensor, (condition, if_true, if_false)))
