"""What surrounds the operators: names, state, places of data, refusals and limits."""

import numpy as np
import pytest

from formats.tflite.cases import CASES, TANH, drawn, fed, of_kind, real, tensor
from formats.tflite.cases.recurrent import one_way
from formats.tflite.comparing import LiteRT, executor_of
from formats.tflite.network import Net, make, pack
from inferd.graph.errors import ModelError, OperandError, UnsupportedError

INT32 = tensor("int32")


def single(name, *operands, **arguments):
    net = Net()
    return net.returns(net.add(name, *operands, **arguments))


def signature_of(content, folder, method="forward"):
    return executor_of(content, folder).description.methods[method]


def test_names_are_the_signatures_in_the_order_of_the_subgraph(tmp_path):
    net = Net()
    total = net.add("ADD", real(2), real(2))
    model = net.returns(total, net.inputs[0], total, signature="sum").model(free=True)
    model.signatureDefs[0].inputs.reverse()
    signature = signature_of(pack(model), tmp_path, "sum")
    assert [(port.name, port.shape) for port in signature.inputs] == [("in0", (None,)), ("in1", (None,))]
    assert [port.name for port in signature.outputs] == ["out0", "out1", "out2"]


@pytest.mark.parametrize(
    ("given", "served"), [("ab", ["a", "b"]), ("aa", ["input_0", "input_1"]), (["", "b"], ["input_0", "input_1"])]
)
def test_names_without_a_signature(tmp_path, given, served):
    net = single("ADD", *(real(2, fields={"name": name}) for name in given))
    assert [port.name for port in signature_of(net.content(), tmp_path).inputs] == served


@pytest.mark.parametrize(
    ("name", "count"),
    [("streaming_buffer-0", 1), ("state_that_an_operator_fills-0", 0), ("BIDIRECTIONAL_SEQUENCE_LSTM-0", 4)],
)
def test_only_what_a_call_can_leave_behind_is_state(tmp_path, name, count):
    assert len(signature_of(CASES[name].net.content(), tmp_path).state) == count


def test_writing_into_a_list_keeps_its_shape(tmp_path):
    shapes = [signature_of(CASES[f"loop_over_steps-{n}"].net.content(), tmp_path).outputs[2].shape for n in (0, 1)]
    assert shapes == [(5, 3), (None, 3)]


def test_a_variable_with_no_initial_value_starts_as_zeros(tmp_path):
    net = Net()
    handle = net.add("VAR_HANDLE", out=tensor("resource"), sharedName="last")
    net.returns(net.add("READ_VARIABLE", handle, out=real(2))).add("ASSIGN_VARIABLE", handle, real(2), out=[])
    executor, state = executor_of(net.content(), tmp_path), {}
    assert [executor.run("forward", [np.float32([n, 2])], state)[0].tolist() for n in (1, 3)] == [[0, 0], [1, 2]]


def test_data_past_the_flatbuffer(tmp_path):
    net = single("aeq.hadamard_rotation", drawn(real(2, 4)), out=real(2, 4), custom={"hadamard_size": 4})
    model, (wanted,) = net.model(), LiteRT(net).run([])
    buffer, operator = model.buffers[1], model.subgraphs[0].operators[0]
    weights, options = buffer.data.tobytes(), bytes(operator.customOptions)
    buffer.data, buffer.offset, buffer.size = None, 4096, len(weights)
    operator.customOptions = None
    operator.largeCustomOptionsOffset, operator.largeCustomOptionsSize = 4096 + len(weights), len(options)
    content = pack(model).ljust(4096, b"\0") + weights + options
    np.testing.assert_allclose(executor_of(content, tmp_path).run("forward", [])[0], wanted, atol=1e-6)
    with pytest.raises(ModelError, match="truncated"):
        executor_of(content[:-1], tmp_path)


def test_what_nothing_uses_refuses_nothing(tmp_path):
    net = single("NEG", real(2))
    net.tensor(tensor("string", 2))
    unused, x = net.subgraph(real(2))
    unused.returns(unused.add("FlexErf", x, custom=b""))
    assert executor_of(net.content(), tmp_path).run("forward", [np.float32([1, 2])])[0].tolist() == [-1, -2]


def test_every_missing_operator_is_named_at_once(tmp_path):
    net = Net()
    inner, x = net.subgraph(real(2))
    inner.returns(inner.add("FlexErf", inner.add("STABLEHLO_TANH", x), custom=b""))
    called = net.add("STABLEHLO_COMPOSITE", real(2), decompositionSubgraphIndex=inner.index)
    net.returns(net.add("TransformLandmarks", net.add("TANH", called, version=4), custom=b"", version=1))
    with pytest.raises(UnsupportedError) as caught:
        executor_of(net.content(), tmp_path)
    names = "FlexErf (custom)", "STABLEHLO_TANH", "TANH in version 4", "TransformLandmarks (custom) in version 1"
    assert caught.value.features == tuple(f"operator {name}" for name in names)


def with_details(kind, details):
    quantization = make("QuantizationParameters", detailsType=kind, details=details)
    return single("DEQUANTIZE", drawn(tensor("int8", 4, 4, fields={"quantization": quantization})), out=real())


def late_initialization():
    net = Net()
    (init,) = net.subgraph()
    net.add("ASSIGN_VARIABLE", net.add("VAR_HANDLE", out=tensor("resource")), real(2), out=[])
    net.add("CALL_ONCE", out=[], initSubgraphIndex=init.index)
    return net


def pool_of_differences():
    net = Net()
    body, first, second = net.subgraph(real(), real())
    body.returns(body.add("SUB", first, second))
    options = {"windowDimensions": [2], "bodySubgraphIndex": body.index}
    return net.returns(net.add("STABLEHLO_REDUCE_WINDOW", real(4), 0.0, **options))


