"""Where a maker's runtime answers NaN, so does every driver."""

import numpy as np
import pytest

from formats.tflite.cases import CASES as TFLITE_CASES
from formats.tflite.comparing import LiteRT, executor_of
from support.models import load, model_file, recorded_cases
from support.onnx_graphs import EACH_DRIVER, ints, noise, one_node, onnx_runtime, saved

IMAGE, ROWS = noise(1, 5, 6, 7), noise(3, 19)
ONNX_CASES = [
    *((kind, [ROWS], {}) for kind in ("Exp", "Relu", "Sigmoid", "HardSigmoid", "Elu", "Softplus", "Sign", "Sqrt")),
    *((kind, [ROWS], {}) for kind in ("Softmax", "LogSoftmax", "Gelu", "HardSwish", "LpNormalization")),
    *((kind, [ROWS, np.float32(0)], {}) for kind in ("Max", "Min", "Clip", "PRelu")),
    *((kind, [ROWS, ints(1)], {}) for kind in ("ReduceMax", "ReduceMin", "ReduceLogSumExp", "ReduceL2")),
    *((kind, [IMAGE], {"kernel_shape": [2, 2]}) for kind in ("MaxPool", "AveragePool")),
    *((kind, [IMAGE], {}) for kind in ("GlobalMaxPool", "GlobalAveragePool")),
    ("Conv", [IMAGE, noise(4, 5, 3, 3)], {}),
    ("Conv", [IMAGE, noise(5, 1, 3, 3)], {"group": 5}),
    ("Conv", [IMAGE.astype(np.float16), noise(4, 5, 3, 3, dtype=np.float16)], {}),
    ("ConvTranspose", [IMAGE, noise(5, 2, 2, 2)], {}),
    ("MatMul", [ROWS, noise(19, 5)], {}),
    ("LayerNormalization", [ROWS, noise(19)], {}),
    ("InstanceNormalization", [IMAGE, noise(5), noise(5)], {}),
    ("DFT", [noise(1, 8, 1)], {}),
]
TFLITE_OPERATORS = (
    *("EXP", "RELU6", "LOGISTIC", "MAXIMUM", "MINIMUM", "REDUCE_MAX", "SOFTMAX", "L2_NORMALIZATION", "ADD", "DIV"),
    *("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "AVERAGE_POOL_2D", "MAX_POOL_2D", "BATCH_MATMUL"),
)


def spoiled(inputs):
    """Copies of a request, each with a NaN or an infinity at one place of its first float input."""
    first = next(at for at, x in enumerate(inputs) if x.dtype.kind == "f")
    for value in (np.nan, np.inf, -np.inf):
        for position in (0, inputs[first].size // 2, -1):
            copies = [*map(np.array, inputs)]
            copies[first].flat[position] = value
            yield copies


def count_kept(got, want):
    """How many NaN the maker gave. None of them may be lost."""
    for ours, theirs in zip(got, want, strict=True):
        assert np.isnan(ours[np.isnan(theirs)]).all()
    return sum(np.isnan(theirs).sum() for theirs in want)


@pytest.mark.parametrize(("kind", "operands", "attributes"), ONNX_CASES, ids=[case[0] for case in ONNX_CASES])
def test_beside_onnx_runtime(kind, operands, attributes, tmp_path):
    model, inputs = one_node(kind, *operands, **attributes)
    theirs = onnx_runtime(model)
    for drivers in EACH_DRIVER:
        ours = load(saved(tmp_path, model), drivers=drivers)
        for request in spoiled(inputs):
            count_kept(got := ours.run("forward", request), theirs(request))
            assert np.isnan(got[0]).any() or not np.isnan(request[0]).any()


def test_beside_litert(tmp_path):
    kept = 0
    for name in TFLITE_OPERATORS:
        nets = (case.net for key, case in TFLITE_CASES.items() if key.startswith(f"{name}-"))
        net = next(net for net in nets if net.specs[net.inputs[0]].dtype == "float32")
        inputs = [net.specs[index].draw(np.random.default_rng(0)) for index in net.inputs]
        for drivers in EACH_DRIVER:
            ours, theirs = executor_of(net.content(), tmp_path, drivers=drivers), LiteRT(net)
            kept += sum(count_kept(ours.run("forward", request), theirs.run(request)) for request in spoiled(inputs))
    assert kept > 100


@pytest.mark.parametrize("name", ["pte_conv", "pte_conv_fp16", "pte_dynamic_int8", "pte_state"])
def test_a_pte_keeps_them_as_its_graph_does_also_in_its_state(name):
    _, ((method, inputs, _), *_) = recorded_cases(name)
    plain = load(model_file(name), drivers=("reference",), optimization="none")
    for drivers in EACH_DRIVER:
        ours, kept = load(model_file(name), drivers=drivers), 0
        for request in spoiled(inputs):
            our_state, plain_state = {}, {}
            for each in (request, inputs):
                kept += count_kept(ours.run(method, each, our_state), plain.run(method, each, plain_state))
        assert kept
