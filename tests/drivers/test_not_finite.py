"""NaN and infinities come out of every driver as they come out of the reference driver."""

import numpy as np
import pytest

from inferd.formats.composites.control import scan
from inferd.formats.composites.expression import Expr
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.ops import Reduction, UnaryFunction
from inferd.registry import REFERENCE
from inferd_xnnpack.passes.guards import guard
from support.driver_cases import DRIVERS, HALF, Case, all_cases
from support.graphs import build, constant, executor_of, integers, random_inputs, real, run
from support.models import assert_close

ODD_VALUES = (np.nan, -np.nan, np.inf, -np.inf)


def float_cases():
    """One for each operation and type, of those that take and give floats."""
    cases = {}
    for case in all_cases():
        x = case.operands[0]
        if x.dtype.is_float and not (
            x.is_constant or case.encoding or 0 in x.shape or isinstance(case.op, ops.Fourier)
        ):
            cases.setdefault((case.op, x.dtype), case)
    return [case for case in cases.values() if not (isinstance(case.op, ops.Reduce) and len(case.op.axes) != 1)]


@pytest.mark.parametrize(
    ("case", "driver"),
    [(case, driver) for case in float_cases() for driver in DRIVERS if driver not in case.refused_by],
    ids=str,
)
def test_each_operation(case, driver):
    """The first element is in a kernel's vector loop, and the last one in its tail."""
    graph = case.graph()
    ours, reference = (executor_of(graph, threads=1, drivers=(name,)) for name in (driver, REFERENCE))
    for operand, position, value in np.ndindex(len(graph.inputs), 2, len(ODD_VALUES)):
        inputs = random_inputs(graph)
        if not inputs[operand].size:
            continue
        inputs[operand].flat[-position] = ODD_VALUES[value]
        (got,), (want,) = ours.run("forward", inputs), reference.run("forward", inputs)
        np.testing.assert_array_equal(np.isnan(got), np.isnan(want))


@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize(("kind", "taps"), [(ops.Conv, 1), (ops.Conv, 2), (ops.ConvTranspose, 2)])
@pytest.mark.parametrize(("group_inputs", "group_outputs"), [(1, 2), (3, 8), (4, 4), (4, 8), (5, 11)])
def test_an_infinity_stays_in_its_group_of_a_convolution(group_inputs, group_outputs, kind, taps, driver):
    """Image i has an infinity in channel i. The groups' sizes do and do not fill a kernel's vectors."""
    groups = 3
    channels = groups * group_inputs
    operands = real(channels, 2, 2, channels), constant(groups * group_outputs, taps, taps, group_inputs)
    graph = Case(kind(groups=groups), operands).graph()
    (x,) = random_inputs(graph)
    for channel in range(channels):
        x[channel, :, :, channel] = np.inf
    (got,), (want,) = run(graph, [x], driver), run(graph, [x])
    spoilt = np.arange(channels)[:, None] // group_inputs == np.arange(groups * group_outputs) // group_outputs
    np.testing.assert_array_equal(~np.isfinite(got), np.broadcast_to(spoilt[:, None, None], got.shape))
    assert_close([got[np.isfinite(want)]], [want[np.isfinite(want)]], 1e-5)


def graph_of(function, *inputs):
    return build(lambda builder, *xs: function(*(Expr(builder, x) for x in xs)).tensor, *inputs)


def total(x):
    return x.reduce(Reduction.SUM, [1], keep_dims=True)


