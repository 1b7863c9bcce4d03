"""The arithmetic on sizes and other numbers that dynamic shapes need."""

from functools import partial

from inferd.formats.pte.aten.table import Call, Number, as_tensor, operator
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.ops import BinaryFunction, Comparison, UnaryFunction
from inferd.graph.shapes import positive_axis, require


@operator("sym_size.int")
def sym_size(call: Call, x: Tensor, dim: int) -> Tensor:
    return as_tensor(call.builder.size(x, dim))


@operator("sym_numel")
def sym_numel(call: Call, x: Tensor) -> Tensor:
    return as_tensor(call.builder.product(call.builder.sizes(x)))


@operator("sym_stride.int")
def sym_stride(call: Call, x: Tensor, dim: int) -> Tensor:
    require(len(call.memory_order) == x.rank, "the file gives the tensor another rank")
    inner = call.memory_order[call.memory_order.index(positive_axis(dim, x.rank)) + 1 :]
    return as_tensor(call.builder.product(call.builder.size(x, axis) for axis in inner))


@operator("_local_scalar_dense")
def item(call: Call, x: Tensor) -> Tensor:
    number = call.builder.reshape(x, [])
    if x.dtype.is_float:
        return call.cast(number, ElementType.FLOAT64)
    return call.cast(number, ElementType.INT64) if x.dtype.is_integer else number


def _combine(op: ops.Operation, call: Call, left: Number, right: Number) -> Tensor:
    is_real = op == ops.Binary(BinaryFunction.DIVIDE) or any(as_tensor(x).dtype.is_float for x in (left, right))
    dtype = ElementType.FLOAT64 if is_real else ElementType.INT64
    return call.builder.add(op, call.cast(left, dtype), call.cast(right, dtype))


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


def _apply(function: UnaryFunction | None, dtype: ElementType | None, call: Call, x: Number) -> Tensor:
    result = call.builder.unary(function, as_tensor(x)) if function else as_tensor(x)
    return call.cast(result, dtype or result.dtype)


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
def choose(call: Call, condition: Number, if_true: Number, if_false: Number) -> Tensor:
    return call.builder.add(ops.Where(), *map(as_tensor, (condition, if_true, if_false)))
