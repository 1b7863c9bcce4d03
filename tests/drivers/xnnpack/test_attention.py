"""Attention, rotary embedding and RMS norm.

Attention has one path for a few rows of whole vectors, and another for all else.
"""

import itertools

import numpy as np
import pytest

from inferd.driver import DeclinedError
from inferd.graph import ElementType, ops
from support.graphs import build, constant, executor_of, real
from support.models import assert_close
from support.resizable import check_requests, check_sizes, graph_of, kernels_of, reference_of, resizable

pytestmark = pytest.mark.usefixtures("each_build")

#: Batch, queries and keys. 96 keys are scored at a time.
SIZES = [(2, 1, 5), (1, 70, 97), (0, 2, 3), (1, 1, 1), (2, 0, 4), (1, 2, 200), (3, 9, 17)]
WIDTHS = [(16, 16), (5, 3), (32, 208)]
INT64 = ElementType.INT64


def noise(*shape, seed=0):
    return constant(*shape, seed=seed).value.copy()


def operands(batch, queries, keys, widths, heads=4, shared=2):
    width, value_width = widths
    shapes = (batch, heads, queries, width), (batch, shared, keys, width), (batch, shared, keys, value_width)
    return [noise(*shape, seed=seed) for seed, shape in enumerate(shapes)]


def free_operands(widths, heads=4, shared=2):
    return real(None, heads, None, widths[0]), real(None, shared, None, widths[0]), real(None, shared, None, widths[1])


@pytest.mark.parametrize("widths", WIDTHS)
@pytest.mark.parametrize("shared", [1, 2, 4])
def test_heads_share_their_keys(shared, widths):
    graph = graph_of(ops.Attention(0.3, group_size=4 // shared), *free_operands(widths, shared=shared))
    requests = [operands(*sizes, widths, shared=shared) for sizes in SIZES]
    assert kernels_of(check_requests(graph, requests, 1e-5, threads=shared)) == ["attention"]


@pytest.mark.parametrize("widths", WIDTHS[:2])
@pytest.mark.parametrize("replaces", [False, True])
@pytest.mark.parametrize("empty_rows", ops.EmptyRows)
def test_masks_whose_sizes_turn_out_to_be_one(empty_rows, replaces, widths):
    op = ops.Attention(0.3, zero_empty_rows=True, empty_rows=empty_rows, mask_replaces=replaces, group_size=2)
    graph, random = graph_of(op, *free_operands(widths), real(None, None, None, None)), np.random.default_rng(0)
    requests = []
    for batch, queries, keys in [*SIZES, *SIZES, (2, 3, 0)]:
        shape = [size if random.integers(3) else 1 for size in (batch, 4, queries, keys)]
        mask = random.choice(np.float32([0, 0, -2, -np.inf, np.finfo(np.float32).min]), shape)
        mask[:, :, 1::3] = -np.inf
        requests.append([*operands(batch, queries, keys, widths), mask])
    check_requests(graph, requests, 1e-5)


@pytest.mark.parametrize("widths", WIDTHS[:2])
def test_a_late_large_score_takes_over(widths):
    requests = [operands(1, queries, 300, widths) for queries in (1, 20)]
    for _, keys, _ in requests:
        keys *= np.linspace(0, 9, 300, dtype=np.float32)[:, None]
    check_requests(graph_of(ops.Attention(group_size=2), *free_operands(widths)), requests, 1e-5)


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (0, 1, 3, 2)])
def test_operands_and_result_are_used_where_they_lie(order):
    def attend(builder, packed):
        if order[-1] == 3:
            parts = [builder.slice(packed, 3, first, first + 16) for first in (0, 16, 32)]
        else:
            parts = [builder.slice(packed, 2, first, 48, 3) for first in range(3)]
        queries, keys, values = (builder.transpose(x, order) for x in parts)
        result = builder.add(ops.Attention(0.2), queries, builder.slice(keys, 2, -1, -999, -1), values)
        return builder.transpose(result, (0, 2, 1, 3))

    packed = real(None, None, 2, 48) if order[-1] == 3 else real(None, 2, 48, None)
    program = check_sizes(build(attend, packed), [(2, 1), (1, 40), (3, 2), (1, 0)], 1e-5)
    assert kernels_of(program) == ["attention"]


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e38])
def test_unusual_values_give_the_references_answer(value, queries):
    graph = graph_of(ops.Attention(group_size=2), *free_operands((16, 16)), real(None))
    executor, reference = executor_of(graph), reference_of(graph)
    for position in range(4):
        inputs = [*operands(1, queries, 7, (16, 16)), np.zeros(7, np.float32)]
        inputs[position].flat[3] = value
        assert_close(executor.run("forward", inputs), reference(inputs), 1e-5)


