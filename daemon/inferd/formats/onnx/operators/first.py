"""Operators of the default domain, as our operations."""

import math
from collections.abc import Callable
from functools import partial

from inferd.formats.common import channels_first, make_window, spatial_pair, to_nhwc
from inferd.formats.composites.normalizing import batch_norm, widened
from inferd.formats.onnx.call import Call
from inferd.formats.onnx.table import OPERATORS
from inferd.formats.onnx.tensors import element_type
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import BinaryFunction, UnaryFunction
from inferd.graph.shapes import positive_axis, require

_FITS = {"NOTSET": ops.Fit.FLOOR, "VALID": ops.Fit.FLOOR, "SAME_UPPER": ops.Fit.SAME, "SAME_LOWER": ops.Fit.SAME_LOWER}


def _elementwise(op: ops.Operation, call: Call) -> Tensor:
    return call.builder.add(op, *call.inputs())


def _window(call: Call, rank: int, ceil: bool = False) -> ops.Window:
    axes, mode = max(rank - 2, 0), call.text("auto_pad", "NOTSET")
    if mode not in _FITS or (ceil and mode != "NOTSET"):
        raise UnsupportedError(f"auto_pad {mode}{' and ceil_mode' * ceil}")
    pads = call.integers("pads", [0] * 2 * axes)
    require(mode == "NOTSET" or not any(pads), "it has both auto_pad and pads")
    strides, dilations = call.integers("strides", [1] * axes), call.integers("dilations", [1] * axes)
    return make_window(rank, strides, dilations, pads[:axes], pads[axes:], ops.Fit.CEIL if ceil else _FITS[mode])


def _conv(call: Call) -> Tensor:
    x, weights = call.input(0), call.input(1)
    if not weights.is_fixed:
        raise UnsupportedError("weights that have a free dimension")
    require(tuple(call.integers("kernel_shape", ())) in ((), weights.shape[2:]), "kernel_shape is not the weights'")
    op = ops.Conv(_window(call, x.rank), call.integer("group", 1))
    return channels_first(call.builder, op, x, to_nhwc(call.builder, weights), *filter(None, [call.optional(2)]))


def _max_pool(call: Call) -> Tensor:
    x = call.input(0)
    call.integer("storage_order", 0)  # it concerns only the indices, which are refused as a second output
    window = _window(call, x.rank, bool(call.integer("ceil_mode", 0)))
    op = ops.MaxPool(spatial_pair(call.integers("kernel_shape"), x.rank, 1), window)
    real = call.builder.convert(x, ElementType.FLOAT32) if x.dtype.size == 1 else x  # exact for 8-bit integers
    return call.builder.convert(channels_first(call.builder, op, real), x.dtype)


def _relu(call: Call) -> Tensor:
    x = call.input(0)
    if x.dtype.is_integer:
        return call.builder.binary(BinaryFunction.MAXIMUM, x, 0)
    return call.builder.add(ops.Clamp((0.0, math.inf)), x)


def _global_average_pool(call: Call) -> Tensor:
    x = call.input(0)
    return call.builder.add(ops.Reduce(ops.Reduction.MEAN, tuple(range(2, x.rank)), keep_dims=True), x)


def _batch_norm(call: Call) -> Tensor:
    call.real("momentum", 0.0)  # it concerns only training
    if call.integer("training_mode", 0) or not call.integer("spatial", 1):
        raise UnsupportedError("training_mode, or spatial off")
    x, scale, shift, mean, variance = map(call.input, range(5))
    return batch_norm(call.builder, x, scale, shift, mean, variance, call.real("epsilon", 1e-5))


def _gemm(call: Call) -> Tensor:
    builder = call.builder

    def scaled(x: Tensor, name: str) -> Tensor:
        if (factor := call.real(name, 1.0)) != 1 and not x.dtype.is_float:
            raise UnsupportedError(f"{name} on integers")
        return x if factor == 1 else builder.binary(BinaryFunction.MULTIPLY, x, factor)

    left, right = (
        widened(builder, builder.transpose(call.input(position), (1, 0) if call.integer(flag, 0) else (0, 1)))
        for position, flag in enumerate(("transA", "transB"))
    )
    result, term = scaled(builder.add(ops.Matmul(), left, right), "alpha"), call.optional(2)
    if call.real("beta", 1.0) and term:
        result = builder.binary(BinaryFunction.ADD, result, scaled(widened(builder, term), "beta"))
    return builder.convert(result, call.input(0).dtype)


def _flattened(call: Call, x: Tensor, axis: int) -> Tensor:
    sizes = call.builder.sizes(x)
    return call.builder.reshape(x, [call.builder.product(sizes[:axis]), call.builder.product(sizes[axis:])])


def _flatten(call: Call) -> Tensor:
    x, axis = call.input(0), call.integer("axis", 1)
    return _flattened(call, x, axis if axis == x.rank else positive_axis(axis, x.rank))


