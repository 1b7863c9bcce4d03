"""Which models are proved to keep their rows apart, and what is said of the others."""

import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from onnx import helper
from onnxruntime.quantization import quantize_dynamic

from inferd.formats.composites.expression import Expr
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.model import Method
from inferd.planning.batching import prove_batching
from inferd.planning.plan import Batching
from support.corpus import needs_corpus
from support.graphs import build, constant, method_of, real
from support.models import SHARED, load, onnx_model
from support.onnx_graphs import ints, noise, parsed, saved

CONSTANTS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    "first": ints(0),
    "second": ints(1),
    "last": ints(-1),
    "width": ints(3),
    "end": ints(2**31 - 1),
    "start": ints(-(2**31)),
    "heads": ints(-1, 2, 2),
    "split": ints(0, 2, 2, 2),
    "merged": ints(-1, 2, 4),
    "flat": ints(-1, 4),
    "thirds": ints(-1, 3),
    "before": ints(1, 0, 0, 0, 0, 0),
    "inside": ints(0, 1, 0, 0, 0, 2),
    "w": noise(4, 4),
    "table": noise(9, 2, 4),
    "three": noise(3, 2, 4),
    "token": noise(1, 1, 4),
    "gates": noise(2, 12, 4),
    "recurrence": noise(2, 12, 3),
    "gru_gates": noise(1, 9, 4),
    "gru_recurrence": noise(1, 9, 3),
}
ROW_COUNT = "rows = Shape <end = 1> (x) count = Squeeze (rows)"
ROW_NUMBERS = f"{ROW_COUNT} numbers = Range (zero, count, one)"
BRANCHES = "<then_branch = a () => (p) { p = Neg (x) }, else_branch = b () => (q) { q = Relu (x) }>"
BY_TIME = "t = Transpose <perm = [1, 0, 2]> (x)"


