"""Each case is called twice, so the second answer shows the state that the first call left."""

from itertools import count

import numpy as np

from formats.tflite.cases import RELU, RELU6, TANH, case, drawn, model, of_kind, real, tensor, variable

BATCH, FEATURES, CELLS, PROJECTED = 2, 5, 4, 3
#: Both sides round the input and the state to 8 bits at each step, and a tie that falls otherwise is carried along.
DYNAMIC = {"tolerance": 3e-3, "asymmetricQuantizeInputs": True}
SEEDS = count()


def weights(*shape, dtype="float32"):
    if dtype == "float32":
        return drawn(real(*shape, bounds=(-0.6, 0.6)), next(SEEDS))
    most = np.iinfo(dtype).max
    seed = next(SEEDS)
    return drawn(tensor(dtype, *shape, scale=(0.5 + seed % 3 / 10) / most, bounds=(-most, most)), seed)


def sequence(steps, time_major, features=FEATURES, kind="float32"):
    return of_kind(kind, *(steps, BATCH)[:: 1 if time_major else -1], features)


def rnn(dtype="float32"):
    return (
        weights(CELLS, FEATURES, dtype=dtype),
        weights(CELLS, CELLS, dtype=dtype),
        weights(CELLS),
        variable(real(BATCH, CELLS)),
    )


case("RNN", real(BATCH, FEATURES), *rnn(), fusedActivationFunction=RELU)
case("RNN", real(BATCH, FEATURES), *rnn("int8"), fusedActivationFunction=TANH, **DYNAMIC)
for time_major, steps in ((False, 6), (True, 3)):
    x, options = sequence(steps, time_major), {"timeMajor": time_major, "fusedActivationFunction": TANH}
    case("UNIDIRECTIONAL_SEQUENCE_RNN", x, *rnn(), **options)
    case("BIDIRECTIONAL_SEQUENCE_RNN", x, *rnn(), *rnn(), None, None, None, out=[real()] * 2, **options)
    width = FEATURES if time_major else 2  # time-major, LiteRT steps through both inputs by the first one's width
    auxiliary = sequence(steps, time_major, width), weights(CELLS, width), weights(CELLS, width)
    case("BIDIRECTIONAL_SEQUENCE_RNN", x, *rnn(), *rnn(), *auxiliary, out=[real()] * 2, **options)
# Not batch-major, where LiteRT's backward direction reads the wrong input.
case("BIDIRECTIONAL_SEQUENCE_RNN", x, *rnn(), *rnn(), x, None, None, mergeOutputs=True, **options)

