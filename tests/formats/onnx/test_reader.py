"""What the reader makes of a file as a whole: constants, order, shapes, limits and refusals."""

import os
from contextlib import suppress

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from inferd.files import ModelFiles
from inferd.formats import read_model
from inferd.formats.onnx import lowering
from inferd.formats.onnx.operators import EXPANDED, OPERATORS
from inferd.graph import OperandError
from inferd.graph.errors import ModelError, UnsupportedError
from inferd.graph.limits import MAX_FILE_BYTES, MAX_NESTING
from inferd.registry import evaluate
from support.models import load
from support.onnx_graphs import assert_like_onnx_runtime, assert_same, ints, noise, one_node, parsed, saved

LOCAL = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'


def value_of(tmp_path, constant):
    """Of an initializer that is named w, as float32."""
    model = parsed("g () => (y) { y = Cast <to = 1> (w) }")
    is_dense = isinstance(constant, TensorProto)
    (model.graph.initializer if is_dense else model.graph.sparse_initializer).append(constant)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    return load(tmp_path / "model.onnx").run("forward", [])[0].tolist()


def sparse(indices, values=(5, 7)):
    parts = numpy_helper.from_array(np.float32(values), "w"), numpy_helper.from_array(np.array(indices, np.int64))
    return helper.make_sparse_tensor(*parts, [2, 3])


def external(location, **fields):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[2], data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, **fields}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


@pytest.mark.parametrize("is_raw", [False, True])
@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (ml_dtypes.int4, [-8, 7, -1]),
        (ml_dtypes.uint4, [15, 0, 9]),
        (ml_dtypes.bfloat16, [-1.5, 0, 256]),
        (np.float16, [-1.5, 0, 2048]),
        (np.int8, [-128, 0, 127]),
        (np.uint64, [2**63, 0, 1]),
        (np.bool_, [1, 0, 1]),
    ],
)
def test_constants(tmp_path, dtype, values, is_raw):
    array = np.array(values, dtype)
    typed = helper.make_tensor("w", helper.np_dtype_to_tensor_dtype(array.dtype), [3], array)
    assert value_of(tmp_path, numpy_helper.from_array(array, "w") if is_raw else typed) == values


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_constants(tmp_path, indices):
    assert value_of(tmp_path, sparse(indices)) == [[0, 5, 0], [0, 0, 7]]


@pytest.mark.parametrize(
    "constant",
    [
        *map(sparse, ([1, 6], [-1, 2], [[0, 3], [1, 2]], [1])),
        TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[2], raw_data=bytes(7)),
        TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[2], raw_data=bytes(12)),
        TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[2], float_data=[1]),
        TensorProto(name="w", data_type=TensorProto.INT4, dims=[3], int32_data=[1]),
        TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[-1]),
        external("data", offset=12),
        external("data", offset=-8),
        external("data", length=4),
        external("data", offset="many"),
    ],
)
def test_a_constant_whose_data_do_not_fit_it(tmp_path, constant):
    (tmp_path / "data").write_bytes(bytes(16))
    with pytest.raises(ModelError, match="corrupt"):
        value_of(tmp_path, constant)


def test_external_data(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "data").write_bytes(b"x" + np.float32([1, 2, 3]).tobytes())
    assert value_of(tmp_path, external("parts/data", offset=1)) == [1, 2]
    assert value_of(tmp_path, external("./parts/data", offset=5, length=8)) == [2, 3]
    with pytest.raises(ModelError, match="is in weights, which does not exist"):
        value_of(tmp_path, external("weights"))


def test_external_data_stay_inside_the_folder(tmp_path):
    folder, secret = tmp_path / "model", tmp_path / "model-secret"
    folder.mkdir()
    secret.write_bytes(bytes(8))
    (folder / "link").symlink_to(secret)
    (folder / "up").symlink_to(tmp_path)
    for location in ("../model-secret", str(secret), "link", "up/model-secret"):
        with pytest.raises(ModelError, match="outside its folder"):
            value_of(folder, external(location))
    (folder / "loop").symlink_to("loop")
    with pytest.raises(ModelError, match="cannot read loop"):
        value_of(folder, external("loop"))


def test_links_may_lead_to_where_the_model_itself_is(tmp_path):
    """As in a Hugging Face cache."""
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    (blobs / "2").write_bytes(np.float32([1, 2]).tobytes())
    (snapshot / "model.onnx").symlink_to("../blobs/1")
    (snapshot / "data").symlink_to("../blobs/2")
    assert value_of(snapshot, external("data")) == [1, 2]


def test_a_file_over_the_limit_is_not_read(tmp_path):
    (tmp_path / "data").touch()
    os.truncate(tmp_path / "data", MAX_FILE_BYTES + 1)
    with pytest.raises(ModelError, match=f"data has {MAX_FILE_BYTES + 1} bytes, over the limit"):
        value_of(tmp_path, external("data"))


