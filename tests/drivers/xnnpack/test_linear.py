"""The fully connected layer whose weights stay in 16, 8 or 4 bits."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from inferd.driver import Host
from inferd.graph import ElementType, Quantization, Tensor, ops
from inferd.packed_weights import RecordedWeights
from inferd_xnnpack.driver import XnnpackDriver, XnnpackOptions
from inferd_xnnpack.kernels import short_floats
from inferd_xnnpack.runtime.native import native
from support.graphs import build, constant, real
from support.resizable import check_requests, check_sizes, graph_of, kernels_of, requests_for

pytestmark = pytest.mark.usefixtures("each_build")

TYPES = (ElementType.INT8, ElementType.UINT8, ElementType.INT4, ElementType.UINT4)
GRIDS = (None, *ops.InputGrid)


def layer_op(grid, block, activation=ops.UNBOUNDED):
    rounding = {"quantize_input": True, "input_grid": grid} if grid else {}
    return ops.FullyConnected(activation=activation, input_block=block * (grid is ops.InputGrid.BLOCKS), **rounding)


def weights_of(random, dtype, shape, spread, block=None):
    """`spread` says what shares a scale: the tensor, a channel or a block."""
    count, depth = shape
    scale_shape, axis = {"tensor": ((), None), "channel": (count, 0), "block": ((count, -(-depth // block)), 1)}[spread]
    scales = random.uniform(0.5, 1, scale_shape) if random.integers(2) else random.integers(1, 9, scale_shape) / 8
    zero_points = random.integers(*dtype.limits, scale_shape if random.integers(2) else (), endpoint=True)
    grid = Quantization.of(scales / 128, zero_points, axis, block if spread == "block" else None)
    return Tensor.constant(random.integers(*dtype.limits, shape, endpoint=True).astype(dtype.numpy), grid)


@pytest.mark.parametrize("spread", ["tensor", "channel", "block"])
@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("dtype", TYPES)
def test_any_layer_at_any_number_of_rows(dtype, grid, spread):
    random = np.random.default_rng([TYPES.index(dtype), GRIDS.index(grid), len(spread)])
    for depth in (random.choice([1, 3, 8, 21]), random.choice([32, 67, 128, 301, 600])):
        count, block = int(random.choice([1, 5, 16, 33, 70, 131])), int(random.choice([4, 12, 16, 32, 32, 40, 128]))
        op = layer_op(grid, block, [ops.UNBOUNDED, (-0.5, 1.0)][random.integers(2)])
        operands = [weights_of(random, dtype, (count, int(depth)), spread, block), constant(count)]
        operands = operands[: random.integers(1, 3)]
        has_residual = random.integers(2)

        def layer(builder, x, op=op, operands=operands, has_residual=has_residual, count=count):
            y = builder.add(op, x, *operands)
            other = builder.broadcast(constant(count, seed=3), [builder.size(x, 0), count])
            return builder.add(ops.Binary(ops.BinaryFunction.ADD, activation=(-1, 2)), other, y) if has_residual else y

        graph = build(layer, real(None, int(depth)))
        program = check_sizes(graph, [3, 1, 0, 13, 8, 101], 1e-4, threads=int(random.integers(1, 4)))
        assert kernels_of(program)[-1] == "quantized_linear"


@pytest.mark.parametrize("shape", [(1, 1), (131, 7), (400, 301)])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_floats_are_read_in_16_bits_only_if_that_loses_nothing(dtype, shape, monkeypatch):
    monkeypatch.setattr(short_floats, "MIN_WEIGHTS", 1)
    count, depth = shape
    random = np.random.default_rng(0)
    weights = random.normal(size=shape).astype(np.float16 if dtype is np.float32 else dtype).astype(np.float32)
    weights[-1, -1] = dtype(1 / 3)
    graph = graph_of(
        ops.FullyConnected(activation=(-9, 9)), real(None, depth), Tensor.constant(weights), constant(count)
    )
    program = check_sizes(graph, [1, 3, 0, 101], 1e-5, threads=2)
    is_short = dtype is ml_dtypes.bfloat16 or (dtype is np.float16 and native().widens_halves())
    assert kernels_of(program)[-1] == ("quantized_linear" if is_short else "dense")


@pytest.mark.parametrize("grid", GRIDS)
def test_the_largest_steps_overflow_no_sum(grid):
    depth = 40_000
    for dtype, zero_point in ((ElementType.UINT8, 0), (ElementType.UINT4, 0), (ElementType.INT8, 127)):
        stored = np.resize(np.array(dtype.limits[::-1], dtype.numpy), (depth, 2)).T
        weights = Tensor.constant(stored, Quantization.of(2**-7, zero_point))
        graph = graph_of(layer_op(grid, 2**14), real(None, depth), weights)
        check_requests(graph, [[np.full((rows, depth), x, np.float32)] for rows, x in ((1, -1), (2, 1))], 1e-4)


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("dtype", TYPES)
def test_blocks_whose_zero_points_mirror_each_other(dtype, grid):
    random, (low, high) = np.random.default_rng(0), dtype.limits
    usual = weights_of(random, dtype, (21, 70), "block", 32)
    zero_points = random.choice([low + 7, high - 7], usual.quantization.scale.shape)
    weights = Tensor.constant(usual.value, Quantization.of(usual.quantization.scale, zero_points, 1, 32))
    check_sizes(graph_of(layer_op(grid, 32), real(None, 70), weights), [1, 7], 1e-4)


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize(("dtype", "zero_point"), [(ElementType.INT8, 0), (ElementType.UINT8, 131)])
def test_bytes_near_their_zero_point_overflow_no_short_sum(dtype, zero_point, grid):
    """The first row of the input has nothing but the lowest step."""
    random = np.random.default_rng(0)
    x = np.float32([np.full(77, -1), random.choice([-1, 1], 77), random.normal(size=77)])
    for choices in (range(-64, 65), (-63, 64), (-64, 64), (-63, 65), (64,), (-64,)):
        stored = (random.choice(choices, (37, 77)) + zero_point).astype(dtype.numpy)
        weights = Tensor.constant(stored, Quantization.of(random.uniform(0.5, 1, 37), zero_point, 0))
        check_requests(graph_of(layer_op(grid, 32), real(None, 77), weights), [[x[:1]], [x]], 1e-4)


@pytest.mark.parametrize("grid", GRIDS)
def test_rows_of_zeros_and_rows_of_one_sign(grid):
    weights = weights_of(np.random.default_rng(0), ElementType.INT4, (9, 40), "block", 32)
    graph = graph_of(layer_op(grid, 32), real(None, 40), weights, constant(9))
    ((x,),) = requests_for(graph, [4])
    check_requests(graph, [[0 * x], [abs(x)], [-abs(x)], [x * np.float32([[0], [1], [1e-3], [0]])]], 1e-4)


@pytest.mark.parametrize(("dtype", "grid"), list(itertools.product(TYPES[1:3], GRIDS)))
def test_half_precision(dtype, grid):
    weights = weights_of(np.random.default_rng(1), dtype, (19, 70), "block", 32)
    graph = graph_of(layer_op(grid, 32), real(None, None, 70, dtype=ElementType.FLOAT16), weights, constant(19))
    assert "quantized_linear" in kernels_of(check_sizes(graph, [(1, 1), (2, 5), (0, 3)], 2e-3))


@pytest.mark.parametrize("x", [ElementType.FLOAT32, ElementType.FLOAT16])
@pytest.mark.parametrize("grid", GRIDS)
def test_weights_of_four_bits_are_packed_in_four_bits(grid, x):
    weights, store = weights_of(np.random.default_rng(2), ElementType.UINT4, (128, 512), "block", 32), RecordedWeights()
    driver = XnnpackDriver(XnnpackOptions(), Host(packed_weights=store))
    program = driver.prepare_resizable(graph_of(layer_op(grid, 32), real(None, 512, dtype=x), weights), {})
    (stage,) = (stage for stage in program.stages if stage.kernel == "quantized_linear")
    bits = 8 * max(each.nbytes for each in stage.retained) / weights.value.size
    assert 4 < bits < 5.5  # a block of 32 also has a scale and a zero point
