"""A transposed convolution along one axis gives the same as the plain one that it becomes."""

import pytest

from inferd.graph import OperandError, ops
from inferd.graph.enums import OptimizationLevel
from inferd.passes.pipeline import optimize
from inferd.registry import evaluate
from support.graphs import build, constant, real, run
from support.models import assert_close


def upsampler(width, stride, padding, extra=0, length=None):
    op = ops.ConvTranspose(ops.Window((1, stride), padding=((0, 0), padding)), output_padding=(0, extra))
    graph = build(lambda b, x: b.add(op, x, constant(3, 1, width, 2), constant(3)), real(None, 1, length, 2))
    return graph, optimize(graph, OptimizationLevel.EXTENDED, evaluate)


@pytest.mark.parametrize("driver", ["reference", "xnnpack"])
@pytest.mark.parametrize(
    ("width", "stride", "padding", "extra", "is_rewritten"),
    [
        (16, 8, (4, 4), 0, True),
        (6, 2, (0, 3), 1, True),
        (3, 3, (0, 0), 0, True),
        (3, 1, (1, 1), 0, True),
        (5, 2, (1, 1), 0, False),
        (4, 2, (0, 0), 1, False),
    ],
)
def test_answers_agree(width, stride, padding, extra, is_rewritten, driver):
    graph, optimized = upsampler(width, stride, padding, extra)
    assert optimized.uses(ops.ConvTranspose) != is_rewritten
    for shape in ((1, 1, 1, 2), (2, 1, 7, 2)):
        inputs = [constant(*shape).value]
        assert_close(run(optimized, inputs, driver), run(graph, inputs), 1e-5)


@pytest.mark.parametrize("length", [0, 1])
def test_an_input_that_leaves_no_output_is_still_rejected(length):
    for graph in upsampler(4, 2, (2, 2)):
        with pytest.raises(OperandError, match="takes at least 2"):
            run(graph, [constant(1, 1, length, 2).value])
