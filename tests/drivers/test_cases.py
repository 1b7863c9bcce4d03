"""Every driver against the reference driver."""

import itertools

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from inferd.graph import ElementType, OperandError, Tensor, ops
from inferd.graph.ops import BinaryFunction, Reduction, UnaryFunction, Window
from inferd.registry import REFERENCE
from support.driver_cases import DRIVERS, HALF, Case, all_cases, grid
from support.graphs import build, constant, executor_of, quantized, real, run


@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize("case", list(all_cases()), ids=str)
def test_case(case, driver):
    case.check(driver)


@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize(("dtype", "large"), [(ElementType.FLOAT32, 1.7e9), (HALF, 6e4)])
@pytest.mark.parametrize("function", sorted(set(UnaryFunction) - {UnaryFunction.NOT}))
def test_the_edges_of_a_function(function, dtype, large, driver):
    graph = build(lambda builder, x: builder.add(ops.Unary(function, 0.5), x), real(1, dtype=dtype))
    executor = executor_of(graph, drivers=(driver, REFERENCE))
    # One at a time, since a driver may decline a whole run for one of them.
    for x in np.array([0, np.inf, -np.inf, np.nan, large, -large, 100, -100], dtype.numpy)[:, None]:
        (got,), (want,) = executor.run("forward", [x]), run(graph, [x])
        np.testing.assert_allclose(got, want, rtol=2e-3 if dtype is HALF else 1e-5, atol=1e-6)


@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize("op", [ops.AveragePool((7, 7)), ops.Reduce(Reduction.MEAN, (1, 2), keep_dims=True)])
def test_a_half_precision_mean_survives_a_sum_that_would_not(op, driver):
    graph = build(lambda builder, x: builder.add(op, x), real(1, 7, 7, 1, dtype=HALF))
    assert run(graph, [np.full((1, 7, 7, 1), 1500, np.float16)], driver)[0].item() == 1500


@pytest.mark.parametrize("driver", [*DRIVERS, REFERENCE])
@pytest.mark.parametrize("dtype", [ElementType.FLOAT32, HALF])
def test_only_a_row_that_is_all_masked_gives_zeros(driver, dtype):
    lowest, masked = np.finfo(dtype.numpy).min, -np.inf
    rows = np.array([[masked, masked], [lowest, lowest], [0, masked], [-lowest, 0], [lowest, masked]], dtype.numpy)
    want = [[0, 0], [0.5, 0.5], [1, 0], [1, 0], [1, 0]]
    zeros, identity = (Tensor.constant(x.astype(dtype.numpy)) for x in (np.zeros((5, 1)), np.eye(2)))

    def both(builder, x):
        keys = builder.slice(zeros, 0, 0, 2)
        return builder.add(ops.Softmax(1, True), x), builder.add(ops.Attention(1, True), zeros, keys, identity, x)

    assert [y.tolist() for y in run(build(both, real(5, 2, dtype=dtype)), [rows], driver)] == [want, want]


ON_GRIDS = [
    *(ops.Unary(UnaryFunction(name), 0.3) for name in ("leaky_relu", "hard_swish", "sigmoid", "abs", "square", "elu")),
    *(ops.Binary(BinaryFunction(name)) for name in ("add", "subtract", "multiply", "maximum", "prelu")),
    *(ops.Reduce(function, (1, 2)) for function in (Reduction.MEAN, Reduction.SUM, Reduction.MAX)),
    *(ops.Clamp((0.0, 6.0)), ops.Convert(), ops.MaxPool((2, 2)), ops.AveragePool((2, 2))),
]


@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize("dtype", [ElementType.INT8, ElementType.UINT8])
@pytest.mark.parametrize("op", ON_GRIDS, ids=lambda op: op.label)
def test_scales_that_are_far_apart(op, dtype, driver):
    middle = sum(dtype.limits) // 2
    for scale, result_scale in itertools.product((1e-5, 0.003, 0.01, 2, 500), repeat=2):
        x = quantized(2, 4, 3, 5, scale=scale, zero_point=middle + 9, dtype=dtype)
        operands = (x, x.with_shape(x.shape)) if isinstance(op, ops.Binary) else (x,)
        Case(op, operands, grid(result_scale, middle - 20, dtype)).check(driver)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@pytest.mark.parametrize("driver", DRIVERS)
@settings(max_examples=400)
@given(
    kind=st.sampled_from([ops.Conv, ops.ConvTranspose, ops.MaxPool, ops.AveragePool]),
    size=pairs(1, 9),
    kernel=pairs(1, 4),
    window=st.builds(Window, pairs(1, 3), pairs(1, 2), st.tuples(pairs(0, 2), pairs(0, 2)), st.sampled_from(ops.Fit)),
    channels=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3)),
    option=st.booleans(),
)
def test_any_geometry(driver, kind, size, kernel, window, channels, option):
    groups, inner, outer = channels
    x, refused_by = real(2, *size, groups * inner), ()
    if issubclass(kind, ops.Pool):
        window = Window(window.strides, padding=window.padding, fit=window.fit)
        op, operands = kind(kernel, window, *[option] * (kind is ops.AveragePool)), (x,)
        refused_by = ("xnnpack",) * (kernel == (1, 1))
    else:
        if kind is ops.ConvTranspose:
            extra = tuple((stride - 1) * option for stride in window.strides)
            op = kind(Window(window.strides, window.dilations, window.padding), groups, extra)
        else:
            op = kind(window, groups)
        operands = (x, constant(groups * outer, *kernel, inner), constant(groups * outer))
    try:
        op.infer(*operands)
    except OperandError:
        reject()
    Case(op, operands, refused_by=refused_by).check(driver)
