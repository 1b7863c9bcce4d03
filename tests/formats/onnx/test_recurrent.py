"""LSTM, GRU and RNN, against ONNX Runtime."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from inferd.graph.errors import OperandError, UnsupportedError
from support.onnx_layers import Fed, check, each, microsoft, node, noise, seven_bits, uniform

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
BATCH, INPUTS, WIDTH = 3, 20, 40


def layer(kind, length=7, lengths=None, has_state=True, has_peepholes=False, dtype=np.float32, **settings):
    ways, rows, states = 1 + (settings.get("direction") == "bidirectional"), GATES[kind] * WIDTH, 1 + (kind == "LSTM")

    def values(*shape, scale=0.2):
        return noise(*shape, scale=scale).astype(dtype)

    def fed(first, last):
        return Fed(values(*((BATCH, first) if settings.get("layout") else (first, BATCH)), last, scale=1))

    operands = [fed(length, INPUTS), values(ways, rows, INPUTS), values(ways, rows, WIDTH), values(ways, 2 * rows)]
    operands += [lengths and Fed(np.int32(lengths)), *(fed(ways, WIDTH) for _ in range(states * has_state))]
    operands += [values(ways, 3 * WIDTH)] * has_peepholes
    return node(kind, *operands, hidden_size=WIDTH, **{"outputs": 1 + states, **settings})


def quantized_lstm(per_column):
    weights = [seven_bits(2, inputs, 4 * WIDTH) for inputs in (INPUTS, WIDTH)]
    shape = (2, 4 * WIDTH) if per_column else (2,)
    qparams = [part for _ in weights for part in (uniform(0.002, 0.004, *shape), np.zeros(shape, np.int8))]
    operands = Fed(noise(6, 1, INPUTS)), *weights, noise(2, 8 * WIDTH), None, None, None, None, *qparams
    # A hidden value that lies between two steps may round either way.
    return microsoft(
        "DynamicQuantizeLSTM", *operands, hidden_size=WIDTH, direction="bidirectional", outputs=3, tolerance=2e-3
    )


@each(
    *(
        case
        for kind in GATES
        for case in (
            layer(kind, has_state=False, opset=7),
            layer(kind, length=1),
            layer(kind, direction="reverse", clip=0.7, outputs=[1]),
            layer(kind, direction="bidirectional", lengths=[7, 0, 4]),
        )
    ),
    layer("GRU", linear_before_reset=1, direction="bidirectional"),
    layer("GRU", activations=["HardSigmoid", "Softsign"], activation_alpha=[0.3], activation_beta=[0.4]),
    layer("LSTM", has_peepholes=True, direction="bidirectional", length=3, lengths=[1, 3, 2]),
    layer("LSTM", input_forget=1),
    layer(
        "LSTM", activations=["Sigmoid", "LeakyRelu", "ScaledTanh"], activation_alpha=[0.3, 0.8], activation_beta=[1.5]
    ),
    layer("LSTM", dtype=np.float16, tolerance=1e-3),
    layer("RNN", direction="bidirectional", activations=["Relu", "Softplus"]),
    layer("RNN", activations=["Elu"], activation_alpha=[0.5]),
    layer("RNN", activations=["Affine"], activation_alpha=[0.5], activation_beta=[0.1]),
    layer("RNN", activations=["ThresholdedRelu"], activation_alpha=[0.5]),
    quantized_lstm(per_column=False),
    quantized_lstm(per_column=True),
)
def test_recurrent(case, tmp_path):
    check(case, tmp_path)


@each(*(layer(kind, layout=1) for kind in GATES))
def test_batch_first(case, tmp_path):
    check(case, tmp_path, ReferenceEvaluator(case.model()).run(None, case.inputs))


def test_an_unknown_activation_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="activation Mish"):
        layer("RNN", activations=["Mish"]).load(tmp_path)


def test_a_length_past_the_end_is_the_requests_fault(tmp_path):
    case = layer("GRU", lengths=[1, 8, 2])
    executor = case.load(tmp_path)
    with pytest.raises(OperandError, match="sequence length"):
        executor.run("forward", [*case.inputs.values()])
