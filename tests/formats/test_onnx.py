"""ONNX operators against the `onnx` package's own evaluator."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from inferd.formats.onnx.operators import OPERATORS
from inferd.graph.errors import ModelError
from support.models import assert_close, load, onnx_model

RANDOM = np.random.default_rng(0)
IMAGE = (2, 4, 7, 6)


def noise(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def one_node(kind, shape, *constants, opset=17, outputs=("y",), **attributes):
    names = {f"c{index}": value for index, value in enumerate(constants)}
    node = helper.make_node(kind, ["x", *names], list(outputs), **attributes)
    return onnx_model([node], {"x": list(shape)}, outputs, names, opset)


CASES = [
    *(one_node(kind, IMAGE) for kind in ("Exp", "Relu", "Sigmoid", "Tanh", "Identity", "Shape", "GlobalAveragePool")),
    *(one_node(kind, IMAGE, noise(4, 1, 1)) for kind in ("Add", "Sub", "Mul", "Div")),
    one_node("ArgMax", IMAGE, axis=-2),
    one_node("BatchNormalization", IMAGE, noise(4), noise(4), noise(4), noise(4) ** 2, epsilon=0.1),
    one_node("Cast", IMAGE, to=TensorProto.INT32),
    one_node("Concat", IMAGE, noise(2, 4, 1, 6), axis=-2),
    one_node("Conv", IMAGE, noise(6, 2, 3, 2), noise(6), group=2, pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2]),
    one_node("Conv", IMAGE, noise(3, 4, 2, 2), auto_pad="SAME_LOWER", kernel_shape=[2, 2]),
    one_node("Conv", IMAGE, noise(3, 4, 2, 3), auto_pad="SAME_UPPER", strides=[2, 2]),
    one_node("Conv", (2, 4, 9), noise(3, 4, 3), pads=[2, 0], strides=[2]),
    one_node("Flatten", IMAGE, axis=-1),
    one_node("Flatten", IMAGE, axis=0),
    one_node("Gather", IMAGE, ints([0, -1], [2, 2]), axis=2),
    one_node("Gemm", (4, 3), noise(5, 4), noise(5), transA=1, transB=1, alpha=0.5, beta=2.0),
    one_node("Gemm", (3, 4), noise(4, 5)),
    one_node("MaxPool", IMAGE, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1),
    one_node("MaxPool", IMAGE, kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[2, 1]),
    one_node("Reshape", IMAGE, ints(0, -1, 0, 2)),
    one_node("Slice", IMAGE, ints(1, -5), ints(2**63 - 1, -1), ints(1, -1), ints(1, 2)),
    one_node("Slice", IMAGE, opset=9, starts=[1], ends=[100], axes=[2]),
    one_node("Softmax", IMAGE, axis=1),
    one_node("Transpose", IMAGE),
    one_node("Transpose", IMAGE, perm=[0, 2, 1, 3]),
    one_node("Unsqueeze", IMAGE, ints(-1, 0)),
    one_node("Unsqueeze", IMAGE, opset=11, axes=[2]),
    onnx_model(
        [
            helper.make_node("Constant", [], ["rest"], value=onnx.numpy_helper.from_array(ints(-1))),
            helper.make_node("Shape", ["x"], ["shape"]),
            helper.make_node("Gather", ["shape", "first"], ["batch"]),
            helper.make_node("Concat", ["rest", "batch"], ["wanted"], axis=0),
            helper.make_node("Reshape", ["x", "wanted"], ["y"]),
        ],
        {"x": list(IMAGE)},
        ["y"],
        {"first": ints(0)},
    ),
]


def saved(tmp_path, model):
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("is_free", [False, True], ids=["fixed", "free"])
@pytest.mark.parametrize("drivers", [("xnnpack", "reference"), ("reference",)], ids="+".join)
@pytest.mark.parametrize("case", CASES, ids=lambda model: model.graph.node[-1].op_type)
def test_operator(tmp_path, case, drivers, is_free):
    model = onnx.ModelProto.FromString(case.SerializeToString())
    dims = model.graph.input[0].type.tensor_type.shape.dim
    x = noise(*(dim.dim_value for dim in dims))
    for dim in dims if is_free else ():
        dim.dim_param = "free"
    got = load(saved(tmp_path, model), drivers=drivers).run("forward", [x])
    assert_close(got, ReferenceEvaluator(case).run(None, {"x": x}), 1e-5)


def test_every_operator_has_a_case():
    assert {node.op_type for case in CASES for node in case.graph.node} == OPERATORS.keys()


@pytest.mark.parametrize(
    ("model", "x", "want"),
    [
        (one_node("Relu", [2]), np.int32([-3, 4]), [0, 4]),
        (one_node("MaxPool", [1, 1, 3], kernel_shape=[2]), np.int8([[[-128, -127, 9]]]), [[[-127, 9]]]),
        (one_node("Gemm", [1, 1], np.float16([[400]]), alpha=0.01), np.float16([[400]]), [[1600]]),
        (
            one_node("BatchNormalization", [1, 1], *np.float16([[3], [0], [300], [1]]), epsilon=0.0),
            np.float16([[300.25]]),
            [[0.75]],
        ),
    ],
    ids=["integer relu", "8-bit pool", "product past float16", "cancellation in float16"],
)
def test_other_types(tmp_path, model, x, want):
    model.graph.input[0].type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(x.dtype)
    assert_close(load(saved(tmp_path, model)).run("forward", [x]), [np.array(want, x.dtype)], 0)


def test_softmax_before_opset_13_spans_all_later_axes(tmp_path):
    x = noise(*IMAGE)
    want = np.exp(x) / np.exp(x).sum((1, 2, 3), keepdims=True)
    assert_close(load(saved(tmp_path, one_node("Softmax", IMAGE, opset=11))).run("forward", [x]), [want], 1e-5)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (
            onnx_model(
                [helper.make_node("Det", ["x"], ["a"]), helper.make_node("Odd", ["a"], ["y"], domain="our.own")],
                {"x": [2, 2]},
                ["y"],
            ),
            "unsupported operator Det, operator our.own.Odd",
        ),
        (one_node("Shape", IMAGE, start=1), "unsupported Shape with attribute start"),
        (one_node("Identity", IMAGE, noise(1)), "unsupported Identity with input 1"),
        (one_node("MaxPool", IMAGE, outputs=("y", "where"), kernel_shape=[2, 2]), "MaxPool with 2 outputs"),
        (one_node("Conv", (1, 1, 3, 3, 3), noise(1, 1, 1, 1, 1)), "Conv with convolution or pooling of rank 5"),
        (one_node("Relu", IMAGE, opset=6), "unsupported ONNX opset 6"),
        (one_node("Cast", IMAGE, to=TensorProto.STRING), "unsupported Cast with ONNX data type STRING"),
        (one_node("Add", IMAGE, noise(5)), r"Add: add\(.*\): \[2, 4, 7, 6\] and \[5\] do not broadcast"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_we_lack_is_refused_by_name(tmp_path, model, reason):
    with pytest.raises(ModelError, match=reason):
        load(saved(tmp_path, model))


def test_an_input_that_is_no_tensor_is_refused(tmp_path):
    model = one_node("Identity", IMAGE)
    model.graph.input[0].CopyFrom(helper.make_tensor_sequence_value_info("x", TensorProto.FLOAT, [1]))
    with pytest.raises(ModelError, match="unsupported sequence as the input 'x'"):
        load(saved(tmp_path, model))


def test_external_data_is_read_from_the_folder_only(tmp_path):
    x, term, path = noise(3), noise(3), tmp_path / "inner" / "model.onnx"
    path.parent.mkdir()
    onnx.save(one_node("Add", [3], term), path, save_as_external_data=True, location="weights", size_threshold=0)
    assert_close(load(path).run("forward", [x]), [x + term], 0)

    (path.parent / "weights").rename(tmp_path / "weights")
    with pytest.raises(ModelError, match="is in weights, which does not exist"):
        load(path)
    model = onnx.load(path, load_external_data=False)
    for location in ("../weights", str(tmp_path / "weights")):
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(ModelError, match="outside its folder"):
            load(path)