def test_nodes_may_come_in_any_order(tmp_path):
    model = parsed("""g (bool p, float[2] x) => (y) {
        y = If (p) <
            then_branch = g () => (a) { a = Neg (c)  c = Exp (late) },
            else_branch = g () => (b) { b = Abs (x) }
        >
        late = Add (early, early)
        early = Sin (x)
    }""")
    x = noise(2)
    assert_same(load(saved(tmp_path, model)).run("forward", [np.array(True), x]), [-np.exp(2 * np.sin(x))])


def test_declared_inputs(tmp_path):
    model = parsed("g (float[n, -1, 2] x, float w) => (y, x, w) <float w = {3}> { y = Mul (x, w) }")
    executor, x = load(saved(tmp_path, model)), noise(3, 4, 2)
    assert [(port.name, port.shape) for port in executor.description.methods["forward"].inputs] == [
        ("x", (None, None, 2))
    ]
    assert_same(executor.run("forward", [x]), [x * 3, x, np.array(3, np.float32)])
    with pytest.raises(OperandError, match=r"expected shape \[-1, -1, 2\]"):
        executor.run("forward", [noise(3, 4, 3)])


def test_sizes_that_are_known_stay_known_and_shape_arithmetic_cuts_no_step(tmp_path):
    """The `Where` is how PyTorch exports `expand`."""
    model = parsed("""g (float[n, 1, 6] x) => (wide, flat, left, right)
    <int64[2] tail = {4, -1}, int64 any = {-1}, int64 one = {1}, int64[2] rows = {0, -1}> {
        batch = Shape <end = 1> (x)
        asked = Concat <axis = 0> (batch, tail)
        is_any = Equal (asked, any)
        sizes = Where (is_any, one, asked)
        positive = Relu (x)
        wide = Expand (positive, sizes)
        flat = Reshape (wide, rows)
        left, right = Split <axis = 1, num_outputs = 2> (flat)
    }""")
    assert_like_onnx_runtime(tmp_path, model, [noise(3, 1, 6)], [noise(1, 1, 6)])
    executor = load(saved(tmp_path, model))
    shapes = [port.shape for port in executor.description.methods["forward"].outputs]
    assert shapes == [(None, 4, 6), (None, 24), (None, 12), (None, 12)]
    assert [step.driver for step in executor.report("forward", [(3, 1, 6)])] == ["xnnpack"]


def test_padding_by_a_computed_amount_leaves_the_other_sizes_known(tmp_path):
    """As PyTorch exports `pad`."""
    model = parsed("""g (float[2, n] x) => (y)
    <int64[3] zeros = {0, 0, 0}, int64[2] pairs = {-1, 2}, int64[1] back = {-1},
     int64[1] end = {-99}, int64[1] rows = {0}> {
        width = Shape <start = 1> (x)
        amounts = Concat <axis = 0> (width, zeros)
        table = Reshape (amounts, pairs)
        flipped = Slice (table, back, end, rows, back)
        sides = Transpose (flipped)
        pads = Reshape (sides, back)
        y = Pad (x, pads)
    }""")
    assert_like_onnx_runtime(tmp_path, model, [noise(2, 3)])
    assert load(saved(tmp_path, model)).description.methods["forward"].outputs[0].shape == (2, None)


def test_shapes_that_depend_on_data(tmp_path):
    model = parsed("""g (float[n] x) => (y) <float zero = {0}, int64[1] two = {2}> {
        is_kept = Greater (x, zero)
        kept = Compress (x, is_kept)
        count = Shape (kept)
        most = Min (count, two)
        best, at = TopK (kept, most)
        y = Exp (best)
    }""")
    assert_like_onnx_runtime(tmp_path, model, *([np.float32(x)] for x in ([1, -2, 3, 2], [-1, 1], [-1])))


def test_every_missing_operator_is_named_at_once(tmp_path):
    model = parsed(f"""g (bool p, float[2] x) => (y) {{
        a = our.own.Odd (x)
        y = If (p) <
            then_branch = g () => (b) {{ b = StringSplit (a) }},
            else_branch = g () => (c) {{ c = local.f (a) }}
        >
    }}
    {LOCAL} f (x) => (y) {{ y = ImageDecoder (x) }}
    {LOCAL} unused (x) => (y) {{ y = Harmless (x) }}""")
    with pytest.raises(UnsupportedError) as refusal:
        load(saved(tmp_path, model))
    assert refusal.value.features == ("operator ImageDecoder", "operator StringSplit", "operator our.own.Odd")


def test_the_default_domain_lacks_only_operators_of_strings():
    names = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    lacking = {"ImageDecoder", "RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit", "TfIdfVectorizer"}
    assert names - OPERATORS.keys() - EXPANDED <= lacking


