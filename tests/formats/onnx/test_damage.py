"""Node cases with a wrong attribute, shape, type or operand go through the whole compiler. `make fuzz` tries more."""

import os
import random
from contextlib import suppress
from copy import deepcopy

from onnx import AttributeProto, TensorProto, numpy_helper

from inferd.graph.errors import ModelError
from support.models import load
from support.node_cases import CASES, as_array

ROUNDS = 20 * int(os.environ.get("INFERD_MUTATIONS", "40"))
NUMBERS = [-(2**62), -3, -1, 0, 0, 1, 2, 3, 7, 2**62]
TYPES = [TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT64, TensorProto.UINT8, TensorProto.BOOL]


def change_attribute(pick, graph, node, inputs):
    attribute = pick(node.attribute)
    if attribute.type == AttributeProto.INTS:
        values = list(attribute.ints)
        attribute.ints[:] = pick(
            [values[1:], [*values, 1], [pick(NUMBERS), *values[1:]], [*values[:-1], pick(NUMBERS)]]
        )
    attribute.i, attribute.f = pick(NUMBERS), pick([0, -1, 1e30, float("nan")])


def change_shape(pick, graph, node, inputs):
    dims = pick(graph.input).type.tensor_type.shape.dim
    change = pick(
        [
            lambda: dims.remove(pick(dims)),
            dims.add,
            lambda: pick(dims).Clear(),
            lambda: setattr(pick(dims), "dim_value", pick(range(4))),
        ]
    )
    change()


def change_type(pick, graph, node, inputs):
    pick(graph.input).type.tensor_type.elem_type = pick(TYPES)


def change_operand(pick, graph, node, inputs):
    node.input[pick(range(len(node.input)))] = pick(["", *node.input])


def make_constant(pick, graph, node, inputs):
    port, value = pick(list(zip(graph.input, inputs, strict=True)))
    if port.type.HasField("tensor_type") and (value := as_array(value).copy()).size and value.dtype.kind in "if":
        value.flat[pick(range(value.size))] = pick(NUMBERS[1:-1])
        graph.initializer.append(numpy_helper.from_array(value, port.name))


def test_damage_gives_a_model_or_a_model_error_and_nothing_else(tmp_path):
    cases = [case for case in CASES.values() if len(case.model.graph.node) == 1]
    changes, loaded = [change_attribute, change_shape, change_type, change_operand, make_constant], 0
    for seed in range(ROUNDS):
        pick = random.Random(seed).choice
        case = pick(cases)
        model = deepcopy(case.model)
        for _ in range(pick([1, 2, 3])):
            with suppress(IndexError):  # it has nothing of that kind
                pick(changes)(pick, model.graph, model.graph.node[0], case.data_sets[0][0])
        (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        try:
            with suppress(ModelError):
                load(tmp_path / "model.onnx")
                loaded += 1
        except Exception as error:
            error.add_note(f"seed {seed}, from {case.name}")
            raise
    assert 0 < loaded < ROUNDS
