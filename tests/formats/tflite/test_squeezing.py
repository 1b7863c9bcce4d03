"""SQUEEZE with no axes on free dimensions, for whose result converters write no rank."""

import numpy as np
import pytest

from formats.tflite.cases import drawn, real, tensor
from formats.tflite.comparing import LiteRT, executor_of
from formats.tflite.network import Net
from inferd.graph.errors import OperandError
from support.models import assert_close

READERS = {
    "softmax": lambda net, x: net.add("SOFTMAX", net.add("ADD", x, drawn(real(3))), beta=1.0),
    "layer": lambda net, x: net.add("FULLY_CONNECTED", x, drawn(real(4, 3)), None),
    "reshape": lambda net, x: net.add("SUM", net.add("RESHAPE", x, [-1, 1]), [1]),
    "sum": lambda net, x: net.add("SUM", net.add("RELU", x), [0]),
    "shape": lambda net, x: net.add("SHAPE", x, out=tensor("int32"), outType=2),
}


def answers(folder, reader, x):
    """Ours, then LiteRT's."""
    net = Net()
    net.returns(READERS[reader](net, net.add("SQUEEZE", x)))
    inputs = [x.draw(np.random.default_rng(0))]
    return executor_of(net.content(free=True), folder).run("forward", inputs)[0], LiteRT(net).run(inputs)[0]


@pytest.mark.parametrize("reader", READERS)
def test_free_dimensions_stay(tmp_path, reader):
    ours, theirs = answers(tmp_path, reader, real(2, 1, 3, fixed=[1]))
    assert_close([ours], [theirs], 1e-6)


@pytest.mark.parametrize(("reader", "shape"), [("softmax", (1, 3)), ("layer", (1, 4)), ("reshape", (3,))])
def test_a_batch_of_1_stays_where_it_changes_no_element(tmp_path, reader, shape):
    ours, theirs = answers(tmp_path, reader, real(1, 1, 3, fixed=[1, 2]))
    assert_close([ours], [theirs.reshape(shape)], 1e-6)


@pytest.mark.parametrize(("reader", "shape"), [("sum", (1, 1, 3)), ("shape", (1, 1, 3)), ("softmax", (3, 1, 1))])
def test_a_size_of_1_that_would_change_the_answer_is_rejected(tmp_path, reader, shape):
    with pytest.raises(OperandError, match="SQUEEZE names no axes"):
        answers(tmp_path, reader, real(*shape, fixed=[1]))
