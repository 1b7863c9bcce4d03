"""Top-k, gathers and integers. The driver is called directly, so that a declined run cannot pass for a right one."""

import itertools

import numpy as np
import pytest

from inferd.driver import DeclinedError
from inferd.formats.composites import sampling
from inferd.graph import ElementType, OperandError, Tensor, ops
from inferd.graph.ops import BinaryFunction, Reduction, UnaryFunction
from support.graphs import build, integers, random_inputs, real, run
from support.kernel_cases import graph_of
from support.models import assert_close
from support.opencl import opencl

INT64, FLOAT32 = ElementType.INT64, ElementType.FLOAT32
LOWEST, HIGHEST = -(2**31), 2**31 - 1


def whole(*shape):
    return real(*shape, dtype=INT64)


def is_exact(graph, *inputs, **options):
    driver = opencl(**options)
    assert not any(driver.refusals(graph))
    assert_close(driver.prepare(graph).run(inputs), run(graph, inputs), 0)


def is_declined(graph, *inputs, **options):
    with pytest.raises(DeclinedError):
        opencl(**options).prepare(graph).run(inputs)


def scores(*shape):
    """They have many ties, and every kind of number."""
    kinds = np.float32([0.0, -0.0, 1e-42, -1e-42, 1, -1, 2, 3, np.inf, -np.inf, np.nan, -np.nan])
    random = np.random.default_rng(0)
    return np.where(random.random(shape) < 0.5, random.choice(kinds, shape), random.normal(size=shape).astype("f"))


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(("size", "count"), [(1, 1), (5, 0), (16, 16), (17, 3), (300, 300), (257, 17), (8400, 2000)])
def test_top_k_breaks_ties_as_the_cpu_does(size, count, largest):
    for axis, shape in enumerate([(size, 3), (2, size)]):
        is_exact(graph_of(ops.TopK(axis, largest), real(*shape), integers(count)), scores(*shape))


@pytest.mark.parametrize("function", [Reduction.MAX, Reduction.MIN])
def test_the_first_extreme_or_nan_is_found(function):
    for axis, keep_dims in itertools.product(range(3), (False, True)):
        is_exact(graph_of(ops.ArgReduce(function, axis, keep_dims), real(3, 37, 5)), scores(3, 37, 5))


def test_scores_that_float16_makes_equal_are_ties():
    def block(builder, x):
        return builder.add(ops.TopK(0), builder.add(ops.Unary(UnaryFunction.SIGMOID), x), integers(3))

    is_exact(build(block, real(3, dtype=ElementType.FLOAT16)), np.float16([10, 11, 12]))


GATHERS = [
    *((ops.Gather(axis), shape) for axis in range(3) for shape in ((), (2, 5))),
    *((ops.GatherElements(axis), (3, 2, 3)) for axis in range(3)),
    *((ops.GatherNd(), (2, 3, depth)) for depth in (1, 2, 3)),
]


@pytest.mark.parametrize("dtype", [FLOAT32, ElementType.INT32])
@pytest.mark.parametrize(("op", "shape"), GATHERS, ids=str)
def test_gathers_with_indices_from_the_request(op, shape, dtype):
    def block(builder, x, indices):
        backwards = builder.add(ops.Slice((0, 2), (-1, -1)), x, integers(-1, -1), integers(-9, -9))
        return builder.add(op, x, indices), builder.add(op, backwards, indices)

    graph = build(block, real(3, 4, 6, dtype=dtype), whole(*shape))
    is_exact(graph, random_inputs(graph)[0], np.asarray(np.random.default_rng(0).integers(-3, 3, shape)))


@pytest.mark.parametrize(
    "op", [ops.Gather(0), ops.GatherElements(0), ops.GatherNd(), ops.Gather(0, wrap_negative=False)]
)
@pytest.mark.parametrize("index", [3, -4, 2**32, LOWEST])
def test_an_index_out_of_range_gets_the_cpu_s_error(op, index):
    graph = graph_of(op, real(3, 5), whole(2, 1))
    inputs = [random_inputs(graph)[0], np.array([[0], [index if op.wrap_negative else -1]])]
    messages = []
    for driver in ("opencl", "reference"):
        with pytest.raises(OperandError, match="out of range for a size of 3") as error:
            run(graph, inputs, driver)
        messages.append(str(error.value))
    assert messages[0] == messages[1]


def test_a_declined_run_keeps_its_inputs_and_does_not_harm_the_next():
    executable = opencl().prepare(graph_of(ops.Binary(BinaryFunction.MULTIPLY), whole(2), integers(2**20)))
    with pytest.raises(DeclinedError) as declined:
        executable.run(executable.run([np.array([1, 2])]))
    assert declined.value.inputs[0].tolist() == [2**20, 2**21]
    assert executable.run([np.array([3, -1])])[0].tolist() == [3 * 2**20, -(2**20)]


