"""Float16 models whose values pass 65504 on the way, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

from inferd.compiler.compiler import Compiler
from inferd.config import ModelSettings
from inferd.files import ModelFiles
from support.models import assert_close, load
from support.onnx_graphs import assert_answers, each_executor, ints, noise, one_node, onnx_runtime, parsed, saved

HALF = np.float16
#: The square of its outlier is ten times the largest float16.
ROWS = noise(2, 4, 32, dtype=HALF)
ROWS[0, 1, 5] = 800
CONSTANTS = {
    "zero": HALF(0),
    "half": HALF(0.5),
    "one": HALF(1),
    "two": HALF(2),
    "three": HALF(3),
    "large": HALF(1000),
    "small": HALF(1e-3),
    "epsilon": HALF(1e-5),
    "gain": noise(32, dtype=HALF),
    "matrix": noise(32, 32, dtype=HALF),
    "last": ints(-1),
    "flat": ints(-1, 32),
}
RMS_NORM = "q = Pow(v, two) m = ReduceMean(q, last) e = Add(m, epsilon) r = Sqrt(e) n = Div(v, r) y = Mul(n, gain)"


def model_of(body, x="float16[2, 4, 32]", y="", **constants):
    model = parsed(f"g ({x} x) => ({y} y) {{ {body} }}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in (CONSTANTS | constants).items()
    )
    return model


def operations(folder, model, shape):
    """By driver."""
    plan = load(saved(folder, model)).report("forward", [shape])
    return {(step.driver, placement.operation) for step in plan for placement in step.placements}


CHAINS = {
    "rms norm": f"v = Identity(x) {RMS_NORM}",
    "residual": "a = Mul(x, large) b = Add(a, a) c = LayerNormalization(b, gain) y = Add(c, one)",
    "residual before a cast": "a = Mul(x, large) b = Add(a, a) y = Cast <to = 1> (b)",
    "sum of squares": "a = Mul(x, x) b = ReduceSum(a, last) y = Sqrt(b)",
    "underflow": "a = Mul(x, epsilon) b = Mul(a, epsilon) c = Div(b, epsilon) y = Div(c, epsilon)",
    "reshape": "a = Mul(x, x) b = Reshape(a, flat) y = Sqrt(b)",
    "transpose": "a = Mul(x, x) b = Transpose(a) y = Sqrt(b)",
    "concat": "a = Mul(x, x) b = Abs(x) c = Concat <axis = 1> (a, b) y = Sqrt(c)",
    "clip": "a = Mul(x, x) b = Clip(a, zero) y = Sqrt(b)",
    "clip as the output": "a = Mul(x, x) y = Clip(a, zero)",
    "overflow as the output": "y = Mul(x, x)",
    "overflow that is asked for": "a = Mul(x, x) y = IsInf(a)",
    "cast to integers": "a = Mul(x, x) y = Cast <to = 6> (a)",
    "where": "a = Mul(x, x) c = Greater(x, zero) b = Where(c, a, one) y = Sqrt(b)",
    "layer": "a = Mul(x, large) b = MatMul(a, matrix) y = Mul(b, small)",
    "scores": "t = Transpose <perm = [0, 2, 1]> (x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x)",
    "constants": "a = Mul(large, large) b = Mul(x, a) c = Mul(b, small) y = Mul(c, small)",
    "inside a branch": f"""s = ReduceMax <keepdims = 0> (x) c = Greater(s, zero) y = If (c) <
        then_branch = a () => (float16[2, 4, 32] z) {{ v = Identity(x) {RMS_NORM.replace("y =", "z =")} }},
        else_branch = b () => (float16[2, 4, 32] w) {{ w = Identity(x) }}>""",
    "inside a scan": f"""y = Scan (x) <num_scan_inputs = 1,
        body = a (float16[4, 32] v) => (float16[4, 32] z) {{ {RMS_NORM.replace("y =", "z =")} }}>""",
}


@pytest.mark.parametrize("name", CHAINS)
def test_chains_keep_float32(name, tmp_path):
    assert_answers(tmp_path, model_of(CHAINS[name]), [[ROWS]])


def test_a_chain_with_free_sizes(tmp_path):
    assert_answers(tmp_path, model_of(CHAINS["rms norm"], "float16[N, T, 32]"), [[ROWS], [ROWS[:1, :3]]])


def test_a_chain_whose_rank_depends_on_the_request(tmp_path):
    model = model_of(f"v = Squeeze(x) {RMS_NORM.replace('y =', 'z =')} y = Reshape(z, flat)", "float16[N, 4, 32]")
    assert_answers(tmp_path, model, [[ROWS], [ROWS[:1]]])


@pytest.mark.parametrize(
    "rest",
    [
        "y = Cast <to = 1> (h)",
        "r = Reshape(h, last) y = Cast <to = 1> (r)",
        "r = Mul(h, small) y = Cast <to = 1> (r)",
        "y = IsInf(h)",
    ],
)
def test_a_cast_rounds_unless_arithmetic_reads_it(rest, tmp_path):
    model, x = model_of(f"h = Cast <to = 10> (x) {rest}", "float[3]"), np.float32([1e5, 1.0001, 2049])
    (want,) = onnx_runtime(model)([x])
    for executor in each_executor(tmp_path, model):
        np.testing.assert_array_equal(executor.run("forward", [x])[0], want)


#: The node, its input and its weights.
LARGE_LAYERS = [
    ("MatMul(a, w)", noise(2, 3, 320), noise(320, 256) / 16),
    ("Conv <pads = [1, 1, 1, 1]> (a, w, bias)", noise(2, 96, 5, 6), noise(96, 96, 3, 3) / 16),
    ("ConvTranspose <strides = [2, 2]> (a, w, bias)", noise(2, 96, 5, 6), noise(96, 96, 3, 3) / 16),
    ("Conv(a, w, bias)", noise(2, 700, 3, 2), noise(96, 700, 1, 1) / 16),
]


@pytest.mark.parametrize(("layer", "x", "weights"), LARGE_LAYERS, ids=["matmul", "conv", "transposed", "pointwise"])
def test_large_layers_keep_float16_weights_and_the_range_of_float32(layer, x, weights, tmp_path):
    declared = f"float16[N, {', '.join(map(str, x.shape[1:]))}]"
    body = f"a = Mul(x, large) b = {layer} y = Cast <to = 1> (b)"
    model = model_of(body, declared, w=weights.astype(HALF), bias=noise(96, dtype=HALF) * 100)
    theirs = onnx_runtime(model)
    for executor in each_executor(tmp_path, model):
        for scale in (0, 1e-3, 1e4):
            inputs = [(x * scale).astype(HALF)]
            assert_close(executor.run("forward", inputs), theirs(inputs), 2e-3)
    elsewhere = {operation for driver, operation in operations(tmp_path, model, x.shape) if driver != "xnnpack"}
    assert not elsewhere
    assert large_constants(tmp_path, model) == {"float16"}


@pytest.mark.parametrize("odd", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize(("layer", "x", "weights"), LARGE_LAYERS, ids=["matmul", "conv", "transposed", "pointwise"])
def test_a_value_that_is_not_finite_reaches_only_its_own_sums(layer, x, weights, odd, tmp_path):
    body = f"a = Identity(x) y = {layer}"
    model = model_of(body, f"float16{list(x.shape)}", w=weights.astype(HALF), bias=noise(96, dtype=HALF))
    x = x.astype(HALF)
    x.flat[0] = odd
    (want,) = onnx_runtime(model)([x])
    (got,) = load(saved(tmp_path, model), drivers=("reference",)).run("forward", [x])
    assert np.isfinite(want[0]).any()
    np.testing.assert_allclose(got, want, rtol=0, atol=2e-3 * abs(want[np.isfinite(want)]).max())


def large_constants(folder, model):
    """The types of those that the drivers are given."""
    graph = Compiler(ModelFiles(saved(folder, model)), ModelSettings()).model.methods["forward"].graph
    return {x.dtype for node in graph.nodes for x in node.inputs if x.is_constant and x.value.size > 10_000}


@pytest.mark.parametrize(
    "source",
    ["table = Identity(halves)", "table = Cast <to = 10> (singles)", "table = DequantizeLinear(bytes, small)"],
)
def test_a_tied_embedding_table_stays_in_float16(source, tmp_path):
    table = noise(3000, 32)
    model = model_of(
        f"{source} rows = Gather(table, x) a = Mul(rows, gain) t = Transpose(table) y = MatMul(a, t)",
        "int64[3]",
        halves=table.astype(HALF),
        singles=table,
        bytes=(table * 20).astype(np.int8),
    )
    assert large_constants(tmp_path, model) == {"float16"}
    assert_answers(tmp_path, model, [[ints(7, 0, 2999)]])


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize(
    ("kind", "opset", "shapes", "rest"),
    [
        ("Attention", 23, [(1, 2, 3, 8)] * 3, []),
        ("CenterCropPad", 18, [(5, 4)], [ints(3, 6)]),
        ("NegativeLogLikelihoodLoss", 13, [(3, 5)], [ints(4, 0, 2)]),
        ("SoftmaxCrossEntropyLoss", 13, [(3, 5)], [ints(4, 0, 2)]),
    ],
)
def test_functions_in_other_types(kind, opset, shapes, rest, dtype, tmp_path):
    operands = [noise(*shape, dtype=dtype) for shape in shapes]
    model, inputs = one_node(kind, *operands, *rest, opset=opset, given=len(shapes))
    assert_answers(tmp_path, model, [inputs])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize("opset", [9, 13, 18])
def test_mean_variance_normalization_in_other_types(opset, dtype, tmp_path):
    """Its old functions add a float32 number to any type, and ONNX Runtime's kernel is for float32 alone."""
    x = (noise(2, 3, 4, 4) * 30 + 300).astype(dtype)
    (want,) = onnx_runtime(one_node("MeanVarianceNormalization", x.astype(np.float32), opset=opset)[0])(
        [x.astype(np.float32)]
    )
    for executor in each_executor(tmp_path, one_node("MeanVarianceNormalization", x, opset=opset)[0]):
        assert_close(executor.run("forward", [x]), [want.astype(dtype)], max(ml_dtypes.finfo(dtype).eps, 1e-5))


@pytest.mark.parametrize(
    ("gate", "operation"),
    [
        ("a = Div(x, root) b = Erf(a)", "gelu"),
        ("p = Pow(x, three) q = Mul(p, cubic) r = Add(x, q) a = Mul(r, slope) b = Tanh(a)", "gelu_tanh"),
    ],
)
def test_gelu_with_float16_constants_is_recognised(gate, operation, tmp_path):
    constants = {"root": HALF(2**0.5), "cubic": HALF(0.044715), "slope": HALF((2 / np.pi) ** 0.5)}
    model = model_of(f"{gate} c = Add(b, one) d = Mul(x, c) y = Mul(d, half)", **constants)
    assert operations(tmp_path, model, ROWS.shape) == {("xnnpack", "convert"), ("xnnpack", operation)}
