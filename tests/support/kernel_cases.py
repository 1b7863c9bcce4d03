"""Every OpenCL kernel and each of its variants, on shapes that are tiny and fit no block."""

import numpy as np
import pytest

from inferd.driver import DeclinedError, PackedWeights
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.ops import BinaryFunction, Reduction, UnaryFunction, Window
from inferd_opencl.lowering.graph import lower_graph
from inferd_opencl.runtime.lowered_graph import LoweredGraph
from support.driver_cases import HALF, grid, weights
from support.graphs import build, constant, integers, quantized, random_inputs, real, run
from support.models import assert_close
from support.opencl import opencl

IMAGE, WINDOW = real(2, 3, 5, 3), Window((2, 1), (1, 2), ((1, 0), (2, 1)))


def graph_of(op, *operands, encoding=None):
    inputs = dict.fromkeys(operand for operand in operands if not operand.is_constant)
    return build(lambda builder, *_: builder.add(op, *operands, encoding=encoding), *inputs)


def fused(builder, x):
    y = builder.add(ops.Unary(UnaryFunction.HARD_SWISH), builder.add(ops.FullyConnected(), x, constant(9, 9)))
    return builder.add(ops.Binary(BinaryFunction.ADD), y, x)


def excited(builder, x, scales):
    """Squeeze-and-excite's product, and then a layer that reads one view and writes another."""
    y = builder.add(ops.Conv(), builder.add(ops.Binary(BinaryFunction.MULTIPLY), x, scales), constant(8, 1, 1, 3))
    z = builder.add(ops.Conv(), builder.slice(y, 3, 4, 8), constant(3, 1, 1, 4))
    return builder.add(ops.Concat(3), y, z)


def indexed(builder, x, flags):
    """It uses each kernel for integers. Its choices do not depend on the last bits of `x`."""
    ranks = builder.add(ops.Where(), flags, Tensor.constant(np.float32(1)), Tensor.constant(np.float32(0)))
    best = builder.add(ops.TopK(1), ranks, integers(5))
    halves = builder.add(ops.Binary(BinaryFunction.FLOOR_DIVIDE), best, integers(2))
    chosen = builder.add(ops.Where(), builder.add(ops.Compare(ops.Comparison.LESS), best, integers(9)), best, halves)
    again = builder.convert(builder.convert(chosen, ElementType.FLOAT32), ElementType.INT32)
    return builder.add(ops.GatherElements(1), x, again), builder.add(
        ops.Concat(1), best, builder.reshape(builder.transpose(halves, (1, 0)), [2, 5])
    )


def graphs():
    yield graph_of(ops.Conv(WINDOW), IMAGE, constant(9, 2, 3, 3), constant(9))
    yield graph_of(ops.Conv(WINDOW, 3), real(1, 3, 5, 9), constant(15, 2, 2, 3))
    yield graph_of(ops.Conv(), IMAGE, constant(5, 1, 1, 3))
    yield graph_of(ops.ConvTranspose(Window((2, 3), padding=((1, 0), (0, 1)))), IMAGE, constant(3, 2, 3, 3))
    yield graph_of(ops.Conv(WINDOW, 3), IMAGE, constant(3, 2, 2, 1))
    for taps, stride in ((3, 1), (3, 2), (5, 1), (5, 2)):
        yield graph_of(ops.Conv(Window((1, stride), padding=((1, 0), (2, 1))), 3), IMAGE, constant(3, 2, taps, 1))
    yield build(fused, real(5, 9))
    yield graph_of(ops.FullyConnected(), real(3, 67), constant(9, 67))
    yield graph_of(ops.FullyConnected(quantize_input=True), real(5, 7), weights(3, 7))
    yield graph_of(ops.Matmul(), real(2, 1, 5, 7), real(3, 7, 3))
    yield graph_of(ops.Attention(0.4), real(2, 3, 5), real(2, 7, 5), real(7, 3), real(3, 7))
    for pool in (ops.MaxPool, ops.AveragePool):
        yield graph_of(pool((2, 3), Window((2, 1), padding=((1, 0), (1, 2)))), IMAGE)
    for interpolation in (ops.Interpolation.LINEAR, ops.Interpolation.FLOOR):
        yield graph_of(ops.Resize(interpolation, ops.Sampling.HALF_PIXEL), IMAGE, integers(5, 3))
    yield from (graph_of(kind(axis), real(3, 67)) for kind, axis in ((ops.Softmax, 1), (ops.LogSoftmax, 0)))
    yield graph_of(ops.LayerNorm(1, 1e-3), real(5, 67), constant(67), constant(1))
    yield graph_of(ops.Reduce(Reduction.MEAN, (1, 3)), IMAGE)
    yield graph_of(ops.Reduce(Reduction.MAX, (0, 2)), real(17, 2, 67))
    yield graph_of(ops.Reduce(Reduction.SUM, (1,)), real(2, 19, 5))
    yield graph_of(ops.Unary(UnaryFunction.ABS), real(3, 5, dtype=HALF))
    yield graph_of(ops.Binary(BinaryFunction.MAXIMUM), quantized(3, 1, 5), quantized(7, 1), encoding=grid(0.05))
    yield graph_of(ops.Where(), Tensor.constant([[True], [False], [True]]), real(3, 5), real(5))
    yield graph_of(ops.Reshape(), IMAGE, integers(-1, 5))
    yield graph_of(ops.Transpose((3, 0, 2, 1)), IMAGE)
    yield graph_of(ops.Pad(0.5), real(3, 5), integers(1, 0, 2, 0))
    yield graph_of(ops.Concat(1), *(real(3, width) for width in (4, 3, 6, 1)))
    yield graph_of(ops.Concat(0), real(3, 5), real(1, 5))
    yield build(excited, IMAGE, real(2, 1, 1, 3))
    yield build(indexed, real(2, 19), real(2, 19, dtype=ElementType.BOOL))
    yield graph_of(ops.GatherNd(), IMAGE, Tensor.constant([[1, -1], [0, 2]]))
    yield graph_of(ops.Transpose((1, 0)), real(3, 5, dtype=ElementType.INT32))


def kernels_used():
    lowered_graphs = {graph: LoweredGraph([], PackedWeights()) for graph in graphs()}
    for graph, lowered in lowered_graphs.items():
        lower_graph(graph, lowered)
    return {launch.kernel for lowered in lowered_graphs.values() for launch in lowered.launches}


def check_all(precision, **options):
    driver = opencl(precision=precision, **options)
    for graph in graphs():
        inputs = random_inputs(graph)
        assert_close(driver.prepare(graph).run(inputs), run(graph, inputs), 1e-5 if precision == "float32" else 6e-3)
    gather = driver.prepare(graph_of(ops.Gather(0), real(3, 4), real(2, dtype=ElementType.INT64)))
    with pytest.raises(DeclinedError):  # Oclgrind sees whether it reads outside the table first.
        gather.run([np.zeros((3, 4), np.float32), np.array([2, 1000])])
    return driver.device_name
