"""Model files of any number of operators, in the shapes that could make loading slower than linear."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from itertools import cycle, islice

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

_WIDTH = 8


def _onnx(nodes: list[NodeProto], batch: int | str = 1) -> bytes:
    constants = [numpy_helper.from_array(np.eye(_WIDTH, dtype=np.float32), "weights")]
    x = helper.make_tensor_value_info("0", TensorProto.FLOAT, [batch, _WIDTH])
    graph = helper.make_graph(nodes, "long", [x], [helper.make_empty_tensor_value_info(nodes[-1].output[0])], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def _chain(count: int, *kinds: str) -> list[NodeProto]:
    """Each node reads the one before it, but a reshape takes its data from the node before that."""
    operands = {"MatMul": lambda at: [f"{at}", "weights"], "Reshape": lambda at: [f"{at - 1}", f"{at}"]}
    return [
        helper.make_node(kind, operands[kind](at) if kind in operands else [f"{at}"], [f"{at + 1}"])
        for at, kind in enumerate(islice(cycle(kinds), count))
    ]


def _fan(count: int) -> list[NodeProto]:
    kinds = cycle(["LeakyRelu", "Elu"])
    arms = [helper.make_node(next(kinds), ["0"], [f"{at}"], alpha=at / count) for at in range(1, count)]
    return [*arms, helper.make_node("Concat", [arm.output[0] for arm in arms], ["joined"], axis=0)]


def _tflite(count: int) -> bytes:
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    kinds = (schema.BuiltinOperator.TANH, schema.BuiltinOperator.LOGISTIC)
    codes = [schema.OperatorCodeT(builtinCode=kind) for kind in kinds]
    tensors = [schema.TensorT(shape=[1, _WIDTH], name=f"{at}") for at in range(count + 1)]
    operators = [schema.OperatorT(opcodeIndex=at % 2, inputs=[at], outputs=[at + 1]) for at in range(count)]
    graph = schema.SubGraphT(tensors=tensors, operators=operators, inputs=[0], outputs=[count])
    builder = flatbuffers.Builder()
    model = schema.ModelT(version=3, operatorCodes=codes, subgraphs=[graph], buffers=[schema.BufferT()])
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _pte(count: int) -> bytes:
    """Repeats the one call of an export with values of its own, since exporting so many calls takes minutes."""
    import torch
    from executorch import exir
    from executorch.exir._serialize._program import PTEFile, serialize_pte_binary

    exported = torch.export.export(torch.nn.Tanh(), (torch.zeros(1, _WIDTH),))
    program = deepcopy(exir.to_edge(exported).to_executorch().executorch_program)
    plan = program.execution_plan[0]
    plan.values = [deepcopy(plan.values[at % 2]) for at in range(count + 1)]
    (call,) = plan.chains[0].instructions
    plan.chains[0].instructions = [
        replace(call, instr_args=replace(call.instr_args, args=[at, at + 1, at + 1])) for at in range(count)
    ]
    plan.outputs = [count]
    return bytes(serialize_pte_binary(PTEFile(program)))


#: For each title, this has the file's suffix and a function that gives its content for a number of operators.
LONG_MODELS: dict[str, tuple[str, Callable[[int], bytes]]] = {
    "ONNX, a chain of layers": (".onnx", lambda count: _onnx(_chain(count, "MatMul", "Tanh"))),
    "ONNX, changing driver at every turn": (".onnx", lambda count: _onnx(_chain(count, "MatMul", "Atan"))),
    "ONNX, a free batch and computed shapes": (
        ".onnx",
        lambda count: _onnx(_chain(count, "MatMul", "Tanh", "Shape", "Reshape"), "batch"),
    ),
    "ONNX, side by side": (".onnx", lambda count: _onnx(_fan(count))),
    "TFLite, a chain": (".tflite", _tflite),
    "ExecuTorch, a chain": (".pte", _pte),
}