for rank, dtype, options in (
    (1, "float32", {}),
    (2, "float32", {"fusedActivationFunction": RELU}),
    (2, "int8", DYNAMIC),
):
    operands = weights(6, FEATURES, dtype=dtype), weights(6, 3, dtype=dtype), weights(6 // rank) if rank > 1 else None
    case("SVDF", real(BATCH, FEATURES), *operands, variable(real(BATCH, 18)), rank=rank, calls=[None] * 4, **options)
operands = (
    weights(6, FEATURES, dtype="int8"),
    weights(6, 3, dtype="int16"),
    drawn(tensor("int32", 3, bounds=(-(10**8), 10**8))),
)
memory = variable(of_kind("int16", BATCH, 18, wider=2))
case(
    "SVDF", of_kind("int8", BATCH, FEATURES), *operands, memory, rank=2, fusedActivationFunction=RELU, calls=[None] * 4
)


def lstm(
    dtype="float32", integer=False, coupled=False, peepholes=False, projected=False, normalized=False, diagonal=False
):
    """Weights and biases, the state, and the gains of the normalisation."""
    outputs = PROJECTED if projected else CELLS

    def gates(make, present=True, count=4):
        return [make() if present and (at or not coupled) else None for at in range(count)]

    def bias(size, most):
        return drawn(tensor("int32", size, scale=1e-4, bounds=(-most, most)), next(SEEDS)) if integer else weights(size)

    parameters = [
        *gates(lambda: weights(CELLS, FEATURES, dtype=dtype)),
        *gates(lambda: weights(CELLS, *([] if diagonal else [outputs]), dtype=dtype)),
        *gates(lambda: weights(CELLS, dtype="int16" if integer else dtype), peepholes, 3),
        *gates(lambda: bias(CELLS, 2 * 10**7 if normalized else 5000)),
        *([weights(outputs, CELLS, dtype=dtype), bias(outputs, 5000)] if projected else [None, None]),
    ]
    state = real(BATCH, outputs), real(BATCH, CELLS)
    if integer:
        state = HIDDEN.but(shape=(BATCH, outputs)), tensor("int16", BATCH, CELLS, scale=2**-11)
    return (
        parameters,
        [*map(variable, state)],
        gates(lambda: weights(CELLS, dtype="int16" if integer else "float32"), normalized),
    )


def one_way(**features):
    return [operand for part in lstm(**features) for operand in part]


HIDDEN = tensor("int8", scale=0.007, zero_point=5)
CLIPPED = {"cellClip": 0.8, "projClip": 0.3}
for features, options in (
    ({}, {}),
    ({"coupled": True, "peepholes": True}, {"fusedActivationFunction": RELU6}),
    ({"peepholes": True, "projected": True}, CLIPPED),
    ({"normalized": True, "projected": True, "coupled": True}, {}),
):
    options = {"fusedActivationFunction": TANH, **options}
    case("LSTM", real(BATCH, FEATURES), *one_way(**features), **options)
    case("UNIDIRECTIONAL_SEQUENCE_LSTM", sequence(6, True), *one_way(**features), timeMajor=True, **options)
    case("UNIDIRECTIONAL_SEQUENCE_LSTM", sequence(5, False), *one_way(dtype="int8", **features), **options, **DYNAMIC)
    qparams = [*[tensor("int16", 0, scale=2e-4)] * 4, HIDDEN.but(shape=(0,))]
    operands, options = (
        one_way(dtype="int8", integer=True, **features),
        {"out": HIDDEN, "intermediates": qparams, **options},
    )
    if features.get("peepholes") and features.get("projected"):  # LiteRT's integer peepholes need as many cells
        operands = one_way(dtype="int8", integer=True, projected=True)
    case("LSTM", of_kind("int8", BATCH, FEATURES), *operands, **options)
    case("UNIDIRECTIONAL_SEQUENCE_LSTM", sequence(5, False, kind="int8"), *operands, **options)
case("UNIDIRECTIONAL_SEQUENCE_LSTM", sequence(2, False), *one_way()[:19], fusedActivationFunction=TANH)
case(
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    sequence(5, False),
    *one_way(diagonal=True),
    fusedActivationFunction=TANH,
    diagonalRecurrentTensors=True,
)
operands = [x.but(data=None, fixed=(0, 1)) if x and x.data is not None else x for x in one_way()]
case("UNIDIRECTIONAL_SEQUENCE_LSTM", sequence(5, False), *operands, fusedActivationFunction=TANH)

# With merged outputs only time-major: batch-major, LiteRT looks for the state of a later entry in the wrong place.
for time_major, features, auxiliary, options in (
    (False, {}, [None] * 9, {"out": [real()] * 2}),
    (True, {"coupled": True, "peepholes": True, "projected": True}, [None] * 9, {"mergeOutputs": True, **CLIPPED}),
    (False, {}, [sequence(5, False), *[None] * 8], {"out": [real()] * 2}),
    (True, {}, [sequence(5, True, 2), *(weights(CELLS, 2) for _ in range(8))], {"mergeOutputs": True}),
    (True, {"dtype": "int8"}, [None] * 9, {"mergeOutputs": True, **DYNAMIC}),
):
    (forward, forward_state, _), (backward, backward_state, _) = lstm(**features), lstm(**features)
    operands = sequence(5, time_major), *forward, *backward, *forward_state, *backward_state, *auxiliary
    case("BIDIRECTIONAL_SEQUENCE_LSTM", *operands, timeMajor=time_major, fusedActivationFunction=TANH, **options)

BASIC = {"kernelType": 1, "fusedActivationFunction": TANH}
operands = (
    variable(real(BATCH, CELLS)),
    weights(4 * CELLS, FEATURES + CELLS),
    weights(4 * CELLS),
    variable(real(BATCH, CELLS)),
)
case("LSTM", real(BATCH, FEATURES), *operands, out=[real()] * 4, **BASIC)


@model()
def quantized_basic_lstm(net):
    """The cell is compared at the 8 bits that the next layer could see of it."""
    byte, cell = tensor("uint8", scale=2**-7, zero_point=128), tensor("int16", scale=2**-11)
    matrix = drawn(tensor("uint8", 4 * CELLS, FEATURES + CELLS, scale=2**-8, zero_point=120))
    bias = drawn(tensor("int32", 4 * CELLS, scale=2**-15, bounds=(-9000, 9000)))
    x, hidden, memory = (
        byte.but(shape=(BATCH, FEATURES)),
        byte.but(shape=(BATCH, CELLS)),
        cell.but(shape=(BATCH, CELLS)),
    )
    outputs = net.add("LSTM", x, hidden, matrix, bias, memory, out=[byte, cell, byte, cell.but(scale=2**-12)], **BASIC)
    net.returns(outputs[0], net.add("QUANTIZE", outputs[1], out=tensor("int8", scale=2**-3)))


@model()
def state_of_a_float16_model(net):
    """Its first value is a constant like the weights, and later calls must not go back to it."""
    parameters, state, _ = lstm()
    state = [net.add("DEQUANTIZE", drawn(tensor("float16", *x.shape), next(SEEDS)), out=x) for x in state]
    x = sequence(2, False)
    net.returns(net.add("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *parameters, *state, fusedActivationFunction=TANH))


@model()
def state_that_an_operator_fills(net):
    """With a free batch, converters compute the first state. It is marked as a variable, and is none."""
    x = net.input(sequence(5, False))
    batch = net.add("SLICE", net.add("SHAPE", x, out=tensor("int32"), outType=2), [0], [1])
    shape = net.add("CONCATENATION", batch, [CELLS])
    parameters, state, _ = lstm()
    state = [net.add("FILL", shape, 0.25, out=spec) for spec in state]
    net.returns(net.add("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *parameters, *state, fusedActivationFunction=TANH))