#: Each makes a NaN of the first row, where the request has none.
SOURCES = {
    "a negative root": (lambda x: x.apply(UnaryFunction.SQRT), -1),
    "a negative reciprocal root": (lambda x: x.apply(UnaryFunction.RSQRT), -1),
    "zero by zero": (lambda x: x / abs(x), 0),
    "zero by its norm": (lambda x: x / total(x.apply(UnaryFunction.SQUARE)).apply(UnaryFunction.SQRT), 0),
    "zero times its reciprocal": (lambda x: x * (1 / x), 0),
    "a difference of infinities": (lambda x: x - total(x), np.inf),
    "a difference of powers": (lambda x: x.apply(UnaryFunction.EXP) - (x + 1).apply(UnaryFunction.EXP), 200),
    "an infinite constant": (lambda x: x * np.inf, 0),
    "a row that is all masked": (lambda x: x.add(ops.Softmax(1)), -np.inf),
    "a layer of infinities": (lambda x: x.add(ops.FullyConnected(), constant(9, 9)), np.inf),
    "a fused activation": (lambda x: x.add(ops.Binary(ops.BinaryFunction.DIVIDE, activation=(0, 6)), abs(x)), 0),
}


@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize("dtype", [ElementType.FLOAT32, HALF])
@pytest.mark.parametrize("source", SOURCES)
def test_a_nan_that_arises_inside_is_kept(source, dtype, driver):
    function, cause = SOURCES[source]
    graph = graph_of(lambda x: function(x).minimum(1).reduce(Reduction.MAX, [1]), real(2, 9, dtype=dtype))
    executor = executor_of(graph, drivers=(driver,))
    for first in (cause, 2):
        x = np.array([[first] * 9, [3] * 9], dtype.numpy)
        (want,) = run(graph, [x])
        assert np.isnan(want).tolist() == [first == cause, False]
        assert_close(executor.run("forward", [x]), [want], 1e-2)


def from_table(x):
    """A table that is too large to be scanned."""
    table = np.ones((10_000, 9), np.float32)
    table[7] = np.nan
    return Expr(x.builder, Tensor.constant(table)).add(ops.Gather(0), x.take(1, 0).to(ElementType.INT64))


#: The same for what only XNNPACK's driver takes.
OWN_SOURCES = {
    "a negative logarithm": (lambda x: x.apply(UnaryFunction.LOG), -1),
    "a root as a power": (lambda x: x.add(ops.Binary(ops.BinaryFunction.POWER), constant()), -1),
    "the sine of infinity": (lambda x: x.apply(UnaryFunction.SIN), np.inf),
    "the GELU of minus infinity": (lambda x: x.apply(UnaryFunction.GELU), -np.inf),
    "a difference of expm1": (lambda x: x.apply(UnaryFunction.EXPM1) - (x + 1).apply(UnaryFunction.EXPM1), 200),
    "a product that overflows": (lambda x: x.add(ops.Cumulative(Reduction.PRODUCT, 1)) * 0, 1e9),
    "a choice": (lambda x: Expr(x.builder, Tensor.constant(np.float32(np.nan))).where(x < 0, x), -1),
    "a row of a table": (from_table, 7),
    "bits": (lambda x: (x.to(ElementType.INT32) * 2**22).add(ops.Bitcast(ElementType.FLOAT32)), -1),
    "an RMS norm with no epsilon": (lambda x: x.add(ops.RmsNorm(0), constant(9)), 0),
    "a layer norm with no epsilon": (lambda x: (x * constant(9)).add(ops.LayerNorm(1, 0), constant(9), constant(9)), 0),
}


@pytest.mark.parametrize("source", OWN_SOURCES)
def test_a_nan_from_our_own_kernels_never_reaches_xnnpacks(source):
    function, cause = OWN_SOURCES[source]
    graph = graph_of(lambda x: function(x).reduce(Reduction.MAX, [1]), real(None, 9))
    executor = executor_of(graph, drivers=("xnnpack",))
    for first in (cause, 2):
        x = np.float32([[first] * 9, [3] * 9])
        (want,) = run(graph, [x])
        assert np.isnan(want).tolist() == [first == cause, False]
        assert_close(executor.run("forward", [x]), [want], 1e-5)
        # This processor's kernel might have kept the NaN.
        assert (REFERENCE in executor.seconds) == (first == cause)


