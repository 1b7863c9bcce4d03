"""RMS norm, rotary embeddings and repeated heads as exporters spell them, against ONNX Runtime."""

import pytest

from inferd.compiler.compiler import Compiler
from inferd.config import ModelSettings
from inferd.files import ModelFiles
from support.graphs import labels
from support.onnx_graphs import assert_like_onnx_runtime, noise, parsed, saved

CONSTANTS = """
    float one = {1}, float two = {2}, float small = {0.01}, float[4] gain = {1, -2, 3, 4}, float[2, 1] rows = {1, 2},
    int64[1] last = {-1}, int64[1] at0 = {0}, int64[1] at1 = {1}, int64[1] at2 = {2}, int64[1] at3 = {3},
    int64[1] end = {99}, int64 first = {0}, int64 second = {1}"""


def optimized(folder, inputs, body, shapes, constants=""):
    """The graph, once its answer for inputs of these shapes has been checked."""
    model = parsed(f"g ({inputs}) => (float[] y) <{CONSTANTS} {constants}> {{ {body} }}")
    assert_like_onnx_runtime(folder, model, [noise(*shape) for shape in shapes])
    return Compiler(ModelFiles(saved(folder, model)), ModelSettings()).model.methods["forward"].graph


def root(axis="last", of="x"):
    return f"square = Pow({of}, two) mean = ReduceMean(square, {axis}) sum = Add(mean, small) root = Sqrt(sum) "


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (root() + "y = Div(x, root)", ["rms_norm"]),
        (root() + "factor = Div(one, root) norm = Mul(x, factor) y = Mul(gain, norm)", ["rms_norm"]),
        (root() + "factor = Reciprocal(root) norm = Mul(factor, x) y = Mul(norm, gain)", ["rms_norm"]),
        (root() + "norm = Div(x, root) y = Mul(norm, rows)", ["rms_norm", "multiply"]),
        (root() + "norm = Div(x, root) y = Div(norm, gain)", ["rms_norm", "divide"]),
        (root("at1") + "y = Div(x, root)", None),
        (root() + "y = Mul(x, root)", None),
        ("other = Add(x, one)" + root(of="other") + "y = Div(x, root)", None),
    ],
)
def test_rms_norm(body, left, tmp_path):
    found = labels(optimized(tmp_path, "float[n, 2, 4] x", body, [(3, 2, 4)]))
    assert found == left if left else "rms_norm" not in found


HALVES = "a = Slice(x, at0, at2, last) b = Slice(x, at2, end, last) "
ON_TWO_AXES = "a = Slice(x, front, middle, ends) b = Slice(x, {}, back, ends) "
SIZES = """, int64[4] paired = {3, -1, 2, 2}, int64[2] ends = {0, 2}, int64[2] front = {0, 0}, int64[2] back = {3, 4},
    int64[2] middle = {3, 2}, int64[2] half = {0, 2}, int64[2] corner = {2, 2}"""
UNEVEN = "a = Slice(x, at0, at1, last) b = Slice(x, at1, end, last) "
TURNED = "minus = Neg({}) turned = Concat<axis=-1>({}) p = Mul(x, cos) q = Mul(sin, turned) y = Add(q, p)"
PAIRS = "pairs = Reshape(x, paired) "
GATHERED = PAIRS + "a = Gather<axis=-1>(pairs, {}) b = Gather<axis=-1>(pairs, {}) "
SLICED = (
    PAIRS + "s = Slice(pairs, at0, at1, last) t = Slice(pairs, at1, at2, last) a = Squeeze(s, at3) b = Squeeze(t, at3) "
)
ROTATED = "p = Mul(a, cos) q = Mul(b, sin) left = Sub(p, q) r = Mul(a, {}) u = Mul({}, b) right = Add(r, u) "
STACKED = "c = Unsqueeze(left, last) d = Unsqueeze(right, last) both = Concat<axis=-1>(c, d) y = Flatten<axis=2>(both)"


