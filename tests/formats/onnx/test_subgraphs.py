"""Branches, loops, functions and sequences, against ONNX Runtime."""

import numpy as np
import pytest

from inferd.graph import OperandError
from inferd.graph.errors import ModelError, UnsupportedError
from support.models import load
from support.onnx_graphs import assert_like_onnx_runtime, assert_same, ints, noise, parsed, saved

#: As PyTorch exports `x.squeeze(-1)` where that size is free.
SQUEEZE = """
    one = Constant <value_ints = [1]> ()
    last = Constant <value_ints = [-1]> ()
    size = Shape <start = -1> (x)
    is_one = Equal (size, one)
    squeezed = If (is_one) <
        then_branch = g () => (a) { a = Squeeze (x, last) },
        else_branch = g () => (b) { b = Identity (x) }
    >
"""
LOCAL = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'


def test_nested_branches_read_outer_names(tmp_path):
    model = parsed("""g (bool p, bool[1] q, float[n] x) => (float[m] y) <float two = {2}> {
        twice = Mul (x, two)
        y = If (p) <
            then_branch = g () => (a) <float three = {3}> {
                a = If (q) <
                    then_branch = g () => (c) { c = Add (twice, three) },
                    else_branch = g () => (d) { d = Concat <axis = 0> (x, twice) }
                >
            },
            else_branch = g () => (b) { b = Constant <value_floats = [7.0]> () }
        >
    }""")
    assert_like_onnx_runtime(tmp_path, model, *([p, [q], noise(3)] for p in (True, False) for q in (True, False)))


def test_a_result_keeps_both_ranks_until_they_agree(tmp_path):
    model = parsed(f"""g (float[n, 2, k] x) => (float[m] y, int64 rank, int64[r] shape) {{ {SQUEEZE}
        weights = Softmax <axis = -1> (squeezed)
        sum = Add (weights, squeezed)
        shape = Shape (sum)
        rank = Size (shape)
        again = Reshape (x, shape)
        product = Mul (sum, again)
        y = Reshape (product, last)
    }}""")
    assert_like_onnx_runtime(tmp_path, model, [noise(3, 2, 1)], [noise(3, 2, 4)], [noise(1, 2, 1)])


def test_a_branch_on_the_rank_follows_the_branch_that_made_it(tmp_path):
    model = parsed(f"""g (float[n, k] x) => (float[a, b] y) <int64 two = {{2}}, int64[1] zero = {{0}}> {{ {SQUEEZE}
        shape = Shape (squeezed)
        rank = Size (shape)
        is_batch = Equal (rank, two)
        batch = If (is_batch) <
            then_branch = g () => (c) {{ c = Identity (squeezed) }},
            else_branch = g () => (d) {{ d = Unsqueeze (squeezed, zero) }}
        >
        y = Gemm <transB = 1> (batch, batch)
    }}""")
    assert_like_onnx_runtime(tmp_path, model, [noise(3, 1)], [noise(3, 4)])


def test_two_results_of_open_rank_meet(tmp_path):
    model = parsed("""g (float[a, b] x, float[c] z) => (float[m] y) <int64[1] flat = {-1}> {
        p = Squeeze (x)
        q = Squeeze (z)
        sum = Add (p, q)
        y = Reshape (sum, flat)
    }""")
    shapes = [((1, 1), 1), ((3, 1), 3), ((1, 3), 1), ((2, 3), 3), ((1, 1), 4)]
    assert_like_onnx_runtime(tmp_path, model, *([noise(*x), noise(z)] for x, z in shapes))


@pytest.mark.parametrize(
    ("rest", "reason"),
    [
        ("y = Transpose <perm = [1, 0]> (squeezed)", r"Transpose 'y': .* is no order of 3 axes"),
        ("y = Relu (squeezed)", r"the output 'y' is float32\[\?, 2, \?\], and must have rank 2"),
    ],
)
def test_a_rank_that_cannot_work_is_an_error_for_the_requests_that_have_it(tmp_path, rest, reason):
    model = parsed(f"g (float[n, 2, k] x) => (float[a, b] y) {{ {SQUEEZE} {rest} }}")
    assert_like_onnx_runtime(tmp_path, model, [noise(3, 2, 1)])
    executor = load(saved(tmp_path, model))
    with pytest.raises(OperandError, match=f"the request takes a branch that cannot run: {reason}"):
        executor.run("forward", [noise(3, 2, 2)])


def test_an_output_of_open_rank_needs_a_declared_one(tmp_path):
    with pytest.raises(UnsupportedError, match="the output 'squeezed' of a rank that depends on the request"):
        load(saved(tmp_path, parsed(f"g (float[n, k] x) => (squeezed) {{ {SQUEEZE} }}")))


