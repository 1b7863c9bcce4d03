"""Outputs that a node names, whether or not anything reads them, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from support.onnx_graphs import assert_answers, ints, onnx_runtime
from support.onnx_layers import Fed, each, microsoft, node, noise, uniform


def fed(*shape):
    return Fed(noise(*shape))


def grouped_attention(stage):
    lengths = Fed(np.int32([3])), Fed(np.array(4, np.int32))
    operands = fed(1, 2, 16), fed(1, 2, 8), fed(1, 2, 8), fed(1, 1, 2, 8), fed(1, 1, 2, 8), *lengths
    return microsoft("GroupQueryAttention", *operands, num_heads=2, kv_num_heads=1, qk_output=stage, outputs=4)


TOKENS, PAST = fed(2, 3, 8), fed(2, 2, 1, 4)
CASES = [
    microsoft("SkipLayerNormalization", TOKENS, fed(2, 3, 8), *noise(3, 8), outputs=4),
    microsoft("SkipSimplifiedLayerNormalization", TOKENS, fed(2, 3, 8), noise(8), outputs=4),
    microsoft("MultiHeadAttention", TOKENS, TOKENS, TOKENS, None, None, None, PAST, PAST, num_heads=2, outputs=4),
    grouped_attention(stage=1),
    grouped_attention(stage=2),
    node("BatchNormalization", fed(2, 4, 3, 3), *uniform(1, 2, 4, 4), outputs=5, opset=9),
    node("LayerNormalization", TOKENS, noise(8), outputs=3),
    node("Attention", *(fed(2, 2, 3, 4) for _ in range(3)), None, PAST, PAST, outputs=4, opset=23),
    node("MaxPool", TOKENS, kernel_shape=[2], outputs=2),
    node("LSTM", TOKENS, noise(1, 8, 8), noise(1, 8, 2), hidden_size=2, outputs=3),
    node("TopK", TOKENS, ints(2), outputs=2),
    node("SoftmaxCrossEntropyLoss", fed(2, 3), Fed(ints(2, 0)), outputs=2),
]


def model_of(case):
    model = case.model()
    if case.nodes[0].domain:  # ONNX Runtime cannot infer the types of all their outputs
        for output in model.graph.output:
            output.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    return model


@each(*CASES)
def test_all_outputs(case, tmp_path):
    assert_answers(tmp_path, model_of(case), [[*case.inputs.values()]])


@pytest.mark.parametrize("read", [0, -1])
@each(*CASES)
def test_the_other_outputs_are_named_and_not_read(case, read, tmp_path):
    model, inputs = model_of(case), [*case.inputs.values()]
    want = onnx_runtime(model)(inputs)[read]
    kept = model.graph.output[read]
    for output in [output for output in model.graph.output if output.name != kept.name]:
        model.graph.output.remove(output)
    assert_answers(tmp_path, model, [inputs], [[want]])