WEIGHTS = drawn(real(3, 4))
INTEGER_LSTM = of_kind("int8", 2, 5), *one_way(dtype="int8", integer=True)
REFUSED = {
    "ADD with the fused activation TANH": single("ADD", real(2), 1.0, fusedActivationFunction=TANH),
    "CONCATENATION with a fused activation": single("CONCATENATION", real(2), fusedActivationFunction=1),
    "FULLY_CONNECTED with a quant_spec": single("FULLY_CONNECTED", real(2, 4), WEIGHTS, quantSpec=[1]),
    "FULLY_CONNECTED with weights format 2": single("FULLY_CONNECTED", real(2, 4), WEIGHTS, weightsFormat=2),
    "weights that have a zero point": single("FULLY_CONNECTED", real(2, 4), drawn(of_kind("int8", 3, 4))),
    "SUM with axes that the request decides": single("SUM", real(2, 3), fed([0])),
    "STRIDED_SLICE with strides that the request": single("STRIDED_SLICE", real(4), [0], [4], fed([2])),
    "FAKE_QUANT with narrow_range": single("FAKE_QUANT", real(2), max=1.0, numBits=8, narrowRange=True),
    "LSH_PROJECTION with rows of": single("LSH_PROJECTION", WEIGHTS, real(2, 8), out=INT32, type=1),
    "NEG with complex numbers": single("NEG", tensor("complex64", data=np.array(1j, "complex64")), out=real()),
    "input or output of type complex64": single("RFFT2D", real(2, 2), [2, 2], out=tensor("complex64")),
    "a tensor of type string": single("GATHER", tensor("string", 2), 0),
    "DEQUANTIZE with a tensor of type float8_e5m2": single("DEQUANTIZE", drawn(tensor("float8_e5m2", 2)), out=real()),
    "an external buffer": single("ADD", real(2), drawn(real(2, fields={"externalBuffer": 1}))),
    "CALL_ONCE with a place after an assignment": late_initialization(),
    "LSTM with 8-bit gates": single("LSTM", *INTEGER_LSTM, intermediates=[of_kind("int8", 0)] * 12),
    "a body that is no sum": pool_of_differences(),
    "multi-axis quantisation": with_details(3, make("MultiAxisQuantization")),
    "blocks of more than one axis": with_details(2, make("BlockwiseQuantization", blockSize=2, blockShape=[2, 2])),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_refusals(tmp_path, reason):
    with pytest.raises(UnsupportedError, match=reason):
        executor_of(REFUSED[reason].content(), tmp_path)


REJECTED = {
    "negative index": single("GATHER", real(3), fed([-1])),
    "id past the table": single("EMBEDDING_LOOKUP", fed([3]), WEIGHTS, out=real()),
    "slice past the end": single("SLICE", real(3), fed([2]), [2]),
    "division by zero": single("FLOOR_DIV", fed([1]), fed([0])),
    "range that leads away": single("RANGE", fed(3), 1, 1),
    "shape that does not broadcast": single("BROADCAST_TO", real(3), fed([1])),
    "output shape that does not fit": single(
        "TRANSPOSE_CONV", fed([1, 9, 4, 1]), drawn(real(1, 2, 2, 1)), real(1, 2, 2, 1), out=real(), strideH=2, strideW=2
    ),
    "segment past the last": single("UNSORTED_SEGMENT_SUM", real(2), fed([0, 2]), 2),
}


@pytest.mark.parametrize("name", REJECTED)
def test_requests_that_litert_rejects(tmp_path, name):
    net = REJECTED[name]
    inputs = [net.specs[index].draw(np.random.default_rng(0)) for index in net.inputs]
    litert, executor = LiteRT(net), executor_of(net.content(), tmp_path)
    with pytest.raises(RuntimeError):
        litert.run(inputs)
    with pytest.raises(OperandError):
        executor.run("forward", inputs)


def test_a_batch_that_is_not_the_states_is_rejected(tmp_path):
    executor = executor_of(CASES["RNN-0"].net.content(free=True), tmp_path)
    with pytest.raises(OperandError, match="axis 0 is 1, and this model takes at least 2"):
        executor.run("forward", [np.zeros((1, 5), np.float32)])


def chain_of_calls(depth, calls, last_callee=None):
    """Each subgraph calls the next one `calls` times."""
    net = Net()
    callers = [(net, net.input(real(2))), *(net.subgraph(real(2)) for _ in range(depth))]
    for caller, x in callers:
        callee = caller.index + 1 if caller.index < depth else last_callee
        for _ in range(0 if callee is None else calls):
            x = caller.add("STABLEHLO_COMPOSITE", x, decompositionSubgraphIndex=callee)
        caller.returns(x)
    return net.content()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (chain_of_calls(2, 1, last_callee=1), "subgraphs call themselves"),
        (chain_of_calls(40, 1), "nested deeper than the limit"),
        (chain_of_calls(30, 2), "expand to more than the limit"),
    ],
    ids=["recursion", "depth", "doubling"],
)
def test_calls_are_bounded(tmp_path, content, reason):
    with pytest.raises(ModelError, match=reason):
        executor_of(content, tmp_path)


@pytest.mark.parametrize("other_scale", [0.0, 0.5])
def test_a_scale_that_is_a_signalling_nan_is_an_error_and_no_warning(tmp_path, other_scale):
    mark = np.float32(0.123)
    content = single("ADD", *(tensor("int16", 2, scale=x) for x in (other_scale, mark))).content()
    with pytest.raises(ModelError, match="scale"):
        executor_of(content.replace(mark.tobytes(), np.uint32(0x7F800001).tobytes()), tmp_path)
