"""Elementwise operations of floats, integers and truths, alone and in chains."""

import itertools
import math

import numpy as np
import pytest

from inferd.graph import ElementType, OperandError, ops
from inferd.graph.ops import BinaryFunction, UnaryFunction
from support.graphs import build, constant, real
from support.resizable import check_requests, check_sizes, graph_of, kernels_of, reference_of, resizable

pytestmark = pytest.mark.usefixtures("each_build")

FLOAT, BOOL = ElementType.FLOAT32, ElementType.BOOL
INTEGERS = [ElementType(name) for name in ("int64", "int32", "int16", "int8", "uint8")]
DIVISIONS = ("divide", "floor_divide", "modulo", "remainder")
TINY, HUGE = np.finfo(np.float32).tiny, np.finfo(np.float32).max
EDGES = np.float32([0, 1e-45, 1e-39, TINY, 0.5, 1, 1.5, 2.5, 3, 88.7, 89, 2**24 - 1, 1e20, HUGE, np.inf, np.nan])
EDGES = np.concatenate([EDGES, -EDGES])
#: Floats of every sign and exponent, and more of those that models compute with.
SAMPLES = np.concatenate(
    [np.arange(0, 2**32, 214_741, np.uint32).view(np.float32), np.linspace(-20, 20, 20_001, dtype=np.float32), EDGES]
)
erfc = np.vectorize(math.erfc)
#: Each function in float64, its greatest error in units of the last place, and an absolute error that is also allowed.
FUNCTIONS = {
    "sqrt": (np.sqrt, 0.5, 0),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 2, 0),
    "exp": (np.exp, 3, TINY),
    "log": (np.log, 3, 0),
    "expm1": (np.expm1, 5, 0),
    "softplus": (lambda x: np.logaddexp(x, 0), 5, TINY),
    "sin": (np.sin, 3, 1e-10),
    "cos": (np.cos, 3, 1e-10),
    "tanh": (np.tanh, 5, 0),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 4, TINY),
    "elu": (lambda x: np.where(x < 0, 0.5 * np.expm1(x), x), 5, 0),
    "erf": (np.vectorize(math.erf), 6, 0),
    "gelu": (lambda x: x * erfc(-x / math.sqrt(2)) / 2, 4, 3e-7),
    "gelu_tanh": (lambda x: x / (1 + np.exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))), 4, 1e-7),
    "hard_swish": (lambda x: x * np.clip(x / 6 + 0.5, 0, 1), 2, 2e-7),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_accuracy_over_the_whole_range(name):
    function, units, floor = FUNCTIONS[name]
    (got,) = resizable(graph_of(ops.Unary(UnaryFunction(name), 0.5), real(None))).run([SAMPLES])
    with np.errstate(all="ignore"):
        exact = function(SAMPLES.astype(np.float64))
        rounded = exact.astype(np.float32)
        is_finite = np.isfinite(rounded)
        last_place = np.spacing(np.minimum(abs(rounded), HUGE / 1.5)).astype(np.float64)
        errors = ((abs(got - exact) - floor) / last_place)[is_finite]
    np.testing.assert_array_equal(got[~is_finite], rounded[~is_finite])
    assert errors.max() <= units, SAMPLES[is_finite][errors.argmax()]


def check_equal(graph, inputs):
    program = resizable(graph)
    np.testing.assert_array_equal(program.run(inputs), reference_of(graph)(inputs), strict=True)
    assert kernels_of(program) == ["elementwise"]


def edges_of(dtype):
    if dtype in (FLOAT, BOOL):
        return EDGES if dtype is FLOAT else np.array([False, True])
    low, high = dtype.limits
    return np.array([x for x in (low, low + 1, -7, -2, -1, 0, 1, 2, 7, high - 1, high) if x >= low], dtype.numpy)


def operations_of(dtype):
    """Those whose result is exact."""
    unary, binary = ["abs", "negate", "square", "sign"], ["add", "subtract", "multiply", "maximum", "minimum"]
    if dtype is FLOAT:
        unary += ["ceil", "floor", "round", "trunc", "leaky_relu"]
        binary += ["divide", "prelu"]
    else:
        unary = ["not", *unary * (dtype is not BOOL)]
        binary = ["and", "or", "xor", *(*binary, *DIVISIONS) * (dtype is not BOOL)]
    yield from (ops.Unary(UnaryFunction(name), 0.25) for name in unary)
    yield from (ops.Binary(BinaryFunction(name)) for name in binary)
    yield from map(ops.Compare, ops.Comparison)
    if dtype is FLOAT:
        yield ops.Clamp((-1.0, 2.0))
        yield from (ops.Binary(BinaryFunction(name), activation=(-1.0, 2.0)) for name in binary)


