"""One list of cases for every driver, with the reference driver as the yardstick.

To add a case: one row of an operation, its operands and, if it differs from the inferred one, its output's encoding.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from inferd.driver import OptionsMap
from inferd.graph import ElementType, Encoding, Quantization, Tensor, ops
from inferd.graph.levels import required_level
from inferd.graph.ops import BinaryFunction, Reduction, UnaryFunction, Window
from inferd.registry import open_driver
from support.graphs import build, constant, integers, quantized, random_inputs, real, run
from support.models import assert_close, with_cpu_device

#: Ours. `conformance.py` is for any other.
DRIVERS = ("opencl", "xnnpack")
OPTIONS = OptionsMap(with_cpu_device({})["options"])
HALF, INT8, UINT8 = ElementType.FLOAT16, ElementType.INT8, ElementType.UINT8


@dataclass
class Case:
    op: ops.Operation
    operands: tuple
    encoding: Encoding | None = None
    #: The drivers that need not take it. Any other must.
    refused_by: tuple = ()

    def __str__(self):
        return f"{self.op.label}{list(self.operands)}{self.encoding or ''}".replace(" ", "")

    def graph(self):
        inputs = dict.fromkeys(operand for operand in self.operands if not operand.is_constant)
        return build(lambda builder, *_: builder.add(self.op, *self.operands, encoding=self.encoding), *inputs)

    def check(self, driver):
        graph = self.graph()
        refusal = refusal_of(open_driver(driver, OPTIONS), graph)
        assert bool(refusal) == (driver in self.refused_by), refusal
        if not refusal:
            self.compare(driver, graph)

    def compare(self, driver, graph):
        values = random_inputs(graph)
        if getattr(self.op, "function", None) in ("log", "sqrt", "rsqrt"):
            values = [np.abs(value) for value in values]
        (got,), (want,) = run(graph, values, driver), run(graph, values)
        if graph.outputs[0].quantization:  # kernels round differently, by one step at most
            assert got.shape == want.shape
            assert np.abs(got.astype(int) - want).max() <= 1
        else:
            assert_close([got], [want], 4e-3 if HALF in (x.dtype for x in graph.inputs + graph.outputs) else 1e-5)


def refusal_of(driver, graph):
    """For a graph of one node. A driver is never shown one above its level."""
    (node,) = graph.nodes
    return "it is above its level" if required_level(node).level > driver.feature_level else driver.refusals(graph)[0]


def grid(scale=0.1, zero_point=-5, dtype=INT8):
    return Encoding(dtype, Quantization.of(scale, zero_point))


def weights(*shape, dtype=INT8, zero_point=0, axis=0, block=None):
    random = np.random.default_rng(2)
    scale_shape = () if axis is None else (shape[0], shape[1] // block) if block else shape[0]
    scales = random.integers(1, 9, scale_shape) / 1024  # exact in bfloat16
    stored = random.integers(*dtype.limits, shape, endpoint=True).clip(-127).astype(dtype.numpy)
    return Tensor.constant(stored, Quantization.of(scales, zero_point, 1 if block else axis, block))


def activations(*shape):
    """In each encoding, with the encoding for a result."""
    yield real(*shape), None
    yield real(*shape, dtype=HALF), None
    yield quantized(*shape), grid()
    yield quantized(*shape, zero_point=120, dtype=UINT8), grid(zero_point=130, dtype=UINT8)


def weighted_cases(kind, x_shape, weights_shape, **attributes):
    bias, op, dynamic = constant(weights_shape[0]), kind(**attributes), kind(**attributes, quantize_input=True)
    (single, _), (half, _), (signed, signed_out), (unsigned, unsigned_out) = activations(*x_shape)
    yield Case(op, (single, constant(*weights_shape), bias))
    yield Case(kind(**attributes, activation=(-0.5, 1.0)), (single, constant(*weights_shape)))
    yield Case(op, (half, constant(*weights_shape), bias))
    yield Case(op, (single, weights(*weights_shape)))
    yield Case(op, (signed, weights(*weights_shape), bias), signed_out)
    yield Case(kind(**attributes, activation=(0.0, 6.0)), (signed, weights(*weights_shape, axis=None)), signed_out)
    yield Case(op, (signed, weights(*weights_shape), bias))
    yield Case(op, (unsigned, weights(*weights_shape, dtype=UINT8, zero_point=117, axis=None), bias), unsigned_out)
    yield Case(op, (signed, weights(*weights_shape, zero_point=4)), signed_out)
    yield Case(op, (signed, weights(*weights_shape, zero_point=4, axis=None), bias), signed_out)
    yield Case(op, (unsigned, weights(*weights_shape), bias), unsigned_out)
    yield Case(op, (unsigned, weights(*weights_shape), bias), signed_out)
    yield Case(op, (signed, weights(*weights_shape), bias), unsigned_out)
    yield Case(op, (quantized(*x_shape, scale=1e-9), weights(*weights_shape), bias), signed_out)  # a bias past int32
    yield Case(op, (signed, weights(*weights_shape)), grid(1e-5))
    for least in (1e-30, 1e-37, 1e-40):  # a dead channel
        usual = weights(*weights_shape)
        dead = Tensor.constant(usual.value, Quantization.of([least, *usual.quantization.scale[1:]], axis=0))
        yield from (Case(op, (signed, dead), signed_out), Case(op, (single, dead)), Case(dynamic, (single, dead)))
    yield Case(op, (single, real(*weights_shape)), refused_by=DRIVERS)
    yield Case(dynamic, (single, weights(*weights_shape), bias))
    yield Case(dynamic, (half, weights(*weights_shape, axis=None)))
    yield Case(dynamic, (single, weights(*weights_shape, dtype=ElementType.UINT4, zero_point=8), bias))


def all_cases():
    lacking = {"sign", "trunc", "erf", "log", "log1p", "expm1", "softplus", "product"}
    lacking |= {"sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"}
    lacking |= {"floor_divide", "modulo", "remainder", "power", "atan2"}

    only_in_float32 = {"cos", "erf", "expm1", "log", "power", "sign", "sin", "softplus", "trunc"}

    def refusers(function, x):
        is_taken = function not in lacking or (function in only_in_float32 and x.dtype is ElementType.FLOAT32)
        return () if is_taken else ("xnnpack",)

    for x, encoding in activations(2, 3, 5):
        for function in sorted(set(UnaryFunction) - {UnaryFunction.NOT}):
            if not (x.quantization and function in ("log", "sqrt", "rsqrt")):
                yield Case(ops.Unary(function, 0.3), (x,), encoding, refusers(function, x))
        for function in sorted(set(BinaryFunction) - {"and", "or", "xor", "shift_left", "shift_right", "divide"}):
            yield Case(ops.Binary(function), (x, x.with_shape((3, 1))), encoding, refusers(function, x))
        for function in Reduction:
            for axes, keep_dims in (((1,), False), ((2, 0), True), ((0, 1, 2), False), ((), False)):
                yield Case(ops.Reduce(function, axes, keep_dims), (x,), encoding, refusers(function, x))
        yield Case(ops.Binary(BinaryFunction.SUBTRACT, activation=(0.0, 1.5)), (x, x.with_shape(())), encoding)
        yield Case(ops.Binary(BinaryFunction.ADD), (x, x), encoding)
        yield Case(ops.Clamp((-0.5, 1.0)), (x,), encoding)
        yield Case(ops.LayerNorm(1, 1e-3), (x, constant(3, 5), constant(5, seed=1)), encoding)
        yield Case(ops.Matmul(), (x, x.with_shape((4, 1, 5, 2))), encoding)
        yield Case(ops.Matmul(), (x.with_shape((3, 5)), x.with_shape((5, 1))), encoding)
        yield from (Case(ops.Softmax(axis), (x,), encoding and grid(1 / 256, -128)) for axis in (0, 2))
        yield from (Case(ops.Convert(), (x,), y.encoding) for y, _ in activations())
        yield Case(ops.Convert(), (x,), grid(1e-4))
        yield Case(ops.Reshape(), (x, integers(-1, 2)))
        yield Case(ops.Transpose((2, 0, 1)), (x,))
        yield Case(ops.Broadcast(), (x.with_shape((3, 1)), integers(2, 1, 4)))
        yield Case(ops.Concat(1), tuple(x.with_shape((2, size, 5)) for size in (1, 2, 0, 3, 1, 1, 2, 1, 4, 1, 2)))
        yield Case(ops.Slice((2, 1), (1, 1)), (x, integers(-3, 1), integers(99, -1)))
        for starts, steps in (((0, 0), (2, 2)), ((1, 1), (3, 1)), ((2, 0), (2, 5)), ((1, -3), (2, 2))):
            yield Case(ops.Slice((2, 1), steps), (x, integers(*starts), integers(5, 3)))
        yield Case(ops.Slice((2,), (-2,)), (x, integers(4), integers(0)))
        yield from (Case(ops.Pad(mode=mode), (x, integers(0, 1, 7, 1, 0, 3))) for mode in ops.PadMode)
        yield Case(ops.Pad(0.7), (x.with_shape((2, 0)), integers(0, 1, 0, 2)))
        yield Case(ops.Matmul(), (x.with_shape((3, 0)), x.with_shape((0, 2))), encoding)
        for mask in ((), (x.with_shape((3, 4)),)):
            yield Case(ops.Attention(0.4), (x, x.with_shape((2, 4, 5)), x.with_shape((4, 6)), *mask), encoding)
        if not x.quantization:
            fills = Tensor.constant(np.array([[0, -np.inf, 0, -9], [-np.inf] * 4, [0] * 4], x.dtype.numpy))
            for test, replaces in itertools.product(ops.EmptyRows, (False, True)):
                masking = {"zero_empty_rows": True, "empty_rows": test, "mask_replaces": replaces}
                yield Case(ops.Softmax(2, **masking), (x.with_shape((2, 1, 4)), fills))
                yield Case(ops.Attention(0.4, **masking), (x, x.with_shape((2, 4, 5)), x.with_shape((4, 6)), fills))
        yield Case(ops.Gather(1), (x, Tensor.constant(-2)))
        yield Case(ops.Pad(0.7), (x, integers(0, 1, 2, 1, 0, 3)))
    for x, encoding in activations(2, 7, 6, 5):
        window = Window((2, 1), padding=((1, 0), (1, 2)))
        yield Case(ops.MaxPool((2, 3), window), (x,), x.encoding)
        yield Case(ops.MaxPool((2, 2), activation=(0.0, 1.0)), (x,), encoding)
        yield Case(ops.AveragePool((2, 3), window), (x,), encoding)
        yield Case(ops.AveragePool((7, 6), activation=(0.0, 1.0)), (x,), encoding)
        for sampling in ops.Sampling:
            yield Case(ops.Resize(ops.Interpolation.LINEAR, sampling), (x, integers(11, 4)), x.encoding)
            for size in ((11, 4), (14, 18), (7, 42)):
                yield Case(ops.Resize(ops.Interpolation.FLOOR, sampling), (x, integers(*size)), x.encoding)
    yield Case(ops.Binary(BinaryFunction.DIVIDE), (constant(3, 1), real(2, 3, 5)))
    yield Case(ops.Binary(BinaryFunction.PRELU), (real(2, 3, 5), constant(5)))
    yield Case(ops.Binary(BinaryFunction.ADD), (quantized(9, scale=1e-6), quantized(9)), grid())
    yield Case(ops.Binary(BinaryFunction.MULTIPLY), (quantized(9, scale=1e-6), quantized(9)), grid())
    yield Case(ops.Convert(), (quantized(9, scale=1e-40),), grid(), refused_by=DRIVERS)
    yield Case(ops.Matmul(), (real(2, 3, 5), constant(2, 5, 4)))
    yield Case(ops.Unary(UnaryFunction.ABS), (real(*[2] * 7),))
    yield Case(ops.Unary(UnaryFunction.ABS), (real(*[2] * 7, dtype=HALF),), refused_by=("xnnpack",))
    yield Case(ops.Unary(UnaryFunction.ABS), (real(3, dtype=ElementType.FLOAT64),), refused_by=DRIVERS)

    window = Window((2, 1), (1, 2), ((1, 0), (2, 1)))
    yield from weighted_cases(ops.Conv, (2, 7, 6, 4), (6, 3, 2, 4), window=window)
    yield from weighted_cases(ops.Conv, (2, 7, 6, 4), (6, 3, 2, 2), window=window, groups=2)
    yield from weighted_cases(ops.Conv, (2, 7, 6, 4), (4, 3, 3, 1), window=window, groups=4)
    yield from weighted_cases(ops.Conv, (2, 7, 6, 4), (5, 1, 1, 4))
    yield from weighted_cases(
        ops.ConvTranspose, (2, 4, 5, 4), (6, 3, 2, 2), window=window, groups=2, output_padding=(1, 0)
    )
    yield from weighted_cases(ops.ConvTranspose, (2, 4, 5, 4), (3, 2, 2, 4), window=Window((2, 2)))
    yield from weighted_cases(ops.FullyConnected, (2, 3, 10), (7, 10))
    yield from weighted_cases(ops.FullyConnected, (9,), (7, 9))
    for block in (32, 64, 16):
        for x in (real(3, 64), real(3, 64, dtype=HALF)):
            blocks = weights(5, 64, dtype=ElementType.INT4, block=block)
            yield Case(ops.FullyConnected(quantize_input=True), (x, blocks, constant(5)))
    yield from decoding_cases()
    yield from bookkeeping_cases()


def not_in_opencl(op, *operands):
    return Case(op, operands, refused_by=("opencl",))


def decoding_cases():
    for dtype in (ElementType.FLOAT32, HALF):
        queries, keys, values, new = (real(2, *sizes, 6, dtype=dtype) for sizes in ((4, 3), (2, 5), (2, 5), (2, 1)))
        yield not_in_opencl(ops.RmsNorm(1e-3), queries, constant(6))
        for is_interleaved, entries in itertools.product((False, True), (3, 6)):
            yield not_in_opencl(ops.Rotary(is_interleaved), queries, *(real(3, entries, dtype=dtype) for _ in range(2)))
        yield not_in_opencl(ops.Attention(0.4, group_size=2), queries, keys, values)
        yield not_in_opencl(ops.SpanAttention(0.4), queries, keys, values, integers(3, 4, 9), integers(0, 4, 1))
        yield not_in_opencl(ops.UpdateCache(), keys, new, integers(5, 2), integers(7))
    nibbles = weights(5, 64, dtype=ElementType.INT4, block=32)
    for input_grid, block in ((ops.InputGrid.TENSOR, 0), (ops.InputGrid.BLOCKS, 32)):
        yield not_in_opencl(ops.FullyConnected(input_grid, block, quantize_input=True), real(3, 64), nibbles)


def bookkeeping_cases():
    x, whole, truths = real(4, 5), real(4, 5, dtype=ElementType.INT32), real(4, 5, dtype=ElementType.BOOL)
    places = Tensor.constant(np.array([[3, 0], [-1, 2], [1, 1]]))
    yield from (Case(ops.Compare(function), (x, real(5))) for function in ops.Comparison)
    yield Case(ops.Where(), (truths, x, real(5)))
    yield Case(ops.Unary(UnaryFunction.NOT), (truths,))
    for name in ("and", "or", "xor", "floor_divide", "modulo", "remainder"):
        yield Case(ops.Binary(BinaryFunction(name)), (whole, whole.with_shape((5,))))
    yield not_in_opencl(ops.Reduce(Reduction.PRODUCT, (1,)), whole)
    yield from (not_in_opencl(ops.Cumulative(function, 1), x) for function in sorted(set(Reduction) - {Reduction.MEAN}))
    yield Case(ops.GatherNd(), (x, places))
    yield Case(ops.GatherElements(1), (x, places))
    yield Case(ops.TopK(1), (x, integers(3)), refused_by=("xnnpack",))
    for function in (Reduction.MAX, Reduction.MIN):
        yield Case(ops.ArgReduce(function, 0), (x,), refused_by=("xnnpack",))
    yield not_in_opencl(ops.ScatterNd(), x, places, real(3))
    yield not_in_opencl(ops.Check("it never fails"), x, Tensor.constant([True, True]))
    yield not_in_opencl(ops.Bitcast(ElementType.INT32), x)
    yield from (not_in_opencl(ops.Fourier(inverse), real(3, 12, 2)) for inverse in (False, True))