def loaded(folder, nodes, shape="n, 2, 4"):
    model = parsed(f"g (float[{shape}] x) => (y) {{ {nodes} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in CONSTANTS.items())
    return load(saved(folder, model), drivers=("reference",))


def traced(function, *inputs):
    graph = build(lambda builder, *tensors: function(*(Expr(builder, x) for x in tensors)).tensor, *inputs)
    return method_of(graph)


INDEPENDENT = {
    "dense layer": "h = MatMul (x, w) y = Softmax (h)",
    "flattened tokens": "f = Reshape (x, flat) h = Gemm (f, w) s = Shape (x) y = Reshape (h, s)",
    "flattened time": f"""{BY_TIME} f = Reshape (t, flat) h = Gemm (f, w) s = Shape (t) r = Reshape (h, s)
        y = Transpose <perm = [1, 0, 2]> (r)""",
    "class token": f"""{ROW_COUNT} s = Concat <axis = 0> (rows, second, second) c = Expand (token, s)
        y = Concat <axis = 1> (c, x)""",
    "tiled token": f"""{ROW_COUNT} s = Concat <axis = 0> (rows, second, second) c = Tile (token, s)
        y = Concat <axis = 1> (c, x)""",
    "local response norm": "y = LRN <size = 3> (x)",
    "zeros as first state": f"""{ROW_COUNT} {BY_TIME} s = Concat <axis = 0> (second, rows, width)
        h = ConstantOfShape (s) all = GRU <hidden_size = 3> (t, gru_gates, gru_recurrence, "", "", h)
        y = Transpose <perm = [2, 0, 1, 3]> (all)""",
    "whole slice": "y = Slice (x, first, end, first)",
    "padding": "y = Pad (x, inside)",
    "own best token": f"""{ROW_NUMBERS} m = ReduceSum <keepdims = 0> (x, last) best = ArgMax <axis = 1> (m)
        own = Unsqueeze (numbers, last) at = Concat <axis = 1> (own, best) y = GatherND (x, at)""",
    "scatter": "at = ArgMax <axis = 2> (x) m = ReduceMin (x, last) y = ScatterElements <axis = 2> (x, at, m)",
    "branch on a width": f"s = Shape <start = 1, end = 2> (x) c = Greater (s, one) y = If {BRANCHES} (c)",
    "lstm": f"""{BY_TIME} all = LSTM <hidden_size = 3, direction = "bidirectional"> (t, gates, recurrence)
        y = Transpose <perm = [2, 0, 1, 3]> (all)""",
    "gru with lengths": f"""{BY_TIME} m = ReduceSum <keepdims = 0> (x, last) best = ArgMax <axis = 1, keepdims = 0> (m)
        lengths = Cast <to = 6> (best)
        all, h = GRU <hidden_size = 3, direction = "reverse"> (t, gru_gates, gru_recurrence, "", lengths)
        y = Transpose <perm = [2, 0, 1, 3]> (all)""",
    "determinant": "t = Transpose <perm = [0, 2, 1]> (x) m = MatMul (x, t) y = Det (m)",
}


@pytest.mark.parametrize(("shape", "tokens"), [("n, 2, 4", 2), ("n, m, 4", 5)])
@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_proved(tmp_path, name, shape, tokens):
    executor = loaded(tmp_path, INDEPENDENT[name], shape)
    assert executor.description.batching["forward"].obstacle is None
    requests = [noise(1, tokens, 4), noise(2, tokens, 4) * 5]
    alone = [np.array(executor.run("forward", [x])[0]) for x in requests]
    np.testing.assert_allclose(
        executor.run("forward", [np.concatenate(requests)])[0], np.concatenate(alone), 1e-4, 1e-5
    )


def test_rows_are_followed_through_batch_times_heads(tmp_path):
    nodes = """s = Reshape (x, split) t = Transpose <perm = [0, 2, 1, 3]> (s) q = Reshape (t, heads)
        k = Transpose <perm = [0, 2, 1]> (q) scores = MatMul (q, k) shares = Softmax <axis = AXIS> (scores)
        mixed = MatMul (shares, q) y = Reshape (mixed, merged)"""
    assert loaded(tmp_path, nodes.replace("AXIS", "2")).description.batching["forward"].obstacle is None
    assert "softmax" in loaded(tmp_path, nodes.replace("AXIS", "0")).description.batching["forward"].obstacle


ACROSS, PAIRS = "works across the rows", "pairs the rows with"
DEPENDENT = {
    "mean": ("m = ReduceMean (x, first) y = Sub (x, m)", ACROSS),
    "norm": ("y = LayerNormalization <axis = 0> (x, token)", ACROSS),
    "running sum": ("y = CumSum (x, zero)", ACROSS),
    "first row": ("r = Gather (x, first) y = Add (x, r)", ACROSS),
    "rows as time": ("all = GRU <hidden_size = 3> (x, gru_gates, gru_recurrence) y = Neg (all)", "for steps in time"),
    "reversal": ("y = Slice (x, last, start, first, last)", "picks among the rows"),
    "shift": ("p = Pad (x, before) y = Slice (p, first, last, first)", "changes the number of rows"),
    "row count": (f"{ROW_COUNT} f = Cast <to = 1> (count) y = Div (x, f)", "the number of rows as a value"),
    "row numbers": (f"{ROW_NUMBERS} p = Gather (table, numbers) y = Add (x, p)", "a row's place in the batch"),
    "positions": (f"{ROW_COUNT} p = Slice (table, first, rows, first) y = Add (x, p)", "the number of rows as a value"),
    "window at the row count": (
        f"{ROW_COUNT} stop = Add (rows, second) p = Slice (x, rows, stop, last) y = Add (x, p)",
        "the number of rows as a value",
    ),
    "fixed constant": ("y = Add (x, three)", PAIRS),
    "all pairs": ("a = Unsqueeze (x, first) b = Unsqueeze (x, second) d = Sub (a, b) y = ReduceMax (d, second)", PAIRS),
    "regrouping": ("f = Reshape (x, thirds) h = Softmax (f) s = Shape (x) y = Reshape (h, s)", "may move elements"),
    "time for rows": (f"{BY_TIME} s = Shape (x) y = Reshape (t, s)", "may move elements"),
    "branch on values": (f"m = ReduceMax <keepdims = 0> (x) c = Cast <to = 9> (m) y = If {BRANCHES} (c)", ACROSS),
    "branch on row count": (f"{ROW_COUNT} c = Greater (count, one) y = If {BRANCHES} (c)", "has a condition that"),
    "filter": ("at = NonZero (x) y = Transpose (at)", "a shape that depends on the values in the rows"),
    "seed": ("r = RandomNormalLike <seed = 1.0> (x) y = Add (x, r)", "has a seed"),
    "shared noise": ("r = RandomNormal <shape = [4]> () y = Add (x, r)", "does not draw numbers for each row"),
    "two rows for one": ("y = Reshape (x, flat)", "its output 'y' does not have one row for each row of input"),
    "no rows": ("y = Neg (three)", "its output 'y' does not have one row for each row of input"),
}


@pytest.mark.parametrize("name", DEPENDENT)
def test_the_obstacle_is_named(tmp_path, name):
    nodes, reason = DEPENDENT[name]
    batching = loaded(tmp_path, nodes).description.batching["forward"]
    assert batching.max_rows == 1
    assert reason in batching.obstacle


def test_noise_of_each_rows_own_is_no_obstacle(tmp_path):
    assert loaded(tmp_path, "r = RandomNormalLike (x) y = Add (x, r)").description.batching["forward"].obstacle is None


def test_a_model_from_quantize_dynamic_is_not_proved(tmp_path):
    model = onnx_model([helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": ["n", 4]}, ["y"], {"w": noise(4, 2)})
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["n", 2]))
    quantize_dynamic(saved(tmp_path, model), tmp_path / "quantized.onnx")
    assert load(tmp_path / "model.onnx").description.batching["forward"].obstacle is None
    for level in ("basic", "all"):
        assert load(tmp_path / "quantized.onnx", optimization=level).description.batching["forward"].max_rows == 1


@pytest.mark.parametrize(
    ("granularity", "obstacle"),
    [
        (ops.InputGrid.ROWS, None),
        (ops.InputGrid.BLOCKS, None),
        (ops.InputGrid.TENSOR, "the operation fully_connected quantises all rows with one scale"),
    ],
)
def test_dynamic_quantization(granularity, obstacle):
    op = ops.FullyConnected(granularity, 2 * (granularity is ops.InputGrid.BLOCKS), quantize_input=True)
    assert prove_batching(traced(lambda x: x.add(op, constant(3, 4)), real(None, 4))).obstacle == obstacle


def test_a_decoder_layer_is_proved():
    def layer(x, past, starts, angles):
        x = x.add(ops.RmsNorm(1e-5), constant(4)).add(ops.Rotary(), angles, angles)
        length = Expr(x.builder, x.builder.size(past.tensor, 2)) + x.builder.size(x.tensor, 2)
        cache = past.add(ops.UpdateCache(), x, starts, x.builder.pack([length.size]))
        return x.add(ops.SpanAttention(), cache, cache, starts.unsqueeze(1) + 1)

    inputs = real(None, 2, None, 4), real(None, 2, None, 4), Tensor(ElementType.INT64, (None,)), real(None, 1, None, 2)
    assert prove_batching(traced(layer, *inputs)).obstacle is None


def test_a_check_may_look_at_the_rows_but_not_count_them():
    def counting(x):
        return x.checked(Expr(x.builder, x.builder.size(x.tensor, 0)) > 1, "too few")

    assert prove_batching(traced(lambda x: x.checked(x > 0, "too small"), real(None, 4))).obstacle is None
    assert "takes only some numbers of rows" in prove_batching(traced(counting, real(None, 4))).obstacle


def test_a_batch_is_no_larger_than_the_model_was_exported_for():
    method = traced(abs, real(None, 4))

    def limited_to(rows):
        port = replace(method.signature.inputs[0], max_shape=(rows, 4))
        return prove_batching(Method(replace(method.signature, inputs=(port,)), method.graph))

    assert limited_to(3) == Batching(3)
    assert limited_to(1) == Batching(1, "it was exported for one row at most")


@needs_corpus
@pytest.mark.parametrize(
    "name",
    ["onnx_yunet_dynamic", "pte_conv_dynamic", "pte_encoder_dynamic", "tflite_kws_dynamic_range", "tflite_vww_int8"],
)
def test_the_corpus_models_with_a_free_batch_are_proved(name):
    (path,) = (SHARED / "corpus" / name).glob("model.*")
    assert load(path).description.batching["forward"].obstacle is None
