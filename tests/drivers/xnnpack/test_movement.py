"""Views, copies, pads, gathers and scatters, and the small kernels of a model's bookkeeping."""

import itertools

import numpy as np
import pytest

from inferd.graph import ElementType, OperandError, Tensor, ops
from inferd.graph.ops import BinaryFunction, Reduction
from support.graphs import build, constant, executor_of, integers, quantized, real
from support.resizable import check_requests, check_sizes, graph_of, kernels_of, resizable, values_for

pytestmark = pytest.mark.usefixtures("each_build")

INT64, INT32 = ElementType.INT64, ElementType.INT32
EACH_WIDTH = [ElementType(name) for name in ("uint8", "float16", "float32", "int64")]
INDEX_TYPES = [ElementType(name) for name in ("int64", "int32", "int16", "int8", "uint8")]


def noise(*shape):
    return constant(*shape).value


@pytest.mark.parametrize("dtype", EACH_WIDTH)
def test_every_transpose(dtype):
    def transposes(builder, x):
        return tuple(builder.transpose(x, order) for order in list(itertools.permutations(range(4)))[1:])

    series = [(2, 3, 5, 4), (1, 3, 35, 41), (2, 1, 1, 7), (3, 0, 2, 2), (1, 2, 1, 4200)]
    check_sizes(build(transposes, real(None, None, None, None, dtype=dtype)), series, threads=2)


@pytest.mark.parametrize("dtype", ["bool", "int4", "uint16", "uint64", "bfloat16", "float64"])
def test_elements_of_any_type_are_moved(dtype):
    def moved(builder, x, indices):
        table = Tensor.constant(values_for(x, (4, 3), np.random.default_rng(0)))
        joined = builder.add(ops.Concat(0), builder.slice(x, 1, -1, -9, -1), builder.add(ops.Gather(0), table, indices))
        padded = builder.add(ops.Pad(1), joined, integers(1, 0, 0, 2))
        return builder.transpose(padded, (1, 0)), builder.slice(builder.add(ops.Gather(0), table, indices), 1, 0, 2)

    graph = build(moved, real(None, 3, dtype=ElementType(dtype)), real(None, dtype=INT32))
    random = np.random.default_rng(1)
    check_requests(graph, [[values_for(graph.inputs[0], (rows, 3), random), np.int32([3, 0])] for rows in (2, 0, 5)])


@pytest.mark.parametrize("seed", range(30))
def test_any_series_of_views(seed):
    random = np.random.default_rng(seed)

    def change(builder, x):
        axis, sizes = int(random.integers(x.rank)), builder.sizes(x)
        match random.integers(6):
            case 0:
                return builder.transpose(x, random.permutation(x.rank).tolist())
            case 1:
                spans = [(1, 99, 1), (0, -1, 2), (-1, -99, -1), (-2, 0, -2), (1, 99, 2**63 - 1), (-1, -99, -(2**63))]
                return builder.slice(x, axis, *spans[random.integers(len(spans))])
            case 2:
                return builder.reshape(x, [*sizes[:axis], builder.product(sizes[axis : axis + 2]), *sizes[axis + 2 :]])
            case 3:
                return builder.broadcast(builder.unsqueeze(x, [axis]), [*sizes[:axis], 2, *sizes[axis:]])
            case 4:
                return builder.reshape(x, sizes[::-1])
        return builder.add(ops.Concat(axis), x, builder.slice(x, axis, 0, 1))

    def changes(builder, x):
        for _ in range(5):
            x = change(builder, x)
        return builder.unary(ops.UnaryFunction.NEGATE, x), builder.slice(x, 0, 1, 99)

    check_sizes(build(changes, real(None, 4, None)), [(3, 5), (1, 1), (0, 2), (6, 2), (2, 0)])


@pytest.mark.parametrize("mode", ops.PadMode)
@pytest.mark.parametrize("x", [real(None, None, 3), quantized(None, None, 3)], ids=str)
def test_pads_by_amounts_that_follow_from_sizes(x, mode):
    def padded(builder, x):
        return builder.add(ops.Pad(0.7, mode), x, builder.pack([0, 7, 1, builder.size(x, 1), 2, 0]))

    check_sizes(build(padded, x), [(2, 3), (1, 1), (4, 9), (2, 2), *[(0, 0)] * (mode is ops.PadMode.CONSTANT)])


def lookups(dtype, wraps=True):
    """Each with the shape of its indices. The data is [n, 5, 3], and the last axis that each addresses has size 5."""
    x, indices = real(None, 5, 3), lambda *shape: real(*shape, dtype=dtype)
    yield graph_of(ops.Gather(1, wrap_negative=wraps), x, indices(None, 2)), (2,)
    yield graph_of(ops.GatherNd(wrap_negative=wraps), x, indices(None, 2)), (2,)
    yield graph_of(ops.GatherElements(1, wrap_negative=wraps), x, indices(None, 7, 2)), (7, 2)
    yield graph_of(ops.ScatterNd(wrap_negative=wraps), x, indices(None, 2), real(None, 3)), (2,)


@pytest.mark.parametrize("dtype", INDEX_TYPES)
def test_gathers_and_scatters(dtype):
    random = np.random.default_rng(0)
    for graph, shape in lookups(dtype):
        requests = []
        for size, count in ((5, 4), (6, 0), (5, 1), (200, 200)):
            indices = random.integers(max(dtype.limits[0], -5), 5, (count, *shape)).astype(dtype.numpy)
            requests.append([noise(size, 5, 3), indices, noise(count, 3)][: len(graph.inputs)])
        check_requests(graph, requests, threads=2)