@pytest.mark.parametrize("dtype", [FLOAT, BOOL, *INTEGERS])
def test_every_pair_of_edges(dtype):
    values = edges_of(dtype)
    for op in operations_of(dtype):
        if isinstance(op, ops.Unary | ops.Clamp):
            check_equal(graph_of(op, real(None, dtype=dtype)), [values])
            continue
        right = values[values != 0] if dtype.is_integer and op.label in DIVISIONS else values
        check_equal(graph_of(op, real(None, 1, dtype=dtype), real(None, dtype=dtype)), [values[:, None], right])
    where = graph_of(ops.Where(), real(2, 1, 1, dtype=BOOL), real(None, 1, dtype=dtype), real(None, dtype=dtype))
    check_equal(where, [np.array([[[True]], [[False]]]), values[:, None], values])


def test_powers_of_edges():
    graph, inputs = graph_of(ops.Binary(BinaryFunction.POWER), real(None, 1), real(None)), [EDGES[:, None], EDGES]
    np.testing.assert_allclose(resizable(graph).run(inputs), reference_of(graph)(inputs), rtol=3e-7, atol=2e-45)


@pytest.mark.parametrize("source", [FLOAT, BOOL, *INTEGERS, ElementType.INT4, ElementType.UINT4])
def test_conversions(source):
    for target in {FLOAT, BOOL, *INTEGERS} - {source}:
        values = edges_of(source)
        if source is FLOAT and target.is_integer:  # what a type cannot hold is not defined
            values = values[(values > target.limits[0] - 1.0) & (values < target.limits[1] + 1.0)]
        check_equal(build(lambda builder, x, to=target: builder.convert(x, to), real(None, dtype=source)), [values])


def test_integers_wrap_within_a_chain():
    def chain(builder, x):
        wrapped = builder.binary(BinaryFunction.MULTIPLY, x, 100)
        return builder.convert(builder.binary(BinaryFunction.MAXIMUM, wrapped, 3), FLOAT)

    for dtype in INTEGERS:
        check_equal(build(chain, real(None, dtype=dtype)), [edges_of(dtype)])


@pytest.mark.parametrize("name", DIVISIONS)
def test_a_division_by_zero_is_blamed_on_its_own_node(name):
    def chain(builder, x, y):
        return builder.unary(UnaryFunction.NEGATE, builder.binary(BinaryFunction(name), x, y))

    graph = build(chain, real(None, dtype=INTEGERS[1]), real(None, dtype=INTEGERS[1]))
    program, x = resizable(graph, threads=2), np.arange(-50_000, 1, dtype=np.int32)
    with pytest.raises(OperandError, match=f"^{name}.*an integer is divided by zero"):
        program.run([x, x])
    assert (program.run([x[:-1], x[:-1]])[0] == -("divide" in name)).all()


@pytest.mark.parametrize("dtype", [FLOAT, ElementType.INT16])
def test_free_sizes_that_turn_out_to_be_one(dtype):
    def chain(builder, x, y):
        larger = builder.binary(BinaryFunction.MAXIMUM, builder.unary(UnaryFunction.NEGATE, x), y)
        return builder.binary(BinaryFunction.SUBTRACT, larger, x)

    graph = build(chain, *(real(None, None, None, dtype=dtype) for _ in range(2)))
    series = [
        [size if is_whole else 1 for size, is_whole in zip(shape * 2, pattern, strict=True)]
        for shape in ((2, 37, 19), (3, 2, 1100), (2, 0, 5))
        for pattern in list(itertools.product([False, True], repeat=6))[:: 1 if shape[2] == 19 else 5]
    ]
    check_sizes(graph, series, threads=2)


def test_a_chain_with_more_operations_and_operands_than_one_stage_holds():
    def chain(builder, *inputs):
        total = inputs[0]
        for x in inputs * 3:
            total = builder.binary(BinaryFunction.MAXIMUM, builder.unary(UnaryFunction.ABS, x), total)
            total = builder.binary(BinaryFunction.SUBTRACT, total, constant(3))
        return total

    program = check_sizes(build(chain, *(real(None, 3) for _ in range(10))), [4, 1, 300])
    assert 1 < len(kernels_of(program)) < 20


def test_strided_operands():
    def chain(builder, x):
        turned, backwards = builder.transpose(x, (1, 0)), builder.slice(x, 1, -1, -999, -1)
        both = builder.binary(BinaryFunction.SUBTRACT, turned, backwards)
        return both, builder.unary(UnaryFunction.ABS, builder.slice(x, 1, 1, 999, 3))

    for dtype in (FLOAT, *INTEGERS[:2]):
        check_sizes(build(chain, real(None, None, dtype=dtype)), [5, 1, 70, 0])


def test_inputs_may_have_any_strides():
    x = constant(200, 300).value
    graph = graph_of(ops.Unary(UnaryFunction.NEGATE), real(None, None))
    check_requests(graph, [[x], [x.T], [x[::-1, ::2]], [np.broadcast_to(x[0], x.shape)], [x]])