FUNCTIONS = ("add", "subtract", "multiply", "divide", "floor_divide", "modulo", "remainder", "maximum", "minimum")


@pytest.mark.parametrize(
    "op",
    [
        *(ops.Binary(BinaryFunction(name)) for name in (*FUNCTIONS, "and", "or", "xor")),
        *map(ops.Compare, ops.Comparison),
    ],
    ids=lambda op: op.label,
)
def test_integers_are_exact_past_what_a_float_holds(op):
    left = np.array([[2**24 + 1], [-(2**24) - 3], [0], [7], [-7], [80]])
    is_exact(graph_of(op, whole(6, 1), whole(5)), left, np.array([1, -1, 7, -3, 80]), precision="float16")


@pytest.mark.parametrize(
    ("name", "left", "right"),
    [
        ("add", HIGHEST, 1),
        ("subtract", LOWEST, 1),
        ("multiply", 2**16, 2**15),
        ("divide", LOWEST, -1),
        ("maximum", 2**40, 1),
    ],
)
def test_an_integer_past_32_bits_is_left_to_the_cpu(name, left, right):
    graph = graph_of(ops.Binary(BinaryFunction(name)), whole(1), whole(1))
    inputs = [np.array([left]), np.array([right])]
    is_declined(graph, *inputs)
    assert_close(run(graph, inputs, "opencl"), run(graph, inputs), 0)


def test_a_division_by_zero_gets_the_cpu_s_error():
    graph = graph_of(ops.Binary(BinaryFunction.MODULO), whole(1), whole(1))
    with pytest.raises(OperandError, match="divided by zero"):
        run(graph, [np.array([1]), np.array([0])], "opencl")


def cast(source, target):
    return build(lambda builder, x: builder.convert(x, target), real(2, dtype=source))


def test_a_cast_is_exact_or_declined():
    is_exact(cast(FLOAT32, INT64), np.float32([-2.9, 2**30]))
    is_exact(cast(INT64, FLOAT32), np.array([-3, 2**24 + 3]))
    is_exact(cast(INT64, ElementType.BOOL), np.array([0, 10**6]), precision="float16")
    for value in (np.nan, np.inf, 2**31):
        is_declined(cast(FLOAT32, INT64), np.float32([0, value]))
    is_declined(cast(FLOAT32, INT64), np.float32([0, 2049]), precision="float16")
    is_declined(cast(INT64, FLOAT32), np.array([0, 2049]), precision="float16")


@pytest.mark.parametrize(
    ("op", "operands", "reason"),
    [
        (ops.Binary(BinaryFunction.MINIMUM), (whole(2), integers(2**40)), "a constant does not fit 32 bits"),
        (ops.Binary(BinaryFunction.POWER), (whole(2), whole(2)), "it has no power of int64"),
        (ops.Pad(2.0**40), (whole(2), integers(1, 1)), "its value does not fit 32 bits"),
        (ops.TopK(0), (whole(2), integers(1)), "it has no top_k of int64"),
        (ops.Gather(0), (Tensor.constant(np.zeros((2**20 + 1, 4), "f")), whole(2)), "it would have to hold a table"),
    ],
)
def test_what_stays_on_the_cpu(op, operands, reason):
    assert opencl().refusals(graph_of(op, *operands))[0].startswith(reason)


@pytest.mark.parametrize("outside", sampling.SamplePadding)
@pytest.mark.parametrize("kernel", [sampling.LINEAR, None])
def test_grid_sampling_as_the_readers_spell_it(kernel, outside):
    graph = build(
        lambda builder, x, grid: sampling.grid_sample(builder, x, grid, kernel, outside, align_corners=False),
        real(2, 5, 4, 3),
        real(2, 3, 2, 2),
    )
    driver, inputs = opencl(), random_inputs(graph)
    assert not any(driver.refusals(graph))
    assert_close(driver.prepare(graph).run(inputs), run(graph, inputs), 1e-5)


def test_the_head_of_a_detector_that_needs_no_suppression():
    def head(builder, boxes, classes):
        best = builder.add(ops.TopK(1), builder.add(ops.Reduce(Reduction.MAX, (2,), True), classes), integers(10))
        kept = builder.add(ops.GatherElements(1), classes, builder.broadcast(best, [1, 10, 7]))
        pairs = builder.add(ops.TopK(1), builder.reshape(kept, [1, 70, 1]), integers(10))
        rows = builder.add(
            ops.GatherElements(1), best, builder.add(ops.Binary(BinaryFunction.DIVIDE), pairs, integers(7))
        )
        labels = builder.convert(builder.add(ops.Binary(BinaryFunction.MODULO), pairs, integers(7)), FLOAT32)
        return builder.add(
            ops.Concat(2), builder.add(ops.GatherElements(1), boxes, builder.broadcast(rows, [1, 10, 4])), labels
        )

    graph = build(head, real(1, 50, 4), real(1, 50, 7))
    is_exact(graph, *random_inputs(graph))
