"""Every OpenCL kernel and each of its variants, on shapes that are tiny and fit no block."""

from inferd.driver import PackedWeights
from inferd.graph import Tensor, ops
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
    yield graph_of(ops.Unary(UnaryFunction.ABS), real(3, 5, dtype=HALF))
    yield graph_of(ops.Binary(BinaryFunction.MAXIMUM), quantized(3, 1, 5), quantized(7, 1), encoding=grid(0.05))
    yield graph_of(ops.Where(), Tensor.constant([[True], [False], [True]]), real(3, 5), real(5))
    yield graph_of(ops.Reshape(), IMAGE, integers(-1, 5))
    yield graph_of(ops.Transpose((3, 0, 2, 1)), IMAGE)
    yield graph_of(ops.Pad(0.5), real(3, 5), integers(1, 0, 2, 0))
    yield graph_of(ops.Concat(1), *(real(3, width) for width in (4, 3, 6, 1)))
    yield graph_of(ops.Concat(0), real(3, 5), real(1, 5))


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
    return driver.device_name