@pytest.mark.parametrize(
    ("body", "width", "is_interleaved"),
    [
        (HALVES + TURNED.format("b", "minus, a"), 4, False),
        (HALVES + ROTATED.format("sin", "cos") + "y = Concat<axis=-1>(left, right)", 2, False),
        (GATHERED.format("first", "second") + ROTATED.format("sin", "cos") + STACKED, 2, True),
        (SLICED + ROTATED.format("sin", "cos") + STACKED, 2, True),
        (ON_TWO_AXES.format("half") + TURNED.format("b", "minus, a"), 4, False),
        (ON_TWO_AXES.format("corner") + ROTATED.format("sin", "cos") + "y = Concat<axis=-1>(left, right)", 2, None),
        (HALVES + TURNED.format("a", "minus, b"), 4, None),
        (HALVES + TURNED.format("b", "minus, a"), 1, None),
        (UNEVEN + TURNED.format("b", "minus, a"), 4, None),
        (GATHERED.format("second", "first") + ROTATED.format("sin", "cos") + STACKED, 2, None),
        (SLICED + ROTATED.format("cos", "sin") + STACKED, 2, None),
    ],
)
def test_rotary(body, width, is_interleaved, tmp_path):
    inputs = f"float[3, n, 4] x, float[n, {width}] cos, float[n, {width}] sin"
    graph = optimized(tmp_path, inputs, body, [(3, 5, 4), (5, width), (5, width)], SIZES)
    found = [node.op.is_interleaved for node in graph.nodes if node.op.label == "rotary"]
    assert found == ([] if is_interleaved is None else [is_interleaved])
    assert any(node.op.label == "multiply" and node.output.dtype.is_float for node in graph.nodes) == (not found)


def repeated(axis):
    """The copies get that axis. Hugging Face's is 2."""
    spread = "head, two_, three, tail" if axis == 2 else "head, three, two_, tail"
    return f"""
        lifted_# = Unsqueeze(#, at{axis}) head_# = Shape<end=1>(#) tail_# = Shape<start=2>(#)
        wide_# = Concat<axis=0>({spread.replace("head", "head_#").replace("tail", "tail_#")})
        spread_# = Expand(lifted_#, wide_#) merged_# = Concat<axis=0>(head_#, six, tail_#)
        all_# = Reshape(spread_#, merged_#)"""


@pytest.mark.parametrize(
    ("repeat", "group_size"),
    [
        (repeated(2), 3),
        ("all_# = Gather<axis=1>(#, runs)", 3),
        (repeated(1), 1),
        ("all_# = Gather<axis=1>(#, turns)", 1),
    ],
)
def test_shared_heads(repeat, group_size, tmp_path):
    body = f"""{repeat.replace("#", "k")} {repeat.replace("#", "v")} keys = Transpose<perm=[0, 1, 3, 2]>(all_k)
        scores = MatMul(q, keys) shares = Softmax(scores) y = MatMul(shares, all_v)"""
    constants = """, int64[1] two_ = {2}, int64[1] three = {3}, int64[1] six = {6},
        int64[6] runs = {0, 0, 0, 1, 1, 1}, int64[6] turns = {0, 1, 0, 1, 0, 1}"""
    inputs = "float[b, 6, n, 4] q, float[b, 2, m, 4] k, float[b, 2, m, 4] v"
    graph = optimized(tmp_path, inputs, body, [(2, 6, 3, 4), (2, 2, 5, 4), (2, 2, 5, 4)], constants)
    assert [node.op.group_size for node in graph.nodes if node.op.label == "attention"] == [group_size]
    assert group_size == 1 or "broadcast" not in labels(graph)


def test_the_standard_attention_shares_heads(tmp_path):
    model = parsed(
        "g (float[2, 6, 3, 4] q, float[2, 2, 5, 4] k, float[2, 2, 5, 4] v) => (float[] y) { y = Attention(q, k, v) }",
        23,
    )
    assert_like_onnx_runtime(tmp_path, model, [noise(2, 6, 3, 4), noise(2, 2, 5, 4), noise(2, 2, 5, 4)])
    (node,) = Compiler(ModelFiles(saved(tmp_path, model)), ModelSettings()).model.methods["forward"].graph.nodes
    assert node.op.group_size == 3
