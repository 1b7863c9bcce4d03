"""Small ONNX models whose state is plain inputs and outputs, and ONNX Runtime with that state fed back by hand."""

from support.onnx_graphs import onnx_runtime, parsed

#: Attention over a cache that grows, and a running sum that does not.
DECODER = parsed("""
g (float[batch, past, 4] "past.key", float[batch, new, 4] x, float[batch, past, 4] "past.value", float[batch, 4] sum)
    => (float[batch, total, 4] "present.key", float[batch, new, 4] y, float[batch, total, 4] "present.value",
        float[batch, 4] next_sum)
    <int64[1] time = {1}>
{
    value = Tanh(x)
    "present.key" = Concat <axis = 1> ("past.key", x)
    "present.value" = Concat <axis = 1> ("past.value", value)
    turned = Transpose <perm = [0, 2, 1]> ("present.key")
    scores = MatMul(x, turned)
    weights = Softmax(scores)
    mixed = MatMul(weights, "present.value")
    part = ReduceSum <keepdims = 0> (x, time)
    next_sum = Add(sum, part)
    offset = Unsqueeze(next_sum, time)
    y = Add(mixed, offset)
}
""")
DECODER_STATE = {"past.*": "present.*", "sum": "next_sum"}


def decoded_by_onnx_runtime(pieces):
    """The decoder's `y` for each piece of one sequence."""
    run, key, answers = onnx_runtime(DECODER), pieces[0][:, :0], []
    value, total = key, key.sum(1)
    for x in pieces:
        key, y, value, total = run([key, x, value, total])
        answers.append(y)
    return answers