@pytest.mark.parametrize("queries", [1, 20])
def test_an_empty_row_is_declined_unless_it_is_to_be_zeros(queries):
    program = resizable(graph_of(ops.Attention(group_size=2), *free_operands((16, 16)), real(None)))
    with pytest.raises(DeclinedError):
        program.run([*operands(1, queries, 7, (16, 16)), np.full(7, -np.inf, np.float32)])


@pytest.mark.parametrize("widths", WIDTHS)
@pytest.mark.parametrize("bounds", [1, 2])
def test_any_spans(bounds, widths):
    spans = [real(None, None, dtype=INT64) for _ in range(bounds)]
    graph, random = graph_of(ops.SpanAttention(0.3), *free_operands(widths), *spans), np.random.default_rng(0)
    requests = []
    for batch, queries, keys in [*SIZES, (2, 3, 0)]:
        choices = [*range(-1, keys + 2), 2**40, -(2**40)]
        limits = [random.choice(choices, shape) for shape in [(batch, queries), (1, queries)][:bounds]]
        requests.append([*operands(batch, queries, keys, widths), *limits])
    check_requests(graph, requests, 1e-5, threads=2)


@pytest.mark.parametrize("queries", [1, 20])
def test_what_lies_outside_all_spans_is_not_read(queries):
    spans = real(None, dtype=INT64), real(None, dtype=INT64)
    inputs = [*operands(1, queries, 41, (16, 16)), 11 + np.arange(queries), np.array([3])]
    for x in inputs[1:3]:
        x[:, :, :3] = x[:, :, 10 + queries :] = np.nan
    program = check_requests(graph_of(ops.SpanAttention(), *free_operands((16, 16)), *spans), [inputs], 1e-5)
    assert np.isfinite(program.run(inputs)[0]).all()


@pytest.mark.parametrize(("is_interleaved", "is_wide"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize("width", [2, 6, 64])
def test_rotary_embedding(width, is_interleaved, is_wide):
    def turn(builder, x, cos, sin):
        turned = builder.add(ops.Rotary(is_interleaved), builder.transpose(x, (0, 2, 1, 3)), cos, sin)
        return builder.transpose(turned, (0, 2, 1, 3))

    entries = width if is_wide else width // 2
    graph = build(turn, real(None, None, 3, width), real(None, 1, None, entries), real(None, entries))
    series = [(2, 5, 2, 5, 5), (2, 5, 1, 5, 1), (1, 1, 3, 4, 4), (1, 0, 1, 0, 0), (3, 90, 1, 90, 90)]
    assert kernels_of(check_sizes(graph, series, 1e-6, threads=2)) == ["rotary"]


@pytest.mark.parametrize("width", [1, 7, 16, 577])
@pytest.mark.parametrize("has_addend", [False, True])
def test_rms_norm(width, has_addend):
    def normalize(builder, x):
        if has_addend:
            x = builder.add(ops.RmsNorm(1e-3), x, constant(width, seed=1))
            x = builder.binary(ops.BinaryFunction.ADD, x, builder.slice(x, 1, -1, -999, -1))
        return builder.add(ops.RmsNorm(1e-3), x, constant(width))

    program = check_sizes(build(normalize, real(None, width)), [3, 0, 40, 1], 1e-6, threads=2)
    assert kernels_of(program)[-1] == "norm"
    assert "elementwise" not in kernels_of(program)
