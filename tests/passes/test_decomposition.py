"""Each operation of feature level 6 against its spelling in level 5, on the reference driver."""

import numpy as np
import pytest

from inferd.config import ModelSettings
from inferd.driver import OptionsMap
from inferd.graph import ElementType, OperandError, Quantization, Tensor, ops
from inferd.graph.levels import required_level
from inferd.graph.model import Method, Model, Signature
from inferd.planning.planner import plan_model
from inferd.registry import open_driver
from support.graphs import build, compile_graph, constant, executor_of, labels, quantized, real
from support.models import assert_close
from support.onnx_graphs import ints, noise, whole

AT_LEVEL_5 = {"drivers": ("reference",), "options": {"reference": {"feature_level": 5}}}
WEIGHTS = Tensor.constant(whole(-128, 128, 5, 40, dtype=np.int8), Quantization.of(np.arange(1, 6) / 99, 0, 0))
BY_TENSOR = ops.FullyConnected(quantize_input=True, input_grid=ops.InputGrid.TENSOR, activation=(-9.0, 9.0))
QUERIES, KEYS, VALUES = noise(2, 6, 3, 4), noise(2, 2, 7, 4), noise(2, 2, 7, 5)


def by_blocks(length):
    return ops.FullyConnected(quantize_input=True, input_grid=ops.InputGrid.BLOCKS, input_block=length)


def unfilled(cache):
    """Nothing that it holds before position 1 and from 5 on is a number."""
    return np.where(((np.arange(7) < 1) | (np.arange(7) >= 5))[:, None], np.float32("nan"), cache)


def graph_of(op, operands, is_free=False):
    """An array is an input. If `is_free`, its batch and its tokens are free."""

    def declared(x):
        free = {0, x.ndim - 2} if is_free and x.ndim > 1 else ()
        return Tensor(ElementType.of(x.dtype), tuple(None if at in free else n for at, n in enumerate(x.shape)))

    tensors = [x if isinstance(x, Tensor) else declared(x) for x in operands]
    return build(lambda builder, *_: builder.add(op, *tensors), *(x for x in tensors if not x.is_constant))


CASES = [
    (ops.RmsNorm(0.1), noise(2, 3, 8), constant(8)),
    (ops.RmsNorm(1e-5), noise(3, 8, dtype=np.float16) * np.float16(999), constant(dtype=np.float16)),
    *(
        (ops.Rotary(is_interleaved), noise(2, 3, 5, 8), noise(2, 1, 5, width), noise(5, width))
        for is_interleaved in (False, True)
        for width in (4, 8)
    ),
    (ops.SpanAttention(0.4), QUERIES, KEYS, VALUES, ints([1, 2, 99], [0, -3, 7])),
    (ops.SpanAttention(), QUERIES, KEYS, VALUES, np.array(4, np.int32), ints(-1, 2, 4)),
    (ops.SpanAttention(), QUERIES, unfilled(KEYS), unfilled(VALUES), ints(3, 4, 5), ints([1], [2])),
    (ops.SpanAttention(), QUERIES, KEYS[:, :, :0], VALUES[:, :, :0], ints(1)),
    *((ops.UpdateCache(), KEYS, QUERIES[:, :2], ints(7, 2), Tensor.constant(ints(n))) for n in (0, 4, 10, 12)),
    (ops.UpdateCache(), KEYS[:, :, :0], QUERIES[:, :2], np.int32([0, 0]), Tensor.constant(ints(3))),
    (ops.Attention(0.4, group_size=3), QUERIES, KEYS, VALUES, noise(3, 7)),
    (BY_TENSOR, noise(2, 3, 40), WEIGHTS, constant(5)),
    (BY_TENSOR, abs(noise(3, 40)) + 1, WEIGHTS),
    (BY_TENSOR, np.zeros((3, 40), np.float32), WEIGHTS, constant(5)),
    (by_blocks(8), noise(2, 3, 40) * (np.arange(40) > 9), WEIGHTS, constant(5)),
    (by_blocks(32), noise(3, 40), WEIGHTS),
]


@pytest.mark.parametrize("is_free", [False, True])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].label)
def test_the_spelling_gives_the_same_answer(case, is_free):
    op, *operands = case
    graph, inputs = graph_of(op, operands, is_free), [x for x in operands if not isinstance(x, Tensor)]
    want = executor_of(graph, drivers=("reference",)).run("forward", inputs)
    got = executor_of(graph, **AT_LEVEL_5).run("forward", inputs)
    assert np.isfinite(want[0]).all()
    assert_close(got, want, 1e-3 if want[0].dtype == np.float16 else 1e-6)


def test_quantised_operands_and_results_keep_their_grids():
    x, encoding = quantized(3, 8), quantized(3, 8, scale=0.02).encoding
    graph = build(lambda builder, x: builder.add(ops.RmsNorm(0.1), x, constant(8), encoding=encoding), x)
    inputs = [whole(-128, 128, 3, 8, dtype=np.int8)]
    want = executor_of(graph, drivers=("reference",)).run("forward", inputs)
    np.testing.assert_array_equal(executor_of(graph, **AT_LEVEL_5).run("forward", inputs), want, strict=True)


@pytest.mark.parametrize("start", [-1, 8])
def test_a_start_outside_the_past_stays_an_error(start):
    operands = [KEYS, QUERIES[:, :2], ints(0, start)]
    executor = executor_of(graph_of(ops.UpdateCache(), [*operands, Tensor.constant(ints(9))]), **AT_LEVEL_5)
    with pytest.raises(OperandError, match="outside the past"):
        executor.run("forward", operands)


NORM = build(lambda builder, x: builder.add(ops.RmsNorm(0.1), x, constant(8)), real(3, 8))


def nodes_in(compiled):
    return [node for step in compiled.plans["forward"].all_steps() for node in step.graph.nodes]


def test_one_driver_below_level_6_has_it_spelled_out_for_all():
    kept, _ = compile_graph(NORM, drivers=("reference",))
    assert [labels(step.graph) for step in kept.plans["forward"].steps] == [["rms_norm"]]
    capped, _ = compile_graph(NORM, options={"xnnpack": {"feature_level": 5}})
    assert capped.description.drivers == ("xnnpack",)
    assert max(required_level(node).level for node in nodes_in(capped)) < 6


def test_two_plans_of_a_model_have_the_same_nodes():
    """The mixed plan of a GPU's race names nodes of the plan before it."""
    model = Model("test", {"forward": Method(Signature((), ()), NORM)})
    drivers = {"reference": open_driver("reference", OptionsMap(AT_LEVEL_5["options"]))}
    first, second = (nodes_in(plan_model(model, drivers, {}, ModelSettings())) for _ in range(2))
    assert len(first) > 1
    assert first == second