def branches(if_true, if_false):
    return parsed(f"""g (bool p, float[2, 3] x) => (y) <float[4] w = {{1, 2, 3, 4}}> {{
        y = If (p) <then_branch = g () => (a) {{ a = {if_true} }}, else_branch = g () => (b) {{ b = {if_false} }}>
    }}""")


@pytest.mark.parametrize("is_first_valid", [True, False])
@pytest.mark.parametrize("valid", ["Neg (x)", "Neg (w)"])
def test_an_invalid_arm_fails_only_when_it_is_taken(tmp_path, valid, is_first_valid):
    arms, x = [valid, "Add (x, w)"], noise(2, 3)
    executor = load(saved(tmp_path, branches(*(arms if is_first_valid else arms[::-1]))))
    want = -x if valid == "Neg (x)" else -np.float32([1, 2, 3, 4])
    assert_same(executor.run("forward", [np.array(is_first_valid), x]), [want])
    with pytest.raises(OperandError, match=r"a branch that cannot run: Add '\w+': .* do not broadcast"):
        executor.run("forward", [np.array(not is_first_valid), x])


@pytest.mark.parametrize(
    ("arms", "reason"),
    [
        (("Add (x, w)", "Mul (x, w)"), "do not broadcast"),
        (("Neg (x)", "Cast <to = 8> (x)"), "unsupported If with Cast with ONNX data type STRING"),
        (("Neg (x)", "Shape (x)"), r"the branches give float32\[2, 3\] and int64\[2\]"),
        (("Neg (x)", "Neg (nothing)"), "'nothing' is read and never written"),
    ],
)
def test_other_faults_in_arms_refuse_the_model(tmp_path, arms, reason):
    with pytest.raises(ModelError, match=reason):
        load(saved(tmp_path, branches(*arms)))


@pytest.mark.parametrize("limits", ["most, go", 'most, ""', '"", go'])
def test_loop(tmp_path, limits):
    """It carries a list that grows, and stacks a result of each turn."""
    model = parsed(f"""g (int64 most, bool go, float[2] x) => (float[n] list, float[t, 2] rows) {{
        list, rows = Loop ({limits}, x) <body = g (int64 i, bool c, float[k] old) => (bool more, new, float[2] row) {{
            iteration = Cast <to = 1> (i)
            row = Mul (x, iteration)
            new = Concat <axis = 0> (old, row)
            four = Constant <value_int = 4> ()
            more = Less (i, four)
        }}>
    }}""")
    assert_like_onnx_runtime(
        tmp_path, model, *([most, go, noise(2)] for most, go in ((3, True), (9, True), (0, False)))
    )


def test_nested_loops_with_counters_that_are_lists_of_one(tmp_path):
    model = parsed("""g (int64[1] n, int64[1] start) => (int64[1] total) {
        total = Loop (n, "", start) <body = g (int64[1] i, bool[1] c, int64[1] a) => (bool[1] d, int64[1] b) {
            d = Identity (c)
            b = Loop (i, "", a) <body = g (int64 j, bool e, int64[1] p) => (bool f, int64[1] q) {
                f = Identity (e)
                term = Mul (i, j)
                q = Add (p, term)
            }>
        }>
    }""")
    assert_like_onnx_runtime(tmp_path, model, [[5], [100]], [[0], [1]])


SCAN_BODY = """body = g (float[2] old, float[2] a, float[2] b) => (float[2] new, float[2] row) {
    half = Constant <value = float {0.5}> ()
    kept = Mul (old, half)
    new = Add (kept, a)
    row = Mul (new, b)
}"""


@pytest.mark.parametrize("length", [3, 7, "t"])
def test_scan_along_any_axis_in_either_direction(tmp_path, length):
    model = parsed(f"""g (float[2] s, float[{length}, 2] x, float[2, {length}] z) => (last, rows) {{
        last, rows = Scan (s, x, z) <
            num_scan_inputs = 2, scan_input_axes = [0, -1], scan_input_directions = [1, 0],
            scan_output_axes = [1], scan_output_directions = [1], {SCAN_BODY}
        >
    }}""")
    iterations = 5 if length == "t" else length
    assert_like_onnx_runtime(tmp_path, model, [noise(2), noise(iterations, 2), noise(2, iterations)])


@pytest.mark.parametrize("lengths", ["lengths", '""'])
def test_scan_of_opset_8_has_a_batch(tmp_path, lengths):
    text = f"""g (int64[b] lengths, float[b, 2] s, float[b, 5, 2] x, float[b, 5, 2] z) => (last, rows) {{
        last, rows = Scan ({lengths}, s, x, z) <num_scan_inputs = 2, directions = [1, 0], {SCAN_BODY}>
    }}"""
    assert_like_onnx_runtime(tmp_path, parsed(text, 8), [ints(5, 2, 3), noise(3, 2), noise(3, 5, 2), noise(3, 5, 2)])