@pytest.mark.parametrize("value", ODD_VALUES)
def test_a_fourier_transform_spoils_each_frequency_of_one_row(value):
    """Which of a frequency's two parts are spoilt depends on the order of the sums."""
    graph = graph_of(lambda x: x.add(ops.Fourier()), real(3, 12, 2))
    for position in range(24):
        (x,) = random_inputs(graph)
        x[1].flat[position] = value
        is_finite = np.isfinite(run(graph, [x], "xnnpack")[0]).all(2)
        assert is_finite.tolist() == [[True] * 12, [False] * 12, [True] * 12]


@pytest.mark.parametrize("dtype", [ElementType.FLOAT32, HALF])
def test_masks_stay_on_xnnpack_and_a_nan_leaves_it_for_one_run(dtype):
    def model(x, mask):
        attended = x.add(ops.Attention(1, zero_empty_rows=True), x, x, mask)
        largest = (attended + mask).reduce(Reduction.MAX, [1], keep_dims=True).maximum(-5)
        shares = (largest + (-mask).minimum(1)).add(ops.Softmax(1))
        padded = shares.reshape([1, 3, 3, 1]).add(ops.Pad(-np.inf), integers(0, 1, 1, 0, 0, 0, 0, 0))
        return padded.add(ops.MaxPool((2, 2))).add(ops.Conv(), constant(2, 1, 1, 1))

    graph = graph_of(model, real(3, 3, dtype=dtype), real(3, 3, dtype=dtype))
    executor, (x, _) = executor_of(graph), random_inputs(graph)
    mask = np.array([[0, -np.inf, np.finfo(dtype.numpy).min], [-np.inf] * 3, [0] * 3], dtype.numpy)
    for value, drivers in ((x, {"xnnpack"}), (x * np.nan, {"xnnpack", REFERENCE}), (x, {"xnnpack"})):
        assert_close(executor.run("forward", [value, mask]), run(graph, [value, mask]), 1e-2)
        assert executor.seconds.keys() == drivers


def test_an_ordinary_network_has_only_its_input_checked():
    def model(x):
        y = x.transpose((1, 0)).add(ops.FullyConnected(activation=(0, 6)), constant(8, 8))
        y = y / (y.apply(UnaryFunction.SQUARE).reduce(Reduction.MEAN, [1], True) + 1e-6).apply(UnaryFunction.SQRT)
        return (y * y.apply(UnaryFunction.SIGMOID)).add(ops.FullyConnected(), constant(8, 8)).add(ops.Softmax(1))

    graph = graph_of(model, real(8, 8))
    assert tuple(guard(graph).checks) == graph.inputs


@pytest.mark.parametrize("rows", [2, 20_000], ids=["copied", "read in place"])
def test_a_declined_run_may_have_overwritten_its_input(rows):
    graph = graph_of(lambda x: (x - 3).apply(UnaryFunction.SQRT).maximum(0), real(rows, 4))
    executor = executor_of(graph)
    values = [np.tile(np.float32([7, 19, 52, 12]), (rows, 1))]
    for _ in range(3):
        want = run(graph, values)
        assert_close(values := executor.run("forward", values), want, 1e-6)
    assert np.isnan(values[0]).any()


def test_a_nan_in_one_turn_of_a_scan_reaches_the_later_turns():
    def recurrence(builder, x):
        def turn(inner, values):
            return [Expr(inner, values[0]).maximum(Expr(inner, values[1])).tensor] * 2

        return tuple(scan(builder, [constant(4)], [x], turn))

    graph = build(recurrence, real(5, 4))
    (x,) = random_inputs(graph)
    x[2, 1] = np.nan
    last, each = executor_of(graph).run("forward", [x])
    assert np.isnan(each[:, 1]).tolist() == [False, False, True, True, True]
    assert_close([last, each], run(graph, [x]), 0)


def test_a_constant_nan_is_kept():
    graph = graph_of(lambda x: x.maximum(Expr(x.builder, Tensor.constant(np.float32([np.nan, 0])))), real(2))
    assert_close(run(graph, [np.float32([1, 1])], "xnnpack"), [np.float32([np.nan, 1])], 0)