@pytest.mark.parametrize(("index", "wraps"), [(5, True), (-6, True), (-1, False), (2**40, True), (-(2**63), True)])
def test_an_index_out_of_range_is_named(index, wraps):
    for graph, shape in lookups(INT64, wraps):
        indices = np.zeros((2, *shape), np.int64)
        indices.flat[-1] = index
        with pytest.raises(OperandError, match=f"index {index} is out of range for a size of 5"):
            resizable(graph).run([noise(4, 5, 3), indices, noise(2, 3)][: len(graph.inputs)])


def test_a_constant_index_past_a_free_size_is_named():
    executor = executor_of(graph_of(ops.Gather(0), real(None, 2), Tensor.constant(-3)))
    assert executor.run("forward", [x := noise(4, 2)])[0].tolist() == x[1].tolist()
    with pytest.raises(OperandError, match="index -3 is out of range for a size of 2"):
        executor.run("forward", [noise(2, 2)])


def cache_update(dtype=ElementType.FLOAT32):
    """The last input's size is the length."""

    def update(builder, past, new, starts, like):
        return builder.add(ops.UpdateCache(), past, new, starts, builder.pack([builder.size(like, 0)]))

    past, new = (real(None, None, None, 3, dtype=dtype) for _ in range(2))
    return build(update, past, new, real(None, dtype=INT64), real(None))


@pytest.mark.parametrize("dtype", EACH_WIDTH)
def test_a_cache_is_updated_from_any_start_to_any_length(dtype):
    graph, random, requests = cache_update(dtype), np.random.default_rng(0), []
    for heads, past, new, length in itertools.product((2, 0), (0, 4), (0, 2), (0, 3, 6, 9)):
        tokens = [values_for(graph.inputs[0], (3, heads, count, 3), random) for count in (past, new)]
        requests.append([*tokens, np.array([past, 0, past // 2]), noise(length)])
    check_requests(graph, requests)


@pytest.mark.parametrize("start", [-1, 5])
def test_a_start_outside_the_past_is_named(start):
    with pytest.raises(OperandError, match=f"position {start} is outside a past of 4 tokens"):
        resizable(cache_update()).run([noise(2, 1, 4, 3), noise(2, 1, 1, 3), np.array([0, start]), noise(5)])


@pytest.mark.parametrize("dtype", [*INDEX_TYPES, ElementType.BOOL, ElementType.FLOAT32])
def test_reductions_and_running_totals(dtype):
    functions = [Reduction.MAX, Reduction.MIN, *[Reduction.SUM, Reduction.PRODUCT] * (dtype is not ElementType.BOOL)]
    reductions = [ops.Reduce(function, axes) for function in functions for axes in ((0,), (2, 1), (0, 1, 2))]
    totals = [ops.Cumulative(function, axis) for function in functions for axis in range(3)]
    chosen = reductions * (not dtype.is_float) + totals * (dtype is not ElementType.BOOL)
    graph = build(lambda builder, x: tuple(builder.add(op, x) for op in chosen), real(None, None, None, dtype=dtype))
    program = check_sizes(graph, [(2, 3, 4), (1, 1, 1), (0, 2, 3), (2, 0, 3), (3, 17, 2)], 1e-6)
    assert set(kernels_of(program)) == {"reduction"}


@pytest.mark.parametrize("function", [Reduction.MAX, Reduction.MIN, Reduction.SUM])
def test_a_nan_stays_in_a_running_total(function):
    check_requests(graph_of(ops.Cumulative(function, 0), real(None)), [[np.float32([1, 2, np.nan, 3, -4])]])


@pytest.mark.parametrize(
    ("dtype", "start", "step"),
    [
        ("int64", 2, 3),
        ("int32", 9, -2),
        ("float32", 0, 1),
        ("float32", 0.3, 0.7),
        ("float32", 9, -0.1),
        ("float64", 1, 0.1),
    ],
)
def test_a_range_that_ends_at_a_size(dtype, start, step):
    def count(builder, x):
        stop = builder.convert(builder.size(x, 0), ElementType(dtype))
        return builder.add(ops.Range(), builder.scalar(start, stop.dtype), stop, builder.scalar(step, stop.dtype))

    check_sizes(build(count, real(None)), [5, 0, 1, 300, 9])


def test_a_range_whose_step_turns_out_to_be_zero_is_rejected():
    def count(builder, x):
        size = builder.convert(builder.size(x, 0), x.dtype)
        steps = builder.add(ops.Range(), builder.scalar(0, x.dtype), builder.scalar(3, x.dtype), size)
        return builder.add(ops.Concat(0), steps, x)

    executor = executor_of(build(count, real(None)))
    assert executor.run("forward", [np.float32([7, 8])])[0].tolist() == [0, 2, 7, 8]
    with pytest.raises(OperandError):
        executor.run("forward", [noise(0)])


def test_sizes_are_read_as_data():
    def scaled(builder, x):
        shape = builder.add(ops.ShapeOf(), x)
        return builder.binary(BinaryFunction.DIVIDE, x, builder.convert(builder.size(x, 0), x.dtype)), shape

    check_sizes(build(scaled, real(None, None)), [(3, 2), (1, 5), (0, 1)])


def test_a_check_rejects_with_its_message():
    graph = graph_of(ops.Check("it must be positive"), real(None), real(None, dtype=ElementType.BOOL))
    program = check_requests(graph, [[noise(3), np.ones(size, bool)] for size in (70, 0)])
    with pytest.raises(OperandError, match="it must be positive"):
        program.run([noise(3), np.arange(70) < 69])
