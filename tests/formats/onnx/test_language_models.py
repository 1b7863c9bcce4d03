"""The layers of quantised language models become single operations, whose answers are ONNX Runtime's."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

from inferd.compiler.compiler import Compiler
from inferd.config import ModelSettings
from inferd.files import ModelFiles
from inferd.graph import ops
from support.graphs import labels
from support.onnx_graphs import ints
from support.onnx_layers import MICROSOFT, Case, Fed, check, microsoft, node, noise, pinned, seven_bits, steps, uniform


def checked_graph(case, folder):
    """With free dimensions."""
    check(case, folder)
    return Compiler(ModelFiles(folder / "model.onnx"), ModelSettings()).model.methods["forward"].graph


def layers(graph):
    return [node for node in graph.nodes if isinstance(node.op, ops.FullyConnected)]


QUANTIZE = make_node("DynamicQuantizeLinear", ["x"], ["steps", "step", "zero"])
SPELLED_OUT = [
    QUANTIZE,
    make_node("Mul", ["step", "scale"], ["scales"]),
    make_node("MatMulInteger", ["steps", "weights", "zero", "offset"], ["sums"]),
    make_node("Cast", ["sums"], ["floats"], to=TensorProto.FLOAT),
    make_node("Mul", ["floats", "scales"], ["product"]),
    make_node("Add", ["bias", "product"], ["y"]),
]
TO_FLOAT = [
    QUANTIZE,
    make_node(
        "MatMulIntegerToFloat", ["steps", "weights", "step", "scale", "zero", "offset", "bias"], ["y"], domain=MICROSOFT
    ),
]


def dynamic(nodes, outputs=("y",), **changed):
    operands = {
        "x": Fed(noise(2, 6, 40), free=(0,)),
        "weights": seven_bits(40, 6),
        "scale": uniform(0.01, 0.02, 6),
        "offset": seven_bits(6) // 2,
        "bias": noise(6),
    }
    return Case(nodes, operands | changed, [*outputs])


@pytest.mark.parametrize(
    "case",
    [
        dynamic(SPELLED_OUT),
        dynamic(SPELLED_OUT, weights=steps(np.uint8, 40, 6), scale=np.float32(0.01), offset=np.uint8(99)),
        dynamic(TO_FLOAT),
    ],
    ids=str,
)
def test_dynamic_quantisation_is_one_layer(case, tmp_path):
    (layer,) = checked_graph(case, tmp_path).nodes
    _, weights, _bias = layer.inputs
    assert layer.op == ops.FullyConnected(quantize_input=True, input_grid=ops.InputGrid.TENSOR)
    np.testing.assert_array_equal(weights.value.T, case.operands["weights"], strict=True)


@pytest.mark.parametrize(
    "case",
    [
        dynamic(SPELLED_OUT, scale=uniform(0.01, 0.02, 6, 1)),
        dynamic(SPELLED_OUT, scale=-uniform(0.01, 0.02, 6)),
        dynamic(SPELLED_OUT, scale=pinned(uniform(0.01, 0.02, 6))),
        dynamic(SPELLED_OUT, outputs=["y", "sums"]),
        dynamic([*SPELLED_OUT[:1], make_node("Mul", ["bias", "scale"], ["scales"]), *SPELLED_OUT[2:]]),
    ],
    ids=["scales of rows", "negative scales", "given scales", "sums are read", "another scale"],
)
def test_other_integer_products_keep_their_meaning(case, tmp_path):
    assert not any(layer.op.quantize_input for layer in layers(checked_graph(case, tmp_path)))


@pytest.mark.parametrize(
    ("level", "inputs", "block", "zero_points"),
    [(4, 64, 32, None), (4, 80, 32, steps(np.uint8, 12)), (4, 128, 64, None), (1, 64, 32, None), (3, 64, 32, None)],
)
def test_only_accuracy_level_4_rounds_the_input(level, inputs, block, zero_points, tmp_path):
    blocks = -(-inputs // block)
    operands = Fed(noise(2, 3, inputs), free=(0, 1)), steps(np.uint8, 6, blocks, block // 2), noise(6, blocks)
    case = microsoft("MatMulNBits", *operands, zero_points, K=inputs, N=6, block_size=block, accuracy_level=level)
    (layer,) = checked_graph(case, tmp_path).nodes
    assert (layer.op.quantize_input, layer.op.input_block) == ((True, block) if level == 4 else (False, 0))


def test_eight_bit_weights_at_accuracy_level_4(tmp_path):
    # Small steps, with which ONNX Runtime's sums do not saturate without VNNI.
    operands = Fed(noise(3, 64), free=(0,)), steps(np.uint8, 6, 2, 32) // 2, noise(6, 2), np.full(12, 64, np.uint8)
    case = microsoft("MatMulNBits", *operands, K=64, N=6, bits=8, block_size=32, accuracy_level=4)
    (layer,) = checked_graph(case, tmp_path).nodes
    assert layer.op.input_block == 32


def test_grouped_attention_in_float16(tmp_path):
    x, keys, values, cos, sin = (
        noise(*shape).astype(np.float16) for shape in [(1, 2, 128), *[(1, 2, 3, 16)] * 2, *[(9, 8)] * 2]
    )
    operands = Fed(x, (1,)), None, None, Fed(keys, (2,)), Fed(values, (2,)), Fed(np.int32([4])), pinned(np.int32(5))
    settings = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3, "tolerance": 2e-3}
    case = microsoft("GroupQueryAttention", *operands, cos, sin, **settings)
    assert "span_attention" in labels(checked_graph(case, tmp_path))


def test_an_embedding_and_its_head_are_one_constant(tmp_path):
    nodes = [
        make_node("Reshape", ["bytes", "shape"], ["table"]),
        make_node("GatherBlockQuantized", ["table", "ids", "scales"], ["rows"], domain=MICROSOFT, block_size=32),
        make_node("MatMulNBits", ["rows", "bytes", "scales"], ["y"], domain=MICROSOFT, K=64, N=50, block_size=32),
    ]
    scales = noise(50, 2) * (np.arange(50) != 3)[:, None]
    operands = {"ids": Fed(ints([0, 3, -1, 50])), "bytes": steps(np.uint8, 50, 2, 16), "scales": scales}
    graph = checked_graph(Case(nodes, operands | {"shape": ints(50, 32)}, ["rows", "y"]), tmp_path)
    (head,) = layers(graph)
    weights = head.inputs[1]
    tables = [node.inputs[0].value for node in graph.nodes if node.op.label == "gather" and node.inputs[0].is_constant]
    stored = [weights.value, weights.quantization.scale, weights.quantization.zero_point]
    assert sorted(map(id, tables)) == sorted(map(id, stored))


def test_layers_of_grouped_attention_share_their_integers(tmp_path):
    def layer(n):
        inputs = [f"x{n}", "", "", f"keys{n}", f"values{n}", "lengths", "total", "cos", "sin"]
        outputs = [f"mixed{n}", f"new_keys{n}", f"new_values{n}"]
        settings = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1}
        return [
            make_node("GroupQueryAttention", inputs, outputs, domain=MICROSOFT, **settings),
            make_node("MatMul", [f"mixed{n}", "weights"], [f"x{n + 1}"]),
        ]

    operands = {
        "x0": Fed(noise(2, 1, 128), free=(0, 1)),
        "lengths": Fed(np.int32([5, 2])),
        "total": pinned(np.int32(6)),
    }
    operands |= {f"{kind}{n}": Fed(noise(2, 2, 5, 16), free=(0, 2)) for kind in ("keys", "values") for n in (0, 1)}
    operands |= {"cos": noise(9, 8), "sin": noise(9, 8), "weights": noise(64, 128, scale=0.1)}
    graph = checked_graph(Case([*layer(0), *layer(1)], operands, ["x2", "new_keys0", "new_values1"]), tmp_path)
    counts = [labels(graph).count(label) for label in ("rotary", "update_cache", "span_attention", "softmax", "check")]
    assert counts == [4, 4, 2, 0, 1]


@pytest.mark.parametrize("is_interleaved", [0, 1])
@pytest.mark.parametrize(
    ("operands", "settings"),
    [
        ([Fed(noise(2, 3, 5, 8), (0, 2)), *noise(2, 9, 4), Fed(ints(range(5), range(4, 9)))], {}),
        ([Fed(noise(2, 3, 5, 8)), Fed(noise(2, 5, 4)), Fed(noise(2, 5, 4))], {}),
        ([Fed(noise(2, 5, 24), (0, 1)), *noise(2, 2, 5, 2)], {"num_heads": 3, "rotary_embedding_dim": 4}),
    ],
    ids=["positions", "free width", "partial"],
)
def test_rotary_embedding(operands, settings, is_interleaved, tmp_path):
    case = node("RotaryEmbedding", *operands, opset=23, interleaved=is_interleaved, **settings)
    assert labels(checked_graph(case, tmp_path)).count("rotary") == 1