def test_functions_pass_attributes_on_and_have_defaults(tmp_path):
    model = parsed(f"""g (bool p, float[n] x, float top) => (a, b, c) {{
        a = local.outer <slope = 0.25> (p, x, top)
        b = local.outer (p, x)
        c = local.inner (x)
    }}
    {LOCAL} outer <slope: float = 3.0> (p, x, top) => (y) {{
        clipped = Clip (x, "", top)
        y = If (p) <
            then_branch = g () => (a) {{ a = local.inner <leak: float = @slope> (clipped) }},
            else_branch = g () => (b) {{ b = Elu <alpha: float = @slope> (clipped) }}
        >
    }}
    {LOCAL} inner <leak> (x) => (y) {{ y = LeakyRelu <alpha: float = @leak> (x) }}
    """)
    assert_like_onnx_runtime(tmp_path, model, *([p, noise(9), np.float32(0.2)] for p in (True, False)))


def test_overloads_differ_and_a_function_has_its_own_names_and_opset(tmp_path):
    model = parsed("""g (float[2, 2, 2] x) => (a, b) { t = Neg (x)  a = local.f:old (t)  b = local.f:new (t) }
    <domain: "local", overload: "old", opset_import: ["" : 11]> f (t) => (x) { x = Softmax (t) }
    <domain: "local", overload: "new", opset_import: ["" : 13]> f (t) => (x) { x = Softmax (t) }
    """)
    x = noise(2, 2, 2)
    want = [np.exp(-x) / np.exp(-x).sum(axes, keepdims=True) for axes in ((1, 2), 2)]
    assert_same(load(saved(tmp_path, model)).run("forward", [x]), want)


def test_a_graph_given_to_a_function_reads_the_names_of_its_caller(tmp_path):
    model = parsed(f"""g (bool p, float[2] x, float[2] z) => (y) {{
        y = local.perhaps <work = g () => (a) {{ a = Neg (x) }}> (p, z)
    }}
    {LOCAL} perhaps <work> (p, x) => (y) {{
        y = If (p) <then_branch: graph = @work, else_branch = g () => (b) {{ b = Identity (x) }}>
    }}""")
    executor, x, z = load(saved(tmp_path, model)), noise(2), noise(2)
    for p, want in ((True, -x), (False, z)):
        assert_same(executor.run("forward", [np.array(p), x, z]), [want])


def test_sequences_of_known_length(tmp_path):
    model = parsed("""g (float[n, 5] x, int64 at) => (picked, joined, stacked, length)
    <int64 two = {2}, int64 back = {-1}> {
        parts = SplitToSequence <axis = 1> (x, two)
        picked = SequenceAt (parts, at)
        more = SequenceInsert (parts, x, back)
        fewer = SequenceErase (more, two)
        rest = SequenceErase (fewer)
        joined = ConcatFromSequence <axis = -1> (rest)
        columns = SplitToSequence <axis = 1, keepdims = 0> (x)
        last = SequenceAt (columns, back)
        pair = SequenceConstruct (last, last)
        stacked = ConcatFromSequence <axis = -1, new_axis = 1> (pair)
        length = SequenceLength (columns)
    }""")
    assert_like_onnx_runtime(tmp_path, model, *([noise(3, 5), at] for at in (0, 1, -1)))


def test_a_free_axis_is_cut_into_as_many_parts_as_it_has(tmp_path):
    model = parsed("""g (float[n, k] x, int64 at) => (part, row, count) <int64 two = {2}> {
        parts = SplitToSequence <axis = 1> (x, two)
        part = SequenceAt (parts, at)
        count = SequenceLength (parts)
        rows = SplitToSequence <keepdims = 0> (x)
        row = SequenceAt (rows, at)
    }""")
    assert_like_onnx_runtime(tmp_path, model, [noise(3, 5), -1], [noise(2, 4), 1], [noise(1, 1), 0])
    with pytest.raises(OperandError, match="the position is out of range"):
        load(saved(tmp_path, model)).run("forward", [noise(3, 4), np.array(2)])


def test_a_loop_of_known_length_may_fill_a_sequence(tmp_path):
    text = """g (float[n] x, int64 given) => (y) <int64 known = {6}> {
        empty = SequenceEmpty ()
        full = Loop (TURNS, "", empty) <body = g (int64 i, bool c, seq(float[n]) old) => (bool d, seq(float[n]) new) {
            d = Identity (c)
            turn = Cast <to = 1> (i)
            item = Add (x, turn)
            new = SequenceInsert (old, item)
        }>
        y = ConcatFromSequence <axis = 0> (full)
    }"""
    assert_like_onnx_runtime(tmp_path, parsed(text.replace("TURNS", "known")), [noise(2), 0])
    with pytest.raises(UnsupportedError, match="Loop with a sequence, unless it takes a known number of iterations"):
        load(saved(tmp_path, parsed(text.replace("TURNS", "given"))))