def _softmax(call: Call) -> Tensor:
    x = call.input(0)
    axis = positive_axis(call.integer("axis", -1 if call.opset >= 13 else 1), x.rank)
    if call.opset >= 13 or axis == x.rank - 1:
        return call.builder.add(ops.Softmax(axis), x)
    return call.builder.reshape(call.builder.add(ops.Softmax(1), _flattened(call, x, axis)), call.builder.sizes(x))


def _arg_max(call: Call) -> Tensor:
    if call.integer("select_last_index", 0):
        raise UnsupportedError("select_last_index")
    x = call.input(0)
    axis, keep_dims = positive_axis(call.integer("axis", 0), x.rank), bool(call.integer("keepdims", 1))
    return call.builder.add(ops.ArgReduce(ops.Reduction.MAX, axis, keep_dims), x)


def _reshape(call: Call) -> Tensor:
    """A size of 0 copies the input's, unless `allowzero` is set."""
    builder, x, shape = call.builder, call.input(0), call.input(1)
    if (known := shape.integers()) is None or shape.rank != 1:
        raise UnsupportedError("a shape whose length is known only at run time")
    if not call.integer("allowzero", 0) and (0 in known or None in known):
        own = builder.pack([*builder.sizes(x), *[0] * len(known)][: len(known)])
        is_zero = builder.add(ops.Compare(ops.Comparison.EQUAL), shape, builder.pack([0]))
        resolved = builder.add(ops.Where(), is_zero, own, shape)
        # Sizes that are known already stay so, which keeps the output's shape known as far as it can be.
        sizes = [
            size
            or (builder.size(x, axis) if size == 0 else builder.add(ops.Gather(0), resolved, Tensor.constant(axis)))
            for axis, size in enumerate(known)
        ]
        shape = builder.pack(sizes)
    return builder.add(ops.Reshape(), x, shape)


def _slice(call: Call) -> Tensor:
    builder, x = call.builder, call.input(0)
    if call.opset < 10:
        starts, stops = builder.pack(call.integers("starts")), builder.pack(call.integers("ends"))
    else:
        starts, stops = call.input(1), call.input(2)
    count = len(starts.integers() or ())
    axes = call.moved_integers("axes", 3, 10, range(count))
    steps = call.moved_integers("steps", 4, 10, [1] * count)
    if any(step < 0 for step in steps):
        raise UnsupportedError("negative steps")
    return builder.add(ops.Slice(tuple(positive_axis(axis, x.rank) for axis in axes), tuple(steps)), x, starts, stops)


def _transpose(call: Call) -> Tensor:
    x = call.input(0)
    return call.builder.transpose(x, call.integers("perm", range(x.rank)[::-1]))


def _along_axis(kind: type[ops.Concat | ops.Gather], default: int | None, call: Call) -> Tensor:
    return call.builder.add(kind(positive_axis(call.integer("axis", default), call.input(0).rank)), *call.inputs())


def _cast(call: Call) -> Tensor:
    call.integer("saturate", 1)  # it concerns only 8-bit floats, which are refused as types
    return call.builder.convert(call.input(0), element_type(call.integer("to")))


def _constant(call: Call) -> Tensor:
    if not call.has("value"):
        call.refuse_the_unread()
    return call.tensor("value")


_FIRST: dict[str, Callable[[Call], Tensor]] = {
    "Add": partial(_elementwise, ops.Binary(BinaryFunction.ADD)),
    "ArgMax": _arg_max,
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Concat": partial(_along_axis, ops.Concat, None),
    "Constant": _constant,
    "Conv": _conv,
    "Div": partial(_elementwise, ops.Binary(BinaryFunction.DIVIDE)),
    "Exp": partial(_elementwise, ops.Unary(UnaryFunction.EXP)),
    "Flatten": _flatten,
    "Gather": partial(_along_axis, ops.Gather, 0),
    "Gemm": _gemm,
    "GlobalAveragePool": _global_average_pool,
    "Identity": lambda call: call.input(0),
    "MaxPool": _max_pool,
    "Mul": partial(_elementwise, ops.Binary(BinaryFunction.MULTIPLY)),
    "Relu": _relu,
    "Reshape": _reshape,
    "Shape": partial(_elementwise, ops.ShapeOf()),
    "Sigmoid": partial(_elementwise, ops.Unary(UnaryFunction.SIGMOID)),
    "Slice": _slice,
    "Softmax": _softmax,
    "Sub": partial(_elementwise, ops.Binary(BinaryFunction.SUBTRACT)),
    "Tanh": partial(_elementwise, ops.Unary(UnaryFunction.TANH)),
    "Transpose": _transpose,
    "Unsqueeze": lambda call: call.builder.unsqueeze(call.input(0), call.moved_integers("axes", 1, 13)),
}
OPERATORS.update(_FIRST | OPERATORS)