X = noise(2, 3)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (one_node("Relu", X, odd=1)[0], "unsupported Relu with attribute odd"),
        (one_node("SwiGLU", X, X, odd=1, opset=28)[0], "unsupported SwiGLU with attribute odd"),
        (one_node("SwiGLU", X, X, opset=27)[0], "unsupported SwiGLU with opset 27, which has no such operator"),
        (one_node("GeGLU", X, X, approximate=1, opset=29)[0], "attribute approximate has the wrong type"),
        (one_node("Identity", X, X)[0], "unsupported Identity with input 1"),
        (one_node("Relu", X, outputs=2)[0], "unsupported Relu with 2 outputs"),
        (one_node("Pad", X, ints(0, 0, 0, 0), mode="odd")[0], "unsupported Pad with mode 'odd'"),
        (one_node("Add", X, X, opset=6)[0], "unsupported operator Add of opset 6"),
        (one_node("Erf", X, opset=6)[0], "unsupported operator Erf of opset 6"),
        (one_node("Relu", X, opset=999)[0], "unsupported ONNX opset 999"),
        (one_node("Cast", X, to=TensorProto.STRING)[0], "unsupported Cast with ONNX data type STRING"),
        (one_node("Constant", value_string="a")[0], "unsupported Constant with attribute value_string"),
        (one_node("Reshape", X, ints(6), given=2, free=2)[0], "Reshape with sizes of a length that is known only at"),
        (one_node("Add", X, noise(5))[0], r"Add 'y0': add\(.*\): \[2, 3\] and \[5\] do not broadcast"),
        (one_node("SequenceConstruct", X)[0], "unsupported sequence as the output 'y0'"),
        (parsed("g (seq(float[1]) x) => (y) { y = Identity (x) }"), "unsupported sequence as the input 'x'"),
        (parsed("g (float[] x) => (y) { y = Neg (x) }"), "unsupported input 'x' of unknown rank"),
        (parsed("g (int4[2] x) => (y) { y = Cast <to = 1> (x) }"), "unsupported int4 as the input or output 'x'"),
        (parsed("g (float x) => (y) { y = Add (x, z)  z = Neg (y) }"), "its nodes form a cycle"),
        (parsed("g (float x) => (y) { y = Neg (x)  y = Abs (x) }"), "tensor 'y' is written twice"),
        (parsed("g (float x) => (z) { y = Neg (x) }"), "tensor 'z' is read and never written"),
        (
            parsed(f"g (float x) => (y) {{ y = local.f (x) }} {LOCAL} f (x) => (y) {{ y = local.f (x) }}"),
            f"nested deeper than the limit of {MAX_NESTING}",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_their_cause(tmp_path, model, reason):
    with pytest.raises(ModelError, match=reason):
        load(saved(tmp_path, model))


def test_functions_that_double_at_each_level_meet_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(lowering, "MAX_NODES", 1000)
    levels = [f"{LOCAL} f{n} (x) => (y) {{ a = local.f{n + 1} (x)  y = local.f{n + 1} (a) }}" for n in range(30)]
    text = f"g (float x) => (y) {{ y = local.f0 (x) }} {' '.join(levels)} {LOCAL} f30 (x) => (y) {{ y = Identity (x) }}"
    with pytest.raises(ModelError, match="more operations than the limit of 1000"):
        load(saved(tmp_path, parsed(text)))


def test_damage_to_subgraphs_and_functions_gives_a_model_or_a_model_error(tmp_path):
    content = parsed(f"""g (bool p, float[n, 4] x, int64 most) => (float[a, b] y)
    <int64[2] pads = {{1, 1}}, int64[1] axes = {{1}}> {{
        a, rows = Loop (most, p, x) <body = g (i, c, old) => (d, new, row) {{
            d = Not (c)
            new = local.f <slope = 0.5> (old)
            row = ReduceSum <keepdims = 0> (new, axes)
        }}>
        b = Pad <mode = "edge"> (a, pads, "", axes)
        e = MeanVarianceNormalization <axes = [0]> (b)
        y = If (p) <then_branch = g () => (f) {{ f = Squeeze (e) }}, else_branch = g () => (h) {{ h = Neg (rows) }}>
    }}
    {LOCAL} f <slope> (x) => (y) {{ y = LeakyRelu <alpha: float = @slope> (x) }}""").SerializeToString()
    random, loaded = np.random.default_rng(0), 0
    rounds = int(os.environ.get("INFERD_MUTATIONS", "40")) * 20
    for _ in range(rounds):
        damaged = bytearray(content)
        damaged[random.integers(len(damaged))] = random.choice([0, 1, 2, 7, 97, 120, 127, 255])
        (tmp_path / "model.onnx").write_bytes(damaged)
        with suppress(ModelError):
            read_model(ModelFiles(tmp_path / "model.onnx"), evaluate)
            loaded += 1
    assert 0 < loaded < rounds
