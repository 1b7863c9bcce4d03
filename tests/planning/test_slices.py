import pytest

from inferd.graph import ElementType, Graph, Node, ops
from inferd.graph.ops import BinaryFunction, UnaryFunction
from inferd.planning import slices
from inferd.planning.slices import Slicer, SlicerError, SliceState
from support.graphs import build, labels, real

HALF, SINGLE = ElementType.FLOAT16, ElementType.FLOAT32


def mixed(b, x, unread):
    """`exp` is read on both sides of level 1, `sin` only above it, and `add` reads two tensors from above it."""
    exp, sin = b.unary(UnaryFunction.EXP, x), b.unary(UnaryFunction.SIN, x)
    left, right = (b.convert(b.convert(y, HALF), SINGLE) for y in (exp, sin))
    return b.binary(BinaryFunction.ADD, left, right), b.unary(UnaryFunction.COS, exp)


MIXED = build(mixed, real(2), real(7))


def test_a_slice_is_made_on_first_use_and_remembered():
    slicer = Slicer(MIXED, strict=True)
    assert slicer.state(1) is SliceState.UNINITIALIZED
    first = slicer.slice(1)
    assert (slicer.state(1), slicer.state(2)) == (SliceState.NORMAL, SliceState.UNINITIALIZED)
    assert slicer.slice(1) is first


def test_a_graph_that_complies_is_its_own_slice_at_every_higher_level():
    slicer = Slicer(MIXED, strict=True)
    whole = slicer.slice(4)
    assert (whole.graph, whole.origins) == (MIXED, tuple(range(8)))
    assert slicer.state(2) is SliceState.NORMAL
    assert slicer.slice(2) is whole


def test_a_partial_slice():
    part = Slicer(MIXED, strict=True).slice(1)
    assert (labels(part.graph), part.origins) == (["exp", "sin", "add", "cos"], (0, 1, 6, 7))
    # The three inputs of one type are merged, and the one that nothing reads is gone.
    assert part.graph.inputs == MIXED.inputs[:1]
    assert [part.graph.producers[output].op.label for output in part.graph.outputs] == ["sin", "add", "cos"]


def dead_code():
    x, y, half = real(2), real(2), real(2, dtype=HALF)
    return Graph((x,), (Node(ops.Unary(UnaryFunction.EXP), (x,), (y,)), Node(ops.Convert(), (x,), (half,))), (half,))


@pytest.mark.parametrize(
    "graph", [build(lambda b, x: b.convert(x, HALF), real(2)), dead_code()], ids=["no nodes", "no outputs"]
)
def test_an_invalid_slice_is_a_normal_result_and_is_remembered(monkeypatch, graph):
    slicer = Slicer(graph, strict=True)
    assert slicer.slice(1) is None
    assert slicer.state(1) is SliceState.INVALID
    monkeypatch.delattr(slices, "_extract")
    assert slicer.slice(1) is None


@pytest.mark.parametrize(
    ("wrong", "message"), [(Graph((), MIXED.nodes[:1], MIXED.nodes[0].outputs), "read before"), (MIXED, "higher level")]
)
def test_a_wrong_slice_is_invalid_and_in_strict_mode_an_error(monkeypatch, wrong, message):
    monkeypatch.setattr(slices, "_extract", lambda graph, origins: wrong)
    lenient = Slicer(MIXED)
    assert (lenient.slice(1), lenient.state(1)) == (None, SliceState.INVALID)
    with pytest.raises(SlicerError, match=message):
        Slicer(MIXED, strict=True).slice(1)
